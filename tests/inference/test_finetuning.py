from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabloop_jax import FitConfig, TabLoopClassifier, TabLoopError, TabLoopRegressor, cli
from tabloop_jax.inference.episodes import Episodes, hold_out
from tabloop_jax.inference.members import count_labels, draw_members
from tabloop_jax.train import fitting
from tests.helpers import TINY, assert_trees_close
from tests.inference.common import table

SMALL = replace(TINY, icl_blocks=1, loops=1)
FAST = FitConfig(steps=60, learning_rate=0.01)
X, Y = table(160)


def distance(params, batch):
    return ((params["w"] - batch) ** 2).sum()


def fit(validate, config=FAST):
    return fitting.fit_weights(
        distance, {"w": np.ones(3, "f4")}, lambda _: [3.0, 7.0], validate, config, 0
    )


def test_the_steps_are_optaxs_adamw():
    schedule = lambda count: fitting.learning_rate(int(count) + 1, FAST)  # noqa: E731
    adamw = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=0.01))
    state = adamw.init(params := {"w": np.ones(3, "f4")})
    for _ in range(FAST.steps):
        updates, state = adamw.update({"w": 2 * (params["w"] - 5)}, state, params)
        params = optax.apply_updates(params, updates)
    assert_trees_close(fit(lambda p: float(distance(p, 5))).params, params, 1e-5)


def test_it_stops_early_and_returns_the_best_weights():
    losses, seen = iter([1.0, 0.5, 0.7, np.nan, 0.4999, 0.6, 0.1]), []
    fitted = fit(lambda p: seen.append(np.array(p["w"])) or next(losses))
    assert fitted.best_step == 10 and max(fitted.losses) == 50
    np.testing.assert_array_equal(fitted.params["w"], seen[1])


def test_every_thread_works_on_the_callers_device():
    device, seen = jax.devices()[2], set()
    with jax.default_device(device):
        fit(lambda p: seen.add((p["w"] + 1).device) or 1.0)
    assert seen == {device}


@given(st.integers(20, 300), st.sampled_from([0, 2, 7, 19]), st.integers(0, 99))
def test_context_queries_and_held_out_rows_are_disjoint(rows, classes, seed):
    rng, numbers = np.random.RandomState(seed), np.arange(rows, dtype="f4")
    y = (
        np.append(np.arange(classes), rng.randint(3, size=rows - classes) % classes)
        if classes
        else numbers
    )
    train, held_out = hold_out(y, rows // 6, rng)
    assert sorted([*train, *held_out]) == list(numbers) and (not classes or set(y[train]) == set(y))
    members = draw_members(4, 1, count_labels(y), rng)
    episodes = Episodes({m.view: numbers[None] for m in members}, y, members, train, FitConfig())
    (x, labels, n_rows, n_context, _), outputs = episodes.draw(np.random.default_rng(seed))
    for i, n in enumerate(n_rows):
        used = x[i, :n, 0].astype(int)
        assert (
            len(set(used)) == n
            and set(used) <= set(train)
            and n_context[i] >= episodes.least_context
        )
        assert len(set(zip(y[used], labels[i], strict=False))) == len(set(y[used]))
        assert not classes or 0 <= labels[i].min() <= labels[i].max() < outputs[i] <= 10


def test_a_regressor_learns_from_random_weights_and_exports(tmp_path):
    y = X["x0"] + X["x1"]
    model = TabLoopRegressor(SMALL, n_estimators=1, finetune=FAST).fit(X[:120], y[:120])
    assert model.finetuning_.best_step and model.score(X[120:], y[120:]) > 0.7
    model.save(path := tmp_path / "model.safetensors")
    loaded = TabLoopRegressor(path, n_estimators=1).fit(X[:120], y[:120])
    np.testing.assert_array_equal(loaded.predict(X[120:]), model.predict(X[120:]))


def test_the_command_improves_a_model_and_a_harmful_rate_changes_nothing(tmp_path, capsys):
    start, tuned = tmp_path / "start.safetensors", tmp_path / "tuned.safetensors"
    TabLoopClassifier(SMALL, finetune=FitConfig(steps=1)).fit(X, Y).save(start)
    X.assign(y=Y).to_csv(train := tmp_path / "train.csv", index=False)
    words = [f"--train={train}", f"--checkpoint={start}", f"--output={tuned}", "--target=y"]
    assert not cli.main(["finetune", *words, "--learning-rate=0.01", "--n-estimators=1"])
    assert "held-out loss fell" in capsys.readouterr().out

    plain = TabLoopClassifier(tuned, n_estimators=1).fit(X, Y)
    assert plain.score(*table(seed=1)) > 0.9
    harmed = TabLoopClassifier(tuned, n_estimators=1, finetune=FitConfig(learning_rate=1e6)).fit(
        X, Y
    )
    assert not harmed.finetuning_.best_step
    np.testing.assert_array_equal(harmed.predict_proba(X), plain.predict_proba(X))


def test_refusals():
    with pytest.raises(TabLoopError, match="with finetune a ModelConfig"):
        TabLoopClassifier(SMALL).fit(X, Y)
    with pytest.raises(TabLoopError, match="needs 20 rows"):
        TabLoopClassifier(finetune=True).fit(X[:15], Y[:15])
    with pytest.raises(TabLoopError, match="steps must be an integer"):
        FitConfig(steps=2.5)

import dataclasses
import pickle
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from tabloop_jax import ComputeConfig, Schedule, TabLoop, TabLoopClassifier, TabLoopError, weights
from tabloop_jax.inference import programs, sizes
from tabloop_jax.inference.runner import in_threads
from tabloop_jax.tables import HostTable, stack
from tests.helpers import DATA, ROOT, TINY, lowerings
from tests.inference.common import assert_equal, predict, table, valid

X, Y = table(classes=3)


def fit(x=X, y=Y, **options):
    return TabLoopClassifier(**options).fit(x[:100], y[:100])


@parametrize_with_checks([TabLoopClassifier()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_the_ensemble_is_the_mean_of_whole_forward_passes():
    classifier, loaded = fit(), weights.load_weights()
    ensemble, z = classifier.ensemble_, classifier.standardiser_(X.to_numpy())
    views = [
        HostTable(classifier.viewer_(z)[m.view][m.order].T, m.labels[Y], 100)
        for m in ensemble.members
    ]
    readout = jax.jit(TabLoop(loaded.config).readout)(
        loaded.params, stack(views, 120, 4), Schedule.loops(5)
    )
    logits, states = (np.asarray(part)[:, :, 100:] for part in readout)
    by_class = [logits[:, i][..., m.labels] for i, m in enumerate(ensemble.members)]
    expected = jax.nn.softmax(np.mean(by_class, axis=0) / 0.9)
    assert_equal(classifier.predict_proba_by_loop(X[100:], 5), expected)
    assert_equal(predict(X, Y, n_loops=5), expected[4])
    assert_equal(predict(X, Y), expected[loaded.config.loops - 1])
    np.testing.assert_allclose(classifier.embed(X[100:], 2), states[1].mean(axis=0), atol=1e-3)


def test_a_rows_answer_does_not_depend_on_its_company():
    classifier, test = fit(n_loops="auto"), X[100:].copy()
    test.iloc[0, 1] = np.nan
    together = valid(classifier, test)
    assert_equal(np.vstack([valid(classifier, test[i : i + 1]) for i in range(5)]), together[:5])
    assert_equal(valid(classifier, test[::-1])[::-1], together)
    test.iloc[19] = 1e9
    assert_equal(valid(classifier, test)[:19], together[:19])
    assert valid(classifier, test[:0]).shape == (0, 3) and classifier.predict(test[:0]).shape == (
        0,
    )


@pytest.mark.parametrize("classes", [3, 12])
def test_cache_pickle_and_small_chunks_change_nothing(classes, monkeypatch):
    x, y = table(classes=classes)
    expected = fit(x, y).predict_proba_by_loop(x[100:], 5)
    usual = sizes.Budget.for_model(weights.load_weights().config)
    # Tiny chunks whose cells are made twice, and an accelerator's way of keeping them.
    tight = dataclasses.replace(usual, chunk=1, held=4096, row_chunks=(4, 16, 16), row_step=24)
    for budget in (usual, tight if classes == 3 else dataclasses.replace(usual, on_host=False)):
        monkeypatch.setattr(sizes.Budget, "for_model", lambda *_, budget=budget: budget)
        cached = fit(x, y, kv_cache=True, n_loops=4)
        assert_equal(cached.predict_proba_by_loop(x[100:], 5), expected)  # Deeper than the cache.
        with monkeypatch.context() as patch:
            patch.delattr(programs, "keys_values")
            assert_equal(
                pickle.loads(pickle.dumps(cached)).predict_proba_by_loop(x[100:]), expected[:4]
            )


def test_auto_skips_the_loops_that_it_does_not_need(monkeypatch):
    calls, block = [], programs.keys_values
    monkeypatch.setattr(programs, "keys_values", lambda *a: calls.append(1) or block(*a))
    classifier = fit(n_loops="auto", n_estimators=1)
    used, blocks = classifier.n_loops_used_, classifier.weights_.config.icl_blocks
    assert 2 <= used < 8 and len(calls) == used * blocks
    actual = valid(classifier, X[100:])
    assert len(calls) == 2 * used * blocks
    assert_equal(actual, predict(X, Y, n_loops=used, n_estimators=1))
    monkeypatch.setattr("tabloop_jax.inference.ensemble.SETTLED", 0)
    assert fit(n_loops="auto").n_loops_used_ == 8


def test_folds_and_query_counts_share_compilations_and_weights():
    x, y = table(123)
    classifier = fit()
    valid(classifier, X[:1]), valid(classifier, X[:50]), predict(x, y)
    reads = weights._read.cache_info().misses
    with lowerings() as seen:
        for rows in range(1, 51):
            valid(classifier, X[:rows])
        assert cross_val_score(TabLoopClassifier(), x, y, scoring="roc_auc").mean() > 0.95
    assert not seen and weights._read.cache_info().misses == reads


def test_queries_are_chunked(monkeypatch):
    rows, block = set(), programs.advance
    monkeypatch.setattr(programs, "advance", lambda *a: rows.add(a[2].shape[1]) or block(*a))
    x, y = table(20_200)
    proba = valid(TabLoopClassifier(n_estimators=1).fit(x[:200], y[:200]), x[200:])
    assert (proba.argmax(axis=1) == y[200:]).mean() > 0.9 and max(rows) <= 8192


def test_threads_change_nothing_and_stop_after_an_error(monkeypatch):
    results = []
    for cores in (1, 2):
        monkeypatch.setattr("tabloop_jax.inference.ensemble.usable_cores", lambda n=cores: n)
        results.append(predict(X, Y))
    assert_equal(*results)

    runner, started = fit().ensemble_.runner, threading.Event()

    def job(fails):
        if fails:
            started.wait()
            raise KeyError
        while True:  # Only the refusal to run another program ends this.
            runner(lambda *_: started.set())

    with pytest.raises(KeyError):
        list(in_threads(job, [True, False], 2))


def test_limits_are_refused_with_a_remedy(monkeypatch):
    for shape, message in (((200_001, 1), "sample of the rows"), ((2, 5001), "fewer columns")):
        with pytest.raises(TabLoopError, match=message):
            TabLoopClassifier().fit(np.zeros(shape), np.arange(shape[0]) % 2)
    monkeypatch.setattr(sizes, "free_memory", lambda: 10**6)
    with pytest.raises(TabLoopError, match="lower n_estimators"):
        fit(kv_cache=True)


def test_bfloat16_is_close_at_32_loops_and_overflow_raises(tmp_path):
    x = X.assign(x1=np.random.default_rng(0).standard_cauchy(120) ** 3)
    half, full = (predict(x, Y, n_loops=32, precision=p) for p in ("bfloat16", "float32"))
    assert 0 < np.abs(half - full).max() < 0.03
    loaded = weights.load_weights()
    huge = dataclasses.replace(loaded, params=jax.tree.map(lambda w: w * 1e20, loaded.params))
    huge.save(tmp_path / "huge.safetensors")
    with pytest.raises(TabLoopError, match="not finite"):
        predict(X, Y, checkpoint=tmp_path / "huge.safetensors")


def test_a_pickle_needs_no_checkpoint_and_import_changes_no_setting(tmp_path):
    weights.load_weights().save(path := tmp_path / "model.safetensors")
    classifier = fit(checkpoint=path, kv_cache=True)
    data = pickle.dumps((classifier, X[100:], valid(classifier, X[100:])))
    assert b"jax._src.array" not in data
    assert len(pickle.dumps(fit(checkpoint=path))) < 1.1 * path.stat().st_size
    path.unlink()
    script = (
        "import jax, numpy, pickle, sys; before = dict(jax.config.values);"
        "model, x, expected = pickle.load(sys.stdin.buffer);"
        "assert numpy.allclose(model.predict_proba(x), expected, atol=1e-6);"
        "assert all(jax.config.values[k] == v for k, v in before.items());"
        "assert not {'orbax', 'torch'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], input=data, cwd=ROOT).returncode == 0


def test_pipelines_grid_search_and_seeds():
    x, y = load_breast_cancer(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), TabLoopClassifier())
    grid = {"tabloopclassifier__n_loops": [1, 3, "auto"]}
    search = GridSearchCV(pipeline, grid, scoring="roc_auc", cv=2, n_jobs=1, error_score="raise")
    assert search.fit(x[::5, :4], y[::5]).best_score_ > 0.9
    np.testing.assert_array_equal(predict(X, Y, random_state=1), predict(X, Y, random_state=1))
    assert (predict(X, Y, random_state=1) != predict(X, Y, random_state=2)).any()


@pytest.mark.parametrize(
    "option",
    [
        {"n_loops": 0},
        {"n_loops": 2.5},
        {"n_loops": "all"},
        {"n_estimators": 0},
        {"precision": "half"},
    ],
)
def test_bad_parameters_are_named(option):
    with pytest.raises(TabLoopError, match=next(iter(option))):
        fit(**option)


def test_checkpoint_sources(tmp_path):
    from_workdir = weights.load_weights(DATA / "checkpoint_v1")
    stored = weights.load_weights(DATA / "model_v1.safetensors")
    assert stored.config == from_workdir.config
    assert jax.tree.all(jax.tree.map(np.array_equal, stored.params, from_workdir.params))

    path = tmp_path / "model.safetensors"
    with pytest.raises(TabLoopError, match=f"no checkpoint at {path}"):
        fit(checkpoint=path)
    path.write_bytes(weights.BUNDLED["classification"].read_bytes()[:-9])
    with pytest.raises(TabLoopError, match="not a whole Tab-Loop model file"):
        fit(checkpoint=path)
    untied = dataclasses.replace(TINY, injection="none", loops=1)
    weights.Weights(untied, TabLoop(untied, ComputeConfig()).init(0)).save(path)
    assert fit(checkpoint=path, n_loops="auto").n_loops_used_ == 1
    with pytest.raises(TabLoopError, match="untied"):
        fit(checkpoint=path, n_loops=2)
    with pytest.raises(TabLoopError, match="where the config needs"):
        weights.Weights(TINY, stored.params)
    assert list(tmp_path.iterdir()) == [path]

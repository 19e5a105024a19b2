"""Probes, geometry, and the whole study of our own model and of an outside one."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread
from scipy.spatial.distance import cosine
from scipy.stats import ortho_group
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from tabloop_jax import TabLoop
from tabloop_jax.evaluation import suites
from tabloop_jax.layer_study import CheckpointModel, Head, geometry, study_suite, study_table
from tabloop_jax.layer_study.probes import fine_tuned, probabilities
from tabloop_jax.weights import Weights
from tests.commands.processes import finish, start
from tests.helpers import ROOT, TINY, random_params
from tests.inference.common import table
from tests.layer_study import outside_model

TRAIN, TEST = np.arange(80), np.arange(80, 120)


class Watched(outside_model.Centroids):
    def __init__(self):
        self.calls = []

    def embed(self, context, labels, queries):
        self.calls.append((context[:, -1].astype(int), labels, queries[:, -1].astype(int)))
        return super().embed(context, labels, queries)


def test_probes_are_fitted_on_unlabelled_queries_and_see_no_test_label():
    (x, y), model = table(), Watched()
    x["row"], y[::7] = x.index, 1 - y[::7]
    probes = study_table(model, x, y, TRAIN, TEST)["probes"]
    (whole, _, _), (context, labels, queries) = model.calls  # One embedding for each context.
    assert list(whole) == list(TRAIN) and list(labels) == list(y[context]) and len(context) == 40
    assert sorted([*context, *queries[:40]]) == list(TRAIN) and list(queries[40:]) == list(TEST)

    states = model.apply(model.embed(x.values[context], labels, x.values[queries]), [0, 1, 2])
    probe = LogisticRegression(class_weight="balanced").fit(states[1, :40], y[queries[:40]])
    expected = roc_auc_score(y[TEST], probe.predict_proba(states[3, 40:])[:, 1])
    found = probes.query("probe == 'logistic' and train_layer == 1 and test_layer == 3")
    assert found["roc_auc"].item() == pytest.approx(expected) and expected > 0.7

    y[TEST] = 1 - y[TEST]  # Unchanged predictions now score exactly the opposite.
    flipped = study_table(model, x, y, TRAIN, TEST)["probes"]
    np.testing.assert_allclose(flipped["roc_auc"], 1 - probes["roc_auc"], atol=1e-9)


def test_the_decoder_probe_trains_a_copy_with_balanced_classes():
    head = Head(lambda params, rows: 10 * rows @ params, np.zeros((2, 4), np.float32))
    labels = (np.arange(70) < 10).astype(int)
    telling = np.stack([np.ones(70), 2 * labels - 1], axis=1, dtype=np.float32)
    blind = telling * np.float32([1, 0])
    learnt, even = (
        probabilities(fine_tuned(head, states, labels, 2).logits(states), 2)
        for states in (telling, blind)
    )
    assert learnt[np.arange(70), labels].min() > 0.7 and not head.params.any()
    np.testing.assert_allclose(even, 0.5, atol=0.1)


@given(st.integers(0, 1000), st.floats(0.1, 10))
def test_similarities_follow_their_definitions(seed, scale):
    a, b = np.random.default_rng(seed).normal(size=(2, 9, 4))
    states = np.stack([a, b, scale * a @ ortho_group.rvs(4, random_state=seed) + 3])
    centring = np.eye(9) - 1 / 9
    k, m = (centring @ x @ x.T @ centring for x in (a, b))
    cka = np.trace(k @ m) / np.sqrt(np.trace(k @ k) * np.trace(m @ m))
    assert geometry.linear_cka(states)[0] == pytest.approx([1, cka, 1])
    by_row = [abs(1 - cosine(u, v)) for u, v in zip(a, b, strict=True)]
    assert geometry.cosine(states)[1, 0] == pytest.approx(np.mean(by_row))


def test_known_paths_meet_their_fates():
    k = np.arange(33.0)[:, None]
    circle = np.hstack([np.cos(k), np.sin(k)])
    paths = [1 + 0.7**k * circle, 1 + 0 * circle, 3 + circle, 1000 + k * [1, 2]]
    assert list(geometry.fates(np.stack(paths, 1))) == ["converge", "converge", "orbit", "drift"]
    assert geometry.relative_change(2 ** k[:4, None]) == pytest.approx([1, 1, 1])


def test_the_docs_show_the_outside_model_that_is_tested():
    source = (ROOT / "tests/layer_study/outside_model.py").read_text()
    assert source[source.index("import numpy") :] in (ROOT / "docs/layers.md").read_text()


def test_the_command_studies_two_models_and_a_rerun_reads_the_results(tmp_path, monkeypatch):
    (x, y), data, out = table(), tmp_path / "data", tmp_path / "out"
    data.mkdir()
    x.assign(target=y).to_csv(data / "good.csv", index=False)
    x.to_csv(data / "unlabelled.csv", index=False)
    config, path = replace(TINY, loops=2), tmp_path / "model.safetensors"
    Weights(config, random_params(TabLoop(config))).save(path)
    flags = f"--checkpoint={path}", f"--checkpoint={outside_model.__file__}", "--names=ours,theirs"
    output = finish(start("layers", *flags, f"--data={data}", f"--workdir={out}", "--tie=0.02"))
    assert "up to 0.02 is a tie" in output and "no full results for unlabelled" in output
    names = [f"figure{n}" for n in range(1, 14)] + ["cka", "tied", "loops", "trajectories"]
    assert all(imread(out / f"{name}.png").std() > 0.05 for name in names)
    exits, loops, probes = (pd.read_csv(out / f"{n}.csv") for n in ("exits", "loops", "probes"))
    assert probes.groupby("model").size().to_dict() == {"ours": 3 * 5 * 5, "theirs": 2 * 4 * 4}
    ends = exits.query("model == 'ours' and ends_loop")
    assert list(ends["log_loss"]) == pytest.approx(list(loops["log_loss"][:2])) and len(loops) == 32

    monkeypatch.setattr(CheckpointModel, "embed", None)
    moved = {"moved": CheckpointModel(shutil.copy(path, tmp_path / "moved.safetensors"))}
    again = study_suite(moved, suites.folder(str(data), 3, 10_000, 2000), out)
    assert list(again["loops"]["log_loss"]) == pytest.approx(list(loops["log_loss"]))

"""Edited schedules, against blocks applied one at a time in Python."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabloop_jax import TabLoop, TabLoopClassifier, TabLoopError
from tabloop_jax.layer_study import CheckpointModel, win_tie_lose
from tabloop_jax.layer_study.interventions import interventions
from tabloop_jax.layer_study.probes import probabilities
from tabloop_jax.model.layers import apply
from tabloop_jax.weights import Weights
from tests.helpers import TINY, lowerings, random_params
from tests.inference.common import table

LOOPED = replace(TINY, loops=2)
UNTIED = replace(TINY, icl_blocks=3, loops=1, injection="none")


def test_the_schedules_are_the_papers():
    found = {(kind, scope, m): order for kind, scope, m, order in interventions(3, 2)}
    assert found["skip", "layer", 4] == [0, 1, 2, 1, 2]
    assert found["repeat", "layer", 2] == [0, 1, 1, 2, 0, 1, 2]
    assert found["swap", "layer", 3] == [0, 1, 0, 2, 1, 2]
    assert found["skip", "block", 1] == [1, 2, 1, 2]
    assert found["repeat", "block", 3] == [0, 1, 2, 2, 0, 1, 2, 2]
    assert found["swap", "block", 2] == [0, 2, 1, 0, 2, 1]
    assert len(found) == (6 + 6 + 5) + (3 + 3 + 2)
    assert {scope for _, scope, _, _ in interventions(12, 1)} == {"layer"}


@pytest.mark.parametrize("config", [LOOPED, UNTIED])
def test_every_intervention_matches_a_hand_unrolled_model(config, tmp_path):
    network, (x, y) = TabLoop(config), table(classes=3)
    params, path = random_params(network), tmp_path / "model.safetensors"
    Weights(config, params).save(path)
    model, intact = CheckpointModel(path), list(range(config.icl_blocks)) * config.loops
    embedded = model.embed(x[:100], y[:100], x[100:])
    edits = [edit.order for edit in interventions(model.blocks, model.loops)] + [[], intact * 3]
    with lowerings() as programs:
        results = [model.apply(embedded, order) for order in edits]
    assert not programs

    classifier = TabLoopClassifier(path, n_estimators=1, temperature=1).fit(x[:100], y[:100])
    unchanged = probabilities(model.decode(model.apply(embedded, intact)[-1]), 3)
    np.testing.assert_allclose(unchanged, classifier.predict_proba(x[100:]), atol=1e-5)

    x0 = classifier.encode(x[100:])[None]
    block = jax.jit(lambda p, state: apply(network.block, p, state, np.array([100]))[0])
    for order, found in zip(edits, results, strict=True):
        states = [x0]
        for step, b in enumerate(order):
            own = jax.tree.map(lambda leaf, b=b: leaf[b], params["blocks"])
            states.append(block(own, states[-1] + x0 * (step > 0 and config is LOOPED)))
        np.testing.assert_allclose(found, np.concatenate(states)[:, 100:], atol=2e-4)


def test_too_many_classes_are_refused():
    x, y = table(classes=11)
    with pytest.raises(TabLoopError, match="10 classes, not 11"):
        CheckpointModel().embed(x, y, x)


@given(st.lists(st.integers(-4, 4), min_size=1, max_size=12), st.integers(0, 3))
def test_each_dataset_wins_ties_or_loses(changes, threshold):
    scores = pd.DataFrame({"roc_auc": 0.5 + np.array(changes) / 16, "intact_roc_auc": 0.5})
    counts = win_tie_lose(scores.assign(kind="skip", position=1), threshold / 16).iloc[0]
    wins, losses = sum(c > threshold for c in changes), sum(c < -threshold for c in changes)
    assert list(counts[["win", "tie", "lose"]]) == [wins, len(changes) - wins - losses, losses]

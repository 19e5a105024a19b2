"""Latent chain-of-thought, against whole passes over one long sequence under a dense mask."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import special

from tabloop_jax import Schedule, TabLoop, TabLoopClassifier, TabLoopError
from tabloop_jax.inference.views import View
from tabloop_jax.model import attention, block
from tabloop_jax.tables import stack
from tabloop_jax.weights import Weights
from tests.helpers import TINY, random_params, random_table

CONFIG = replace(TINY, injection="none", loops=3, feedback="mlp")
MODEL = TabLoop(CONFIG, min_context=4)
PARAMS = jax.tree.map(lambda x: 2 * x, random_params(MODEL))
ROWS, CONTEXT = 12, 6
TABLE = random_table(0, ROWS, CONTEXT, 3)
TABLES = stack([TABLE], ROWS, 3)
X0 = np.random.default_rng(0).normal(size=(1, ROWS, CONFIG.icl_width)).astype(np.float32)


def dense_mask(kind, rounds, group):
    """Context, queries, and then each round's feedback."""
    queries = ROWS - CONTEXT
    owner = np.concatenate([np.full(CONTEXT, -1), np.tile(np.arange(queries) // group, rounds + 1)])
    is_feedback, is_context = np.arange(len(owner)) >= ROWS, owner < 0
    own = (owner[:, None] == owner) & (is_feedback[:, None] | is_feedback)
    seen = {"ours": own, "tabloop": False & own, "full": is_feedback | own}[kind]
    return is_context | seen


def dense(monkeypatch, kind, x0=X0, rounds=2, group=1):
    def attend(q, k, v, *_):
        scores = np.einsum("bqhe,bkhe->bhqk", q, k) / np.sqrt(q.shape[-1])
        return np.einsum("bhqk,bkhe->bqhe", special.softmax(np.where(mask, scores, -np.inf), -1), v)

    tokens = x0
    with monkeypatch.context() as patch:
        patch.setattr(block, "attend", attend)
        for r in range(rounds + 1):
            mask, state = dense_mask(kind, r, group), tokens
            for i in range(CONFIG.icl_blocks):
                weights = jax.tree.map(lambda x, i=i: x[i], PARAMS["blocks"])
                state, _ = MODEL.block.apply({"params": weights}, state, np.array([CONTEXT]))
            tokens = np.concatenate([tokens, MODEL.compress(PARAMS, state[:, CONTEXT:ROWS])], 1)
    return np.asarray(state[0, CONTEXT:ROWS])


@pytest.mark.parametrize("group", [1, 6])
def test_rounds_equal_whole_passes(monkeypatch, group):
    model = replace(MODEL, min_context=CONTEXT if group > 1 else 4)
    state = jax.jit(model.in_context, static_argnums=3)(PARAMS, X0, TABLES.n_context, group)
    np.testing.assert_allclose(
        state[0, CONTEXT:], dense(monkeypatch, "ours", group=group), atol=2e-4, rtol=5e-5
    )


def test_the_two_obvious_masks_are_wrong(monkeypatch):
    moved = X0.copy()
    moved[0, -1] *= -1

    def leak(kind):
        return np.abs(dense(monkeypatch, kind, moved) - dense(monkeypatch, kind))[:-1].max()

    assert leak("full") > 1e-2 and leak("ours") == 0
    baseline = dense(monkeypatch, "tabloop", rounds=0)
    np.testing.assert_allclose(dense(monkeypatch, "tabloop"), baseline, atol=1e-5)
    assert np.abs(dense(monkeypatch, "ours") - baseline).max() > 0.1


def test_no_rounds_are_the_baseline_and_only_its_own_row_reaches_a_query():
    def last(params, x):
        logits = MODEL.readout(params, TABLES._replace(x=x)).logits
        return logits[-1, 0, 8, 0], logits

    (params, x), logits = jax.jit(jax.grad(last, (0, 1), has_aux=True))(PARAMS, TABLES.x)
    baseline = jax.jit(TabLoop(replace(CONFIG, loops=1, feedback="none")).logits)(PARAMS, TABLES)
    np.testing.assert_allclose(logits[0], baseline, atol=1e-5)
    assert list(np.flatnonzero(np.any(x[0], axis=1))) == [*range(CONTEXT), 8]
    assert all(np.any(leaf) for leaf in jax.tree.leaves(params["feedback"]))
    with pytest.raises(TabLoopError, match="whole loops"):
        jax.eval_shape(MODEL.logits, PARAMS, TABLES, Schedule.of_blocks([0]))


def test_chunks_of_groups_change_nothing(monkeypatch):
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 120, 2, 4)).astype(np.float32)
    inputs = q, (v, k), np.array([7, 100]), (k, v), attention.Peers(1, 3)
    whole = jax.jit(lambda: attention.attend_with_peers(*inputs))()
    monkeypatch.setattr(attention, "CPU_SCORES", 1)
    np.testing.assert_allclose(
        jax.jit(lambda: attention.attend_with_peers(*inputs))(), whole, atol=1e-6
    )


@pytest.mark.parametrize(
    ("kind", "carries"),
    [("identity", True), ("frozen", True), ("constant", False), ("random", False)],
)
def test_which_ablations_carry_the_state(kind, carries):
    model = TabLoop(replace(CONFIG, feedback=kind))
    state = np.random.default_rng(0).normal(size=(2000, CONFIG.icl_width)).astype(np.float32)
    tokens = np.asarray(jax.jit(model.compress)(params := model.init(0), state))
    _, error, *_ = np.linalg.lstsq(np.c_[state, np.ones(2000)], tokens, rcond=None)
    assert "mlp" not in params["feedback"] and (tokens.std(axis=0).max() < 1e-4) == (
        kind == "constant"
    )
    assert (error.sum() < 0.5 * np.sum((tokens - tokens.mean(axis=0)) ** 2) - 1) == carries


def test_the_classifier_runs_such_a_checkpoint_from_one_pass_of_the_context(tmp_path):
    Weights(CONFIG, PARAMS).save(path := tmp_path / "model.safetensors")
    x, y, _ = random_table(1, 50, 40, 3)
    classifier = TabLoopClassifier(path, n_estimators=1, temperature=1, kv_cache=True)
    by_loop = classifier.fit(x[:40], y[:40]).predict_proba_by_loop(x[40:])
    seen = classifier.viewer_(classifier.standardiser_(x))[View()].T
    tables = stack([TABLE._replace(x=seen, y=y, n_context=40)], 50, 3)
    logits = jax.jit(MODEL.readout)(PARAMS, tables).logits[:, 0, 40:, :3]
    np.testing.assert_allclose(by_loop, special.softmax(logits, axis=-1), atol=1e-4)
    np.testing.assert_allclose(classifier.predict_proba(x[:42:-1]), by_loop[-1, :2:-1], atol=1e-5)
    assert len(classifier.ensemble_.cached[0].choices[0].cache) == CONFIG.icl_blocks

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.configs import paper
from experiments.speed.ours import gradient_gb
from tabloop_jax import ComputeConfig, TabLoop
from tabloop_jax.config import DepthConfig
from tabloop_jax.model import encoders
from tabloop_jax.tables import stack
from tabloop_jax.train.losses import objective
from tests.helpers import TINY, assert_trees_close, lowerings, random_params, random_table

MODEL = TabLoop(TINY)
PARAMS = random_params(MODEL)
HOST = [random_table(0, 12, 7, 3), random_table(1, 16, 9, 5)]
TABLES = stack(HOST, 16, 6)
encode, decode = jax.jit(MODEL.encode), jax.jit(MODEL.decode)
apply_block = jax.jit(lambda p, state: MODEL.block.apply({"params": p}, state, TABLES.n_context)[0])


@jax.jit
def terms(params, state, after):
    """Eq. 4 and Eq. 6, table by table, on slices of query rows."""
    entropy = consistency = 0
    for i, (x, y, context) in enumerate(HOST):
        s, moved = state[i, context : len(x)], after[i, context : len(x)]
        entropy -= jax.nn.log_softmax(decode(params, s))[np.arange(len(s)), y[context:]].mean()
        s = jax.lax.stop_gradient(s)
        consistency += (((moved - s) ** 2).sum(axis=1) / ((s**2).sum(axis=1) + 1e-6)).mean()
    return entropy, consistency


def plain_loop(params, k, weight):
    total = k + (weight > 0)
    blocks = [jax.tree.map(lambda x, i=i: x[i], params["blocks"]) for i in range(2)]
    x0 = state = encode(params, TABLES)
    states = []
    for loop in range(total):
        if loop > 0 and loop == total - 8:
            state = jax.lax.stop_gradient(state)
        for i, block in enumerate(blocks):
            state = apply_block(block, state + x0 if loop or i else state)
        states.append(state)
    entropy, consistency = terms(params, states[k - 1], states[-1])
    return entropy + weight * consistency


@pytest.mark.parametrize(("weight", "remat"), [(0.0, False), (0.7, True)])
def test_gradients_match_a_plain_loop_with_one_compilation(weight, remat, monkeypatch):
    monkeypatch.setattr(encoders, "_PART_CELLS", (64, 64))
    depth = DepthConfig("poisson", max_loops=12, consistency_weight=weight)
    model = dataclasses.replace(MODEL, compute=ComputeConfig(remat_rows=0 if remat else 99))
    ours = jax.jit(
        jax.value_and_grad(lambda p, k: objective(model, p, TABLES, k, depth).loss.sum())
    )
    ours(PARAMS, 3)
    for k in (2, 7, 8, 9, 12):
        with lowerings() as seen:
            actual = ours(PARAMS, k)
        assert not seen
        expected = jax.value_and_grad(plain_loop)(PARAMS, k, weight)
        assert_trees_close(actual, expected, atol=5e-6, rtol=1e-4)


def test_the_unrolled_scan_matches_a_plain_loop():
    model = dataclasses.replace(MODEL, compute=ComputeConfig(unroll=True))
    depth = DepthConfig(min_loops=1, max_loops=3)
    ours = jax.jit(
        jax.value_and_grad(lambda p, k: objective(model, p, TABLES, k, depth).loss.sum())
    )
    for k in (1, 2, 3):
        expected = jax.value_and_grad(plain_loop)(PARAMS, k, 0.0)
        assert_trees_close(ours(PARAMS, k), expected, atol=5e-6, rtol=1e-4)


def test_memory_is_flat_beyond_eight_loops():
    def scratch(most):
        depth = DepthConfig("poisson", max_loops=most)
        loss = functools.partial(objective, MODEL, tables=TABLES, k=jnp.asarray(5), depth=depth)
        compiled = jax.jit(jax.grad(lambda p: loss(p).loss.sum())).lower(PARAMS).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(64) < 1.1 * scratch(8)


def test_the_longest_table_of_stage_3_fits_16_gb():
    assert gradient_gb(paper.STAGE_3, 60_000, 20, 32) < 16


def test_parts_that_do_not_divide_an_axis():
    x = np.random.default_rng(0).normal(size=(2, 3, 13)).astype(np.float32)
    actual = encoders._map_parts(lambda part: 2 * part.swapaxes(1, 2), x, axis=2, parts=3)
    np.testing.assert_array_equal(actual, 2 * x.swapaxes(1, 2))

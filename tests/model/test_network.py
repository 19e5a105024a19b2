import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabloop_jax import ComputeConfig, ModelConfig, Schedule, TabLoop
from tabloop_jax.tables import stack
from tests.helpers import TINY, lowerings, random_params, random_table

MODEL = TabLoop(TINY)
PARAMS = random_params(MODEL)
TABLES = stack([random_table(0, 12, 7, 3), random_table(1, 16, 9, 5)], 16, 6)
logits = jax.jit(MODEL.logits)


@functools.partial(jax.jit, static_argnums=0)
def apply_block(model, params, index, state):
    block = jax.tree.map(lambda x: x[index], params["blocks"])
    return model.block.apply({"params": block}, state, TABLES.n_context)[0]


X0 = jax.jit(MODEL.encode)
decode = jax.jit(MODEL.decode)


def by_hand(params, order, injection="add"):
    """Eq. 2 as a plain loop. Returns the state after each application."""
    states = [x0 := X0(params, TABLES)]
    for i, index in enumerate(order):
        state = states[-1]
        if i > 0 and injection == "add":
            state = state + x0
        if i > 0 and injection == "linear":
            state = np.concatenate([state, x0], axis=-1) @ params["carry"]
        states.append(apply_block(MODEL, params, index, state))
    return states


@pytest.mark.parametrize(
    ("config", "count"),
    [
        (ModelConfig(), 10_396_154),
        (ModelConfig(injection="none", loops=1), 10_396_154),
        (ModelConfig(icl_blocks=12, injection="none", loops=1), 27_552_250),
        (ModelConfig(injection="linear"), 10_396_154 + 2 * 512 * 512),
    ],
)
def test_full_size_parameter_counts(config, count):
    assert sum(leaf.size for leaf in jax.tree.leaves(TabLoop(config).shapes)) == count


def test_initial_values():
    params = TabLoop(ModelConfig(injection="linear")).init(0)
    blocks, encoder = params["blocks"], params["encoder"]
    for values, bound in (
        (blocks["qkv_kernel"], (6 / 2048) ** 0.5),
        (blocks["ffn"]["hidden"]["bias"], 512**-0.5),
        (blocks["qassmax"]["base"]["hidden"]["kernel"], 1),
        (encoder["cell_labels"]["linear"]["kernel"], 10**-0.5),
    ):
        assert 0.97 * bound < np.abs(values).max() <= bound
    zero = (
        blocks["attention_output"],
        blocks["ffn"]["output"],
        blocks["qassmax"]["query"]["output"],
    )
    assert not any(
        leaf.any() for leaf in jax.tree.leaves((zero, encoder["row_0"]["ffn"]["output"]))
    )
    assert (encoder["row_norm"]["scale"] == 1).all() and not encoder["row_norm"]["bias"].any()
    assert encoder["inducing_0"].std() == pytest.approx(0.02, rel=0.05)
    np.testing.assert_array_equal(params["carry"], np.vstack([np.eye(512)] * 2))
    assert MODEL.init(0)["blocks"]["ffn"]["output"]["kernel"].any()


@pytest.mark.parametrize("injection", ["add", "none", "linear"])
def test_one_pass_gives_every_loop_of_the_plain_recurrence(injection):
    model = TabLoop(dataclasses.replace(TINY, injection=injection))
    params = random_params(model)
    readout = jax.jit(model.readout)(params, TABLES)
    expected = np.stack(by_hand(params, [0, 1] * 3, injection)[2::2])
    np.testing.assert_allclose(readout.states, expected, atol=2e-5)
    np.testing.assert_allclose(readout.logits, decode(params, expected), atol=2e-5)


@given(st.lists(st.integers(0, 1), max_size=6))
def test_any_order_of_blocks_shares_one_compilation(order):
    logits(PARAMS, TABLES, Schedule.of_blocks([0], 6))
    with lowerings() as seen:
        actual = logits(PARAMS, TABLES, Schedule.of_blocks(order, 6))
    assert not seen
    np.testing.assert_allclose(actual, decode(PARAMS, by_hand(PARAMS, order)[-1]), atol=2e-5)


def test_a_block_that_does_not_exist_gives_no_plausible_answer():
    assert np.isnan(logits(PARAMS, TABLES, Schedule.of_blocks([0, 2], 6))).all()


@given(st.integers(1, 9), st.integers(1, 5), st.integers(1, 5))
def test_padding_changes_nothing_and_compiles_nothing(context, queries, columns):
    table = random_table(context, context + queries, context, columns)
    padded = stack([table, table], 32, 9)
    padded.x[:, len(table.x) :], padded.x[..., columns:], padded.y[:, context:] = np.nan, np.inf, 77
    logits(PARAMS, TABLES), logits(PARAMS, padded._replace(n_columns=np.ones(2, np.int32)))
    with lowerings() as seen:
        wide, narrow = logits(PARAMS, padded), logits(PARAMS, stack([table, table], 16, 6))
    assert not seen
    live = slice(len(table.x))
    np.testing.assert_allclose(np.asarray(wide)[:, live], np.asarray(narrow)[:, live], atol=1e-5)


@given(st.integers(0, 15))
def test_only_context_rows_influence_other_rows(row):
    x = TABLES.x.copy()
    x[1, row] += 3
    moved = np.abs(logits(PARAMS, TABLES._replace(x=x)) - logits(PARAMS, TABLES)).max(axis=-1) > 0
    assert not moved[0].any()
    np.testing.assert_array_equal(moved[1], (np.arange(16) == row) | (row < 9))


def test_bfloat16_and_a_context_bound_change_only_rounding():
    model = TabLoop(TINY, ComputeConfig(dtype="bfloat16", unroll=True), max_context=9)
    actual = jax.jit(model.logits)(PARAMS, TABLES)
    assert actual.dtype == np.float32
    assert 1e-5 < np.abs(actual - logits(PARAMS, TABLES)).max() < 0.03

import dataclasses
import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from experiments.configs import with_arm
from experiments.configs.paper import STAGE_1, STAGE_2, STAGE_3
from tabloop_jax import ModelConfig, Schedule, TabLoop, TabLoopError
from tabloop_jax.prior import Shape
from tabloop_jax.tables import abstract_tables
from tabloop_jax.train import batching, flops


@given(
    st.sampled_from([STAGE_1, STAGE_2, STAGE_3]),
    st.integers(0, 10**4),
    st.sampled_from([1, 2, 8, 32]),
    st.integers(1, 10**5),
)
def test_micro_batches_hold_each_table_once_and_share_work_equally(config, step, devices, most):
    slots = batching.draw_slots(config, step)
    config = dataclasses.replace(config, micro_batch_rows=most)
    assert batching.draw_slots(config, step) == slots
    assert [slot.number for slot in slots] == list(range(64 * step, 64 * step + 64))
    batches = list(batching.micro_batches(config, devices, step, slots))
    assert sorted(slot for batch in batches for slot in batch.slots) == slots
    for batch in batches:
        each, rest = divmod(len(batch.slots), devices)
        assert not rest and (each == 1 or each * batch.rows <= most)
        assert all(
            s.shape.rows <= batch.rows and s.shape.columns <= batch.columns for s in batch.slots
        )
        assert devices > 8 or len({slot[1:] for slot in batch.slots}) == 1


def test_a_mesh_that_does_not_fit_is_refused():
    for devices in (3, 24, 128):
        with pytest.raises(TabLoopError, match=f"multiple of {devices}"):
            batching.check_mesh(STAGE_1, devices)


def test_loop_counts_follow_their_laws():
    rng = np.random.default_rng(0)
    first, second = (
        [batching.draw_loops(rng, c.depth) for _ in range(9000)] for c in (STAGE_1, STAGE_2)
    )
    np.testing.assert_allclose(np.bincount(first) / 9000, [0, 0, 1 / 3, 1 / 3, 1 / 3], atol=0.02)
    assert (np.mean(second), np.var(second)) == pytest.approx((12, 10), rel=0.04)
    assert batching.draw_loops(rng, dataclasses.replace(STAGE_2.depth, poisson_mean=99.0)) == 32


def test_all_models_see_the_same_tables():
    shapes = [
        [s[:2] for s in batching.draw_slots(with_arm(STAGE_1, arm), 5)]
        for arm in ("tabloop", "baseline")
    ]
    assert shapes[0] == shapes[1]


def test_stage_one_compiles_few_shapes_with_little_padding():
    steps = [
        batching.micro_batches(STAGE_1, 1, i, batching.draw_slots(STAGE_1, i)) for i in range(200)
    ]
    batches = [batch for step in steps for batch in step]
    assert len({batch.padded_shape for batch in batches}) <= 7
    assert sum(b.columns for b in batches) < 1.16 * sum(b.slots[0].shape.columns for b in batches)


def product_flops(jaxpr):
    total = 0
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dot_general":
            contracted = [
                eqn.invars[0].aval.shape[i] for i in eqn.params["dimension_numbers"][0][0]
            ]
            total += 2 * math.prod(contracted) * eqn.outvars[0].aval.size
        for inner in eqn.params.values():
            if hasattr(inner, "eqns"):
                total += eqn.params.get("length", 1) * product_flops(inner)
    return total


def test_the_formula_counts_the_products_that_run():
    config, shape = ModelConfig(injection="linear"), Shape(512, 300, 20)
    model = TabLoop(config, max_context=300)
    jaxpr = jax.make_jaxpr(lambda p, t: model.logits(p, t, Schedule.loops(2)))(
        model.shapes, abstract_tables(1, 512, 20)
    )
    assert flops.training_flops(config, STAGE_1.depth, shape, 2) / 3 == pytest.approx(
        product_flops(jaxpr), rel=0.01
    )
    one_more = [flops.training_flops(config, STAGE_2.depth, shape, k) for k in (6, 7, 8)]
    assert list(np.diff(one_more)) == [
        3 * flops.loop_flops(config, shape),
        flops.loop_flops(config, shape),
    ]

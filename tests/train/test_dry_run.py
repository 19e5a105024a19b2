"""Lowering the paper's stages for TPU slices, and the estimates that a dry run prints."""

import contextlib
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from experiments import dry_run
from experiments.configs import paper
from tabloop_jax import TabLoop, TabLoopError
from tabloop_jax.train import balance, batching, memory
from tabloop_jax.train.mesh import SPLIT, Compiler, data_mesh, sharded
from tabloop_jax.train.slices import Slice
from tabloop_jax.train.step import Stepper

SLICES = (
    (0, "v5litepod-32"),
    (1, "v5litepod-32"),
    (2, "v5litepod-32"),
    (1, "v4-16"),
    (2, "v6e-64"),
)


def longest(config, chips):
    return dry_run.shapes(replace(config, steps=50), chips)[-1]


def shallow(config):
    """The same shapes and kernels, in a fraction of the time to trace."""
    model = replace(config.model, column_blocks=1, row_blocks=1, icl_blocks=1)
    return replace(config, model=model, compute=replace(config.compute, unroll=False))


@pytest.mark.parametrize(("stage", "name"), SLICES)
def test_every_stage_lowers_with_the_tpu_kernel_and_fits(stage, name):
    config, target = paper.STAGES[stage], Slice.named(name)
    config = config if name.startswith("v5litepod") else shallow(config)  # Its memory is least.
    with contextlib.closing(dry_run.Lowerer(target)) as lowerer:
        stepper = Stepper(config, lowerer.mesh, lowerer)
        gradients = stepper.prepare(longest(config, target.chips)).result()
    text = gradients.lowered.as_text()
    assert "tpu_custom_call" in text and "all_reduce" not in text
    assert f"num_partitions = {target.chips} " in text
    assert gradients.memory.inputs + gradients.memory.scratch < 14e9


def test_a_dry_run_reports_true_sizes_and_keeps_the_prior_in_float32(capsys, monkeypatch):
    build, programs = dry_run.Lowerer.build, []

    def keep(*arguments):
        programs.append(build(*arguments))
        return programs[-1]

    monkeypatch.setattr(dry_run.Lowerer, "build", keep)
    config = replace(shallow(paper.STAGE_1), steps=1, batch_size=8, heldout_tables=0)
    dry_run.dry_run([config], "v4-8")
    output = capsys.readouterr().out
    values = sum(x.size for x in jax.tree.leaves(TabLoop(config.model).init(0)))
    assert "4 x TPU v4" in output and f"{values:,}" in output and f"{4 * values:,} bytes" in output
    assert "2 x 1,024 x (" in output and "same work" in output
    assert 0 < float(re.search(r"Memory a chip +(\S+) GB", output)[1]) < 12  # The prior's included.
    prior, update, _ = (program.lowered.as_text() for program in programs)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*f32>.*", prior)
    assert len(products) > 20 and all("[HIGHEST, HIGHEST]" in line for line in products)
    assert "all_reduce" in update and "all_reduce" not in prior


@pytest.mark.parametrize(
    ("name", "message"),
    [("v5litepod-128", "multiple of 128"), ("v4-3", "v4-32"), ("h100", "v4-32")],
)
def test_a_slice_that_cannot_be_used_is_refused(name, message):
    with pytest.raises(TabLoopError, match=message):
        dry_run.dry_run(paper.STAGES, name)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_memory_estimate_is_near_the_compilers_plan(recompute):
    def layer(x, weights):
        return jnp.tanh(jnp.tanh(x @ weights) @ weights.T), None

    def loss(weights, x):
        return jax.lax.scan(jax.checkpoint(layer) if recompute else layer, x, weights)[0].sum()

    shapes = (jax.ShapeDtypeStruct(s, "float32") for s in ((4 * 16, 64, 256), (4 * 4096, 64)))
    traced = sharded(jax.grad(loss), data_mesh(), (SPLIT, SPLIT), SPLIT).trace(*shapes)
    estimate, plan = memory.estimate(traced), Compiler().build(lambda: traced).memory_analysis()
    assert estimate.inputs == plan.argument_size_in_bytes
    assert estimate.scratch == pytest.approx(plan.temp_size_in_bytes, rel=0.4)


def test_the_memory_estimate_leaves_out_what_nothing_reads():
    def final(x):
        return jax.lax.scan(lambda x, _: (jnp.sin(x), x), x, length=100)[0]

    traced = sharded(final, data_mesh(), (SPLIT,), SPLIT).trace(jnp.ones(4000))
    assert 4000 <= memory.estimate(traced).scratch <= 3 * 4000


@pytest.mark.parametrize("config", paper.STAGES)
def test_work_is_even_up_to_a_group_and_larger_groups_make_it_even(config):
    assert balance.imbalance(config, 8) == pytest.approx(1)
    assert balance.imbalance(config, 32) > 1.1
    larger = replace(config, group_size=32)
    batching.check_mesh(larger, 32)
    assert balance.imbalance(larger, 32) == pytest.approx(1)

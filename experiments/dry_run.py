"""`launch --dry_run`: lowers a recipe's own programs for a TPU slice, and says what they need."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from tabloop_jax import runtime
from tabloop_jax.config import TrainConfig
from tabloop_jax.model import TabLoop
from tabloop_jax.train import balance, batching, memory, slices
from tabloop_jax.train.flops import training_flops
from tabloop_jax.train.heldout import Heldout
from tabloop_jax.train.mesh import Compiler
from tabloop_jax.train.slices import Slice
from tabloop_jax.train.sources import PriorSource, stream_key
from tabloop_jax.train.step import Stepper

_SEARCHED_STEPS = 2000  # For the shapes that occur.


class Program(NamedTuple):
    lowered: jax.stages.Lowered
    memory: memory.Memory


class Lowerer(Compiler):
    """Stops short of compiling, which only a TPU's own library can do."""

    def __init__(self, target: Slice) -> None:
        super().__init__(threads=1)
        self.mesh: Any = target.mesh

    def build(self, trace: Callable[[], jax.stages.Traced]) -> Program:
        with jax.sharding.use_abstract_mesh(self.mesh):
            traced = trace()
            return Program(traced.lower(lowering_platforms=("tpu",)), memory.estimate(traced))


def dry_run(stages: Sequence[TrainConfig], accelerator_type: str) -> None:
    jax.config.update("jax_platforms", "cpu")  # On a TPU host, a running job keeps its chips.
    runtime.collect_garbage_rarely()
    target = Slice.named(accelerator_type)
    for config in stages:
        batching.check_mesh(config, target.chips)
    print(
        f"{accelerator_type}: {target.chips} x {target.chip.kind}, {_gb(target.chip.memory)} each"
    )
    for config in stages:
        print(f"\nStage {config.stage}: {config.steps:,} steps of {config.batch_size} tables")
        for describe in (costs, lowering):
            for name, text in describe(config, target).items():
                print(f"  {name:<16}{text}", flush=True)
    print("\nEverything lowered. Nothing was compiled or run, so times and memory are estimates")


def costs(config: TrainConfig, target: Slice) -> dict[str, str]:
    values = sum(leaf.size for leaf in jax.tree.leaves(TabLoop(config.model).shapes))
    steps = range(balance.SAMPLED_STEPS)
    slots = (slot for step in steps for slot in batching.draw_slots(config, step))
    true = sum(training_flops(config.model, config.depth, s.shape, s.loops) for s in slots)
    padded = balance.device_flops(config, target.chips)
    computing = target.compute_seconds(padded.max(axis=1).mean())
    reducing = target.all_reduce_seconds(4 * values)
    return {
        "Parameters": f"{values:,}",
        "FLOPs a step": f"{true / len(steps):.3g}, and {padded.sum() / len(steps):.3g} padded",
        "Balance": balance.describe(config, target.chips),
        "Projection": (
            f"{config.steps * (computing + reducing) / 3600:.1f} h: each step {computing:.3f} s at "
            f"{slices.UTILISATION:.0%} of peak, and {reducing:.4f} s to reduce {4 * values:,} bytes"
        ),
    }


def shapes(config: TrainConfig, devices: int) -> list[batching.MicroBatch]:
    """One micro-batch of each padded shape, the longest and widest last."""
    found = {
        (batch.rows, batch.columns): batch
        for step in range(min(config.steps, _SEARCHED_STEPS))
        for batch in batching.micro_batches(
            config, devices, step, batching.draw_slots(config, step)
        )
    }
    return [found[size] for size in sorted(found)]


def lowering(config: TrainConfig, target: Slice) -> dict[str, str]:
    batches = shapes(config, target.chips)
    with contextlib.closing(Lowerer(target)) as lowerer:
        source = PriorSource(config, lowerer.mesh, lowerer, stream_key(config.seed, config.stage))
        stepper = Stepper(config, lowerer.mesh, lowerer)
        heldout = Heldout(config, lowerer.mesh, lowerer)
        priors = {source.prepare(batch) for batch in batches}
        update = stepper.prepare_update()
        futures = {*priors, update, *map(stepper.prepare, batches)}
        futures |= set(map(heldout.prepare, heldout.batches))
        bar = tqdm(futures, "lowering", unit="program", leave=False, disable=None)
        scratch = max(future.result().memory.scratch for future in bar)
    # Training and the held-out scores each keep a pool of tables for every length.
    state = update.result().memory.inputs
    pools = 2 * sum(prior.result().memory.outputs for prior in priors)
    total = state + pools + scratch
    too_large = ". THIS MAY NOT FIT: lower micro_batch_rows or compute.remat_cells"
    lines = []
    for rows in np.unique([batch.rows for batch in batches]):
        alike = [batch for batch in batches if batch.rows == rows]
        widths = ", ".join(str(batch.columns) for batch in alike)
        lines.append(f"{len(alike[0].slots) // target.chips} x {rows:,} x ({widths})")
    return {
        "Programs": f"{len(futures)}, for these tables x rows x columns on a chip:",
        "": f"\n{' ' * 18}".join(lines),
        "Memory a chip": (
            f"{_gb(total)}: state {_gb(state)}, tables {_gb(pools)}, scratch {_gb(scratch)}"
            + too_large * (total > target.chip.memory)
        ),
    }


def _gb(size: int) -> str:
    return f"{size / 1e9:.1f} GB"

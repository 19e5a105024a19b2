"""What is compared. Each case yields rows of results as it measures them."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from experiments.configs import paper, quick, with_arm
from experiments.speed import ours, peer, saturation
from experiments.speed.floors import Machine
from experiments.speed.timing import Timing, isolated
from experiments.speed.workloads import Job
from tabloop_jax import runtime
from tabloop_jax.config import ModelConfig, TrainConfig
from tabloop_jax.train import batching

Rows = Iterator[dict[str, Any]]
FULL, SMALL = ModelConfig(), quick.QUICK.model
# Most of these sizes fall between the padded ones.
_CPU_TABLES = (Job(300, 10, 100), Job(1100, 21, 300), Job(5000, 50, 1000))
_ACCELERATOR_TABLES = (
    Job(500, 10, 200),
    Job(2100, 21, 500),
    Job(10_000, 50, 2000),
    Job(50_000, 100, 10_000),
)


@dataclasses.dataclass(frozen=True)
class Cases:
    machine: Machine
    folder: Path  # For the weights that both sides load.
    compile_peer: bool

    @property
    def by_name(self) -> dict[str, Callable[[], Rows]]:
        """Every case. `usual` leaves out those that a CPU would need hours for."""
        tables = _CPU_TABLES if self.machine.is_cpu else _ACCELERATOR_TABLES
        rows = (Job(500, 10, 1, cached=True), Job(2000, 20, 1, cached=True))
        predict = functools.partial(functools.partial, self._predictions)
        return {
            "predict": predict("fit + predict", FULL, *tables[:-1]),
            "predict_large": predict("fit + predict", FULL, tables[-1]),
            "cached": predict("one cached row", FULL, *rows),
            "classes": predict("fit + predict", FULL, Job(600, 10, 200, classes=40)),
            "queries": predict("small model, fit + predict", SMALL, Job(500, 10, 100_000)),
            "preprocess": predict("small model, fit", SMALL, Job(50_000, 100, 0, mixed=True)),
            "command": self._command,
            "finetune": self._finetuning,
            "small_step": self._small_step,
            "stage1": self._stage_1,
            "stage2": self._stage_2,
            "memory": self._memory,
            "saturation": self._saturation,
        }

    @property
    def usual(self) -> list[str]:
        skipped = ("stage1", "stage2") if self.machine.is_cpu else ("small_step",)
        return [name for name in self.by_name if name not in skipped]

    def _weights(self, config: ModelConfig) -> tuple[Path, Path]:
        """The same random weights, as a model file and as the peer's checkpoint."""
        theirs = self.folder / f"{config.icl_width}.ckpt"
        converted = theirs.with_suffix(".safetensors")
        if not converted.exists():
            isolated(peer.write_checkpoint, config, theirs)
            isolated(ours.convert, theirs, converted)
        return converted, theirs

    def _finetuning(self) -> Rows:
        for config, job in ((FULL, Job(500, 10, 0)), (SMALL, Job(2000, 20, 0))):
            converted, theirs = self._weights(config)
            yield _row(
                f"{'small model, ' * (config == SMALL)}fine-tuning step, {job}",
                isolated(ours.finetune, job, converted),
                isolated(peer.finetune, job, theirs),
            )

    def _predictions(self, work: str, config: ModelConfig, *jobs: Job) -> Rows:
        converted, theirs = self._weights(config)
        for job in jobs:
            has_floor = job.queries and job.classes <= 10
            yield _row(
                f"{work}, {job}",
                isolated(ours.predict, job, converted),
                isolated(peer.predict, job, theirs),
                self.machine.prediction(config, job) if has_floor else math.nan,
            )

    def _command(self) -> Rows:
        job = Job(500, 10, 200)
        yield _row(f"tabloop predict, {job}", isolated(ours.command, job))

    def _small_step(self) -> Rows:
        """`tabicl`'s prior is charged as if it spread perfectly over the cores."""
        config, steps = quick.QUICK, 64
        theirs, floor = self._peer_step(config, steps), self.machine.training(config, steps)
        prior = isolated(peer.prior_seconds, config, steps // 2) / runtime.usable_cores()
        with mock.patch.dict(os.environ, runtime.huge_pages()):
            whole, given = isolated(ours.train, config, steps)
        yield _row("quick step, tables given", given, theirs, floor)
        yield _row("quick step, with the prior", whole, theirs._replace(warm=theirs.warm + prior))

    def _stage_1(self) -> Rows:
        config, steps = paper.STAGE_1, 16
        theirs, floor = self._peer_step(config, steps), self.machine.training(config, steps)
        safer = replace(config, compute=replace(config.compute, float32_columns=True))
        whole, given = isolated(ours.train, config, steps)
        yield _row("stage-1 step, with the prior", whole, theirs, floor)
        yield _row("stage-1 step, tables given", given, theirs, floor)
        whole, _ = isolated(ours.train, safer, steps)
        yield _row("stage-1 step, with the prior, float32 columns", whole, theirs, floor)

    def _stage_2(self) -> Rows:
        steps = 8
        for arm in ("baseline", "tabloop"):
            config = with_arm(paper.STAGE_2, arm)
            yield _row(
                f"stage-2 step, {arm}, with the prior",
                isolated(ours.train, config, steps)[0],
                self._peer_step(config, steps) if arm == "baseline" else None,
                self.machine.training(config, steps),
            )

    def _peer_step(self, config: TrainConfig, steps: int) -> Timing:
        """On the same shapes as ours, in the largest micro-batches, eager or compiled."""
        whole = replace(config, micro_batch_rows=TrainConfig.micro_batch_rows)
        plan = [
            [
                (len(batch.slots), *batch.slots[0].shape)
                for batch in batching.micro_batches(whole, 1, i, batching.draw_slots(whole, i))
            ]
            for i in range(steps)
        ]
        modes = (False, True) if self.compile_peer else (False,)
        return min((isolated(peer.train, config, plan, m) for m in modes), key=lambda t: t.warm)

    def _memory(self) -> Rows:
        for rows, loops in ((15_000, 32), (30_000, 32), (60_000, 32), (60_000, 8)):
            yield {
                "work": f"stage-3 gradient, {rows:,} x 20, up to {loops} loops",
                "peak_gb": isolated(ours.gradient_gb, paper.STAGE_3, rows, 20, loops),
            }

    def _saturation(self) -> Rows:
        for multiplier in (1, 10, 50):
            error = isolated(saturation.gradient_error, multiplier)
            yield {"work": f"bfloat16 attention, multiplier {multiplier}", "error": error}


def _row(
    work: str, timing: Timing, theirs: Timing | None = None, floor: float = math.nan
) -> dict[str, Any]:
    row = {"work": work, **timing._asdict(), "floor": floor}
    if theirs:
        row |= {f"tabicl_{name}": value for name, value in theirs._asdict().items()}
        row["speedup"] = theirs.warm / timing.warm
    return row

"""Pretrains a model, then scores it on real tables at each loop count.

    python -m experiments.launch --workdir=runs/quick
    python -m experiments.launch --config=experiments/configs/paper.py:baseline --workdir=runs/base

Running the same command again resumes the run.
"""

import dataclasses
import math
import sys
import time
from pathlib import Path

from absl import flags

from experiments import command
from tabloop_jax import runtime
from tabloop_jax.config import TrainConfig
from tabloop_jax.errors import TabLoopError

read_config = command.define_config(str(Path(__file__).with_name("configs") / "quick.py"))
WORKDIR = flags.DEFINE_string("workdir", None, "The folder for this run.", required=True)
CURRICULUM = flags.DEFINE_bool(
    "curriculum", False, "Run all of the recipe's stages, in the workdir's stage1, stage2, ..."
)
MINUTES = flags.DEFINE_float(
    "stop_after_minutes", math.inf, "Save and exit after the step that passes this.", lower_bound=0
)
EXPORT = flags.DEFINE_string("export", None, "A .safetensors file for the finished model.")


def main() -> None:
    deadline = time.monotonic() + 60 * MINUTES.value
    if not WORKDIR.value:
        raise TabLoopError("--workdir is empty")
    if "://" in WORKDIR.value:
        raise TabLoopError(f"the workdir must be on a mounted file system, not {WORKDIR.value}")
    if EXPORT.value and not EXPORT.value.endswith(".safetensors"):
        raise TabLoopError(f"--export must end in .safetensors, unlike {EXPORT.value}")
    root = Path(WORKDIR.value)
    stages = command.read_curriculum(root) if CURRICULUM.value else [(read_config(), root)]
    runtime.use_compile_cache()
    if stages[0][0].tune_for_cpu:
        if "experiments.launch" in sys.orig_argv:  # Never restart a program that only calls this.
            runtime.restart_with_huge_pages()
        runtime.tune_for_cpu(math.gcd(*(config.group_size for config, _ in stages)))

    # These take seconds to import, so a bad flag is reported first.
    from experiments.report import report
    from tabloop_jax.data.datasets import find_datasets
    from tabloop_jax.train.trainer import Paused, train
    from tabloop_jax.weights import load_weights

    sweeps = [find_datasets(config.sweep) if config.sweep else [] for config, _ in stages]
    for (config, workdir), sources in zip(stages, sweeps, strict=True):
        try:
            train(_as_begun(config, workdir), workdir, None, lambda: time.monotonic() > deadline)
        except Paused as pause:
            print(f"{workdir}: {pause}. Run the same command to go on")
            return
        report(config, workdir, sources)
    if EXPORT.value:
        load_weights(workdir).save(EXPORT.value)
    print(f"\nThe checkpoints, metrics and plots are in {root}")


def _as_begun(config: TrainConfig, workdir: Path) -> TrainConfig:
    """A curriculum's stage keeps the `init_from` that it began with, so the folder may move."""
    from tabloop_jax.checkpoint import saved_steps
    from tabloop_jax.train.workdir import read_config

    if CURRICULUM.value and config.stage > 1 and saved_steps(workdir):
        return dataclasses.replace(config, init_from=read_config(workdir).init_from)
    return config


if __name__ == "__main__":
    command.run(main)

"""Pretrains a model, then scores it on real tables at each loop count.

    python -m experiments.launch --workdir=runs/quick
    python -m experiments.launch --config=experiments/configs/paper.py:baseline --workdir=runs/base

Running the same command again resumes the run. SIGTERM and Ctrl-C save it first.
"""

import contextlib
import functools
import math
import re
import sys
import time
from pathlib import Path

from absl import flags

from experiments import command
from tabloop_jax import cluster, interrupts
from tabloop_jax.config import TrainConfig
from tabloop_jax.errors import TabLoopError
from tabloop_jax.files import locate

read_config = command.define_config(str(Path(__file__).with_name("configs") / "quick.py"))
WORKDIR = flags.DEFINE_string("workdir", None, "The folder for this run: local, or gs://.")
CURRICULUM = flags.DEFINE_bool(
    "curriculum", False, "Run all of the recipe's stages, in the workdir's stage1, stage2, ..."
)
MINUTES = flags.DEFINE_float(
    "stop_after_minutes", math.inf, "Save and exit after the step that passes this.", lower_bound=0
)
EXPORT = flags.DEFINE_string("export", None, "A .safetensors file for the finished model.")
PAUSED_STATUS = flags.DEFINE_integer(
    "paused_status", 0, "The exit status after a signal, or the time limit, stops the run.", 0, 255
)
DISTRIBUTED = flags.DEFINE_bool("distributed", False, "Join the detected SLURM, MPI or TPU job.")
COORDINATOR = flags.DEFINE_string("coordinator", None, "Join the job at process 0's HOST:PORT.")
PROCESSES = flags.DEFINE_integer("num_processes", None, "With --coordinator: how many join.", 1)
PROCESS = flags.DEFINE_integer("process_id", None, "With --coordinator: which this is.", 0)
PLATFORM = flags.DEFINE_enum("platform", None, ("cpu", "gpu", "tpu"), "Stop on any other.")
DEVICES = flags.DEFINE_integer("devices", None, "Stop unless the job has this many in all.", 1)
DRY_RUN = flags.DEFINE_bool("dry_run", False, "Lower the run for a TPU slice, and describe it.")
ACCELERATOR = flags.DEFINE_string("accelerator_type", None, "For --dry_run, such as v5litepod-32.")
Stages = list[tuple[TrainConfig, Path]]


def main() -> None:
    deadline = time.monotonic() + 60 * MINUTES.value
    _check_flags()
    root = locate(WORKDIR.value or ".")
    stages = command.read_curriculum(root) if CURRICULUM.value else [(read_config(), root)]
    if ACCELERATOR.value:
        from experiments.dry_run import dry_run

        return dry_run([config for config, _ in stages], ACCELERATOR.value)
    command.tune_process([config for config, _ in stages], "experiments.launch")
    with contextlib.ExitStack() as stack:
        if DISTRIBUTED.value or COORDINATOR.value:
            stack.enter_context(cluster.joined(COORDINATOR.value, PROCESSES.value, PROCESS.value))
        stack.enter_context(interrupts.deferred())
        cluster.require_devices(PLATFORM.value, DEVICES.value)
        finished = _run_stages(stages, deadline)
        if finished and cluster.is_leader():
            print(f"\nThe checkpoints, metrics and plots are in {root}")
    sys.exit(0 if finished else PAUSED_STATUS.value)


def _check_flags() -> None:
    if DRY_RUN.value != bool(ACCELERATOR.value):
        raise TabLoopError("--dry_run and --accelerator_type, such as v5litepod-32, go together")
    if not WORKDIR.value and not DRY_RUN.value:
        raise TabLoopError("--workdir is missing")
    if EXPORT.value and locate(EXPORT.value).suffix != ".safetensors":
        raise TabLoopError(f"--export must end in .safetensors, unlike {EXPORT.value}")
    if len({flag.value is None for flag in (COORDINATOR, PROCESSES, PROCESS)}) > 1:
        raise TabLoopError("--coordinator, --num_processes and --process_id go together")
    if COORDINATOR.value is not None and not re.fullmatch(r".+:\d+", COORDINATOR.value):
        raise TabLoopError(f"--coordinator must be HOST:PORT, not {COORDINATOR.value!r}")


def _run_stages(stages: Stages, deadline: float) -> bool:
    """Returns whether the last stage has finished."""
    # These take seconds to import, so a bad flag is reported first.
    from experiments.report import report
    from tabloop_jax.data.datasets import find_datasets
    from tabloop_jax.train.trainer import Paused, train
    from tabloop_jax.train.workdir import as_begun
    from tabloop_jax.weights import load_weights

    sweeps = cluster.from_leader(
        lambda: [find_datasets(config.sweep) if config.sweep else [] for config, _ in stages]
    )
    for (config, workdir), sources in zip(stages, sweeps, strict=True):
        if CURRICULUM.value:
            config = as_begun(config, workdir)
        try:
            train(config, workdir, None, lambda: time.monotonic() > deadline)
        except Paused as pause:
            if cluster.is_leader():
                print(f"{workdir}: {pause}. Run the same command to go on")
            return False
        cluster.from_leader(functools.partial(report, config, workdir, sources))
    if export := EXPORT.value:
        cluster.from_leader(lambda: load_weights(workdir).save(export))
    return True


if __name__ == "__main__":
    command.run(main)

"""A workdir belongs to one config, and to one running process."""

import contextlib
import dataclasses
import json
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from tabloop_jax import cluster
from tabloop_jax.checkpoint import FORMAT_VERSION, saved_steps
from tabloop_jax.config import TrainConfig, differences, from_dict
from tabloop_jax.errors import TabLoopError, check_version
from tabloop_jax.files import in_bucket, write_text
from tabloop_jax.train import metrics

CONFIG_FILE = "config.json"
# These change training by rounding at most, so a run may resume with other values.
MAY_CHANGE = (
    "micro_batch_rows",
    "tune_for_cpu",
    "sweep",
    "checkpoint_every",
    "checkpoint_minutes",
    "keep_checkpoints",
    "milestone_every",
    "compute.attention",
    "compute.float32_columns",
    "compute.remat_rows",
    "compute.remat_cells",
    "compute.remat_loops",
    "compute.unroll",
)


def read_config(workdir: Path) -> TrainConfig:
    path = workdir / CONFIG_FILE
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        check_version(path, record["format_version"], FORMAT_VERSION)
        return from_dict(TrainConfig, record["config"])
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise TabLoopError(f"{path} is not the config of a Tab-Loop run") from error


def as_begun(config: TrainConfig, workdir: Path) -> TrainConfig:
    """A later stage keeps the `init_from` that it began with, so the stages' folder may move."""

    def init_from() -> str:
        has_begun = config.stage > 1 and (workdir / CONFIG_FILE).exists() and saved_steps(workdir)
        return read_config(workdir).init_from if has_begun else config.init_from

    return dataclasses.replace(config, init_from=cluster.from_leader(init_from))


@contextlib.contextmanager
def claim(workdir: Path, config: TrainConfig) -> Iterator[Callable[[], None]]:
    """Takes the workdir for this config. Yields a check that raises if it has since been lost.

    On a disk this is a lock, which the system releases if the process is killed. A bucket cannot
    tell a dead run from a live one, so the newest run owns it, and an older one stops.
    """
    if not in_bucket(workdir):
        with _lock(workdir):
            _bind(workdir, config)
            yield lambda: None
        return

    def check() -> None:
        if (workdir / ".owner").read_text() != token:
            raise TabLoopError(f"{workdir} has been taken over by a newer run")

    _bind(workdir, config)
    write_text(workdir / ".owner", token := uuid.uuid4().hex)
    yield check


def _lock(workdir: Path) -> filelock.AcquireReturnProxy:
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(workdir / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise TabLoopError(f"{workdir} is in use by another run") from None


def _bind(workdir: Path, config: TrainConfig) -> None:
    if (workdir / CONFIG_FILE).exists():
        _check_same(workdir, config)
    elif saved_steps(workdir) or (workdir / metrics.FILE).exists():
        raise TabLoopError(f"{workdir} holds a run's files but no {CONFIG_FILE}; use another")
    else:
        record = {"format_version": FORMAT_VERSION, "config": dataclasses.asdict(config)}
        write_text(workdir / CONFIG_FILE, json.dumps(record, indent=2) + "\n")


def _check_same(workdir: Path, config: TrainConfig) -> None:
    changed = [
        f"{name} is {old!r} there and {new!r} here"
        for name, old, new in differences(read_config(workdir), config)
        if name not in MAY_CHANGE
    ]
    if changed:
        raise TabLoopError(
            f"{workdir} holds a run with a different config: {'; '.join(changed)}. "
            "Resume it with its own config, or use another workdir"
        )

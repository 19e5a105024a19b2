"""Training checkpoints: Orbax arrays, with a versioned record that describes them.

This is the only module that imports Orbax. Arrays are saved from host memory, so a checkpoint does
not depend on the devices that wrote it.
"""

import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from absl import logging

from tabloop_jax.config import TrainConfig, from_dict
from tabloop_jax.errors import TabLoopError, check_version
from tabloop_jax.model import Params

FORMAT_VERSION = 1
FOLDER = "checkpoints"


class Checkpoint(NamedTuple):
    step: int
    config: TrainConfig
    params: Params
    optimizer: Any  # Nested dictionaries of arrays.
    progress: dict[str, Any]  # The trainer's counters.


class DamagedCheckpointError(TabLoopError):
    """A checkpoint cannot be read, or does not hold what was written."""


def saved_steps(workdir: Path) -> list[Path]:
    """The folders of a workdir's checkpoints, the newest first."""
    folders = [path for path in (workdir / FOLDER).glob("*") if path.name.isdecimal()]
    return sorted(folders, key=lambda path: -int(path.name))


def read(folder: Path) -> Checkpoint:
    """Reads one step's folder."""
    try:
        record = json.loads((folder / "record" / "metadata").read_text(encoding="utf-8"))
        check_version(folder, record["format_version"], FORMAT_VERSION)
        expected = record.pop("checksum")
        with ocp.StandardCheckpointer() as checkpointer:
            arrays = checkpointer.restore(folder.resolve() / "arrays")
    except TabLoopError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many types, plain Exception included.
        cause = str(error).partition("\n")[0][:200]
        raise DamagedCheckpointError(f"{folder} cannot be read ({cause})") from error
    if _checksum(record, arrays) != expected:
        raise DamagedCheckpointError(f"{folder} fails its checksum")
    config = from_dict(TrainConfig, record["config"])
    return Checkpoint(record["step"], config, **arrays, progress=record["progress"])


def read_latest(workdir: Path) -> Checkpoint:
    """The newest checkpoint that is whole."""
    for folder in saved_steps(workdir):
        try:
            return read(folder)
        except DamagedCheckpointError as error:
            logging.warning("%s; trying the checkpoint before it", error)
    raise TabLoopError(f"{workdir} has no usable checkpoint")


def load(path: Path) -> Checkpoint:
    """Reads one step's folder, or the newest checkpoint of a workdir."""
    return read(path) if (path / "record").is_dir() else read_latest(path)


class Saver:
    """Writes checkpoints in the background, and prunes all but the newest few."""

    def __init__(self, workdir: Path, resumed_step: int, keep: int) -> None:
        # Steps after the resumed one were damaged. They are set aside, never deleted.
        for folder in saved_steps(workdir):
            if int(folder.name) > resumed_step:
                aside = workdir / "damaged"
                aside.mkdir(exist_ok=True)
                folder.rename(aside / f"{folder.name}-{len(list(aside.iterdir()))}")
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(workdir.resolve() / FOLDER, options=options)

    def save(self, checkpoint: Checkpoint) -> None:
        # A real copy: the next step overwrites the device's buffers while the save runs.
        arrays = {"params": checkpoint.params, "optimizer": checkpoint.optimizer}
        arrays = jax.tree.map(np.array, arrays)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(arrays)):
            raise TabLoopError(
                f"the weights overflowed at step {checkpoint.step}, and were not saved"
            )
        record = {
            "format_version": FORMAT_VERSION,
            "step": checkpoint.step,
            "config": dataclasses.asdict(checkpoint.config),
            "progress": checkpoint.progress,
        }
        record["checksum"] = _checksum(record, arrays)
        items = {"arrays": ocp.args.StandardSave(arrays), "record": ocp.args.JsonSave(record)}
        self._manager.save(checkpoint.step, args=ocp.args.Composite(**items), force=True)

    def close(self) -> None:
        """Waits for the last save."""
        self._manager.close()


def _checksum(record: dict[str, Any], arrays: Any) -> int:
    total = zlib.crc32(json.dumps(record, sort_keys=True).encode())
    for leaf in jax.tree.leaves(arrays):
        total = zlib.crc32(np.asarray(leaf).tobytes(), total)
    return total

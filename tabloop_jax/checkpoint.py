"""Training checkpoints: Orbax arrays, with a versioned record that describes them.

This is the only module that imports Orbax. Arrays are saved from host memory, so a checkpoint does
not depend on the devices that wrote it. One process writes it: on a disk under another name at
first, and in a bucket with its record last.
"""

import contextlib
import dataclasses
import json
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from absl import logging

from tabloop_jax import files
from tabloop_jax.config import TrainConfig, from_dict
from tabloop_jax.errors import TabLoopError, check_version
from tabloop_jax.model import Params

FORMAT_VERSION = 1
FOLDER = "checkpoints"
_RECORD = "record/metadata"
_PARTIAL = ".orbax-checkpoint-tmp"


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
    if files.in_bucket(workdir):
        folders = [folder for folder in folders if (folder / _RECORD).exists()]
    return sorted(folders, key=lambda path: -int(path.name))


def read(folder: Path) -> Checkpoint:
    """Reads one step's folder. A download that fails is an error, and never counts as damage."""
    with files.on_disk(folder) as local:
        return _read(local, folder)


def _read(folder: Path, name: Path) -> Checkpoint:
    try:
        record = json.loads((folder / _RECORD).read_text(encoding="utf-8"))
        check_version(name, record["format_version"], FORMAT_VERSION)
        expected = record.pop("checksum")
        with _checkpointer() as checkpointer:
            arrays = checkpointer.restore(folder.resolve() / "arrays")
    except TabLoopError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many types, plain Exception included.
        raise DamagedCheckpointError(f"{name} cannot be read ({_cause(error)})") from error
    if _checksum(record, arrays) != expected:
        raise DamagedCheckpointError(f"{name} fails its checksum")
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


def write(workdir: Path, saved: Checkpoint) -> None:
    """Adds a checkpoint of host arrays to a workdir, whole or not at all."""
    folder = workdir / FOLDER / str(saved.step)
    arrays = {"params": saved.params, "optimizer": saved.optimizer}
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(arrays)):
        raise TabLoopError(f"the weights overflowed at step {saved.step}, and were not saved")
    record = {
        "format_version": FORMAT_VERSION,
        "step": saved.step,
        "config": dataclasses.asdict(saved.config),
        "progress": saved.progress,
    }
    record["checksum"] = _checksum(record, arrays)
    try:
        _write(folder, arrays, json.dumps(record))
    except Exception as error:
        raise TabLoopError(
            f"cannot write {folder} ({_cause(error)}). The earlier checkpoints are intact: make "
            "room or restore access, and run the same command"
        ) from error


def _write(folder: Path, arrays: Any, record: str) -> None:
    beside = None if files.in_bucket(folder) else folder.parent.resolve()
    if beside:
        beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(_PARTIAL, dir=beside, ignore_cleanup_errors=True) as scratch:
        staged = Path(scratch, folder.name)
        with _checkpointer() as checkpointer:
            checkpointer.save(staged / "arrays", arrays)
        if beside:
            files.write_text(staged / _RECORD, record)
            staged.rename(folder)
        else:
            files.upload(staged, folder)
            files.write_text(folder / _RECORD, record)


def prune(workdir: Path, config: TrainConfig) -> None:
    """Removes all but the newest few checkpoints and the milestones."""
    for folder in saved_steps(workdir)[config.keep_checkpoints :]:
        if not config.is_milestone(int(folder.name)):
            files.remove_folder(folder)


def clear_after(workdir: Path, resumed_step: int) -> None:
    """Removes unfinished saves. Later steps were damaged, and are set aside, never deleted."""
    whole, aside = saved_steps(workdir), workdir / "damaged"
    for folder in list((workdir / FOLDER).glob("*")):
        if folder not in whole:
            if folder.name.isdecimal() or folder.name.endswith(_PARTIAL):
                files.remove_folder(folder)
        elif int(folder.name) > resumed_step:
            files.move_folder(folder, aside / f"{folder.name}-{len(list(aside.glob('*')))}")


def _checkpointer() -> contextlib.closing[ocp.Checkpointer]:
    """One that never waits for the job's other processes."""
    here = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return contextlib.closing(ocp.Checkpointer(handler, multiprocessing_options=alone))


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(" [source locations")[0][:800]


def _checksum(record: dict[str, Any], arrays: Any) -> int:
    total = zlib.crc32(json.dumps(record, sort_keys=True).encode())
    for leaf in jax.tree.leaves(arrays):
        total = zlib.crc32(np.asarray(leaf).tobytes(), total)
    return total

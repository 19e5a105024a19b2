"""Writes a run's metrics to `metrics.jsonl` and to TensorBoard."""

import contextlib
import json
import math
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from tabloop_jax import files

FILE = "metrics.jsonl"


def read_metrics(workdir: Path) -> list[dict[str, Any]]:
    """Every whole line. A killed run may have left part of a last one."""
    path = workdir / FILE
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


class MetricsLog:
    """Drops what was logged after the step that a run resumes from, so each step appears once.

    A bucket's files cannot be appended to, so they are kept on disk and uploaded by `sync`.
    """

    def __init__(self, workdir: Path, resumed_step: int) -> None:
        self._workdir, self._folder, self._open = workdir, workdir, contextlib.ExitStack()
        if files.in_bucket(workdir):
            self._folder = Path(self._open.enter_context(tempfile.TemporaryDirectory()))
        kept = [line for line in read_metrics(workdir) if line["step"] <= resumed_step]
        files.write_text(self._folder / FILE, "".join(json.dumps(line) + "\n" for line in kept))
        self._file = self._open.enter_context(
            (self._folder / FILE).open("a", encoding="utf-8", buffering=1)
        )
        # Not SummaryWriter: on a full disk its thread dies, and the next write waits for ever.
        (self._folder / "tensorboard").mkdir(exist_ok=True)
        self._board = EventsWriter(str(self._folder / "tensorboard" / "events"), f".{os.getpid()}")
        self._open.callback(self._board.close)
        self._event(resumed_step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: dict[str, Any]) -> None:
        """Values are numbers, or dictionaries of numbers. JSON has no NaN, so that becomes null."""
        line: dict[str, Any] = {"step": step}
        for name, value in values.items():
            if isinstance(value, dict):
                line[name] = {k: self._scalar(step, f"{name}/{k}", v) for k, v in value.items()}
            else:
                line[name] = self._scalar(step, name, value)
        self._board.flush()
        self._file.write(json.dumps(line) + "\n")

    def _scalar(self, step: int, tag: str, value: float) -> float | None:
        self._event(step, summary=scalar(tag, float(value)))
        return value if math.isfinite(value) else None

    def _event(self, step: int, **contents: Any) -> None:
        self._board.write_event(Event(wall_time=time.time(), step=step, **contents))

    def sync(self) -> None:
        """Makes the log durable. A checkpoint must never get ahead of it."""
        os.fsync(self._file.fileno())
        if files.in_bucket(self._workdir):
            files.upload(self._folder, self._workdir)

    def close(self) -> None:
        self._open.close()

"""Writes a run's metrics to `metrics.jsonl` and to TensorBoard."""

import json
import math
import os
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from tabloop_jax.files import write_text

FILE = "metrics.jsonl"


def read_metrics(workdir: Path) -> list[dict[str, Any]]:
    """Every whole line. A killed run may have left part of a last one."""
    path = workdir / FILE
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


class MetricsLog:
    """Drops what was logged after the step that a run resumes from, so each step appears once."""

    def __init__(self, workdir: Path, resumed_step: int) -> None:
        kept = [line for line in read_metrics(workdir) if line["step"] <= resumed_step]
        write_text(workdir / FILE, "".join(json.dumps(line) + "\n" for line in kept))
        self._file = (workdir / FILE).open("a", encoding="utf-8", buffering=1)
        self._board = SummaryWriter(str(workdir / "tensorboard"), purge_step=resumed_step + 1)

    def write(self, step: int, values: dict[str, Any]) -> None:
        """Values are numbers, or dictionaries of numbers. JSON has no NaN, so that becomes null."""
        line: dict[str, Any] = {"step": step}
        for name, value in values.items():
            if isinstance(value, dict):
                line[name] = {k: self._scalar(step, f"{name}/{k}", v) for k, v in value.items()}
            else:
                line[name] = self._scalar(step, name, value)
        self._file.write(json.dumps(line) + "\n")

    def _scalar(self, step: int, tag: str, value: float) -> float | None:
        self._board.add_scalar(tag, float(value), step)
        return value if math.isfinite(value) else None

    def sync(self) -> None:
        """Puts the log on disk. A checkpoint must never get ahead of it."""
        os.fsync(self._file.fileno())
        self._board.flush()

    def close(self) -> None:
        self._file.close()
        self._board.close()

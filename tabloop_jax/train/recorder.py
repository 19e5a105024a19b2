"""What the leader writes during a run: metrics, and checkpoints in the background."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tabloop_jax import checkpoint
from tabloop_jax.config import TrainConfig
from tabloop_jax.train.metrics import MetricsLog


class Recorder:
    """`check_claim` raises if another run has taken the workdir."""

    def __init__(
        self, workdir: Path, config: TrainConfig, start: int, check_claim: Callable[[], None]
    ) -> None:
        checkpoint.clear_after(workdir, start)
        self._workdir, self._config, self._check_claim = workdir, config, check_claim
        self._log, self._thread = MetricsLog(workdir, start), ThreadPoolExecutor(1)
        self._saving: Future = self._thread.submit(lambda: None)
        self._saved_at = time.monotonic()

    def log(self, step: int, values: dict[str, Any]) -> None:
        self._log.write(step, values)

    def is_due(self, step: int) -> bool:
        """Whether the step or the clock calls for a checkpoint. Raises if the last one failed."""
        config, is_idle = self._config, self._saving.done()
        if is_idle:
            self._saving.result()
        is_late = is_idle and time.monotonic() - self._saved_at >= 60 * config.checkpoint_minutes
        return is_late or step % config.checkpoint_every == 0 or config.is_milestone(step)

    def save(self, saved: checkpoint.Checkpoint) -> None:
        """Returns once the arrays are copied: the next step overwrites the device's buffers."""
        self._saving.result()
        params, optimizer = jax.tree.map(np.array, jax.device_get((saved.params, saved.optimizer)))
        copy = saved._replace(params=params, optimizer=optimizer)
        self._saving, self._saved_at = self._thread.submit(self._write, copy), time.monotonic()

    def _write(self, saved: checkpoint.Checkpoint) -> None:
        self._check_claim()
        self._log.sync()
        checkpoint.write(self._workdir, saved)
        checkpoint.prune(self._workdir, self._config)

    def close(self) -> None:
        """Waits for the last save."""
        try:
            self._saving.result()
            self._check_claim()
            self._log.sync()
        finally:
            self._thread.shutdown()
            self._log.close()

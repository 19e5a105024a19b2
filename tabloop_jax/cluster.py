"""The processes of one job: joining them, and agreeing among them.

One process, the leader, reads and writes the workdir. Every process must make the same calls here,
in the same order. With a single process they cost nothing and contact nothing.
"""

import atexit
import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from tabloop_jax.errors import TabLoopError

_REMEDIES = {
    "tpu": 'Install ".[tpu]", and end any other process that holds the chips',
    "gpu": 'Install ".[cuda]", and check the driver and CUDA_VISIBLE_DEVICES',
    "cpu": "Set JAX_PLATFORMS=cpu",
}


@contextlib.contextmanager
def joined(
    coordinator: str | None = None, processes: int | None = None, process: int | None = None
) -> Iterator[None]:
    """Starts JAX's distributed runtime: with all three values, or else by detecting the cluster."""
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    is_local = coordinator and coordinator.startswith(("127.", "localhost:", "[::1]:"))
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator if is_local else None,
        )
    except ValueError as error:
        raise TabLoopError(
            f"cannot join a cluster: {error} Outside SLURM, Open MPI and Cloud TPU, give "
            "--coordinator, --num_processes and --process_id"
        ) from error
    try:
        yield
    except BaseException:
        # At exit JAX waits minutes for the other processes, which are waiting for this one.
        atexit.register(os._exit, 1)
        atexit.register(sys.stdout.flush)
        raise


def require_devices(platform: str | None, count: int | None) -> None:
    """Stops a job that would run, in silence, on less than was asked for."""
    found = jax.default_backend()
    if platform and found != platform:
        raise TabLoopError(f"asked for {platform}, but JAX runs on {found}. {_REMEDIES[platform]}")
    if count and jax.device_count() != count:
        raise TabLoopError(
            f"asked for {count} devices, but found {jax.device_count()} in {jax.process_count()} "
            "process(es). Several hosts need --distributed; under SLURM, run one task for each GPU"
        )


def is_leader() -> bool:
    return jax.process_index() == 0


def anyone(*flags: bool) -> list[bool]:
    """For each flag, whether any process has set it."""
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


def from_leader[T](work: Callable[[], T]) -> T:
    """The leader alone does `work`. The others wait for it, and get its result."""
    if jax.process_count() == 1:
        return work()
    data = pickle.dumps(work()) if is_leader() else b""
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    words = np.frombuffer(data.ljust(size + -size % 4, b"\0"), np.uint32)
    return pickle.loads(multihost_utils.broadcast_one_to_all(words).tobytes())

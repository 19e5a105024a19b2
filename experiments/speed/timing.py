"""Times one side of a comparison in a process of its own, so that nothing is warm or shared."""

import itertools
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

_WARM_SECONDS = 4  # Warm calls repeat for this long.
_LONG_SECONDS = 60  # A first call that takes longer is not repeated: compiling is little of it.


class Timing(NamedTuple):
    first: float  # Seconds, with an empty compile cache.
    warm: float
    peak_gb: float  # Of the accelerator if one was used, and of the whole process otherwise.


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def first_and_warm(work: Callable[[], Any]) -> Timing:
    """The warm time is a median."""
    first, warm = seconds(work), list[float]()
    while first < _LONG_SECONDS and sum(warm) < _WARM_SECONDS:
        warm.append(seconds(work))
    return Timing(first, statistics.median(warm or [first]), peak_gb())


def between_steps(fit: Callable[[], Any], owner: Any, step: str) -> Timing:
    """The time from one call of `owner.step` to the next during `fit`, and that to the second."""
    times, original = [time.perf_counter()], getattr(owner, step)

    def timed(*inputs: Any, **options: Any) -> Any:
        times.append(time.perf_counter())
        return original(*inputs, **options)

    with mock.patch.object(owner, step, timed):
        fit()
    warm = statistics.median(b - a for a, b in itertools.pairwise(times[2:]))
    return Timing(times[2] - times[0], warm, peak_gb())


def peak_gb() -> float:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    jax = sys.modules.get("jax")
    if jax and not torch and (stats := jax.local_devices()[0].memory_stats()):
        return stats["peak_bytes_in_use"] / 1e9
    return resident_gb(resource.RUSAGE_SELF)


def resident_gb(who: int) -> float:
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def isolated(function: Callable, *inputs: Any) -> Any:
    """The result of a call in a new process, whose compile caches start empty."""
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (cache,)) as pool,
    ):
        return pool.submit(function, *inputs).result()


def _start(cache: str) -> None:
    warnings.simplefilter("ignore")
    os.environ.update(JAX_COMPILATION_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_compilation_cache_dir", cache)

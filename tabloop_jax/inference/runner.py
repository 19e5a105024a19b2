"""Runs the programs with one model's weights, from one thread or from several."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tabloop_jax.inference.sizes import Budget
from tabloop_jax.model import TabLoop
from tabloop_jax.tables import LABEL_DTYPES
from tabloop_jax.weights import Weights

_worker = threading.local()


@dataclass(frozen=True)
class Runner:
    model: TabLoop
    weights: Weights
    few_shapes: bool = False  # Pad generously, because tables of many sizes are to come.
    is_cached: bool = False  # Only then are queries most of the work.

    @functools.cached_property
    def budget(self) -> Budget:
        budget = Budget.for_model(self.model.config, self.few_shapes)
        return replace(budget, short_queries=self.is_cached)

    @property
    def blocks(self) -> int:
        return self.model.config.icl_blocks

    @property
    def label_dtype(self) -> type:
        return LABEL_DTYPES[self.model.config.task]

    def context_steps(self, loops: int) -> int:
        """The blocks that the context runs through. Under feedback it needs only the first pass."""
        return self.blocks * (1 if self.model.config.feeds_back else loops)

    def __call__(self, program: Callable, *inputs: Any, step: int | None = None) -> Any:
        """Runs a program. One for the in-context stage gets the block of this `step`."""
        if hasattr(_worker, "abandoned") and _worker.abandoned.is_set():
            raise CancelledError
        rest, blocks = self.weights.on_device
        return program(self.model, rest if step is None else blocks[step % self.blocks], *inputs)

    def hold(self, x: jax.Array) -> Any:
        """The array in the library that can cut it most cheaply."""
        return np.asarray(x) if self.budget.on_host else x

    def join(self, parts: Sequence[Any], axis: int) -> Any:
        return (np if self.budget.on_host else jnp).concatenate(parts, axis)


def in_threads[Result](
    job: Callable[[Any], Result], items: Sequence[Any], count: int
) -> Iterator[Result]:
    """`map`, in order. After an error or Ctrl-C, each thread stops at its next program."""
    # glibc returns freed memory to the system, to be faulted in again by the next program, until it
    # has seen a block this large freed. This one is never touched, so it costs nothing.
    np.empty(31 * 2**20, np.uint8)
    if count == 1:
        yield from map(job, items)
        return
    abandoned = threading.Event()
    start = (_worker, "abandoned", abandoned)
    with ThreadPoolExecutor(count, initializer=setattr, initargs=start) as pool:
        try:
            yield from pool.map(job, items)
        finally:
            abandoned.set()

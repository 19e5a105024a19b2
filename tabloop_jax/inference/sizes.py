"""Padded shapes, chunk sizes and limits: everything that bounds compilations and memory."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import psutil

from tabloop_jax.errors import TabLoopError

MAX_ROWS = 200_000
MAX_COLUMNS = 5_000
MAX_CELLS = 300_000_000


@dataclass(frozen=True)
class Budget:
    """Sizes in array elements. They change speed and memory, and results only by rounding."""

    chunk: int  # One activation of a program.
    held: int  # Cells kept from one pass for the next, or the states of queries in flight.
    query_chunks: tuple[int, int, int]  # For a few rows, for a small table, and for a large one.

    @classmethod
    def for_platform(cls) -> "Budget":
        if jax.default_backend() == "cpu":
            return cls(chunk=2**21, held=2**26, query_chunks=(4, 64, 512))
        return cls(chunk=2**27, held=2**28, query_chunks=(8, 512, 8192))

    def row_chunk(self, rows: int, elements_per_row: int) -> int:
        few, small, large = self.query_chunks
        wanted = few if rows <= few else small if rows <= 4 * large else large
        return min(wanted, max(few, floor_power_of_two(self.chunk // elements_per_row)))


def floor_power_of_two(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def _round_up(size: int, least_step: int) -> int:
    """Four sizes to each doubling, so that padding stays under a quarter."""
    step = max(least_step, floor_power_of_two(size) // 4)
    return step * math.ceil(size / step)


def padded_rows(rows: int) -> int:
    return _round_up(rows, 128)


def padded_columns(columns: int) -> int:
    return _round_up(columns, 4)


def check_limits(rows: int, columns: int) -> None:
    for size, limit, what, remedy in (
        (rows, MAX_ROWS, "rows", "a sample of the rows"),
        (columns, MAX_COLUMNS, "columns", "fewer columns"),
        (rows * columns, MAX_CELLS, "cells", "fewer rows or columns"),
    ):
        if size > limit:
            raise TabLoopError(
                f"the table has {size:,} {what}, over the limit of {limit:,}: fit on {remedy}"
            )


def free_memory() -> int:
    """Bytes free on the device that predicts."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return psutil.virtual_memory().available


def check_cache_fits(elements: int, dtype: str) -> None:
    needed = elements * jnp.dtype(dtype).itemsize
    if needed > (allowed := 0.7 * free_memory()):
        raise TabLoopError(
            f"kv_cache needs {needed / 1e9:.1f} GB, and {allowed / 1e9:.1f} GB can be spared: "
            "lower n_estimators, n_loops or the number of training rows, or set kv_cache=False"
        )

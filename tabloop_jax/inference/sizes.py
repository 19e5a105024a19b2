"""Padded shapes, chunk sizes and limits: everything that bounds compilations and memory."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import psutil

from tabloop_jax.config import ModelConfig
from tabloop_jax.errors import TabLoopError

MAX_ROWS = 200_000
MAX_COLUMNS = 5_000
MAX_CELLS = 300_000_000


@dataclass(frozen=True)
class Budget:
    """How the work is cut up. It changes speed and memory, and results only by rounding."""

    chunk: int  # The elements in one activation of a program.
    held: int  # Those in the cells kept from one pass for the next, or in the queries in flight.
    row_chunks: tuple[int, int, int]  # The encoders' for a few rows, a small table, a large one.
    row_step: int  # Rows are padded to a multiple of this,
    column_step: int  # and columns of this,
    sizes_per_doubling: int  # but to no more sizes than these.
    on_host: bool  # Whether the device's memory is the host's, so NumPy can cut and join for free.
    # Whether a few queries get programs of their own. They are quicker, and round differently.
    short_queries: bool = False

    @classmethod
    @functools.cache
    def for_model(cls, config: ModelConfig, few_shapes: bool = False) -> "Budget":
        """Padding is generous where compiling costs more than computing, and tight elsewhere."""
        if jax.default_backend() != "cpu":
            return cls(2**27, 2**29, (8, 512, 8192), 128, 4, 4, on_host=False)
        if config.icl_width < 256:
            return cls(2**19, 2**27, (1, 64, 512), 128, 4, 8, on_host=True)
        if few_shapes:
            return cls(2**19, 2**27, (1, 64, 512), 32, 1, 4, on_host=True)
        return cls(2**19, 2**27, (1, 64, 512), 8, 1, 32, on_host=True)

    def padded_rows(self, rows: int) -> int:
        return self._round_up(rows, self.row_step)

    def padded_columns(self, columns: int) -> int:
        return self._round_up(columns, self.column_step)

    def encoder_chunk(self, rows: int, elements_per_row: int) -> int:
        few, small, large = self.row_chunks
        wanted = (
            few if self.short_queries and rows <= few else small if rows <= 4 * large else large
        )
        return min(wanted, max(few, floor_power_of_two(self.chunk // elements_per_row)))

    def context_chunks(self, rows: int, elements_per_row: int) -> list[int]:
        """Equal chunks that hold the context with little to spare."""
        count = math.ceil(rows / self._longest_chunk(elements_per_row))
        return [self.padded_rows(math.ceil(rows / count))] * count

    def query_chunks(self, rows: int, elements_per_row: int, context_chunk: int) -> list[int]:
        """Chunks of the context's size where that wastes little, as its program is compiled."""
        if self.short_queries and rows <= self.row_chunks[0]:
            return [self.row_chunks[0]]
        longest = self._longest_chunk(elements_per_row)
        size = longest if rows > 8 * longest else context_chunk
        whole, rest = divmod(rows, size)
        is_close = size - rest <= max(2 * self.row_step, rows // self.sizes_per_doubling)
        return [size] * whole + [size if is_close else self.padded_rows(rest)] * (rest > 0)

    def _longest_chunk(self, elements_per_row: int) -> int:
        return max(self.row_step, floor_power_of_two(self.chunk // elements_per_row))

    def _round_up(self, size: int, least_step: int) -> int:
        step = max(least_step, floor_power_of_two(size) // self.sizes_per_doubling)
        return step * math.ceil(size / step)


def floor_power_of_two(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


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

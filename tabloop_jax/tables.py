"""The padded table that the prior makes and the model reads, and the axis legend.

Axes in shape annotations:

    B  tables      T  rows       M  columns     C  classes, or quantiles
    D  width       H  heads      E  head size   Q, K  query and key tokens

A table's leading `n_context` rows carry labels, the rows from there up to `n_rows` are queries,
and its leading `n_columns` columns are live. The rest is padding, whose contents never matter.
Labels are integer classes, or floating-point targets: their dtype tells the task.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real

from tabloop_jax.config import CLASSIFICATION, QUANTILES, REGRESSION

LABEL_DTYPES = {CLASSIFICATION: np.int32, REGRESSION: np.float32}
LEVELS = np.arange(1, QUANTILES + 1) / (QUANTILES + 1)

Rows = Int[np.ndarray, " n"]  # Row numbers, or a class for each row.


class Tables(NamedTuple):
    """A batch of tables. The three sizes are traced, so changing them compiles nothing."""

    x: Float[Array, "B T M"]
    y: Real[Array, "B T"]
    n_rows: Int[Array, " B"]
    n_context: Int[Array, " B"]
    n_columns: Int[Array, " B"]

    @property
    def is_context(self) -> Bool[Array, "B T"]:
        return leading(self.n_context, self.y.shape[1])

    @property
    def is_query(self) -> Bool[Array, "B T"]:
        return leading(self.n_rows, self.y.shape[1]) & ~self.is_context


class HostTable(NamedTuple):
    """One table in host memory, without padding."""

    x: Float[np.ndarray, "T M"]
    y: Real[np.ndarray, " T"]
    n_context: int


def task_of(labels: Real[Array | np.ndarray, "..."]) -> str:
    return REGRESSION if jnp.issubdtype(labels.dtype, jnp.floating) else CLASSIFICATION


def no_label(labels: Real[Array | np.ndarray, "..."]) -> float:
    """What stands among these labels for a row that has none."""
    return np.nan if task_of(labels) == REGRESSION else -1


def has_label(labels: Any) -> Any:
    return labels == labels if task_of(labels) == REGRESSION else labels >= 0


def leading(count: Int[Array, "*batch"], length: int) -> Bool[Array, "*batch length"]:
    """Marks the first `count` of `length` positions."""
    return jnp.arange(length) < jnp.asarray(count)[..., None]


def bucket(size: int, buckets: Sequence[int]) -> int:
    """The smallest of `buckets` that holds `size`."""
    return min(padded for padded in buckets if padded >= size)


def largest_divisor(n: int, most: int) -> int:
    """The largest divisor of `n` up to `most`, or 1."""
    return max(size for size in range(1, max(1, min(n, most)) + 1) if n % size == 0)


def spans(total: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, total, size)]


def abstract_tables(count: int, rows: int, columns: int, task: str = CLASSIFICATION) -> Tables:
    """The shapes and dtypes of a batch, for compiling without data."""
    x = jax.ShapeDtypeStruct((count, rows, columns), np.float32)
    y = jax.ShapeDtypeStruct((count, rows), LABEL_DTYPES[task])
    size = jax.ShapeDtypeStruct((count,), np.int32)
    return Tables._make([x, y, size, size, size])


def stack(tables: Sequence[HostTable], rows: int, columns: int) -> Tables:
    """Pads tables to one shape. The arrays stay on the host until a jitted call takes them."""
    x = np.zeros((len(tables), rows, columns), np.float32)
    y: np.ndarray = np.zeros((len(tables), rows), LABEL_DTYPES[task_of(tables[0].y)])
    for i, table in enumerate(tables):
        x[i, : len(table.x), : table.x.shape[1]] = table.x
        y[i, : len(table.y)] = table.y
    sizes = np.array([(len(t.x), t.n_context, t.x.shape[1]) for t in tables], np.int32)
    return Tables._make([x, y, *sizes.T])


def unstack(tables: Tables) -> list[HostTable]:
    """Copies a batch to the host and strips its padding."""
    return [
        HostTable(x[:rows, :columns], y[:rows], int(context))
        for x, y, rows, context, columns in zip(*map(np.asarray, tables), strict=True)
    ]

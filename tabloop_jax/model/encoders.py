"""TabICLv2's column and row encoders, which turn a table into X0: one vector for each row."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Real

from tabloop_jax.config import MAX_CLASSES, REGRESSION, ComputeConfig, ModelConfig
from tabloop_jax.model.block import Block, KeysValues
from tabloop_jax.model.layers import LayerNorm, Linear, apply
from tabloop_jax.tables import (
    LABEL_DTYPES,
    Tables,
    has_label,
    largest_divisor,
    leading,
    no_label,
    task_of,
)

GROUP_OFFSETS = (1, 2, 4)
_PART_CELLS = (2**16, 2**18)  # A recomputed part has `remat_cells` cells, within these bounds.

Indices = Int[Array, "M ..."] | Int[np.ndarray, "M ..."]


def group_columns(groups: Indices, n_columns: Array | int) -> Indices:
    """Group j reads the live columns j + 1, j + 2 and j + 4, cyclically. The result is [M, 3]."""
    return (groups[:, None] + np.array(GROUP_OFFSETS)) % n_columns


def _map_parts(function: Callable[[Array], Array], x: Array, axis: int, parts: int) -> Array:
    """Maps about this many parts of an axis, which becomes axis 1. Backprop recomputes each."""
    length = x.shape[axis]
    size = max(1, length // parts)
    size = even if 2 * (even := largest_divisor(length, size)) > size else size
    x = jnp.pad(x, [(0, -length % size * (i == axis)) for i in range(x.ndim)])
    x = jnp.moveaxis(x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :]), axis, 0)
    y = jnp.moveaxis(jax.lax.map(jax.checkpoint(function, prevent_cse=False), x), 0, 1)
    return y.reshape(len(y), -1, *y.shape[3:])[:, :length]


class LabelEmbedding(nn.Module):
    """A linear map of the one-hot class or of the target, and zero for a row that has no label."""

    width: int

    @nn.compact
    def __call__(self, labels: Real[Array, "B T"]) -> Float[Array, "B T D"]:
        if task_of(labels) == REGRESSION:
            value = jnp.nan_to_num(labels)[..., None]
        else:
            value = jax.nn.one_hot(labels, MAX_CLASSES)
        return jnp.where(has_label(labels)[..., None], Linear(self.width, name="linear")(value), 0)


class Encoder(nn.Module):
    """Calling it encodes whole tables. Its three stages can also be applied to parts of one."""

    config: ModelConfig
    compute: ComputeConfig
    max_context: int | None = None

    def __call__(self, tables: Tables) -> Float[Array, "B T D"]:
        _, rows, columns = tables.x.shape
        x = jnp.where(leading(tables.n_rows, rows)[..., None], tables.x, 0)
        read = jax.vmap(lambda x, n: x.T[group_columns(jnp.arange(columns), n)].swapaxes(1, 2))
        y = tables.y.astype(LABEL_DTYPES[self.config.task])
        labels = jnp.where(tables.is_context, y, no_label(y))
        groups, compute = read(x, tables.n_columns), self.compute
        if rows > compute.remat_rows or tables.x.size > compute.remat_cells:
            return self.add_labels(self._encode_in_parts(groups, labels, tables), labels)
        cells, _ = self.encode_columns(groups, labels, tables.n_context)
        return self.add_labels(self.encode_rows(cells, tables.n_columns), labels)

    @nn.nowrap
    def _encode_in_parts(
        self, groups: Float[Array, "B M T 3"], labels: Real[Array, "B T"], tables: Tables
    ) -> Float[Array, "B T D"]:
        """A few columns at a time, then a few rows. Backprop keeps the cells between them alone."""
        stage = functools.partial(apply, self.clone(), self.variables["params"])
        cells = np.clip(self.compute.remat_cells, *_PART_CELLS)
        parts = max(2, math.ceil(tables.x.size / cells))

        def columns(part: Array) -> Array:
            return stage(part, labels, tables.n_context, method="encode_columns")[0]

        def rows(part: Array) -> Array:
            return stage(part, tables.n_columns, method="encode_rows")

        return _map_parts(rows, _map_parts(columns, groups, 1, parts), 2, parts)

    @nn.nowrap
    def block(self, name: str, heads: int, dtype: str, **options: Any) -> Block:
        shared = (self.config.ffn_factor, dtype, self.compute.attention)
        return Block(heads, *shared, **options, name=name)

    @nn.compact
    def encode_columns(
        self,
        groups: Float[Array, "B M T 3"],
        labels: Real[Array, "B T"],
        context: Int[Array, " B"] | list[KeysValues],
    ) -> tuple[Float[Array, "B M T D"], list[KeysValues]]:
        """Within each column, inducing vectors summarise the context, and every cell reads them.

        `context` is the number of leading context rows, or the summaries that a call returned.
        """
        batch, columns, rows = groups.shape[:3]
        width, heads = self.config.cell_width, self.config.column_heads
        dtype = "float32" if self.compute.float32_columns else self.compute.dtype
        cells = Linear(width, name="cell_embedding")(groups)
        cells += LabelEmbedding(width, name="cell_labels")(labels)[:, None]
        cells = cells.astype(dtype).reshape(batch * columns, rows, width)

        def summarise(i: int, cells: Array, n_context: Array) -> Array:
            shape = (self.config.inducing_vectors, width)
            inducing = self.param(f"inducing_{i}", nn.initializers.normal(0.02), shape)
            options = {"qassmax": True, "max_keys": self.max_context}
            block = self.block(f"summarise_{i}", heads, dtype, **options)
            return block(inducing[None].astype(dtype), jnp.repeat(n_context, columns), cells)[0]

        summaries = []
        for i in range(self.config.column_blocks):
            summary = context[i] if isinstance(context, list) else summarise(i, cells, context)
            cells, used = self.block(f"distribute_{i}", heads, dtype)(cells, None, summary)
            summaries.append(used)
        return cells.reshape(batch, columns, rows, width), summaries

    @nn.compact
    def encode_rows(
        self, cells: Float[Array, "B M T cell"], n_columns: Int[Array, " B"]
    ) -> Float[Array, "B T D"]:
        """Within each row, CLS tokens and cells attend to each other. The CLS tokens are kept."""
        batch, columns, rows, width = cells.shape
        n_cls, heads, dtype = self.config.cls_tokens, self.config.row_heads, self.compute.dtype
        cls = self.param("cls", nn.initializers.normal(0.02), (n_cls, width))
        cls = jnp.broadcast_to(cls, (batch * rows, n_cls, width))
        cells = cells.swapaxes(1, 2).reshape(batch * rows, columns, width)
        tokens = jnp.concatenate([cls.astype(dtype), cells.astype(dtype)], axis=1)
        n_tokens = jnp.repeat(n_cls + n_columns, rows)
        for i in range(self.config.row_blocks):
            updated = n_cls if i == self.config.row_blocks - 1 else None
            block = self.block(f"row_{i}", heads, dtype, rotary=True, max_queries=updated)
            tokens, _ = block(tokens, n_tokens)
        return LayerNorm(jnp.float32, name="row_norm")(tokens).reshape(batch, rows, n_cls * width)

    @nn.compact
    def add_labels(
        self, rows: Float[Array, "B T D"], labels: Real[Array, "B T"]
    ) -> Float[Array, "B T D"]:
        return rows + LabelEmbedding(self.config.icl_width, name="row_labels")(labels)

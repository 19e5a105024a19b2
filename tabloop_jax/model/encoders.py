"""TabICLv2's column and row encoders, which turn a table into X0: one vector for each row."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tabloop_jax.config import MAX_CLASSES, ComputeConfig, ModelConfig
from tabloop_jax.model.block import Block
from tabloop_jax.model.layers import Linear, layer_norm
from tabloop_jax.tables import Tables, leading

GROUP_OFFSETS = (1, 2, 4)


def group_features(x: Float[Array, "T M"], n_columns: Int[Array, ""]) -> Float[Array, "M T 3"]:
    """Group j holds the live columns j + 1, j + 2 and j + 4, cyclically."""
    columns = jnp.arange(x.shape[1])
    return jnp.stack([x.T[(columns + offset) % n_columns] for offset in GROUP_OFFSETS], axis=-1)


class LabelEmbedding(nn.Module):
    """A linear map of the one-hot label for context rows, and zero for the others."""

    width: int

    @nn.compact
    def __call__(self, tables: Tables) -> Float[Array, "B T D"]:
        embedded = Linear(self.width, name="linear")(jax.nn.one_hot(tables.y, MAX_CLASSES))
        return jnp.where(tables.is_context[..., None], embedded, 0)


class Encoder(nn.Module):
    config: ModelConfig
    compute: ComputeConfig
    max_context: int | None = None

    @nn.compact
    def __call__(self, tables: Tables) -> Float[Array, "B T D"]:
        rows = self.encode_rows(self.encode_columns(tables), tables.n_columns)
        return rows + LabelEmbedding(self.config.icl_width, name="row_labels")(tables)

    @nn.nowrap
    def block(self, name: str, rows: int, heads: int, dtype: str, **options: Any) -> Block:
        cls: Any = nn.remat(Block) if rows > self.compute.remat_rows else Block
        shared = (self.config.ffn_factor, self.config.zero_init, dtype, self.compute.attention)
        return cls(heads, *shared, **options, name=name)

    @nn.nowrap
    def encode_columns(self, tables: Tables) -> Float[Array, "B M T D"]:
        """Within each column, inducing vectors summarise the context, and every cell reads them."""
        batch, rows, columns = tables.x.shape
        width, heads = self.config.cell_width, self.config.column_heads
        dtype = "float32" if self.compute.float32_columns else self.compute.dtype
        x = jnp.where(leading(tables.n_rows, rows)[..., None], tables.x, 0)
        groups = jax.vmap(group_features)(x, tables.n_columns)
        cells = Linear(width, name="cell_embedding")(groups)
        cells += LabelEmbedding(width, name="cell_labels")(tables)[:, None]
        cells = cells.astype(dtype).reshape(batch * columns, rows, width)
        n_context = jnp.repeat(tables.n_context, columns)
        for i in range(self.config.column_blocks):
            shape = (self.config.inducing_vectors, width)
            inducing = self.param(f"inducing_{i}", nn.initializers.normal(0.02), shape)
            summarise = self.block(
                f"summarise_{i}", rows, heads, dtype, qassmax=True, max_keys=self.max_context
            )
            summary = summarise(inducing[None].astype(dtype), n_context, cells)
            cells = self.block(f"distribute_{i}", rows, heads, dtype)(cells, None, summary)
        return cells.reshape(batch, columns, rows, width)

    @nn.nowrap
    def encode_rows(
        self, cells: Float[Array, "B M T cell"], n_columns: Int[Array, " B"]
    ) -> Float[Array, "B T D"]:
        """Within each row, CLS tokens and cells attend to each other. The CLS tokens are kept."""
        batch, columns, rows, width = cells.shape
        n_cls, dtype = self.config.cls_tokens, self.compute.dtype
        cls = self.param("cls", nn.initializers.normal(0.02), (n_cls, width))
        cls = jnp.broadcast_to(cls, (batch * rows, n_cls, width))
        cells = cells.swapaxes(1, 2).reshape(batch * rows, columns, width)
        tokens = jnp.concatenate([cls.astype(dtype), cells.astype(dtype)], axis=1)
        n_tokens = jnp.repeat(n_cls + n_columns, rows)
        for i in range(self.config.row_blocks):
            updated = n_cls if i == self.config.row_blocks - 1 else None
            block = self.block(
                f"row_{i}", rows, self.config.row_heads, dtype, rotary=True, max_queries=updated
            )
            tokens = block(tokens, n_tokens)
        return layer_norm("row_norm", jnp.float32)(tokens).reshape(batch, rows, n_cls * width)

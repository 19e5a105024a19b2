"""Counts the FLOPs of matrix products by formula, at a table's true size.

XLA's own count will not do: it includes padding, and counts the body of a scan once.
"""

from tabloop_jax.config import DepthConfig, ModelConfig
from tabloop_jax.model.block import QASSMAX_HIDDEN
from tabloop_jax.model.encoders import GROUP_OFFSETS
from tabloop_jax.prior import Shape


def block_flops(queries: int, keys: int, width: int, ffn_factor: int) -> int:
    """One block's forward pass: Q, output and FFN for queries, K and V for keys, and attention."""
    return ((4 + 4 * ffn_factor) * queries + 4 * keys) * width**2 + 4 * queries * keys * width


def encoder_flops(config: ModelConfig, shape: Shape) -> int:
    rows, context, columns = shape
    width, ffn, inducing = config.cell_width, config.ffn_factor, config.inducing_vectors
    column = block_flops(inducing, context, width, ffn) + block_flops(rows, inducing, width, ffn)
    tokens = config.cls_tokens + columns
    row = (config.row_blocks - 1) * block_flops(tokens, tokens, width, ffn)
    row += block_flops(config.cls_tokens, tokens, width, ffn)
    cells = 2 * len(GROUP_OFFSETS) * width * rows
    return columns * (cells + config.column_blocks * column) + rows * row


def loop_flops(config: ModelConfig, shape: Shape) -> int:
    """One forward pass through every in-context block."""
    width = config.icl_width
    application = block_flops(shape.rows, shape.context, width, config.ffn_factor)
    application += 4 * QASSMAX_HIDDEN * width * shape.rows
    if config.injection == "linear":
        application += 4 * width**2 * shape.rows
    return config.icl_blocks * application


def feedback_flops(config: ModelConfig, shape: Shape, passes: int) -> int:
    """Every pass of latent chain-of-thought. After the first, only queries and feedback run."""
    width, queries, total = config.icl_width, shape.rows - shape.context, loop_flops(config, shape)
    for size in range(2, passes + 1):
        tokens = size * queries
        own = block_flops(tokens, 0, width, config.ffn_factor) + 4 * tokens * width**2
        attention = 4 * tokens * width * (shape.context + size + QASSMAX_HIDDEN)
        total += config.icl_blocks * (own + attention) + 4 * queries * width**2
    return total


def decoder_flops(config: ModelConfig, shape: Shape) -> int:
    return 4 * config.icl_width * (config.icl_width + config.outputs) * shape.rows


def training_flops(config: ModelConfig, depth: DepthConfig, shape: Shape, k: int) -> int:
    """One table, forward and backward. A backward pass costs two forward ones."""
    loops = k + depth.extra_loops
    passes = loops + 2 * min(loops, depth.backprop_loops)
    shared = encoder_flops(config, shape) + decoder_flops(config, shape)
    if config.feeds_back:
        return 3 * (shared + feedback_flops(config, shape, k))
    return 3 * shared + passes * loop_flops(config, shape)

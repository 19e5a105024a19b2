"""The predictability filter: extremely randomised trees, grown level by level at a fixed shape."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tabloop_jax.config import MAX_CLASSES
from tabloop_jax.prior.draws import Draws
from tabloop_jax.prior.kernels import take
from tabloop_jax.prior.padded import Axis, Signal

TREES = 25
LEVELS = 6
CANDIDATES = 16  # Random features that each level may split on.


def best_splits(
    draws: Draws,
    x: Float[Array, "rows candidates"],
    y: Int[Array, " rows"],
    weight: Float[Array, " rows"],
    node: Int[Array, " rows"],
) -> Bool[Array, " rows"]:
    """Splits every node at the best of one random threshold a feature. Says which rows go right."""
    nodes, candidates = 2 ** (LEVELS - 1), x.shape[1]
    in_bag = jnp.where(weight > 0, node, nodes)  # Segment sums drop an index past the end.
    low, high = jax.ops.segment_min(x, in_bag, nodes), jax.ops.segment_max(x, in_bag, nodes)
    thresholds = draws.untagged("thresholds", nodes, candidates).linear(low, high)
    right = jnp.where(x > take(thresholds, node), weight[:, None], 0)

    # The counts are small integers, so their sums are exact in any order.
    segment, segments = in_bag * MAX_CLASSES + y, nodes * MAX_CLASSES
    total = jax.ops.segment_sum(weight, segment, segments).reshape(nodes, MAX_CLASSES, 1)
    on_right = jax.ops.segment_sum(right, segment, segments)
    on_right = on_right.reshape(nodes, MAX_CLASSES, candidates)
    sides = (jnp.unstack(side, axis=1) for side in (on_right, total - on_right))
    purity = sum(sum(count**2 for count in side) / sum(side) for side in sides)
    purity = jnp.nan_to_num(purity, nan=-1)  # An empty side is no split.
    best = jnp.argmax(purity, axis=1)
    threshold = jnp.where(purity.max(axis=1) > 0, thresholds[jnp.arange(nodes), best], jnp.inf)
    return x[jnp.arange(len(x)), best[node]] > threshold[node]


def tree_predictions(
    draws: Draws, x: Signal, y: Int[Array, " rows"], rows: Axis, features: Axis
) -> tuple[Float[Array, "rows C"], Bool[Array, " rows"]]:
    """One tree's class shares for every row, and which rows its bootstrap left out."""
    drawn = draws.pick("bootstrap", rows.size, rows.padded)
    weight = jax.ops.segment_sum(rows.live.astype(jnp.float32), drawn, rows.padded)

    def grow(level: Array, node: Array) -> Array:
        own = draws.fold(level)
        candidates = own.permutation("features", features.size, features.padded)[:CANDIDATES]
        return 2 * node + best_splits(own, take(x, candidates).T, y, weight, node)

    leaf = jax.lax.fori_loop(0, LEVELS, grow, jnp.zeros(rows.padded, jnp.int32))
    counts = jnp.zeros((2**LEVELS, MAX_CLASSES)).at[leaf, y].add(weight)
    shares = counts / jnp.maximum(counts.sum(axis=1, keepdims=True), 1)
    return take(shares, leaf), rows.live & (weight == 0)


def is_predictable(
    draws: Draws, x: Signal, y: Int[Array, " rows"], rows: Axis, features: Axis
) -> Bool[Array, ""]:
    """Whether out-of-bag predictions beat the label mean, by a one-sided test at 5%."""
    shares, left_out = jax.vmap(lambda i: tree_predictions(draws.fold(i), x, y, rows, features))(
        jnp.arange(TREES)
    )
    votes = jnp.maximum(left_out.sum(axis=0), 1)
    predicted = jnp.where(left_out[..., None], shares, 0).sum(axis=0).T / votes
    truth = jax.nn.one_hot(y, MAX_CLASSES, axis=0)
    gain = ((truth - rows.mean(truth)) ** 2 - (truth - predicted) ** 2).sum(axis=0)
    mean = rows.mean(gain)
    return (mean > 1.645 * jnp.sqrt(rows.mean((gain - mean) ** 2) / rows.size))[0]

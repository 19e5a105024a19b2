"""The predictability filter: extremely randomised trees, grown level by level at a fixed shape."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Real

from tabloop_jax.config import MAX_CLASSES, REGRESSION
from tabloop_jax.prior.draws import Draws
from tabloop_jax.prior.kernels import take
from tabloop_jax.prior.padded import Axis, Signal
from tabloop_jax.tables import task_of

TREES = 25
LEVELS = 6
CANDIDATES = 16  # Random features that each level may split on.


def label_sums(
    y: Real[Array, " rows"], weight: Float[Array, "rows n"], group: Int[Array, " rows"], groups: int
) -> tuple[Float[Array, "groups C n"], Float[Array, "groups n"]]:
    """Each group's weighted sum of one-hot classes or of targets, and its weight.

    Weights are small integers and targets are put on a grid, so the sums are exact in any order.
    """
    if task_of(y) == REGRESSION:
        sums = jax.ops.segment_sum(weight * jnp.round(32 * y[:, None]) / 32, group, groups)
        return sums[:, None], jax.ops.segment_sum(weight, group, groups)
    counts = jax.ops.segment_sum(weight, group * MAX_CLASSES + y, groups * MAX_CLASSES)
    counts = counts.reshape(groups, MAX_CLASSES, -1)
    return counts, sum(jnp.unstack(counts, axis=1), jnp.zeros(()))


def best_splits(
    draws: Draws,
    x: Float[Array, "rows candidates"],
    y: Real[Array, " rows"],
    weight: Float[Array, " rows"],
    node: Int[Array, " rows"],
) -> Bool[Array, " rows"]:
    """Splits every node at the best of one random threshold a feature. Says which rows go right."""
    nodes, candidates = 2 ** (LEVELS - 1), x.shape[1]
    in_bag = jnp.where(weight > 0, node, nodes)  # Segment sums drop an index past the end.
    low, high = jax.ops.segment_min(x, in_bag, nodes), jax.ops.segment_max(x, in_bag, nodes)
    thresholds = draws.untagged("thresholds", nodes, candidates).linear(low, high)
    right = jnp.where(x > take(thresholds, node), weight[:, None], 0)

    whole, on_right = (label_sums(y, w, in_bag, nodes) for w in (weight[:, None], right))
    sides = (on_right, jax.tree.map(jnp.subtract, whole, on_right))
    purity = sum(sum(part**2 for part in jnp.unstack(sums, axis=1)) / n for sums, n in sides)
    purity = jnp.nan_to_num(purity, nan=-1)  # An empty side is no split.
    best = jnp.argmax(purity, axis=1)
    threshold = jnp.where(purity.max(axis=1) > 0, thresholds[jnp.arange(nodes), best], jnp.inf)
    return x[jnp.arange(len(x)), best[node]] > threshold[node]


def tree_predictions(
    draws: Draws, x: Signal, y: Real[Array, " rows"], rows: Axis, features: Axis
) -> tuple[Float[Array, "rows C"], Bool[Array, " rows"]]:
    """One tree's class shares, or mean target, for every row, and the rows that it left out."""
    drawn = draws.pick("bootstrap", rows.size, rows.padded)
    weight = jax.ops.segment_sum(rows.live.astype(jnp.float32), drawn, rows.padded)

    def grow(level: Array, node: Array) -> Array:
        own = draws.fold(level)
        candidates = own.permutation("features", features.size, features.padded)[:CANDIDATES]
        return 2 * node + best_splits(own, take(x, candidates).T, y, weight, node)

    leaf = jax.lax.fori_loop(0, LEVELS, grow, jnp.zeros(rows.padded, jnp.int32))
    sums, size = label_sums(y, weight[:, None], leaf, 2**LEVELS)
    return take(sums[..., 0] / jnp.maximum(size, 1), leaf), rows.live & (weight == 0)


def is_predictable(
    draws: Draws, x: Signal, y: Real[Array, " rows"], rows: Axis, features: Axis
) -> Bool[Array, ""]:
    """Whether out-of-bag predictions beat the label mean, by a one-sided test at 5%."""
    shares, left_out = jax.vmap(lambda i: tree_predictions(draws.fold(i), x, y, rows, features))(
        jnp.arange(TREES)
    )
    votes = jnp.maximum(left_out.sum(axis=0), 1)
    predicted = jnp.where(left_out[..., None], shares, 0).sum(axis=0).T / votes
    truth = y[None] if task_of(y) == REGRESSION else jax.nn.one_hot(y, MAX_CLASSES, axis=0)
    gain = ((truth - rows.mean(truth)) ** 2 - (truth - predicted) ** 2).sum(axis=0)
    mean = rows.mean(gain)
    return (mean > 1.645 * jnp.sqrt(rows.mean((gain - mean) ** 2) / rows.size))[0]

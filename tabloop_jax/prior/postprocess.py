"""Turns raw columns into a finished table, and decides whether to keep it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Real

from tabloop_jax.config import MAX_CLASSES, REGRESSION
from tabloop_jax.prior.draws import Draws
from tabloop_jax.prior.forest import is_predictable
from tabloop_jax.prior.padded import Axis, Signal
from tabloop_jax.tables import task_of

ROW_ORDERS = 10


class Finished(NamedTuple):
    x: Float[Array, "rows features"]
    y: Real[Array, " rows"]
    n_columns: Int[Array, ""]
    accepted: Bool[Array, ""]


def _moments(x: Signal, counted: Bool[Array, "#channels rows"]) -> tuple[Array, Array]:
    """The mean and the sample standard deviation, floored at 1e-6."""
    count = counted.sum(axis=-1, keepdims=True)
    mean = jnp.where(counted, x, 0).sum(axis=1, keepdims=True) / count
    squares = jnp.where(counted, (x - mean) ** 2, 0).sum(axis=1, keepdims=True)
    return mean, jnp.maximum(jnp.sqrt(squares / (count - 1)), 1e-6)


def clamp_outliers(x: Signal, rows: Axis) -> Signal:
    """Clamps to 4 standard deviations, as measured without the values beyond 4."""
    mean, sd = _moments(x, rows.live)
    mean, sd = _moments(x, rows.live & (jnp.abs(x - mean) <= 4 * sd))
    return jnp.clip(x, mean - 4 * sd, mean + 4 * sd)


def scale(x: Signal, rows: Axis) -> Signal:
    mean, sd = _moments(x, rows.live)
    return jnp.clip((x - mean) / sd, -100, 100)


def shuffle_varying(draws: Draws, x: Signal, rows: Axis, features: Axis) -> tuple[Signal, Axis]:
    """Drops the constant columns, and moves the others to the front in a random order."""
    low, high = rows.extremes(x)
    varies = features.live & (low < high)[:, 0]
    kept = Axis(varies.sum(), features.padded)
    return kept.keep_first(x[draws.distinct("columns", varies, features.padded)]), kept


def covers_classes(y: Int[Array, " rows"], rows: Axis, n_context: Array) -> Bool[Array, ""]:
    """Whether the context and the queries hold the same labels, and at least two."""
    is_class = rows.live & (y == jnp.arange(MAX_CLASSES)[:, None])
    is_context = Axis(n_context, rows.padded).live
    in_context, in_queries = (
        jnp.any(is_class & part, axis=1) for part in (is_context, ~is_context)
    )
    return jnp.all(in_context == in_queries) & (in_context.sum() >= 2)


def covering_order(
    draws: Draws, y: Int[Array, " rows"], rows: Axis, n_context: Array
) -> tuple[Int[Array, " rows"], Bool[Array, ""]]:
    """The rows' own order if it covers the classes, or the first of ten random ones that does."""

    def reshuffle(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        order = draws.fold(carry[0]).distinct("rows", rows.live, rows.padded)
        return carry[0] + 1, order, covers_classes(y[order], rows, n_context)

    start = (jnp.asarray(0), jnp.arange(rows.padded), covers_classes(y, rows, n_context))
    return jax.lax.while_loop(lambda c: ~c[2] & (c[0] < ROW_ORDERS), reshuffle, start)[1:]


def finish(
    draws: Draws,
    x: Signal,
    y: Real[Array, " rows"],
    rows: Axis,
    features: Axis,
    n_context: Array,
    classes: Array,
) -> Finished:
    x = features.keep_first(rows.keep(scale(clamp_outliers(x, rows), rows)))
    is_finite = jnp.all(jnp.isfinite(x))
    x, features = shuffle_varying(draws, x, rows, features)
    if task_of(y) == REGRESSION:
        low, high = rows.extremes(clamped := clamp_outliers(y[None], rows))
        y, order = rows.keep(scale(clamped, rows))[0], jnp.arange(rows.padded)
        is_usable = jnp.all(jnp.isfinite(y)) & (low < high)[0, 0]
    else:
        y = rows.keep(draws.permutation("labels", classes, MAX_CLASSES)[y])
        order, is_usable = covering_order(draws, y, rows, n_context)
    accepted = jax.lax.cond(
        is_finite & (features.size > 0) & is_usable,
        lambda: is_predictable(draws["forest"], x, y, rows, features),
        lambda: False,
    )
    return Finished(x.T[order], y[order], features.size, accepted)

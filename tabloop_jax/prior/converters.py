"""How a node's raw channels are normalised, and how table columns are read off them."""

import enum

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tabloop_jax.prior.draws import Draws
from tabloop_jax.prior.functions import nearest_rows
from tabloop_jax.prior.kernels import power
from tabloop_jax.prior.matrices import weights
from tabloop_jax.prior.padded import Axis, Signal, standardise


class Merge(enum.IntEnum):
    """How a function's output joins what a node holds already."""

    SUM = 0
    PRODUCT = 1
    MAXIMUM = 2
    LOG_SUM_EXP = 3
    REPLACE = 4


class Leaves(enum.IntEnum):
    """What a categorical converter leaves in its slice, for the node's children."""

    UNCHANGED = 0
    INDEX = 1
    VECTOR = 2
    FUNCTION = 3  # A cheap random function of the vector. Nearest-centre converters only.


def merge(how: Array, old: Signal, new: Signal) -> Signal:
    branches: list = [jnp.add, jnp.multiply, jnp.maximum, jnp.logaddexp, lambda _, new: new]
    return jax.lax.switch(how, branches, old, new)


def normalise(draws: Draws, h: Signal, rows: Axis, channels: Axis) -> Signal:
    """Standardises the channels, weights them at random, and scales rows to mean square norm 1."""
    h = standardise(h, rows) * weights(draws["weights"], channels)[:, None]
    return h / (jnp.sqrt(jnp.sum(rows.mean(h**2))) + 1e-8)


def warp(draws: Draws, z: Signal, rows: Axis, warped: Bool[Array, " channels"]) -> Signal:
    """The numeric converter: a Kumaraswamy warp 1 - (1 - u^a)^b of the marked channels."""
    low, high = rows.extremes(z)
    # XLA divides by multiplying with a reciprocal, and the warp would magnify a maximum below 1.
    u = jnp.where(z < high, jnp.clip((z - low) / (high - low + 1e-30), 0, 1), 1)
    a, b = (draws.tagged(tag, len(z), 1).log(0.2, 5) for tag in ("warp-a", "warp-b"))
    return jnp.where(warped[:, None], 1 - power(1 - power(u, a), b), z)


def sample_categories(draws: Draws, z: Signal, rows: Axis, categories: Axis) -> Int[Array, " rows"]:
    """Samples each row's category from softmax(s std(Z) + ln(weights))."""
    bias = jnp.log(weights(draws["weights"], categories) + 1e-4)[:, None]
    logits = draws.tagged("sharpness").log(0.1, 10) * standardise(z, rows) + bias
    logits = jnp.where(jnp.isfinite(logits), logits, 0)
    gumbel = -jnp.log(-jnp.log(draws.uniform("gumbel", *z.shape)))
    return jnp.argmax(categories.keep_first(logits + gumbel, -jnp.inf), axis=0)


def categorise(
    draws: Draws,
    z: Signal,
    rows: Axis,
    channels: Axis,
    categories: Axis,
    by_softmax: Bool[Array, ""],
    leaves: Int[Array, ""],
    embedding: Float[Array, "channels categories"],
) -> tuple[Int[Array, " rows"], Signal]:
    """The categorical converter. Returns the column, and the slice's new value.

    A softmax converter takes its vectors from `embedding`; the other kind uses its centres.
    """

    def softmax() -> tuple[Array, Signal]:
        index = sample_categories(draws, z, rows, categories)
        return index, embedding[:, index]

    def nearest() -> tuple[Array, Signal]:
        return nearest_rows(draws, z, rows, channels, categories, tile=5)

    index, vector = jax.lax.cond(by_softmax, softmax, nearest)
    value = jnp.where(leaves == Leaves.INDEX, index.astype(z.dtype), vector)
    return index, jnp.where(leaves == Leaves.UNCHANGED, z, value)

"""The maps from which `program.py` composes the eight families of random function.

Each takes a signal whose padded channels are zero, and draws its own parameters. Where the number
of trees or centres is heavy-tailed, a loop takes `tile` of them at a time and stops at the last.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tabloop_jax.prior.draws import Draws
from tabloop_jax.prior.kernels import cosine, first_minimum, materialise, power, rough_power, take
from tabloop_jax.prior.matrices import matrices, unit, weights
from tabloop_jax.prior.padded import Axis, Signal, deviation, einsum

QUADRATIC_CHANNELS = 20
FREQUENCIES = 256
MAX_TREES = 128
MAX_DEPTH = 7
MAX_CENTRES = 256


def linear(draws: Draws, x: Signal, rows: Axis, inputs: Axis, outputs: Axis) -> Signal:
    return einsum("oi,ir->or", matrices(draws, 1, outputs, inputs)[0], x)


def quadratic(draws: Draws, x: Signal, rows: Axis, inputs: Axis, outputs: Axis) -> Signal:
    """One quadratic form for each output, in up to 20 random channels and a constant."""
    most = min(inputs.padded, QUADRATIC_CHANNELS)
    terms = Axis(1 + jnp.minimum(inputs.size, most), 1 + most)
    kept = take(x, draws.permutation("channels", inputs.size, inputs.padded)[:most])
    kept = terms.keep_first(jnp.concatenate([jnp.ones((1, rows.padded)), kept]))
    forms = jnp.where(
        terms.live[:, None], matrices(draws["forms"], outputs.padded, terms, terms), 0
    )
    return einsum("oij,ijr->or", forms, kept[:, None] * kept)


def frequencies(draws: Draws, inputs: Axis) -> Float[Array, "frequencies inputs"]:
    """Heavy-tailed frequencies, either axis-aligned or radial."""
    tail = draws.tagged("tail").log(2, 20)

    def radii(width: int) -> Array:
        u = jnp.clip(draws.uniform("radii", FREQUENCIES, width), 1e-6, 1 - 1e-6)
        return power(u, 1 / (1 - tail)) - 1

    def radial() -> Array:
        rays = unit(draws.normal("directions", FREQUENCIES, inputs.padded), inputs) * radii(1)
        mixed = einsum("fj,ij->fi", rays, draws.normal("mixing", inputs.padded, inputs.padded))
        return draws.tagged("frequency").log(0.5, 10) * weights(draws["weights"], inputs) * mixed

    return jax.lax.cond(draws.coin("radial"), radial, lambda: radii(inputs.padded))


def fourier(draws: Draws, x: Signal, rows: Axis, inputs: Axis, outputs: Axis) -> Signal:
    """An approximate Gaussian process: a random sum of 256 cosines."""
    turns = einsum("fi,ir->fr", frequencies(draws, inputs) / (2 * math.pi), x)
    waves = cosine(turns + draws.uniform("phases", FREQUENCIES, 1))
    return einsum("of,fr->or", draws.normal("amplitudes", outputs.padded, FREQUENCIES) / 16, waves)


def trees(draws: Draws, x: Signal, rows: Axis, inputs: Axis, outputs: Axis, tile: int) -> Signal:
    """The mean of oblivious trees with Gaussian leaves, which favour channels that vary."""
    count = jnp.round(draws.tagged("trees").log(1, MAX_TREES)).astype(jnp.int32)
    depth = draws.tagged("depth").integer(1, MAX_DEPTH)
    spread = deviation(x, rows)[:, 0]
    odds = inputs.keep(jnp.where(jnp.isfinite(spread), jnp.maximum(spread, 1e-8), 1e-8))

    channels = draws.choice("channels", odds, MAX_TREES, MAX_DEPTH)
    thresholds = x[channels, draws.pick("rows", rows.size, MAX_TREES, MAX_DEPTH)]
    thresholds = Axis(depth, MAX_DEPTH).keep(thresholds, jnp.inf)

    def leaf_values(index: Int[Array, " tile"], levels: int) -> Float[Array, "entries outputs"]:
        """Entry `leaf * tile + j` belongs to the tile's tree j."""
        draw = jax.vmap(lambda i: draws.fold(i).normal("leaves", 2**levels, outputs.padded), 0, 1)
        values = (draw(index) * (index < count)[:, None]).reshape(-1, outputs.padded)
        return jnp.pad(values, ((0, tile * 2**MAX_DEPTH - len(values)), (0, 0)))

    def add_tile(i: Array, total: Array) -> Array:
        index = i * tile + jnp.arange(tile)
        answers = take(x, channels[index].T) > thresholds[index].T[..., None]
        bits = [jnp.where(answer, 2.0**level, 0) for level, answer in enumerate(answers)]
        leaves = materialise(functools.reduce(jnp.add, bits)).astype(jnp.int32)
        deep, shallow = (functools.partial(leaf_values, index, n) for n in (MAX_DEPTH, 4))
        values = jax.lax.cond(depth > 4, deep, shallow)
        return total + sum(take(values, leaf * tile + j) for j, leaf in enumerate(leaves))

    total = jnp.zeros((rows.padded, outputs.padded))
    return jax.lax.fori_loop(0, -(-count // tile), add_tile, total).T / count


def distances(
    x: Signal, centres: Float[Array, "channels n"], p: Array, inputs: Axis, count: Array, tile: int
) -> Float[Array, "n rows"]:
    """sum |x - c|^p for the first `count` centres, and infinity for the others."""
    n = centres.shape[1]
    # The CPU's tile of 4 gives one channel a turn, which XLA vectorises best.
    across, down = min(2 * tile, n), math.gcd(max(1, tile**2 // 32), inputs.padded)

    def add_centres(i: Array, result: Array) -> Array:
        def add_channels(j: Array, total: Array) -> Array:
            points = jax.lax.dynamic_slice_in_dim(x, j * down, down)
            part = jax.lax.dynamic_slice(centres, (j * down, i * across), (down, across))
            return total + rough_power(jnp.abs(points[:, None] - part[..., None]), p).sum(axis=0)

        total = jnp.zeros((across, x.shape[1]))
        total = jax.lax.fori_loop(0, -(-inputs.size // down), add_channels, total)
        return jax.lax.dynamic_update_slice_in_dim(result, total, i * across, axis=0)

    result = jax.lax.fori_loop(0, -(-count // across), add_centres, jnp.zeros((n, x.shape[1])))
    return Axis(count, n).keep_first(result, jnp.inf)


def nearest_rows(
    draws: Draws, x: Signal, rows: Axis, inputs: Axis, centres: Axis, tile: int
) -> tuple[Int[Array, " rows"], Signal]:
    """Takes distinct rows as centres. Returns each row's nearest centre, by index and by value."""
    points = x[:, draws.distinct("rows", rows.live, centres.padded)]
    p = draws.tagged("metric").log(0.5, 4)
    index = first_minimum(distances(x, points, p, inputs, centres.size, tile), axis=0)
    return index, take(points.T, index).T


def quantise(draws: Draws, x: Signal, rows: Axis, channels: Axis, tile: int) -> Signal:
    """Replaces each row by the nearest of up to 255 rows."""
    count = draws.tagged("centres").log_integer(2, jnp.minimum(rows.size, MAX_CENTRES) - 1)
    centres = Axis(count, min(rows.padded, MAX_CENTRES))
    return nearest_rows(draws, x, rows, channels, centres, tile)[1]


def memberships(
    draws: Draws, x: Signal, rows: Axis, inputs: Axis, clusters: Axis, tile: int
) -> Signal:
    """Each row's soft assignment to clusters of random widths, which sit near random rows."""
    centres = x[:, draws.pick("rows", rows.size, clusters.padded)]
    centres = inputs.keep_first(centres + draws.normal("offsets", *centres.shape))
    log_sigma = draws.tagged("scatter").linear(0, 1) * draws.normal("widths", clusters.padded, 1)
    p, q = draws.tagged("norm").log(1, 4), draws.tagged("falloff").linear(1, 2)
    log_distance = jnp.log(distances(x, centres, p, inputs, clusters.size, tile)) / p
    return jax.nn.softmax(-log_sigma - jnp.exp(q * (log_distance - log_sigma)), axis=0)

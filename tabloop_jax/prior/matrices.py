"""Random weight vectors, the five kinds of random matrix, and base points."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tabloop_jax.prior.activations import POWERS, nonlinearity, pick_nonlinearity
from tabloop_jax.prior.draws import Draws
from tabloop_jax.prior.kernels import power
from tabloop_jax.prior.padded import Axis, Signal, einsum

Matrices = Float[Array, "stack outputs inputs"]
_COMPONENTS = 15


def weights(draws: Draws, axis: Axis, *batch: int) -> Float[Array, "*batch padded"]:
    """A shuffled, noisy power law i^-q exp(sigma g), scaled to root mean square 1."""
    decay = draws.tagged("decay", *batch, 1).edge().log(0.1 / jnp.log(1.0 + axis.size), 6)
    spread = draws.tagged("spread", *batch, 1).log(1e-4, 10)
    rank = 1.0 + draws.permutation("rank", axis.size, *batch, axis.padded)
    logs = spread * draws.normal("noise", *batch, axis.padded) - decay * jnp.log(rank)
    logs = axis.keep(logs, -jnp.inf)
    values = jnp.exp(logs - jnp.max(logs, axis=-1, keepdims=True))
    return values / jnp.sqrt(axis.mean(values**2))


def unit(m: Float[Array, "*batch padded"], axis: Axis) -> Float[Array, "*batch padded"]:
    """Scales each row to length 1."""
    m = axis.keep(m)
    return m / (jnp.linalg.norm(m, axis=-1, keepdims=True) + 1e-6)


def gaussian(draws: Draws, stack: int, outputs: Axis, inputs: Axis) -> Matrices:
    return draws.normal("entries", stack, outputs.padded, inputs.padded)


def weighted(draws: Draws, stack: int, outputs: Axis, inputs: Axis) -> Matrices:
    """Gaussian entries times a weight vector of each row's own."""
    scales = weights(draws["weights"], inputs, stack, outputs.padded)
    return unit(scales * gaussian(draws, stack, outputs, inputs), inputs)


def spectral(draws: Draws, stack: int, outputs: Axis, inputs: Axis) -> Matrices:
    """G diag(weights) G', whose singular values decay."""
    inner = Axis(jnp.minimum(outputs.size, inputs.size), min(outputs.padded, inputs.padded))
    left = gaussian(draws["left"], stack, outputs, inner) * weights(
        draws["weights"], inner, stack, 1
    )
    return einsum("sok,ski->soi", left, gaussian(draws["right"], stack, inner, inputs))


def mixture_points(draws: Draws, stack: int, count: int) -> Float[Array, "3 2 stack count"]:
    """Two sets of `count` points from one random mixture of Gaussians in three dimensions."""
    components = Axis(draws.tagged("mixture").log_integer(1, _COMPONENTS), _COMPONENTS)
    which = draws.choice("component", weights(draws["shares"], components), 2, stack, count)
    scale = jnp.exp(draws.normal("g0") + draws.normal("g1") * draws.normal("g", _COMPONENTS, 1, 1))
    axes = weights(draws["axes"], Axis(jnp.asarray(3), 3), _COMPONENTS, 1)
    factors = scale * draws.normal("factors", _COMPONENTS, 3, 3) * axes
    affine = jnp.concatenate([factors, draws.normal("means", _COMPONENTS, 3, 1)], axis=-1)
    affine = einsum("jab,j...->ab...", affine, jax.nn.one_hot(which, _COMPONENTS, axis=0))
    noise = draws.normal("noise", 3, 2, stack, count)
    return affine[:, 3] + sum(affine[:, i] * noise[i] for i in range(3))


def kernel(draws: Draws, stack: int, outputs: Axis, inputs: Axis) -> Matrices:
    """exp(-s |u - v|) between two sets of points, with random signs."""
    points = mixture_points(draws["points"], stack, max(outputs.padded, inputs.padded))
    u, v = points[:, 0, :, : outputs.padded, None], points[:, 1, :, None, : inputs.padded]
    distance = jnp.sqrt(sum((u[i] - v[i]) ** 2 for i in range(3)))
    signs = jnp.where(draws.coin("signs", *distance.shape), 1, -1)
    return signs * jnp.exp(-draws.tagged("kernel").log(0.1, 10) * distance)


def activated(draws: Draws, m: Matrices, outputs: Axis, inputs: Axis) -> Matrices:
    """A bare nonlinearity of each matrix, seen as one flat row of its live entries."""
    entries = Axis(outputs.size * inputs.size, outputs.padded * inputs.padded)
    row, column = jnp.divmod(jnp.arange(entries.padded), inputs.size)
    flat = m[:, jnp.minimum(row, outputs.padded - 1), column].T
    flat = nonlinearity(draws, pick_nonlinearity(draws, len(POWERS)), flat, entries)
    position = jnp.arange(outputs.padded)[:, None] * inputs.size + jnp.arange(inputs.padded)
    return flat.T[:, position] + 1e-3 * draws.normal("noise", *m.shape)


PLAIN_KINDS = (gaussian, weighted, spectral, kernel)


def matrices(draws: Draws, stack: int, outputs: Axis, inputs: Axis) -> Matrices:
    """A stack of matrices with unit rows, of one of the four plain kinds or the activated one."""

    def finish(m: Matrices, name: str) -> Matrices:
        return unit(m + 1e-6 * draws.normal(name, *m.shape), inputs)

    kinds = [
        functools.partial(kind, draws["plain"], stack, outputs, inputs) for kind in PLAIN_KINDS
    ]
    plain = finish(jax.lax.switch(draws.pick("kind", len(kinds)), kinds), "jitter")
    return jax.lax.cond(
        draws.pick("activate", len(kinds) + 1) == 0,
        lambda: finish(activated(draws["activated"], plain, outputs, inputs), "second jitter"),
        lambda: plain,
    )


def base_points(draws: Draws, rows: Axis, channels: Axis) -> Signal:
    """Independent rows: Gaussian, in the cube, in the ball, or a linear image of the first two."""
    shape = (channels.padded, rows.padded)
    kind = draws.pick("kind", 4)
    in_cube = (kind == 1) | ((kind == 3) & draws.coin("cube"))
    u = 2 * draws.uniform("points", *shape) - 1
    points = channels.keep_first(jnp.where(in_cube, u, math.sqrt(2) * jax.lax.erf_inv(u)))

    def ball() -> Signal:
        radius = power(draws.uniform("radius", rows.padded), 1 / channels.size)
        return points * radius / jnp.linalg.norm(points, axis=0)

    def image() -> Signal:
        return gaussian(draws, 1, channels, channels)[0] * weights(draws["weights"], channels)

    branches = [lambda: points, ball, lambda: einsum("oi,ir->or", image(), points)]
    return jax.lax.switch(jnp.maximum(kind - 1, 0), branches)

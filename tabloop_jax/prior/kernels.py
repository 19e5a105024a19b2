"""Stand-ins for a few `jax.numpy` functions, whose plain forms XLA runs slowly on a CPU."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int


def take(x: Array, index: Int[Array, "..."]) -> Array:
    """`x[index]` for valid indices. Without the test for negative ones, a CPU copies whole rows."""
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def materialise(x: Array) -> Array:
    """`x` itself, stored before use. XLA's CPU backend would recompute it for each read."""
    return jax.lax.optimization_barrier(x)


def first_minimum(x: Array, axis: int) -> Int[Array, "..."]:
    """`argmin`, as two plain minima, which a CPU vectorises.

    It reads `x` twice, so `x` must be stored, as a loop's result is: XLA may round a recomputed
    value differently each time.
    """
    position = jax.lax.broadcasted_iota(jnp.float32, x.shape, axis)
    larger = x > x.min(axis=axis, keepdims=True)
    return jnp.where(larger, jnp.inf, position).min(axis=axis).astype(jnp.int32)


def power(x: Array, exponent: Array) -> Array:
    """x ** exponent for x >= 0 and exponent != 0. Unlike `pow`, this form vectorises on a CPU."""
    return jnp.exp(exponent * jnp.log(x))


def rough_power(x: Array, exponent: Array) -> Array:
    """`power` to about 1e-5, for finite x and a positive exponent, at half its cost.

    Both the logarithm and the exponential split off a power of two, and use a series for the rest.
    """
    bits = x.view(jnp.int32)
    octave = (bits - 0x3F3504F3) >> 23  # Those are the bits of sqrt(1/2).
    mantissa = (bits - (octave << 23)).view(jnp.float32)
    s = (mantissa - 1) / (mantissa + 1)
    log2 = octave + s * _series(s * s, [2 / math.log(2) / n for n in (1, 3, 5)])
    log2 = jnp.clip(exponent * log2, -127, 127)
    whole = jnp.floor(log2 + 0.5)
    rest = _series(log2 - whole, [math.log(2) ** n / math.factorial(n) for n in range(6)])
    return ((whole.astype(jnp.int32) + 127) << 23).view(jnp.float32) * rest


def cosine(turns: Array) -> Array:
    """cos(2 pi turns) to 1e-6, by the sine's series. On a CPU, `jnp.cos` is five times slower."""
    angle = 2 * math.pi * (0.25 - jnp.abs(turns - jnp.floor(turns + 0.5)))
    return angle * _series(angle**2, [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)])


def _series(x: Array, coefficients: list[float]) -> Array:
    """The polynomial with these coefficients, the constant first."""
    first, *rest = coefficients
    return first + x * _series(x, rest) if rest else jnp.full_like(x, first)

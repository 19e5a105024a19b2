"""The prior's random activations."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tabloop_jax.prior.draws import Draws
from tabloop_jax.prior.kernels import power
from tabloop_jax.prior.padded import Axis, Signal, standardise


def _sign(z: Array) -> Array:
    return jnp.where(z >= 0, 1.0, -1.0)


def _argsort(z: Signal, channels: Axis) -> Signal:
    return jnp.argsort(channels.keep_first(z, jnp.inf), axis=0).astype(z.dtype)


ELEMENTWISE: dict[str, Callable[[Array], Array]] = {
    "identity": lambda z: z,
    "square": jnp.square,
    "abs": jnp.abs,
    "exp": jnp.exp,
    "bell": lambda z: jnp.exp(-(z**2)),
    "log_abs": lambda z: jnp.log(jnp.maximum(jnp.abs(z), 1e-6)),
    "sin": jnp.sin,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "log_sigmoid": jax.nn.log_sigmoid,
    "softplus": jax.nn.softplus,
    "silu": jax.nn.silu,
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "relu6": lambda z: jnp.clip(z, 0, 6),
    "hard_tanh": lambda z: jnp.clip(z, -1, 1),
    "sign": _sign,
    "step": lambda z: z >= 0,
    "window": lambda z: jnp.abs(z) <= 1,
    "round": jnp.round,
    "fraction": lambda z: z - jnp.floor(z),
}
ACROSS_CHANNELS: dict[str, Callable[[Signal, Axis], Signal]] = {
    "softmax": lambda z, channels: jax.nn.softmax(channels.keep_first(z, -jnp.inf), axis=0),
    "is_max": lambda z, channels: z == jnp.max(channels.keep_first(z, -jnp.inf), axis=0),
    "rank": lambda z, channels: _argsort(_argsort(z, channels), channels),
    "argsort": _argsort,
}
# Each of these is named after the tag of its exponent.
POWERS: dict[str, Callable[[Array, Array], Array]] = {
    "relu-power": lambda z, gamma: power(jnp.maximum(z, 0), gamma),
    "odd-power": lambda z, gamma: _sign(z) * power(jnp.abs(z), gamma),
    "inverse-power": lambda z, gamma: power(jnp.abs(z) + 1e-3, -gamma),
    "integer-power": lambda z, n: jnp.where(n % 2 == 1, _sign(z), 1) * power(jnp.abs(z), n),
}
NAMES = (*ELEMENTWISE, *ACROSS_CHANNELS, *POWERS)


def pick_nonlinearity(draws: Draws, n_powers: int) -> Array:
    """An index into NAMES: one of the 27 fixed functions two times in three, or else a power."""
    fixed = len(NAMES) - len(POWERS)
    use_fixed = draws.uniform("fixed or power") < 2 / 3
    return jnp.where(use_fixed, draws.pick("fixed", fixed), fixed + draws.pick("power", n_powers))


def nonlinearity(draws: Draws, index: Array, z: Signal, channels: Axis) -> Signal:
    """Applies the function NAMES[index], with a random exponent if it is a power."""

    def branch(name: str) -> Callable[[], Signal]:
        if name in ELEMENTWISE:
            return lambda: ELEMENTWISE[name](z).astype(z.dtype)
        if name in ACROSS_CHANNELS:
            return lambda: ACROSS_CHANNELS[name](z, channels).astype(z.dtype)
        t = draws.tagged(name)
        gamma = t.integer(2, 5) if name == "integer-power" else t.log(0.1, 10)
        return lambda: POWERS[name](z, gamma)

    return channels.keep_first(jax.lax.switch(index, [branch(name) for name in NAMES]))


def activate(draws: Draws, x: Signal, rows: Axis, channels: Axis) -> Signal:
    """Act(X) = std(h(s (std(X) - b))), where b is each channel's value in a random row."""
    z = standardise(x, rows)
    shift = jnp.take_along_axis(z, draws.pick("shift", rows.size, channels.padded, 1), axis=1)
    z = draws.tagged("slope").log(1, 10) * (z - shift)
    z = nonlinearity(draws, pick_nonlinearity(draws, n_powers=2), z, channels)
    # Shrinking a huge channel leaves std as it is, and keeps the squares inside float32.
    peak = jnp.max(rows.keep(jnp.abs(z)), axis=1, keepdims=True)
    return standardise(z / jnp.maximum(peak * 1e-12, 1), rows)

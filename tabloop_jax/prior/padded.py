"""Padded axes, and statistics that ignore the padding.

The prior stores a matrix as [channels, rows], so that a node's channels are one contiguous slice.
Masks use `where`, never a product, because padding may hold NaN.
"""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

Signal = Float[Array, "channels rows"]

# Ties and constant columns rest on exact equality, so no product may round to bfloat16 or TF32.
einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


@struct.dataclass
class Axis:
    """An axis whose first `size` of `padded` positions are live."""

    size: Int[Array, ""]
    padded: int = struct.field(pytree_node=False)

    @property
    def live(self) -> Bool[Array, " padded"]:
        return jnp.arange(self.padded) < self.size

    def keep(self, x: Array, fill: float = 0) -> Array:
        """Replaces the padding of the last axis."""
        return jnp.where(self.live, x, fill)

    def keep_first(self, x: Array, fill: float = 0) -> Array:
        """Replaces the padding of a matrix's first axis."""
        return jnp.where(self.live[:, None], x, fill)

    def extremes(self, x: Array) -> tuple[Array, Array]:
        """The minimum and the maximum along the last axis."""
        return self.keep(x, jnp.inf).min(-1, keepdims=True), self.keep(x, -jnp.inf).max(
            -1, keepdims=True
        )

    def mean(self, x: Float[Array, "*batch padded"]) -> Float[Array, "*batch 1"]:
        return jnp.sum(self.keep(x), axis=-1, keepdims=True) / self.size


def deviation(x: Signal, rows: Axis) -> Float[Array, "channels 1"]:
    """Each channel's population standard deviation."""
    return jnp.sqrt(rows.mean((x - rows.mean(x)) ** 2))


def standardise(x: Signal, rows: Axis) -> Signal:
    return (x - rows.mean(x)) / (deviation(x, rows) + 1e-4)

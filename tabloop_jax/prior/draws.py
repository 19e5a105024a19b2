"""Named random draws, and the correlated scalars that give each table its character.

A value is a hash of a 64-bit state, the draw's name and the value's coordinates. So padding an
array leaves its live entries as they were, and a draw is a few integer operations that fuse with
their consumer. `jax.random` offers neither: its values move with the shape.
"""

import functools
import zlib
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

TAGS = (
    *("limit", "card", "nodes", "subset", "latent", "gain"),
    *("warp-a", "warp-b", "metric", "sharpness"),
    *("tail", "frequency", "trees", "depth", "centres", "layers", "hidden"),
    *("clusters", "scatter", "norm", "falloff"),
    *("slope", "relu-power", "odd-power", "inverse-power", "integer-power"),
    *("decay", "spread", "kernel", "mixture"),
)
POOL = 128  # Beta values drawn ahead for each tag; a tagged draw picks one of them.
_GAMMA_TRIALS = 3  # Each is accepted 95% of the time or more.

Word = UInt32[Array, "..."]


def _mix(x: Word) -> Word:
    """A bijection on 32 bits with full avalanche: MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@jax.jit
def _fold(low: Word, high: Word, value: Word) -> tuple[Word, Word]:
    high = high ^ _mix(low + value * np.uint32(0x9E3779B9))
    return low + _mix(high), high


@functools.partial(jax.jit, static_argnums=3)
def _hash(low: Word, high: Word, salt: Word, shape: tuple[int, ...]) -> Word:
    """Packs the coordinates into fixed fields of one counter, and scrambles that with the state."""
    field = 16 if len(shape) <= 2 else 10
    counter = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        shift = field * (len(shape) - 1 - axis)
        assert size <= 2 ** min(field, 32 - shift), f"axis {axis} of {shape} overflows its field"
        counter += jax.lax.broadcasted_iota(jnp.uint32, shape, axis) << shift
    return _mix(_mix(counter + (low ^ salt)) ^ (high + salt))


class Position(NamedTuple):
    """A position t in [0, 1], which each method maps into a range."""

    t: Float[Array, "..."]

    def edge(self) -> "Position":
        """Puts extra mass on both ends of the range."""
        return Position(jnp.clip(1.2 * self.t - 0.1, 0, 1))

    def linear(self, low: ArrayLike, high: ArrayLike) -> Float[Array, "..."]:
        return self.t * jnp.subtract(high, low) + low

    def log(self, low: ArrayLike, high: ArrayLike) -> Float[Array, "..."]:
        return jnp.exp(self.t * jnp.log(jnp.divide(high, low))) * low

    def integer(self, low: ArrayLike, high: ArrayLike) -> Int[Array, "..."]:
        return jnp.minimum(self.linear(low, high + 1).astype(jnp.int32), high)

    def log_integer(self, low: ArrayLike, high: ArrayLike) -> Int[Array, "..."]:
        return jnp.minimum(self.log(low, high + 1).astype(jnp.int32), high)


@struct.dataclass
class Draws:
    """A source of random values. The same name gives the same values; `draws[name]` is a scope."""

    low: UInt32[Array, ""]
    high: UInt32[Array, ""]
    pools: Float[Array, "tags pool"] | None = None
    scope: str = struct.field(pytree_node=False, default="")

    @classmethod
    def from_key(cls, key: Array) -> Self:
        return cls(*jax.random.bits(key, (2,), jnp.uint32))

    def __getitem__(self, name: str) -> "Draws":
        return Draws(self.low, self.high, self.pools, f"{self.scope}/{name}")

    def fold(self, index: ArrayLike) -> "Draws":
        """An independent source for each value of a traced integer."""
        low, high = _fold(self.low, self.high, jnp.asarray(index).astype(jnp.uint32))
        return Draws(low, high, self.pools, self.scope)

    def bits(self, name: str, *shape: int) -> Word:
        salt = np.uint32(zlib.crc32(f"{self.scope}/{name}".encode()))
        return _hash(self.low, self.high, salt, shape)

    def uniform(self, name: str, *shape: int) -> Float[Array, "..."]:
        """Uniform on the open interval (0, 1)."""
        return ((self.bits(name, *shape) >> 9).astype(jnp.int32) + np.float32(0.5)) * 2.0**-23

    def normal(self, name: str, *shape: int) -> Float[Array, "..."]:
        return 2**0.5 * jax.lax.erf_inv(2 * self.uniform(name, *shape) - 1)

    def coin(self, name: str, *shape: int) -> Bool[Array, "..."]:
        return self.bits(name, *shape) >> 31 == 1

    def pick(self, name: str, count: ArrayLike, *shape: int) -> Int[Array, "..."]:
        """Uniform on 0..count-1."""
        return self.untagged(name, *shape).integer(0, count - 1)

    def choice(self, name: str, weights: Float[Array, " n"], *shape: int) -> Int[Array, "..."]:
        """Indices with probabilities proportional to `weights`."""
        cumulative = jnp.cumsum(weights)
        level = self.uniform(name, *shape) * cumulative[-1]
        return jnp.sum(cumulative[:-1] < level[..., None], axis=-1)

    def permutation(self, name: str, count: ArrayLike, *shape: int) -> Int[Array, "..."]:
        """Shuffles 0..count-1 along the last axis, of 1,024 at most. Padding stays in place."""
        index = jnp.arange(shape[-1])
        noise = (self.bits(name, *shape) >> 11).astype(jnp.int32)
        packed = jnp.where(index < count, noise, 2**21 - 1) << 10 | index
        return jnp.sort(packed, stable=False) & 1023

    def distinct(self, name: str, live: Bool[Array, " n"], count: int) -> Int[Array, " count"]:
        """Live indices without replacement, followed by others if they run out."""
        return jax.lax.top_k(jnp.where(live, self.uniform(name, len(live)), -1), count)[1]

    def untagged(self, name: str, *shape: int) -> Position:
        return Position(self.uniform(name, *shape))

    def tagged(self, tag: str, *shape: int) -> Position:
        """Positions from the Beta law that this attempt gave the tag."""
        assert self.pools is not None, "call with_tags first"
        return Position(self.pools[TAGS.index(tag), self.bits(tag, *shape) % POOL])

    def with_tags(self) -> "Draws":
        """Gives each tag a mean mu and a concentration nu, and so a Beta(mu nu, (1 - mu) nu)."""
        mean = self.uniform("mean", len(TAGS), 1)
        concentration = self.untagged("concentration", len(TAGS), 1).log(0.1, 1e4)
        shapes = jnp.stack([mean, 1 - mean]) * concentration
        a, b = log_gamma(self["beta"], jnp.broadcast_to(shapes, (2, len(TAGS), POOL)))
        return Draws(self.low, self.high, jax.nn.sigmoid(a - b), self.scope)


def log_gamma(draws: Draws, shape: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """Logarithms of Gamma(shape) values, which stay finite as the shape nears zero.

    Marsaglia and Tsang's method gives Gamma(shape + 1), and a factor u^(1 / shape) lowers it.
    """
    d = shape + 2 / 3

    def trial(i: Array, log_v: Array) -> Array:
        z = draws.fold(i).normal("proposal", *shape.shape)
        step = z / jnp.sqrt(9 * d)
        proposal = 3 * jnp.log(1 + step)
        log_ratio = z**2 / 2 + d * (1 - (1 + step) ** 3 + proposal)
        accept = jnp.log(draws.fold(i).uniform("accept", *shape.shape)) < log_ratio
        return jnp.where(accept & (step > -1), proposal, log_v)

    log_v = jax.lax.fori_loop(0, _GAMMA_TRIALS, trial, jnp.zeros_like(d))
    return jnp.log(d) + log_v + jnp.log(draws.uniform("boost", *shape.shape)) / shape

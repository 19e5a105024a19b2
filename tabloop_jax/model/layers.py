"""Linear maps, norms and MLPs, with TabICLv2's constants. `initial.py` has their initial values."""

import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def precision(dtype: DTypeLike) -> jax.lax.Precision:
    """Keeps float32 products exact, which a GPU or TPU would otherwise round."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else jax.lax.Precision.DEFAULT


def affine(x: Array, kernel: Array, bias: Array, dtype: DTypeLike) -> Array:
    # With one row axis, the kernel's gradient needs no transposed copy.
    flat = x.reshape(-1, x.shape[-1]).astype(dtype)
    product = jnp.dot(flat, kernel.astype(dtype), precision=precision(jnp.dtype(dtype)))
    return (product + bias.astype(dtype)).reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def gelu(x: Array) -> Array:
    """The exact form, not the tanh approximation."""
    u = x.astype(jnp.float32)
    return (u * _normal_cdf(u)).astype(x.dtype)


@gelu.defjvp
def _gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Backprop keeps the slope alone, where automatic differentiation would keep three arrays."""
    (x,), (dx,) = primals, tangents
    u = x.astype(jnp.float32)
    slope = _normal_cdf(u) + u * jnp.exp(-0.5 * u * u) * (2 * math.pi) ** -0.5
    return gelu(x), dx * slope.astype(x.dtype)


def _normal_cdf(u: Array) -> Array:
    return 0.5 + 0.5 * jax.lax.erf(u * 2**-0.5)


@jax.custom_jvp
def standardise(x: Float[Array, "rows D"]) -> Float[Array, "rows D"]:
    """Gives each row mean 0 and variance 1."""
    return _standardised(x)[0]


@standardise.defjvp
def _standardise_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """In terms of the output, so that backprop keeps no other array of its size."""
    (z, inverse), (dx,) = _standardised(*primals), tangents
    return z, (dx - _row_mean(dx) - z * _row_mean(z * dx)) * inverse


def _standardised(x: Array) -> tuple[Array, Array]:
    centred = x - _row_mean(x)
    inverse = jax.lax.rsqrt(_row_mean(centred * centred) + 1e-5)
    return centred * inverse, inverse


def _row_mean(x: Float[Array, "rows D"]) -> Float[Array, "rows 1"]:
    return x.mean(axis=-1, keepdims=True)


def apply(module: nn.Module, params: Mapping, *inputs: Any, method: str | None = None) -> Any:
    """Calls a module, or one of its methods, as a pure function of its parameters."""
    return module.apply({"params": params}, *inputs, method=method)


class LayerNorm(nn.Module):
    """Computes in float32, and returns `dtype`."""

    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "*batch D"]) -> Float[Array, "*batch D"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        # With one row axis, a CPU sums the two gradients five times as fast.
        z = standardise(x.reshape(-1, x.shape[-1]).astype(jnp.float32))
        return (z * scale + bias).astype(self.dtype).reshape(x.shape)


class Linear(nn.Module):
    features: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return affine(x, kernel, bias, self.dtype)


class MLP(nn.Module):
    hidden: int
    features: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        x = gelu(Linear(self.hidden, self.dtype, name="hidden")(x))
        return Linear(self.features, self.dtype, name="output")(x)

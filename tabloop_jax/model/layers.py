"""Linear maps, norms and MLPs, with TabICLv2's constants. `initial.py` has their initial values."""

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


def gelu(x: Array) -> Array:
    """The exact form, not the tanh approximation."""
    u = x.astype(jnp.float32)
    return (u * (0.5 + 0.5 * jax.lax.erf(u * 2**-0.5))).astype(x.dtype)


def layer_norm(name: str, dtype: DTypeLike) -> nn.LayerNorm:
    """Computes in float32, and returns `dtype`."""
    return nn.LayerNorm(epsilon=1e-5, use_fast_variance=False, dtype=dtype, name=name)


def apply(module: nn.Module, params: dict, *inputs: Any, method: str | None = None) -> Any:
    """Calls a module, or one of its methods, as a pure function of its parameters."""
    return module.apply({"params": params}, *inputs, method=method)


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

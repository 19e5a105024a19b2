import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tabloop_jax.model import layers
from tests.helpers import assert_trees_close

NORM = {"params": {"scale": np.linspace(0.5, 2, 7), "bias": np.linspace(-1, 1, 7)}}


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (layers.gelu, lambda x: jax.nn.gelu(x, approximate=False)),
        (
            lambda x: layers.LayerNorm().apply(NORM, x),
            lambda x: nn.LayerNorm(1e-5, use_fast_variance=False).apply(NORM, x),
        ),
    ],
)
def test_written_out_derivatives_match_automatic_ones(ours, plain):
    x = np.random.default_rng(0).normal(1, 3, (2, 5, 7)).astype(np.float32)

    def derivatives(function):
        gradient = jax.grad(lambda x: jnp.sin(function(x)).sum())
        return jax.jit(lambda x: (function(x), *jax.jvp(gradient, (x,), (jnp.cos(x),))))(x)

    assert_trees_close(derivatives(ours), derivatives(plain), 2e-5)

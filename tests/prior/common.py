import functools

import jax
import jax.numpy as jnp
import numpy as np

from tabloop_jax.prior.draws import Draws
from tabloop_jax.prior.padded import Axis

ROWS = Axis(jnp.asarray(37), 40)
INPUTS = Axis(jnp.asarray(5), 8)
OUTPUTS = Axis(jnp.asarray(3), 4)


@functools.cache
def attempts(count):
    """The sources of this many independent attempts, stacked."""
    root = Draws.from_key(jax.random.key(0))
    return jax.jit(jax.vmap(lambda i: root.fold(i).with_tags()))(np.arange(count))


def cases(function, count=8):
    """`function(draws)` for each of several attempts, as NumPy values."""
    results = jax.device_get(jax.jit(lambda all: jax.lax.map(function, all))(attempts(count)))
    return [jax.tree.map(lambda x, i=i: x[i], results) for i in range(count)]


def samples(function, count=2000):
    return jax.device_get(jax.jit(lambda all: jax.lax.map(function, all))(attempts(count)))


def signal():
    """Live values as [rows, channels], and the same as a padded signal whose spare rows are NaN."""
    live = np.random.default_rng(0).normal(size=(37, 5)).astype(np.float32) * np.float32(
        [1, 2, 0.5, 1, 1]
    )
    padded = np.zeros((8, 40), np.float32)
    padded[:5, :37], padded[:5, 37:] = live.T, np.nan
    return live, jnp.asarray(padded)


def std(x):
    return (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-4)

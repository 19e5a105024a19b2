"""Checks bfloat16 attention where it is known to fail: under QASSMax's large multipliers."""

import jax
import jax.numpy as jnp
import numpy as np

from tabloop_jax.model.attention import attend


def gradient_error(multiplier: float, kernel: str = "auto", keys: int = 1024) -> float:
    """The largest relative error of the output and its three gradients, or NaN if one is NaN.

    The shapes are the column encoder's. Both paths get the same inputs, rounded to bfloat16.
    """
    rng, n_keys = np.random.default_rng(0), jnp.array([keys, keys // 3], np.int32)
    q, k, v, pull = (
        jnp.asarray(scale * rng.normal(size=(2, n, 8, 16)), jnp.bfloat16)
        for scale, n in ((multiplier, 128), (1, keys), (1, keys), (1, 128))
    )

    def outputs(dtype: str, kernel: str) -> list[np.ndarray]:
        def run(*qkv: jax.Array) -> tuple[jax.Array, ...]:
            out, backward = jax.vjp(lambda q, k, v: attend(q, k, v, n_keys, kernel), *qkv)
            return out, *backward(pull.astype(dtype))

        results = jax.jit(run)(q.astype(dtype), k.astype(dtype), v.astype(dtype))
        return [np.asarray(x, np.float32) for x in results]

    pairs = zip(outputs("bfloat16", kernel), outputs("float32", "chunked"), strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))

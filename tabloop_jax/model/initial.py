"""TabICLv2's initial values, by parameter name. They are drawn on the host, so nothing compiles."""

from statistics import NormalDist
from typing import Any

import numpy as np
from flax import traverse_util

from tabloop_jax.config import REGRESSION, ModelConfig
from tabloop_jax.tables import LEVELS

ZERO = (
    "norm/bias",
    "qkv_bias",
    "attention_output/bias",
    "query/output/kernel",
    "query/output/bias",
)
RESIDUAL_BRANCHES = ("attention_output/kernel", "ffn/output/kernel", "ffn/output/bias")


def initial_values(shapes: dict[str, Any], seed: int, config: ModelConfig) -> dict[str, Any]:
    """Fills a tree of shapes. A kernel's last two axes are its inputs and outputs."""
    rng = np.random.default_rng(seed)
    flat = {name: leaf.shape for name, leaf in traverse_util.flatten_dict(shapes, sep="/").items()}

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        owner, _, leaf = name.rpartition("/")
        if name.endswith(ZERO + RESIDUAL_BRANCHES * config.zero_init):
            return np.zeros(shape)
        if owner == "decoder/output" and config.task == REGRESSION:
            # Unlike TabICLv2's, the head starts as a standard normal, so its quantiles stay smooth.
            return np.vectorize(NormalDist().inv_cdf)(LEVELS) if leaf == "bias" else np.zeros(shape)
        if leaf == "scale":
            return np.ones(shape)
        if leaf == "carry":
            return np.tile(np.eye(shape[1]), (2, 1))
        if leaf == "qkv_kernel":  # Glorot, on the fused shape.
            return rng.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape[-2:]))
        if leaf in ("kernel", "bias"):
            return rng.uniform(-1, 1, shape) / np.sqrt(flat[f"{owner}/kernel"][-2])
        return rng.normal(0, 0.02, shape)  # Inducing, CLS, marker and position vectors.

    values = {name: draw(name, flat[name]).astype(np.float32) for name in sorted(flat)}
    return traverse_util.unflatten_dict(values, sep="/")

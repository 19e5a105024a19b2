"""TabICLv2's initial values, by parameter name. They are drawn on the host, so nothing compiles."""

from typing import Any

import numpy as np
from flax import traverse_util

ZERO = (
    "norm/bias",
    "qkv_bias",
    "attention_output/bias",
    "query/output/kernel",
    "query/output/bias",
)
RESIDUAL_BRANCHES = ("attention_output/kernel", "ffn/output/kernel", "ffn/output/bias")


def initial_values(shapes: dict[str, Any], seed: int, zero_init: bool) -> dict[str, Any]:
    """Fills a tree of shapes. A kernel's last two axes are its inputs and outputs."""
    rng = np.random.default_rng(seed)
    flat = {name: leaf.shape for name, leaf in traverse_util.flatten_dict(shapes, sep="/").items()}

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        owner, _, leaf = name.rpartition("/")
        if name.endswith(ZERO + RESIDUAL_BRANCHES * zero_init):
            return np.zeros(shape)
        if leaf == "scale":
            return np.ones(shape)
        if leaf == "carry":
            return np.tile(np.eye(shape[1]), (2, 1))
        if leaf == "qkv_kernel":  # Glorot, on the fused shape.
            return rng.uniform(-1, 1, shape) * np.sqrt(6 / sum(shape[-2:]))
        if leaf in ("kernel", "bias"):
            return rng.uniform(-1, 1, shape) / np.sqrt(flat[f"{owner}/kernel"][-2])
        return rng.normal(0, 0.02, shape)  # Inducing and CLS vectors.

    values = {name: draw(name, flat[name]).astype(np.float32) for name in sorted(flat)}
    return traverse_util.unflatten_dict(values, sep="/")

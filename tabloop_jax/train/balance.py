"""How evenly a recipe loads a mesh, from the FLOPs of its padded shapes."""

import numpy as np
from jaxtyping import Float

from tabloop_jax.config import TrainConfig
from tabloop_jax.prior import Shape
from tabloop_jax.train import batching
from tabloop_jax.train.flops import training_flops
from tabloop_jax.train.step import training_model

SAMPLED_STEPS = 200


def device_flops(config: TrainConfig, devices: int) -> Float[np.ndarray, "steps devices"]:
    """What each device computes in each of the first steps, padding included."""
    flops = np.zeros((SAMPLED_STEPS, devices))
    for step, row in enumerate(flops):
        slots = batching.draw_slots(config, step)
        for batch in batching.micro_batches(config, devices, step, slots):
            keys = training_model(config, batch.rows).max_context or batch.rows
            shape = Shape(batch.rows, keys, batch.columns)
            each = [training_flops(config.model, config.depth, shape, s.loops) for s in batch.slots]
            row += np.reshape(each, (devices, -1)).sum(axis=1)
    return flops


def imbalance(config: TrainConfig, devices: int) -> float:
    """The busiest device's work in a step, over an even share of what one device would do."""
    busiest = device_flops(config, devices).max(axis=1).sum()
    return float(devices * busiest / device_flops(config, 1).sum())


def describe(config: TrainConfig, devices: int) -> str:
    if devices <= config.group_size:
        return "every device does the same work in each step"
    return (
        f"on {devices} devices, groups of {config.group_size} tables make a step "
        f"{imbalance(config, devices):.2f} times as long as even work would. "
        f"--config.group_size={devices} makes it even, in a new run"
    )

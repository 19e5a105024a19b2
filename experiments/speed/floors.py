"""The least time that some work could take, from its size and this machine's measured rates."""

import dataclasses

import jax
import jax.numpy as jnp

from experiments.speed.timing import seconds
from experiments.speed.workloads import Job
from tabloop_jax.config import ModelConfig, TrainConfig
from tabloop_jax.prior import Shape
from tabloop_jax.train import flops
from tabloop_jax.train.batching import draw_slots

_MEMBERS = 8


@dataclasses.dataclass(frozen=True)
class Machine:
    name: str
    is_cpu: bool
    flops_per_second: float  # Of a large product: in float32 on a CPU, and bfloat16 elsewhere.
    bytes_per_second: float  # Of reading a large array.

    @classmethod
    def measure(cls) -> "Machine":
        device = jax.local_devices()[0]
        is_cpu = device.platform == "cpu"
        n, dtype = (2048, "float32") if is_cpu else (8192, "bfloat16")

        def best(function: jax.stages.Wrapped, x: jax.Array) -> float:
            return min(seconds(lambda: function(x).block_until_ready()) for _ in range(10))

        product = best(jax.jit(lambda x: x @ x), jnp.ones((n, n), dtype))
        reading = best(jax.jit(lambda x: x.sum(axis=1)), jnp.ones((2**14, 2**13), "float32"))
        name = f"{jax.device_count()} x {device.device_kind}, jax {jax.__version__}"
        return cls(name, is_cpu, 2 * n**3 / product, 2**29 / reading)

    def training(self, config: TrainConfig, steps: int) -> float:
        slots = [slot for step in range(steps) for slot in draw_slots(config, step)]
        total = sum(flops.training_flops(config.model, config.depth, *slot[1:]) for slot in slots)
        return total / steps / self.flops_per_second

    def prediction(self, config: ModelConfig, job: Job) -> float:
        """Reading the cache and the blocks once, or else every product of a plain forward pass."""
        if job.cached:
            width, blocks = config.icl_width, config.icl_blocks * config.loops
            cache, weights = 2 * _MEMBERS * job.rows, (2 + 2 * config.ffn_factor) * width
            return 4 * blocks * width * (cache + weights) / self.bytes_per_second
        shape = Shape(job.rows + job.queries, job.rows, job.columns)
        total = flops.encoder_flops(config, shape) + config.loops * flops.loop_flops(config, shape)
        return _MEMBERS * total / self.flops_per_second

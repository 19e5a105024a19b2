"""Cloud TPU slices by their accelerator type, as meshes to lower for and rates to project from."""

import re
from typing import NamedTuple

from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from tabloop_jax.errors import TabLoopError
from tabloop_jax.train.mesh import AXIS

# Assumptions, which no TPU has checked.
UTILISATION = 0.2  # The share of peak bfloat16 FLOPs that a step reaches.
LINK_BYTES_PER_SECOND = 45e9  # What each chip sends around the ring of an all-reduce.


class Chip(NamedTuple):
    kind: str  # As JAX names it.
    cores: int  # An accelerator type counts these.
    memory: int  # Bytes.
    peak_flops: float


CHIPS = {
    "v4": Chip("TPU v4", 2, 32 * 2**30, 275e12),
    "v5litepod": Chip("TPU v5 lite", 1, 16 * 2**30, 197e12),
    "v5p": Chip("TPU v5", 2, 95 * 2**30, 459e12),
    "v6e": Chip("TPU v6 lite", 1, 32 * 2**30, 920e12),
}


class Slice(NamedTuple):
    chip: Chip
    chips: int

    @classmethod
    def named(cls, accelerator_type: str) -> "Slice":
        name = accelerator_type.lower().replace("v5e-", "v5litepod-")
        match = re.fullmatch(rf"({'|'.join(CHIPS)})-([1-9]\d*)", name)
        if not match or int(match[2]) % CHIPS[match[1]].cores:
            raise TabLoopError(
                f"unknown accelerator type {accelerator_type!r}: use one like v4-32, "
                "v5litepod-32, v5p-32 or v6e-16"
            )
        return cls(CHIPS[match[1]], int(match[2]) // CHIPS[match[1]].cores)

    @property
    def mesh(self) -> AbstractMesh:
        device = AbstractDevice(self.chip.kind, self.chip.cores, "tpu")
        return AbstractMesh((self.chips,), (AXIS,), (AxisType.Auto,), abstract_device=device)

    def compute_seconds(self, flops_on_a_chip: float) -> float:
        return flops_on_a_chip / (UTILISATION * self.chip.peak_flops)

    def all_reduce_seconds(self, size: int) -> float:
        """A ring sends (n - 1) / n of the bytes twice."""
        return 2 * size * (1 - 1 / self.chips) / LINK_BYTES_PER_SECOND

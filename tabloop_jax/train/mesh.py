"""The one-axis data mesh, and compiling for it ahead of need."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tabloop_jax.runtime import usable_cores

AXIS = "data"
SPLIT = PartitionSpec(AXIS)
WHOLE = PartitionSpec()


def data_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    return Mesh(np.array(devices or jax.devices()), (AXIS,))


def sharded(function: Callable, mesh: Mesh, inputs: Any, outputs: Any, **jit_options: Any) -> Any:
    """Jits `function` under `shard_map`. Devices communicate only where it says so."""
    mapped = jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), (inputs, outputs))
    return jax.jit(mapped, in_shardings=shardings[0], out_shardings=shardings[1], **jit_options)


def place(tree: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    return jax.device_put(tree, NamedSharding(mesh, spec))


class Compiler:
    """Compiles each program once, several at a time, starting before they are needed."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(8, usable_cores()))
        self._programs: dict[Hashable, Future] = {}

    def request(self, name: Hashable, lower: Callable[[], jax.stages.Lowered]) -> Future:
        """The future executable called `name`."""
        if name not in self._programs:
            self._programs[name] = self._pool.submit(lambda: lower().compile())
        return self._programs[name]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

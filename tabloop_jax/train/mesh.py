"""The one-axis data mesh, and compiling for it ahead of need."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tabloop_jax import compiling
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
    return compiling.jit(
        mapped, in_shardings=shardings[0], out_shardings=shardings[1], **jit_options
    )


def place(tree: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    """Every process holds the same host arrays, and gives its own devices their parts."""
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
    )


class Compiler:
    """Compiles each program once, several at a time, starting before they are needed."""

    def __init__(self, threads: int = 8) -> None:
        self._pool = ThreadPoolExecutor(min(threads, usable_cores()))
        self._programs: dict[Hashable, Future] = {}

    def request(self, name: Hashable, trace: Callable[[], jax.stages.Traced]) -> Future:
        """The future executable called `name`."""
        if name not in self._programs:
            self._programs[name] = self._pool.submit(self.build, trace)
        return self._programs[name]

    def build(self, trace: Callable[[], jax.stages.Traced]) -> Any:
        return trace().lower().compile()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

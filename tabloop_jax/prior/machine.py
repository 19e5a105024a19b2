"""Runs many small programs at once, without running a branch that none of them takes.

Each lane works on one table and waits for one task. A task takes the lanes that wait for it, a
fixed number at a time under `vmap`, so an accelerator gets large kernels. With one lane nothing is
batched, and nested `switch`es skip their other branches, which suits a CPU.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

UNUSED = 2**30  # The spare places of a batch hold lane numbers from here up.


@dataclass(frozen=True)
class Lanes:
    """How much of the prior runs at once. It changes speed and memory; tables only by rounding."""

    count: int = 1  # Tables in progress, each with its own memory.
    batch: int = 1  # Tables that one task of typical size takes together.
    tile: int = 4  # Trees, centres or channels in one turn of an inner loop.

    @classmethod
    def for_platform(cls, platform: str, rows: int) -> "Lanes":
        """One lane on a CPU. At full size a GPU's take about a tenth of its memory."""
        if platform == "cpu":
            return cls()
        if platform == "tpu":
            count = min(512, max(4, 2**18 // rows))  # A v5e chip has only 16 GiB.
        else:
            memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**34)
            count = min(2048, max(4, 2 ** (memory.bit_length() - 17) // rows))
        return cls(count, max(1, count // 8), tile=32)


class Task(NamedTuple):
    """`run(state, lanes)` advances `batch` lanes. Spare places come last."""

    run: Callable[[Any, Int[Array, " batch"]], Any]
    batch: int


def each(function: Callable[[Array], Any], lanes: Int[Array, " batch"]) -> Any:
    """`vmap` over lanes, except that a single lane keeps its real control flow."""
    if len(lanes) > 1:
        # A spare place repeats the first lane: an idle lane's state may send a loop on for ever.
        return jax.vmap(function)(jnp.where(lanes < UNUSED, lanes, lanes[0]))
    return jax.tree.map(lambda leaf: leaf[None], function(lanes[0]))


def put(
    array: Array, lanes: Int[Array, " batch"], values: Array, start: Array | None = None
) -> Array:
    """Writes each lane's value, from `start` along its first axis. Spare places are dropped."""
    index = lanes[:, None] if start is None else jnp.stack([lanes, start], axis=1)
    if len(lanes) == 1 and start is not None:
        return jax.lax.dynamic_update_slice(array, values, (*index[0], *[0] * (array.ndim - 2)))
    numbers = jax.lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(1, array.ndim)),
        inserted_window_dims=(0,),
        scatter_dims_to_operand_dims=tuple(range(index.shape[1])),
    )
    return jax.lax.scatter(array, index, values, numbers, unique_indices=True, mode="drop")


def run_tasks[State](
    tasks: Sequence[Task], waiting: Callable[[State], Int[Array, " lanes"]], state: State
) -> State:
    """Runs until no lane waits. `waiting` gives each lane's task, or `len(tasks)` if it is done.

    A task runs while it has a full batch, or while no other task is fuller. Each has a loop of
    its own rather than a branch of one `switch`, because loops update their state in place.
    """
    batches = jnp.array([task.batch for task in tasks])

    def is_due(state: State, index: int) -> Array:
        wanted = waiting(state)
        if len(wanted) == 1:
            return wanted[0] == index
        fullness = jnp.sum(wanted == jnp.arange(len(tasks))[:, None], axis=1) / batches
        return (fullness[index] > 0) & (fullness[index] >= jnp.minimum(1, fullness.max()))

    def run_batch(state: State, index: int) -> State:
        wanted, task = waiting(state), tasks[index]
        if len(wanted) == 1:
            return task.run(state, jnp.zeros(1, jnp.int32))
        found, lanes = jax.lax.top_k((wanted == index).astype(jnp.float32), task.batch)
        return task.run(state, jnp.where(found > 0, lanes, UNUSED + jnp.arange(task.batch)))

    def sweep(state: State) -> State:
        for i in range(len(tasks)):
            due, run = functools.partial(is_due, index=i), functools.partial(run_batch, index=i)
            state = jax.lax.while_loop(due, run, state)
        return state

    return jax.lax.while_loop(lambda s: jnp.any(waiting(s) < len(tasks)), sweep, state)

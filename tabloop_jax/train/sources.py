"""Where training tables come from: the prior, on the device, or saved tables, through Grain."""

import copy
import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from tabloop_jax.config import TrainConfig
from tabloop_jax.data.saved_tables import table_stream
from tabloop_jax.errors import TabLoopError
from tabloop_jax.prior import Lanes, Request, Shape, draw_tables
from tabloop_jax.tables import Tables, stack
from tabloop_jax.train.batching import MicroBatch, Slot, draw_slots, tables_per_device
from tabloop_jax.train.mesh import SPLIT, WHOLE, Compiler, place, sharded

_MAX_LOOKAHEAD = 8192  # Micro-batches searched for tables of one length.


class Source(Protocol):
    def slots(self, step: int) -> list[Slot]:
        """The tables of a step."""

    def prepare(self, batch: MicroBatch) -> Future | None:
        """Starts any compilation that this micro-batch will need."""

    def load(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Tables]]:
        """Pairs each micro-batch with its tables, split over the mesh."""


def stream_key(seed: int, stage: int) -> Array:
    """The key from which a table's global index selects the table."""
    return jax.random.fold_in(jax.random.key(seed), stage)


class PriorSource:
    """Each device makes its own tables, many steps' worth in one call."""

    def __init__(self, config: TrainConfig, mesh: Mesh, compiler: Compiler, key: Array) -> None:
        self.config, self.mesh, self.compiler, self.key = config, mesh, compiler, key

    def slots(self, step: int) -> list[Slot]:
        return draw_slots(self.config, step)

    def prepare(self, batch: MicroBatch) -> Future:
        def trace() -> jax.stages.Traced:
            def sample(key: Array, request: Request) -> Tables:
                return draw_tables(key, request, self.config.prior, batch.rows, lanes, task)

            jitted = sharded(sample, self.mesh, (WHOLE, SPLIT), SPLIT)
            return jitted.trace(*jax.eval_shape(lambda: (self.key, self._request([batch]))))

        lanes, task = self._lanes(batch.rows), self.config.model.task
        return self.compiler.request(("prior", batch.rows), trace)

    def load(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Tables]]:
        ready: dict[int, deque[tuple[Tables, int]]] = {}
        (upcoming,) = itertools.tee(batches, 1)
        for batch in upcoming:
            size = len(batch.slots) // self.mesh.size
            if not ready.get(batch.rows):
                # Make this batch's tables together with those of the next batches of its length.
                ahead = itertools.islice(copy.copy(upcoming), _MAX_LOOKAHEAD)
                alike = (other for other in ahead if other.rows == batch.rows)
                pooled = [batch, *itertools.islice(alike, self._capacity(batch.rows) // size - 1)]
                request = place(self._request(pooled), self.mesh, SPLIT)
                pool = self.prepare(batch).result()(self.key, request)
                ready[batch.rows] = deque((pool, i * size) for i in range(len(pooled)))
            yield batch, _slicer(self.mesh, size, batch.columns)(*ready[batch.rows].popleft())

    def _lanes(self, rows: int) -> Lanes:
        return Lanes.for_platform(self.mesh.abstract_mesh.abstract_device.platform, rows)

    def _capacity(self, rows: int) -> int:
        """Tables in one device's pool: enough to keep its lanes busy for most of the call."""
        pools = len(self.config.prior.padded_rows)
        busy = max(8 * self._lanes(rows).count, 2**16 // rows) // pools
        return max(busy, tables_per_device(self.config, self.mesh.size, rows))

    def _request(self, batches: Sequence[MicroBatch]) -> Request:
        devices = self.mesh.size
        fields = np.array([[(s.number, *s.shape) for s in b.slots] for b in batches], np.int32)
        fields = np.concatenate(fields.reshape(len(batches), devices, -1, 4), axis=1)
        unused = self._capacity(batches[0].rows) - fields.shape[1]
        return Request(*np.pad(fields, ((0, 0), (0, unused), (0, 0))).reshape(-1, 4).T)


@functools.cache
def _slicer(mesh: Mesh, size: int, columns: int) -> jax.stages.Wrapped:
    def take(pool: Tables, start: Array) -> Tables:
        part = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), pool)
        return part._replace(x=part.x[..., :columns])

    return sharded(take, mesh, (SPLIT, WHOLE), SPLIT)


class SavedSource:
    """Replays saved tables in a seeded order, which is reshuffled for each epoch."""

    def __init__(self, config: TrainConfig, mesh: Mesh) -> None:
        self.config, self.mesh = config, mesh
        seed = int(np.random.default_rng([config.seed, config.stage]).integers(2**31))
        self.tables, (rows, columns) = table_stream(
            Path(config.saved_tables), seed, config.model.task
        )
        for name, size in (("max_rows", rows), ("max_columns", columns)):
            if size > getattr(config.prior, name):
                raise TabLoopError(f"{config.saved_tables} needs prior.{name} to be {size} or more")

    def slots(self, step: int) -> list[Slot]:
        def with_saved_shape(slot: Slot) -> Slot:
            x, _, context = self.tables[slot.number]
            return slot._replace(shape=Shape(len(x), context, x.shape[1]))

        return [with_saved_shape(slot) for slot in draw_slots(self.config, step)]

    def prepare(self, batch: MicroBatch) -> None:
        """Reading tables compiles nothing."""

    def load(self, batches: Iterable[MicroBatch]) -> Iterator[tuple[MicroBatch, Tables]]:
        for batch in batches:
            tables = [self.tables[slot.number] for slot in batch.slots]
            yield batch, place(stack(tables, batch.rows, batch.columns), self.mesh, SPLIT)

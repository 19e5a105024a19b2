"""The loss by loop count on a fixed set of prior tables, which no training run draws."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from tabloop_jax.config import CLASSIFICATION, REGRESSION, TrainConfig
from tabloop_jax.model import Params, Schedule, TabLoop
from tabloop_jax.model.network import Readout
from tabloop_jax.tables import Tables, abstract_tables, task_of
from tabloop_jax.train.batching import MicroBatch, independent_tables
from tabloop_jax.train.losses import SUPERVISED
from tabloop_jax.train.mesh import AXIS, SPLIT, WHOLE, Compiler, sharded
from tabloop_jax.train.sources import PriorSource, stream_key
from tabloop_jax.train.step import training_model

SEED, STAGE = 0, 0  # Training stages count from 1.
METRICS = {CLASSIFICATION: "heldout_log_loss", REGRESSION: "heldout_pinball"}


def losses(readout: Readout, tables: Tables) -> Float[Array, "B loops"]:
    return jax.vmap(SUPERVISED[task_of(tables.y)], (0, None), 1)(readout.logits, tables)


class Heldout:
    """The tables depend on the prior's settings alone, so runs are paired.

    They are remade for each scoring, which costs less than keeping long ones in memory.
    """

    def __init__(
        self,
        config: TrainConfig,
        mesh: Mesh,
        compiler: Compiler,
        measure: Callable[[Readout, Tables], Float[Array, "B loops ..."]] = losses,
    ) -> None:
        self.config, self.mesh, self.compiler, self.measure = config, mesh, compiler, measure
        self.source = PriorSource(config, mesh, compiler, stream_key(SEED, STAGE))
        self.batches = list(
            independent_tables(config, mesh.size, config.heldout_tables, SEED, STAGE)
        )

    def prepare(self, batch: MicroBatch) -> Future:
        loops = self.config.scored_loops

        def score(params: Params, tables: Tables) -> Float[Array, "B loops ..."]:
            model = training_model(self.config, batch.rows)
            model = replace(model, compute=replace(model.compute, unroll=False))
            readout = model.readout(params, tables, Schedule.loops(loops))
            return jax.lax.all_gather(self.measure(readout, tables), AXIS, tiled=True)

        def trace() -> jax.stages.Traced:
            jitted = sharded(score, self.mesh, (WHOLE, SPLIT), WHOLE)
            tables = abstract_tables(*batch.padded_shape, self.config.model.task)
            return jitted.trace(TabLoop(self.config.model).shapes, tables)

        self.source.prepare(batch)
        return self.compiler.request((self.measure, loops, batch.padded_shape), trace)

    def by_table(self, params: Params) -> Float[np.ndarray, "tables loops ..."]:
        """The measure of each table, the shortest first."""
        # Each is awaited: a long queue of gathers deadlocks CPU devices that have one thread each.
        values = [
            np.asarray(self.prepare(batch).result()(params, tables))
            for batch, tables in self.source.load(self.batches)
        ]
        is_real = [slot.shape.rows > 0 for batch in self.batches for slot in batch.slots]
        return np.concatenate(values, dtype=np.float64)[is_real]

    def mean(self, params: Params) -> dict[str, float]:
        """The mean over tables, for each loop count."""
        return {str(k): float(x) for k, x in enumerate(self.by_table(params).mean(axis=0), start=1)}

"""Log loss by loop count on a fixed set of prior tables, which no training run draws."""

from concurrent.futures import Future
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from tabloop_jax.config import TrainConfig
from tabloop_jax.model import Params, Schedule, TabLoop
from tabloop_jax.tables import Tables, abstract_tables
from tabloop_jax.train.batching import MicroBatch, independent_tables
from tabloop_jax.train.losses import cross_entropy
from tabloop_jax.train.mesh import AXIS, SPLIT, WHOLE, Compiler, sharded
from tabloop_jax.train.sources import PriorSource, stream_key
from tabloop_jax.train.step import training_model

SEED, STAGE = 0, 0  # Training stages count from 1.


class Heldout:
    """The tables depend on the prior's settings alone, so runs are paired.

    They are remade for each scoring, which costs less than keeping long ones in memory.
    """

    def __init__(self, config: TrainConfig, mesh: Mesh, compiler: Compiler) -> None:
        self.config, self.mesh, self.compiler = config, mesh, compiler
        self.source = PriorSource(config, mesh, compiler, stream_key(SEED, STAGE))
        self.batches = list(
            independent_tables(config, mesh.size, config.heldout_tables, SEED, STAGE)
        )

    def prepare(self, batch: MicroBatch) -> Future:
        def losses(params: Params, tables: Tables) -> Float[Array, "B loops"]:
            model = training_model(self.config, batch.rows)
            model = replace(model, compute=replace(model.compute, unroll=False))
            readout = model.readout(params, tables, Schedule.loops(self.config.scored_loops))
            by_table = jax.vmap(cross_entropy, (0, None), 1)(readout.logits, tables)
            return jax.lax.all_gather(by_table, AXIS, tiled=True)

        def trace() -> jax.stages.Traced:
            jitted = sharded(losses, self.mesh, (WHOLE, SPLIT), WHOLE)
            return jitted.trace(
                TabLoop(self.config.model).shapes, abstract_tables(*batch.padded_shape)
            )

        self.source.prepare(batch)
        return self.compiler.request(("heldout", batch.padded_shape), trace)

    def log_loss(self, params: Params) -> dict[str, float]:
        """The mean over tables, for each loop count."""
        losses = [
            self.prepare(batch).result()(params, tables)
            for batch, tables in self.source.load(self.batches)
        ]
        # The empty tables that fill a micro-batch have a loss of zero.
        mean = np.concatenate(losses).sum(axis=0, dtype=np.float64) / self.config.heldout_tables
        return {str(k): float(loss) for k, loss in enumerate(mean, start=1)}

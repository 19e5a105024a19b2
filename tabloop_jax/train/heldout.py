"""Log loss by loop count on a fixed set of prior tables, which no training run draws."""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from tabloop_jax.config import TrainConfig
from tabloop_jax.model import Params, Schedule, TabLoop
from tabloop_jax.prior import Shape, draw_shape
from tabloop_jax.tables import Tables, bucket
from tabloop_jax.train.batching import MicroBatch, Slot, chunks, tables_per_device
from tabloop_jax.train.losses import cross_entropy
from tabloop_jax.train.mesh import SPLIT, WHOLE, Compiler, abstract_tables, sharded
from tabloop_jax.train.sources import PriorSource, stream_key
from tabloop_jax.train.step import training_model

_SEED, _STAGE = 0, 0  # Training stages count from 1.
_EMPTY = Slot(0, Shape(0, 0, 0), 0)


def heldout_batches(config: TrainConfig, devices: int) -> Iterator[MicroBatch]:
    """Independent tables that depend on the prior's settings alone, so runs can be paired."""
    prior = config.prior
    rngs = (np.random.default_rng([_SEED, _STAGE, i]) for i in range(config.heldout_tables))
    slots = [Slot(i, draw_shape(rng, prior), 0) for i, rng in enumerate(rngs)]
    slots.sort(key=lambda slot: slot.shape.rows)
    for rows, run in itertools.groupby(slots, lambda s: bucket(s.shape.rows, prior.padded_rows)):
        alike, size = list(run), devices * tables_per_device(config, devices, rows)
        columns = bucket(max(slot.shape.columns for slot in alike), prior.padded_columns)
        for part in chunks(alike + [_EMPTY] * (-len(alike) % size), size):
            yield MicroBatch(0, part, rows, columns)


class Heldout:
    """Remakes the tables for each scoring, which costs less than keeping long ones in memory."""

    def __init__(self, config: TrainConfig, mesh: Mesh, compiler: Compiler) -> None:
        self.config, self.mesh, self.compiler = config, mesh, compiler
        self.source = PriorSource(config, mesh, compiler, stream_key(_SEED, _STAGE))
        self.batches = list(heldout_batches(config, mesh.size))

    def prepare(self, batch: MicroBatch) -> Future:
        def losses(params: Params, tables: Tables) -> Float[Array, "B loops"]:
            model = training_model(self.config, batch.rows)
            readout = model.readout(params, tables, Schedule.loops(self.config.scored_loops))
            return jax.vmap(cross_entropy, (0, None), 1)(readout.logits, tables)

        def lower() -> jax.stages.Lowered:
            params = jax.eval_shape(TabLoop(self.config.model).init, jax.random.key(0))
            jitted = sharded(losses, self.mesh, (WHOLE, SPLIT), SPLIT)
            return jitted.lower(params, abstract_tables(*batch.padded_shape))

        self.source.prepare(batch)
        return self.compiler.request(("heldout", batch.padded_shape), lower)

    def log_loss(self, params: Params) -> dict[str, float]:
        """The mean over tables, for each loop count."""
        losses = [
            self.prepare(batch).result()(params, tables)
            for batch, tables in self.source.load(self.batches)
        ]
        # The empty tables that fill a micro-batch have a loss of zero.
        mean = np.concatenate(losses).sum(axis=0, dtype=np.float64) / self.config.heldout_tables
        return {str(k): float(loss) for k, loss in enumerate(mean, start=1)}

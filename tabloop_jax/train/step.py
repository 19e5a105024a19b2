"""One optimiser step: each device sums its micro-batches' gradients, then one reduction follows."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from tabloop_jax.config import TrainConfig
from tabloop_jax.model import Params, TabLoop
from tabloop_jax.model.block import qassmax_signal
from tabloop_jax.tables import Tables, abstract_tables
from tabloop_jax.train.batching import MicroBatch
from tabloop_jax.train.losses import Losses, objective
from tabloop_jax.train.mesh import AXIS, SPLIT, WHOLE, Compiler, place, sharded
from tabloop_jax.train.optimizer import make_optimizer, rate_multiplier


class TrainState(NamedTuple):
    params: Params
    optimizer: Any


class Totals(NamedTuple):
    """A step's sums so far. Every array has a leading axis of devices."""

    gradients: Params
    losses: Losses


class StepMetrics(NamedTuple):
    finite: Bool[Array, ""]
    losses: Losses
    grad_norm: Float[Array, ""]  # Before clipping.
    rate_multiplier: Float[Array, ""]
    qassmax: Float[Array, ""]


def training_model(config: TrainConfig, rows: int) -> TabLoop:
    """The model for tables padded to `rows`, told how long the prior's contexts can be."""
    tile = 128 if rows >= 1024 else 8  # Fused kernels take keys in tiles of 128.
    bound = min(rows, tile * math.ceil(config.prior.max_context * rows / tile))
    least = int(config.prior.min_context * config.prior.min_rows)
    return TabLoop(config.model, config.compute, *(() if config.saved_tables else (bound, least)))


def initial_state(config: TrainConfig, params: Params) -> TrainState:
    """These weights, with a fresh optimiser: all of its state starts at zero."""
    shapes = jax.eval_shape(make_optimizer(config.optim).init, params)
    return TrainState(params, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))


def accumulate(
    config: TrainConfig, params: Params, totals: Totals, tables: Tables, k: Int[Array, " B"]
) -> Totals:
    """Adds one device's tables, which share their k, to its totals. Tables weigh equally."""
    model = training_model(config, tables.x.shape[1])

    def share(params: Params) -> tuple[Array, Losses]:
        losses = objective(model, params, tables, k[0], config.depth)
        losses = jax.tree.map(lambda x: x.sum() / config.batch_size, losses)
        return losses.loss, losses

    return jax.tree.map(jnp.add, totals, Totals(*jax.grad(share, has_aux=True)(params)))


def update(
    config: TrainConfig, state: TrainState, totals: Totals, step: Int[Array, ""]
) -> tuple[TrainState, Totals, StepMetrics]:
    """Applies the step if its loss and gradient are finite, and resets the totals to zero."""
    gradients, losses = jax.lax.psum(jax.tree.map(lambda x: x[0], totals), AXIS)
    updates, optimizer = make_optimizer(config.optim).update(
        gradients, state.optimizer, state.params
    )
    multiplier = rate_multiplier(step, config.steps, config.optim)
    params = optax.tree.add_scale(state.params, multiplier, updates)
    norm = optax.tree.norm(gradients)
    finite = jnp.isfinite(losses.loss + norm)
    state = optax.tree.where(finite, TrainState(params, optimizer), state)
    signal = qassmax_signal(jax.tree.map(lambda x: x[0], state.params["blocks"]))
    return (
        state,
        optax.tree.zeros_like(totals),
        StepMetrics(finite, losses, norm, multiplier, signal),
    )


class Stepper:
    """Runs steps on a mesh, with one compiled gradient program for each padded shape."""

    def __init__(self, config: TrainConfig, mesh: Mesh, compiler: Compiler) -> None:
        self.config, self.mesh, self.compiler = config, mesh, compiler
        self._state = jax.eval_shape(
            functools.partial(initial_state, config), TabLoop(config.model).shapes
        )
        scalar = jax.ShapeDtypeStruct((), np.float32)
        self._abstract_totals = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((mesh.size, *x.shape), x.dtype),
            Totals(self._state.params, Losses._make([scalar] * 3)),
        )

    @functools.cached_property
    def _totals(self) -> Totals:
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._abstract_totals)
        return place(zeros, self.mesh, SPLIT)

    def prepare_update(self) -> Future:
        def trace() -> jax.stages.Traced:
            specs = (WHOLE, SPLIT, WHOLE)
            function = functools.partial(update, self.config)
            jitted = sharded(function, self.mesh, specs, specs, donate_argnums=(0, 1))
            return jitted.trace(self._state, self._abstract_totals, np.int32(0))

        return self.compiler.request("update", trace)

    def prepare(self, batch: MicroBatch, config: TrainConfig | None = None) -> Future:
        config = config or self.config

        def trace() -> jax.stages.Traced:
            function, inputs = functools.partial(accumulate, config), (WHOLE, SPLIT, SPLIT, SPLIT)
            jitted = sharded(function, self.mesh, inputs, SPLIT, donate_argnums=1)
            tables = abstract_tables(*batch.padded_shape, config.model.task)
            return jitted.trace(self._state.params, self._abstract_totals, tables, tables.n_rows)

        return self.compiler.request(("gradients", batch.padded_shape, config.compute), trace)

    def step(
        self, state: TrainState, step: int, batches: Sequence[tuple[MicroBatch, Tables]]
    ) -> tuple[TrainState, StepMetrics]:
        """Takes one step, consuming `state`.

        Column attention in bfloat16 is the known source of non-finite gradients, so a step that
        has them is redone with the column encoder in float32 before it is given up.
        """
        state, metrics = self._attempt(self.config, state, step, batches)
        compute = self.config.compute
        if not metrics.finite and compute.dtype != "float32" and not compute.float32_columns:
            safer = dataclasses.replace(compute, float32_columns=True)
            config = dataclasses.replace(self.config, compute=safer)
            state, metrics = self._attempt(config, state, step, batches)
        return state, metrics

    def _attempt(
        self,
        config: TrainConfig,
        state: TrainState,
        step: int,
        batches: Sequence[tuple[MicroBatch, Tables]],
    ) -> tuple[TrainState, StepMetrics]:
        for batch, tables in batches:
            k = place(np.array([slot.loops for slot in batch.slots], np.int32), self.mesh, SPLIT)
            self._totals = self.prepare(batch, config).result()(
                state.params, self._totals, tables, k
            )
        apply = self.prepare_update().result()
        state, self._totals, metrics = apply(state, self._totals, np.int32(step))
        return state, jax.device_get(metrics)

"""The paper's losses, and the truncated unrolling that they are taken through."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from tabloop_jax.config import CLASSIFICATION, REGRESSION, DepthConfig
from tabloop_jax.model import Params, Schedule, TabLoop
from tabloop_jax.model.loop import State
from tabloop_jax.tables import LEVELS, Tables


class Losses(NamedTuple):
    """Each table's objective, and its two terms."""

    loss: Float[Array, " B"]
    supervised: Float[Array, " B"]
    consistency: Float[Array, " B"]


def query_mean(values: Float[Array, "B T"], is_query: Bool[Array, "B T"]) -> Float[Array, " B"]:
    return jnp.where(is_query, values, 0).sum(axis=-1) / jnp.maximum(is_query.sum(axis=-1), 1)


def cross_entropy(logits: Float[Array, "B T C"], tables: Tables) -> Float[Array, " B"]:
    """Eq. 4, over all ten logits whatever the table's class count."""
    labels = jnp.where(tables.is_query, tables.y, 0)
    per_row = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return query_mean(per_row, tables.is_query)


def pinball(quantiles: Float[Array, "B T C"], tables: Tables) -> Float[Array, " B"]:
    """The mean over levels a of max(a e, (a - 1) e), where e is the target less the quantile."""
    error = jnp.where(tables.is_query, tables.y, 0)[..., None] - quantiles
    return query_mean((error * (LEVELS - (error < 0))).mean(axis=-1), tables.is_query)


SUPERVISED = {CLASSIFICATION: cross_entropy, REGRESSION: pinball}


def latent_consistency(
    state: State, after: State, is_query: Bool[Array, "B T"]
) -> Float[Array, " B"]:
    """Eq. 6: how far one more loop moves a query's state, relative to its size."""
    target = jax.lax.stop_gradient(state)
    change = jnp.sum((after - target) ** 2, axis=-1)
    return query_mean(change / (jnp.sum(target**2, axis=-1) + 1e-6), is_query)


def truncated_loops(
    model: TabLoop, params: Params, x0: State, n_context: Array, k: Array, depth: DepthConfig
) -> State:
    """The state after `k` loops, of which only the last few carry gradient.

    X0 stays live throughout those, so the encoders still learn through the injections.
    """
    tail = min(depth.backprop_loops - depth.extra_loops, depth.max_loops)
    state, head = x0, jnp.maximum(k - tail, 0)
    if depth.max_loops > tail:
        frozen_params, frozen_x0 = jax.lax.stop_gradient((params, x0))
        schedule = Schedule.loops(head, length=depth.max_loops - tail)
        frozen = model.run(frozen_params, frozen_x0, frozen_x0, n_context, schedule).state
        state = jnp.where(head > 0, frozen, x0)
    # A branch around a loop makes backprop copy what it keeps, so loops that always run get none.
    certain = min(depth.min_loops, tail) if model.compute.unroll or depth.min_loops >= tail else 0
    if certain:
        schedule = Schedule.loops(certain, resumed=head > 0)
        state = model.run(params, state, x0, n_context, schedule).state
    if certain < tail:
        schedule = Schedule.loops(k - head - certain, tail - certain, head + certain > 0)
        state = model.run(params, state, x0, n_context, schedule).state
    return state


def objective(
    model: TabLoop, params: Params, tables: Tables, k: Int[Array, ""], depth: DepthConfig
) -> Losses:
    """The task's loss after `k` loops, plus the weighted consistency of one more."""
    x0 = model.encode(params, tables)
    if model.config.feeds_back:
        state = model.in_context(params, x0, tables.n_context)
    else:
        state = truncated_loops(model, params, x0, tables.n_context, k, depth)
    supervised = SUPERVISED[model.config.task](model.decode(params, state), tables)
    consistency = jnp.zeros_like(supervised)
    if depth.extra_loops:
        after = model.run(
            params, state, x0, tables.n_context, Schedule.loops(1, resumed=True)
        ).state
        consistency = latent_consistency(state, after, tables.is_query)
    return Losses(supervised + depth.consistency_weight * consistency, supervised, consistency)

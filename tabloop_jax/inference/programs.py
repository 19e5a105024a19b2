"""The network, cut into small jitted programs whose shapes depend on as little as possible.

They live at module level, so all estimators in a process share their compilations.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tabloop_jax.model import Params, Schedule, TabLoop
from tabloop_jax.model.block import KeysValues
from tabloop_jax.model.layers import apply
from tabloop_jax.model.loop import Run, State

_program = functools.partial(jax.jit, static_argnums=0)


@_program
def encode_columns(
    model: TabLoop,
    params: Params,
    groups: Float[Array, "B M T 3"],
    digits: Int[Array, "digits B T"],
    context: Int[Array, " B"] | list[KeysValues],
) -> tuple[Float[Array, "B M T D"], list[KeysValues]]:
    """Cells, averaged over the labels' digits, and any new summaries, as [digits, B, M, ...]."""
    batch, columns = groups.shape[:2]
    count = len(digits)
    groups, labels = jnp.tile(groups, (count, 1, 1, 1)), digits.reshape(count * batch, -1)
    if isinstance(context, list):
        context = jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), context)
    else:
        context = jnp.tile(context, count)
    cells, summaries = apply(
        model.encoder, params["encoder"], groups, labels, context, method="encode_columns"
    )
    summaries = [] if isinstance(context, list) else summaries  # Returning them would copy them.
    summaries = jax.tree.map(lambda x: x.reshape(count, batch, columns, *x.shape[1:]), summaries)
    return cells.reshape(count, batch, *cells.shape[1:]).mean(axis=0), summaries


@_program
def encode_rows(
    model: TabLoop, params: Params, cells: Float[Array, "B M T cell"], n_columns: Int[Array, " B"]
) -> State:
    return apply(model.encoder, params["encoder"], cells, n_columns, method="encode_rows")


@_program
def add_labels(model: TabLoop, params: Params, rows: State, labels: Int[Array, "B T"]) -> State:
    return apply(model.encoder, params["encoder"], rows, labels, method="add_labels")


def _one_loop(
    model: TabLoop,
    params: Params,
    state: State,
    x0: State,
    n_context: Array,
    resumed: Array,
    cache: KeysValues | None = None,
) -> Run:
    """A step for each block, so that one block is compiled however many there are."""
    block = jnp.arange(model.config.icl_blocks)
    schedule = Schedule(inject=(block > 0) | resumed, block=block)
    return model.run(params, state, x0, n_context, schedule, cache=cache)


@_program
def loop_context(
    model: TabLoop,
    params: Params,
    state: State,
    x0: State,
    n_context: Int[Array, " B"],
    resumed: Bool[Array, ""],
) -> tuple[State, KeysValues]:
    """One loop of the context rows, and the keys and values that each block made of them."""
    run = _one_loop(model, params, state, x0, n_context, resumed)
    return run.state, run.kept[0]


@_program
def loop_queries(
    model: TabLoop,
    params: Params,
    state: State,
    x0: State,
    n_context: Int[Array, " B"],
    resumed: Bool[Array, ""],
    cache: KeysValues,
) -> State:
    return _one_loop(model, params, state, x0, n_context, resumed, cache).state


@_program
def decode(model: TabLoop, params: Params, state: State) -> Float[Array, "B T C"]:
    return model.decode(params, state)

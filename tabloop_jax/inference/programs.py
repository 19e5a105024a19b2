"""The network, cut into small jitted programs whose shapes depend on as little as possible.

They live at module level, so all estimators in a process share their compilations. Keys and values
pass between them with heads first, as attention reads them, so that a cache is never copied.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Real

from tabloop_jax import compiling
from tabloop_jax.model import Params, Schedule, TabLoop
from tabloop_jax.model.attention import Peers
from tabloop_jax.model.block import KeysValues
from tabloop_jax.model.layers import apply
from tabloop_jax.model.loop import Run, State

Cells = Float[Array, "B M T cell"]
Groups = Float[Array, "B M 3 T"]
Digits = Real[Array, "digits B T"]
Summaries = list[KeysValues]  # For each column block: [digits, B, M, heads, inducing, size].

_program = functools.partial(compiling.jit, static_argnums=0)


def _swap_heads(pairs: Any) -> Any:
    return jax.tree.map(lambda x: x.swapaxes(-2, -3), pairs)


def _encode_columns(
    model: TabLoop, params: Params, groups: Groups, digits: Digits, context: Array | Summaries
) -> tuple[Cells, Summaries]:
    """Runs each digit of the labels as a table of its own, and averages their cells."""
    count, (batch, columns) = len(digits), groups.shape[:2]
    groups, labels = jnp.tile(groups.mT, (count, 1, 1, 1)), digits.reshape(count * batch, -1)
    cells, summaries = apply(
        model.encoder, params["encoder"], groups, labels, context, method="encode_columns"
    )
    summaries = jax.tree.map(lambda x: x.reshape(count, batch, columns, *x.shape[1:]), summaries)
    return cells.reshape(count, batch, *cells.shape[1:]).mean(axis=0), summaries


@functools.partial(compiling.jit, static_argnums=(0, 5))
def summarise_columns(
    model: TabLoop,
    params: Params,
    groups: Groups,
    digits: Digits,
    n_context: Int[Array, " B"],
    keep_cells: bool,
) -> tuple[Cells | None, Summaries]:
    """What some columns of the context leave for other rows to read."""
    n_context = jnp.tile(n_context, len(digits))
    cells, summaries = _encode_columns(model, params, groups, digits, n_context)
    return cells if keep_cells else None, _swap_heads(summaries)


@_program
def read_summaries(
    model: TabLoop, params: Params, groups: Groups, digits: Digits, summaries: Summaries
) -> Cells:
    flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[3:]), summaries)
    return _encode_columns(model, params, groups, digits, _swap_heads(flat))[0]


@_program
def encode_rows(model: TabLoop, params: Params, cells: Cells, n_columns: Int[Array, " B"]) -> State:
    return apply(model.encoder, params["encoder"], cells, n_columns, method="encode_rows")


@_program
def add_labels(model: TabLoop, params: Params, rows: State, labels: Real[Array, "B T"]) -> State:
    return apply(model.encoder, params["encoder"], rows, labels, method="add_labels")


def _one_block(
    model: TabLoop,
    params: Params,
    state: State,
    x0: State,
    n_context: Array,
    inject: Array,
    cache: KeysValues | None = None,
    peers: Peers | None = None,
) -> Run:
    """`params` holds a stack of one block, so one program serves every block and every depth."""
    return model.run(params, state, x0, n_context, Schedule(inject[None]), cache=cache, peers=peers)


@_program
def keys_values(
    model: TabLoop,
    params: Params,
    states: list[State],
    x0: list[State],
    n_context: Int[Array, " B"],
    inject: Bool[Array, ""],
) -> KeysValues:
    """What a block makes of the whole context. The rest of the block is never computed."""
    state, start = (jnp.concatenate(chunks, axis=1) for chunks in (states, x0))
    (made,) = _one_block(model, params, state, start, n_context, inject).kept
    return _swap_heads(jax.tree.map(lambda x: x[0], made))


@functools.partial(compiling.jit, static_argnames=("model", "peers"))
def advance(
    model: TabLoop,
    params: Params,
    state: State,
    x0: State,
    n_context: Int[Array, " B"],
    inject: Bool[Array, ""],
    cache: KeysValues,
    peers: Peers | None = None,
) -> State:
    """Takes a chunk of rows, of the context or the queries, through one block."""
    stack = jax.tree.map(lambda x: x[None], _swap_heads(cache))
    return _one_block(model, params, state, x0, n_context, inject, stack, peers).state


@_program
def compress(model: TabLoop, params: Params, state: State) -> State:
    return model.compress(params, state)


@_program
def decode(model: TabLoop, params: Params, state: State) -> Float[Array, "B T C"]:
    return model.decode(params, state)

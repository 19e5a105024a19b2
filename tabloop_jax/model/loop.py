"""The scan that runs Tab-Loop (Eq. 2), the untied models, and any edited order of blocks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tabloop_jax.model.schedule import Schedule

State = Float[Array, "B T D"]


def run_blocks(
    apply_block: Callable[[Any, State], State],
    blocks: Any,
    state: State,
    schedule: Schedule,
    inject: Callable[[State], State],
    tap: Callable[[State], Any] = lambda state: None,
    unroll: bool = False,
) -> tuple[State, Any]:
    """Eq. 2: S <- C(inject(S)) for each application of a block C.

    `blocks` holds the blocks' parameters, stacked on a leading axis. Returns the last state, and
    `tap` of the state after each step. A block index out of range makes the state NaN.
    """
    n_blocks = len(jax.tree.leaves(blocks)[0])
    whole_loop = [jax.tree.map(lambda x, i=i: x[i], blocks) for i in range(n_blocks)]

    def run_step(state: State, step: Schedule) -> State:
        first, *rest = whole_loop if step.block is None else [_select(blocks, step.block)]
        state = apply_block(first, jnp.where(step.inject, inject(state), state))
        for block in rest:
            state = apply_block(block, inject(state))
        return state

    def body(state: State, step: Schedule) -> tuple[State, Any]:
        if step.active is None:
            state = run_step(state, step)
        else:
            state = jax.lax.cond(step.active, run_step, lambda state, _: state, state, step)
        return state, tap(state)

    return jax.lax.scan(body, state, schedule, unroll=unroll)


def _select(blocks: Any, index: Array) -> Any:
    return jax.tree.map(lambda x: x.at[index].get(mode="fill", fill_value=jnp.nan), blocks)

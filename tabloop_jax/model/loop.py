"""The scan that runs Tab-Loop (Eq. 2), the untied models, and any edited order of blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from tabloop_jax.model.schedule import Schedule

State = Float[Array, "B T D"]


class Run(NamedTuple):
    state: State  # After the last step.
    taps: Any  # What `tap` made of the state after each step, stacked.
    kept: (
        Any  # For each block of a step, its second output, stacked. None if steps may be inactive.
    )


def run_blocks(
    apply_block: Callable[[Any, State], tuple[State, Any]],
    blocks: Any,
    state: State,
    schedule: Schedule,
    inject: Callable[[State], State],
    tap: Callable[[State], Any] = lambda state: None,
    unroll: bool = False,
    roll_blocks: bool = False,
) -> Run:
    """Eq. 2: S <- C(inject(S)) for each application of a block C.

    `blocks` holds the blocks' parameters, stacked on a leading axis. `apply_block` returns the new
    state, and anything else worth keeping. A block index out of range makes the state NaN.
    With `roll_blocks`, a whole loop is a scan too, which bounds the memory of recomputing it.
    """
    n_blocks = len(jax.tree.leaves(blocks)[0])
    whole_loop = [jax.tree.map(lambda x, i=i: x[i], blocks) for i in range(n_blocks)]

    def run_step(state: State, step: Schedule) -> tuple[State, Any]:
        if roll_blocks and step.block is None:
            each = Schedule((jnp.arange(n_blocks) > 0) | step.inject, block=jnp.arange(n_blocks))
            state, _, (stack,) = run_blocks(apply_block, blocks, state, each, inject)
            return state, [jax.tree.map(lambda x, i=i: x[i], stack) for i in range(n_blocks)]
        first, *rest = whole_loop if step.block is None else [_select(blocks, step.block)]
        state, *kept = apply_block(first, jnp.where(step.inject, inject(state), state))
        for block in rest:
            state, more = apply_block(block, inject(state))
            kept.append(more)
        return state, kept

    def body(state: State, step: Schedule) -> tuple[State, Any]:
        if step.active is None:
            state, kept = run_step(state, step)
        else:
            state, kept = (
                jax.lax.cond(step.active, lambda: run_step(state, step)[0], lambda: state),
                None,
            )
        return state, (tap(state), kept)

    state, (taps, kept) = jax.lax.scan(body, state, schedule, unroll=unroll)
    return Run(state, taps, kept)


def _select(blocks: Any, index: ArrayLike) -> Any:
    return jax.tree.map(lambda x: x.at[index].get(mode="fill", fill_value=jnp.nan), blocks)

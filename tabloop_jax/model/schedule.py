"""The order in which the in-context blocks run, as arrays: editing it compiles nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, Int

from tabloop_jax.errors import TabLoopError


class Schedule(NamedTuple):
    """One entry for each step of the scan.

    A step applies the block `block[i]`. If `block` is None, a step is a whole loop: every block in
    turn, with no indexing at run time.
    """

    inject: Bool[ArrayLike, " steps"]  # Whether X0 is injected before the step.
    active: Bool[ArrayLike, " steps"] | None = (
        None  # An inactive step costs nothing. None: all run.
    )
    block: Int[ArrayLike, " steps"] | None = None

    @classmethod
    def loops(
        cls, count: ArrayLike, length: int | None = None, resumed: ArrayLike = False
    ) -> "Schedule":
        """`count` whole loops. With a static `length` as its bound, `count` may be traced.

        The first loop starts without an injection, unless the state is `resumed` from earlier ones.
        """
        step = jnp.arange(count if length is None else length)
        return cls((step > 0) | resumed, None if length is None else step < count)

    @classmethod
    def of_blocks(
        cls, order: Sequence[int], length: int | None = None, resumed: bool = False
    ) -> "Schedule":
        """These blocks in this order. Schedules padded to one `length` share one compilation."""
        step = np.arange(len(order) if length is None else length)
        if len(step) < len(order):
            raise TabLoopError(f"a schedule of length {length} cannot hold {len(order)} blocks")
        block = np.pad(np.asarray(order, np.int32), (0, len(step) - len(order)))
        return cls((step > 0) | resumed, step < len(order), block)

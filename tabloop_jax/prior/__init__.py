"""TabICLv2's graph prior, as a pure jitted function of a key. docs/prior.md is the guide."""

from tabloop_jax.prior.machine import Lanes
from tabloop_jax.prior.sample import Request, Shape, draw_shape, draw_tables, sample_tables

__all__ = ["Lanes", "Request", "Shape", "draw_shape", "draw_tables", "sample_tables"]

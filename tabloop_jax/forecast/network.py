"""A patch transformer: the past's patches are its context, and learned tokens are its queries."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tabloop_jax.config import ModelConfig
from tabloop_jax.model import Params, TabLoop
from tabloop_jax.model.initial import initial_values
from tabloop_jax.model.layers import LayerNorm, Linear, apply
from tabloop_jax.model.loop import State

PATCH, STRIDE = 16, 8


class Windows(NamedTuple):
    """Each is cut from one channel. NaN is a gap."""

    past: Float[np.ndarray | Array, "B lookback"]
    future: Float[np.ndarray | Array, "B horizon"]


class Patches(nn.Module):
    """What comes before the blocks, and after them."""

    width: int
    queries: int

    @nn.compact
    def embed(self, patches: Float[Array, "B P 16"]) -> State:
        tokens = jnp.pad(
            Linear(self.width, name="patch")(patches), ((0, 0), (0, self.queries), (0, 0))
        )
        # Positions start as large as the values, or attention takes long to tell them apart.
        learned = self.param("positions", nn.initializers.normal(0.02), tokens.shape[1:])
        return tokens + learned + np.random.default_rng(0).normal(size=learned.shape)

    @nn.compact
    def read(self, queries: State) -> Float[Array, "B steps"]:
        return Linear(PATCH, name="head")(LayerNorm(name="norm")(queries)).reshape(len(queries), -1)


@dataclass(frozen=True)
class PatchNetwork:
    """Of `config`, only the in-context stage counts. Calling it gives the training loss."""

    config: ModelConfig
    lookback: int
    horizon: int

    @property
    def starts(self) -> np.ndarray:
        """Of the patches. The last one ends at the present."""
        return np.arange(self.lookback - PATCH, -1, -STRIDE)[::-1]

    @property
    def ends(self) -> Patches:
        return Patches(self.config.icl_width, math.ceil(self.horizon / PATCH))

    def init(self, seed: int) -> Params:
        return initial_values(_shapes(self), seed, self.config)

    def forecast(
        self, params: Params, past: Float[Array, "B lookback"]
    ) -> Float[Array, "B horizon"]:
        """Each window is standardised by its own past."""
        mean = jnp.nan_to_num(jnp.nanmean(past, axis=1, keepdims=True))
        centred = jnp.nan_to_num(past - mean)
        scale = jnp.sqrt(jnp.mean(centred**2, axis=1, keepdims=True))  # A flat past stays flat.
        z, n = centred / jnp.maximum(scale, 1e-5), len(self.starts)
        patches = z[:, self.starts[:, None] + np.arange(PATCH)]
        x0 = apply(self.ends, params["ends"], patches, method="embed")
        blocks = TabLoop(self.config, max_context=n, min_context=n)
        state = blocks.in_context(params, x0, jnp.full(len(past), n), group=self.ends.queries)
        future = apply(
            self.ends, params["ends"], blocks.refine(params, state[:, n:]), method="read"
        )
        return mean + scale * future[:, : self.horizon]

    def __call__(self, params: Params, windows: Windows) -> Float[Array, ""]:
        """The mean squared error over the values that are known."""
        is_known = ~jnp.isnan(windows.future)
        error = self.forecast(params, jnp.asarray(windows.past)) - jnp.nan_to_num(windows.future)
        return jnp.where(is_known, error**2, 0).sum() / jnp.maximum(is_known.sum(), 1)


@functools.cache
def _shapes(network: PatchNetwork) -> Params:
    def init(patches: Array) -> Params:
        both = network.ends.init(jax.random.key(0), patches, method=lambda m, x: m.read(m.embed(x)))
        return both["params"]

    blocks = {k: v for k, v in TabLoop(network.config).shapes.items() if not k.endswith("coder")}
    return {**blocks, "ends": jax.eval_shape(init, np.zeros((1, len(network.starts), PATCH), "f4"))}

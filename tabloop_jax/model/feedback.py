"""Latent chain-of-thought: the queries' states return as extra tokens for the next pass.

The context attends to itself alone, so it is the same in every pass, and a round runs only the
queries and their feedback. Tokens are grouped: a table's group is one row, and a forecast's is all
of its queries. Groups never see each other.
"""

from collections.abc import Callable, Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tabloop_jax.model.attention import Peers
from tabloop_jax.model.layers import MLP, LayerNorm
from tabloop_jax.model.loop import State


class Compress(nn.Module):
    """phi(LN(H)), plus one learned vector that marks feedback. Kinds other than "mlp" ablate it."""

    kind: str
    dtype: str

    @nn.compact
    def __call__(self, state: Float[Array, "*rows D"]) -> Float[Array, "*rows D"]:
        width, z = state.shape[-1], LayerNorm(name="norm")(state)
        if self.kind in ("mlp", "head"):
            z = MLP(width, width, self.dtype, name="mlp")(z)
        elif self.kind == "frozen":
            z = z @ np.random.default_rng(0).normal(0, width**-0.5, (width, width))
        elif self.kind == "constant":
            z = jnp.zeros_like(z)
        elif self.kind == "random":
            z = jnp.vectorize(_noise, signature="(d)->(d)")(jax.lax.stop_gradient(z))
        return z + self.param("marker", nn.initializers.normal(0.02), (width,))


def _noise(state: Float[Array, " D"]) -> Float[Array, " D"]:
    """Seeded by the bits of one channel, so it is new for every row and step, and needs no key."""
    return jax.random.normal(jax.random.key(state[0].view(jnp.int32)), state.shape)


def rounds(
    blocks: Callable[[State, Peers], State],
    compress: Callable[[State], State],
    queries: State,
    state: State,
    group: int = 1,
) -> Iterator[State]:
    """H_0, H_1, ... at the queries, where H_(r+1) = f([Q; Z_0; ...; Z_r]) and Z_r = phi(H_r).

    `queries` is Q, and `state` is H_0. Each round has more tokens, so rounds cannot be a scan.
    """
    batch, _, width = queries.shape
    tokens = queries.reshape(batch, -1, group, width)
    while True:
        yield state
        tokens = jnp.concatenate([tokens, compress(state).reshape(batch, -1, group, width)], axis=2)
        after = blocks(tokens.reshape(batch, -1, width), Peers(group, tokens.shape[2]))
        state = after.reshape(tokens.shape)[:, :, :group].reshape(queries.shape)

"""The attention block that all three stages use, with its two optional ways to modify queries."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from tabloop_jax.model.attention import Counts, Keys, Peers, Queries, attend, attend_with_peers
from tabloop_jax.model.layers import MLP, LayerNorm, Linear, affine, apply

QASSMAX_HIDDEN = 64
ROPE_BASE = 100_000.0


class KeysValues(NamedTuple):
    keys: Keys
    values: Keys


def rope(x: Queries) -> Queries:
    """Rotates channels i and i + E/2 of the token at position p by p * base^(-2i/E)."""
    half = x.shape[-1] // 2
    angle = np.arange(x.shape[1])[:, None, None] * ROPE_BASE ** (-np.arange(half) / half)
    cos = np.concatenate([np.cos(angle), np.cos(angle)], axis=-1, dtype=np.float32)
    sin = np.concatenate([-np.sin(angle), np.sin(angle)], axis=-1, dtype=np.float32)
    return (x * cos + jnp.roll(x, half, axis=-1) * sin).astype(x.dtype)


class QASSMax(nn.Module):
    """Query-aware scalable softmax: q * MLP_base(ln N) * (1 + tanh MLP_query(q)), in float32."""

    @nn.compact
    def __call__(self, q: Float[Array, "#B Q H E"], n_keys: Counts) -> Queries:
        assert n_keys is not None, "QASSMax needs the number of keys"
        heads, size = q.shape[-2:]
        log_n = jnp.log(jnp.maximum(n_keys, 1).astype(jnp.float32))
        base = MLP(QASSMAX_HIDDEN, heads * size, name="base")(log_n[:, None])
        gate = 1 + jnp.tanh(MLP(QASSMAX_HIDDEN, size, name="query")(q))
        return (q * gate * base.reshape(-1, 1, heads, size)).astype(q.dtype)


def qassmax_signal(block: dict) -> Float[Array, ""]:
    """The largest |MLP_base(ln 512)| of a block. Runaway growth is a sign of divergence."""
    base = block["qassmax"]["base"]
    mlp = MLP(QASSMAX_HIDDEN, len(base["output"]["bias"]))
    return jnp.max(jnp.abs(apply(mlp, base, jnp.log(jnp.full(1, 512.0)))))


class Block(nn.Module):
    """A pre-norm transformer block: Z = S + MHA(LN(S)) (Eq. 7), then Z + FFN(LN(Z)) (Eq. 8).

    The tokens attend to `context`, or to themselves if there is none, and one norm serves both.
    The block also returns the keys and values that it used, which can be passed as `context` later.
    With `peers`, a token also attends within its own group.
    The residual stream keeps the dtype in which the tokens arrive.
    """

    heads: int
    ffn_factor: int
    dtype: DTypeLike
    kernel: str
    qassmax: bool = False
    rotary: bool = False
    max_keys: int | None = None  # No key beyond this one is ever live.
    max_queries: int | None = None  # Update, and return, only this many leading tokens.

    @nn.compact
    def __call__(
        self,
        tokens: Float[Array, "#B Q D"],
        n_keys: Counts = None,
        context: Float[Array, "B K D"] | KeysValues | None = None,
        peers: Peers | None = None,
    ) -> tuple[Float[Array, "B Q D"], KeysValues]:
        width = tokens.shape[-1]
        # Stored as one matrix, because Muon orthogonalises it as one.
        kernel = self.param("qkv_kernel", nn.initializers.glorot_uniform(), (width, 3 * width))
        bias = self.param("qkv_bias", nn.initializers.zeros, (3 * width,))
        to_q, to_k, to_v = zip(jnp.split(kernel, 3, axis=1), jnp.split(bias, 3), strict=True)

        norm = LayerNorm(self.dtype, name="attention_norm")
        normed = norm(tokens)
        if not isinstance(context, KeysValues):
            live = slice(self.max_keys)
            sources = normed[:, live] if context is None else norm(context[:, live])
            k, v = self.project(sources, *to_k), self.project(sources, *to_v)
            context = KeysValues(rope(k) if self.rotary else k, v)
        q = self.project(normed[:, : self.max_queries], *to_q)
        q = rope(q) if self.rotary else q
        q = QASSMax(name="qassmax")(q, n_keys) if self.qassmax else q
        if peers is None:
            attended = attend(q, *context, n_keys, self.kernel)
        else:
            own = self.project(normed, *to_k), self.project(normed, *to_v)
            attended = attend_with_peers(q, context, n_keys, own, peers)

        output = Linear(width, self.dtype, name="attention_output")
        z = tokens[:, : self.max_queries] + output(attended.reshape(*q.shape[:2], width))
        ffn = MLP(self.ffn_factor * width, width, self.dtype, name="ffn")
        return z + ffn(LayerNorm(self.dtype, name="ffn_norm")(z)), context

    @nn.nowrap
    def project(self, x: Float[Array, "B Q D"], kernel: Array, bias: Array) -> Queries:
        return affine(x, kernel, bias, self.dtype).reshape(*x.shape[:2], self.heads, -1)

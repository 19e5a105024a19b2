"""Attention over the leading keys of each sequence. This is the only place that picks a kernel."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tabloop_jax.model.layers import precision
from tabloop_jax.tables import largest_divisor, leading

Queries = Float[Array, "B Q H E"]
Keys = Float[Array, "B K H E"]
Counts = Int[Array, " B"] | None

# The most attention scores that the chunked kernel holds at once.
CPU_SCORES = 2**19
ACCELERATOR_SCORES = 2**27
_LEAST_QUERIES = 64
_TPU_TILE = 128
_CUDA_GRID = 65_535


class Peers(NamedTuple):
    """Tokens come in groups of `size`: first `queries` queries, and then their feedback."""

    queries: int
    size: int

    @property
    def mask(self) -> Float[np.ndarray, "size size"]:
        """Within a group all tokens see each other, except that no query sees a query."""
        is_query = np.arange(self.size) < self.queries
        return np.where(is_query[:, None] & is_query, -1e30, 0)


def attend(q: Queries, k: Keys, v: Keys, n_keys: Counts = None, kernel: str = "auto") -> Queries:
    """softmax(q k' / sqrt(E)) v over each sequence's first `n_keys` keys, or over all of them.

    A fused kernel is used where it supports the shapes and dtype, and the chunked one elsewhere.
    """
    kernel = platform_kernel() if kernel == "auto" else kernel
    if kernel == "cudnn" and _suits_cudnn(q):
        return cudnn_attention(q, k, v, n_keys)
    if kernel == "pallas" and min(q.shape[1], k.shape[1]) >= _TPU_TILE:
        return pallas_attention(q, k, v, n_keys)
    return chunked_attention(q, k, v, n_keys, _score_budget())


def _score_budget() -> int:
    return CPU_SCORES if _target_platform() == "cpu" else ACCELERATOR_SCORES


def _target_platform() -> str:
    """That of the mesh being traced for, which in a dry run is not this machine's."""
    return (jax.sharding.get_abstract_mesh().abstract_device or jax.local_devices()[0]).platform


def platform_kernel() -> str:
    if _target_platform() == "tpu":
        return "pallas"
    device = jax.local_devices()[0]
    # cuDNN's fused attention needs an NVIDIA GPU from Ampere on.
    is_nvidia = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return "cudnn" if is_nvidia and float(device.compute_capability) >= 8 else "chunked"


def _suits_cudnn(q: Queries) -> bool:
    batch, _, _, head = q.shape
    return q.dtype == jnp.bfloat16 and head % 8 == 0 and head <= 128 and batch <= _CUDA_GRID


def cudnn_attention(q: Queries, k: Keys, v: Keys, n_keys: Counts) -> Queries:
    if n_keys is not None:
        # The kernel skips the padded keys. This also zeroes their gradients, whatever it leaves.
        live = leading(n_keys, k.shape[1])[..., None, None]
        k, v = jnp.where(live, k, 0), jnp.where(live, v, 0)
    return jax.nn.dot_product_attention(
        q, k, v, key_value_seq_lengths=n_keys, implementation="cudnn"
    )


def pallas_attention(q: Queries, k: Keys, v: Keys, n_keys: Counts) -> Queries:
    """The TPU flash kernel. Queries and live keys form segment 0, and padded keys segment 1."""
    from jax.experimental.pallas.ops.tpu import flash_attention as tpu

    def whole_tiles(x: Array) -> Array:
        tile = _TPU_TILE if x.shape[1] < 4096 else 4 * _TPU_TILE
        return jnp.pad(x, ((0, 0), (0, -x.shape[1] % tile), (0, 0), (0, 0)))

    n_queries, given = q.shape[1], k.shape[1]
    q, k, v = map(whole_tiles, (q, k, v))
    segments = None
    if n_keys is not None or k.shape[1] > given:
        n_keys = jnp.full(len(k), given) if n_keys is None else n_keys
        padded = ~leading(n_keys, k.shape[1])
        segments = tpu.SegmentIds(jnp.zeros(q.shape[:2], jnp.int32), padded.astype(jnp.int32))
    rows, keys = (math.gcd(x.shape[1], 512) for x in (q, k))
    blocks = tpu.BlockSizes(
        block_b=1,
        **dict.fromkeys(("block_q", "block_q_major_dkv", "block_q_dkv", "block_q_dq"), rows),
        **dict.fromkeys(("block_k", "block_k_dkv", "block_k_dq"), keys),
        **dict.fromkeys(("block_k_major", "block_k_major_dkv", "block_k_major_dq"), keys),
    )
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scale = q.shape[-1] ** -0.5
    out = tpu.flash_attention(q, k, v, segment_ids=segments, sm_scale=scale, block_sizes=blocks)
    return out.swapaxes(1, 2)[:, :n_queries]


def _einsum(subscripts: str, a: Array, b: Array) -> Array:
    exactness = precision(a.dtype)
    return jnp.einsum(subscripts, a, b, precision=exactness, preferred_element_type=jnp.float32)


def _by_query(subscripts: str, a: Float[Array, "N Q _"], b: Array) -> Float[Array, "N Q _"]:
    """`_einsum`. On a CPU, XLA's product of one row is twice as slow as an unfused one of two."""
    if a.shape[1] > 1 or _target_platform() != "cpu":
        return _einsum(subscripts, a, b)
    apart = jax.lax.optimization_barrier
    return apart(_einsum(subscripts, apart(jnp.pad(a, ((0, 0), (0, 1), (0, 0)))), b))[:, :1]


def plain_attention(
    q: Float[Array, "N Q E"],
    k: Float[Array, "N K E"],
    v: Float[Array, "N K E"],
    mask: Float[Array, "N K"] | None,
) -> Float[Array, "N Q E"]:
    """softmax(q k' + mask) v for N separate heads, through the whole score matrix in float32.

    The softmax's division comes after the product with the values, where the array is smaller.
    Backprop then keeps one matrix of scores, and passes over it once.
    """
    scores = _by_query("nqe,nke->nqk", q, k)
    scores = scores if mask is None else scores + mask[:, None]
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores).max(axis=-1, keepdims=True))
    mixed = _by_query("nqk,nke->nqe", weights.astype(v.dtype), v)
    return (mixed / weights.sum(axis=-1, keepdims=True)).astype(q.dtype)


def chunked_attention(q: Queries, k: Keys, v: Keys, n_keys: Counts, budget: int) -> Queries:
    """Takes a few heads, or a few queries of one, at a time. Backprop recomputes the scores."""
    (batch, queries, heads, size), keys = q.shape, k.shape[1]
    q, k, v = (x.swapaxes(1, 2).reshape(batch * heads, -1, size) for x in (q * size**-0.5, k, v))
    mask = None if n_keys is None else jnp.where(leading(n_keys.repeat(heads), keys), 0, -1e30)
    together = largest_divisor(batch * heads, budget // (queries * keys))
    chunks = math.ceil(queries / max(_LEAST_QUERIES, budget // keys))
    recomputed = jax.checkpoint(plain_attention, prevent_cse=False)

    def some_heads(inputs: tuple) -> Float[Array, "together Q E"]:
        q, *context = inputs
        if chunks == 1:
            return recomputed(q, *context)
        q = jnp.pad(q, ((0, 0), (0, -queries % chunks), (0, 0))).reshape(chunks, 1, -1, size)
        return jax.lax.map(lambda q: recomputed(q, *context), q).reshape(1, -1, size)[:, :queries]

    if batch * heads * queries * keys <= 2 * budget:
        out = plain_attention(q, k, v, mask)
    else:
        parts = jax.tree.map(lambda x: x.reshape(-1, together, *x.shape[1:]), (q, k, v, mask))
        out = jax.lax.map(some_heads, parts)
    return out.reshape(batch, heads, queries, size).swapaxes(1, 2)


def attend_with_peers(
    q: Queries, context: tuple[Keys, Keys], n_keys: Counts, own: tuple[Keys, Keys], peers: Peers
) -> Queries:
    """One softmax over the context's keys and those of the token's group, with no dense mask."""
    (batch, _, heads, size), (k, v) = q.shape, (x.swapaxes(1, 2) for x in context)
    mask = 0 if n_keys is None else jnp.where(leading(n_keys, k.shape[2]), 0, -1e30)[:, None, None]

    def one_group(qkv: list[Float[Array, "B H size E"]]) -> Float[Array, "B H size E"]:
        q, own_k, own_v = qkv
        far = _einsum("bhqe,bhke->bhqk", q, k) + mask
        near = _einsum("bhqe,bhke->bhqk", q, own_k) + peers.mask
        top = jnp.maximum(*(jax.lax.stop_gradient(x).max(-1, keepdims=True) for x in (far, near)))
        far, near = jnp.exp(far - top), jnp.exp(near - top)
        mixed = _einsum("bhqk,bhke->bhqe", far.astype(v.dtype), v)
        mixed += _einsum("bhqk,bhke->bhqe", near.astype(v.dtype), own_v)
        return (mixed / (far.sum(-1) + near.sum(-1))[..., None]).astype(q.dtype)

    qkv = [x.reshape(batch, -1, peers.size, heads, size) for x in (q * size**-0.5, *own)]
    qkv = [x.transpose(1, 0, 3, 2, 4) for x in qkv]
    together = max(16, 2 * _score_budget() // (batch * heads * peers.size * k.shape[2]))
    if len(qkv[0]) <= together:
        out = jax.vmap(one_group)(qkv)
    else:
        out = jax.lax.map(jax.checkpoint(one_group), qkv, batch_size=together)
    return out.transpose(1, 0, 3, 2, 4).reshape(q.shape)

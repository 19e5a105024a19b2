import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from experiments.speed import saturation
from tabloop_jax.model import attention
from tests.helpers import assert_trees_close


def inputs(batch, queries, keys, size):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(batch, n, 2, size)).astype(np.float32) for n in (queries, keys, keys)]


def sliced(q, k, v, n_keys):
    """JAX's own attention on the live keys of each sequence, with no mask."""
    parts = [jax.nn.dot_product_attention(q[i], k[i, :n], v[i, :n]) for i, n in enumerate(n_keys)]
    return jnp.stack(parts)


def with_gradients(function, qkv, n_keys):
    def run(*qkv):
        out, pull = jax.vjp(lambda *qkv: function(*qkv, n_keys), *qkv)
        return out, pull(jnp.cos(out))

    return jax.jit(run)(*qkv)


@pytest.mark.parametrize(("queries", "budget"), [(131, 10**6), (131, 3400), (131, 70), (1, 22)])
def test_chunks_match_unmasked_attention(queries, budget):
    qkv, n_keys = inputs(4, queries, 11, 4), np.array([11, 1, 6, 9], np.int32)
    chunked = functools.partial(attention.chunked_attention, budget=budget)
    assert_trees_close(
        with_gradients(chunked, qkv, n_keys), with_gradients(sliced, qkv, n_keys), 1e-4, 1e-5
    )


@pytest.mark.parametrize("kernel", ["chunked", "pallas"])
def test_bfloat16_gradients_survive_saturation(kernel):
    with pltpu.force_tpu_interpret_mode():
        assert 0 < saturation.gradient_error(50, kernel, keys=128) < 0.05


def test_memory_is_linear_in_rows():
    def scratch(rows):
        x = jax.ShapeDtypeStruct((1, rows, 8, 64), np.float32)
        gradient = jax.grad(lambda *qkv: attention.attend(*qkv).sum(), (0, 1, 2))
        return jax.jit(gradient).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert scratch(60_000) < min(4.5 * scratch(15_000), 2e9)


def test_the_tpu_kernel_matches_in_interpret_mode():
    qkv, n_keys = inputs(2, 130, 200, 16), np.array([200, 77], np.int32)
    with pltpu.force_tpu_interpret_mode():
        actual = jax.block_until_ready(with_gradients(attention.pallas_attention, qkv, n_keys))
    assert_trees_close(actual, with_gradients(sliced, qkv, n_keys), 1e-5)


def lowered_gradient(kernel, platform, rows, dtype):
    x, n_keys = jax.ShapeDtypeStruct((2, rows, 8, 16), dtype), np.array([5, 9], np.int32)
    gradient = jax.grad(
        lambda *qkv: attention.attend(*qkv, n_keys, kernel).sum().astype(float), (0, 1, 2)
    )
    return jax.jit(gradient).trace(x, x, x).lower(lowering_platforms=(platform,)).as_text()


def test_the_tpu_kernel_is_used_where_shapes_allow():
    assert "tpu_custom_call" in lowered_gradient("pallas", "tpu", 1024, jnp.bfloat16)
    assert "tpu_custom_call" not in lowered_gradient("pallas", "tpu", 104, jnp.bfloat16)


def test_cudnn_is_used_for_bfloat16(monkeypatch):
    # Lowering needs no GPU once the two questions about the installed one are answered.
    module = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{module}.check_cudnn_version", lambda: 91_000)
    monkeypatch.setattr(f"{module}.check_compute_capability", lambda _: True)
    assert "__cudnn$fmhaSoftmaxBackward" in lowered_gradient("cudnn", "cuda", 104, jnp.bfloat16)
    assert "cudnn" not in lowered_gradient("cudnn", "cuda", 104, jnp.float32)


@pytest.mark.parametrize(
    ("platform", "version", "capability", "kernel"),
    [
        ("cpu", "cpu", None, "chunked"),
        ("tpu", "libtpu", None, "pallas"),
        ("gpu", "PJRT C API\ncuda 12090", "9.0", "cudnn"),
        ("gpu", "PJRT C API\ncuda 12090", "7.5", "chunked"),
        ("gpu", "rocm 60300", "gfx942", "chunked"),
    ],
)
def test_each_platform_gets_its_kernel(monkeypatch, platform, version, capability, kernel):
    client = SimpleNamespace(platform_version=version)
    device = SimpleNamespace(platform=platform, client=client, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert attention.platform_kernel() == kernel

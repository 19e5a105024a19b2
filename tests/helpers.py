import contextlib
from pathlib import Path

import jax
import numpy as np

from tabloop_jax.config import ModelConfig
from tabloop_jax.tables import HostTable, Tables

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
TINY = ModelConfig(
    cell_width=8,
    column_blocks=1,
    column_heads=2,
    inducing_vectors=4,
    row_blocks=1,
    row_heads=2,
    cls_tokens=2,
    icl_blocks=2,
    icl_heads=2,
    zero_init=False,
)


def random_params(model, seed=0):
    """Fresh weights hide mistakes behind their zeros and ones, so every weight gets noise."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda x: x + rng.normal(0, 0.05, x.shape).astype(x.dtype), model.init(seed)
    )


def random_table(seed, rows, context, columns):
    x = np.random.default_rng(seed).normal(size=(rows, columns)).astype(np.float32)
    return HostTable(x, np.digitize(x[:, 0], [-0.4, 0.4]), context)


def noise_tables(key, request, config, rows, *_):
    """Stands in for the prior, which takes long to compile."""
    shape = (rows, config.max_columns)
    x = jax.vmap(lambda i: jax.random.normal(jax.random.fold_in(key, i), shape))(request.number)
    return Tables(x, (x[..., 0] > 0).astype("int32"), *request[1:])


def assert_trees_close(actual, expected, atol, rtol=0):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(a, b, atol=atol, rtol=rtol, err_msg=jax.tree_util.keystr(path))


@contextlib.contextmanager
def lowerings():
    """Collects an entry for each program that JAX lowers, whether or not its compile is cached."""
    seen = []

    def listen(event, *_, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)

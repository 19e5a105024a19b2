import os
import tempfile

import hypothesis
import jax
import pytest

from tabloop_jax import compiling, runtime

# Workers and subprocesses share one compile cache, which lasts for this run of the tests.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="tabloop-tests-")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _cache.name)
# Compiling takes most of the time, so LLVM's optimiser is off. XLA's own passes still run.
os.environ.update(JAX_PLATFORMS="cpu", JAX_DISABLE_MOST_OPTIMIZATIONS="1")
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
runtime.collect_garbage_rarely()

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def room_to_compile():
    compiling.make_room()

"""How this package's programs are compiled and kept. The options matter only on GPUs."""

import functools
from pathlib import Path

import jax

# Autotuning compiles and times dozens of kernels for each product, and cuBLAS needs none of that.
# XLA's search for softmax-like fusions takes many minutes on the prior's normalisations.
OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_disable_hlo_passes": "triton-softmax-rewriter",
}

# JAX takes options only on the outermost `jit`, so such a function cannot be called inside another.
jit = functools.partial(jax.jit, compiler_options=OPTIONS)


def make_room() -> None:
    """Drops JAX's compiled programs if the process is near Linux's limit on memory mappings.

    On a CPU a few dozen training programs can use them all, and XLA then aborts.
    """
    mappings, limit = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
    if limit.exists() and mappings.read_bytes().count(b"\n") > 0.7 * int(limit.read_bytes()):
        jax.clear_caches()

"""XLA's options for this package's programs. They apply to those alone, and matter only on GPUs."""

import functools

import jax

# Autotuning compiles and times dozens of kernels for each product, and cuBLAS needs none of that.
# XLA's search for softmax-like fusions takes over ten minutes on the prior's many normalisations.
OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_disable_hlo_passes": "triton-softmax-rewriter",
}

# JAX takes options only on the outermost `jit`, so such a function cannot be called inside another.
jit = functools.partial(jax.jit, compiler_options=OPTIONS)

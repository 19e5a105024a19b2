"""Process-wide settings that commands opt into. Importing the package changes none of them."""

import ctypes
import gc
import os
import platform
import sys
from pathlib import Path

import jax

from tabloop_jax.tables import largest_divisor

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4  # From glibc's malloc.h.


def use_compile_cache() -> None:
    """Keeps compiled programs between runs, in JAX_COMPILATION_CACHE_DIR or the user's cache."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "tabloop_jax" / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)


def collect_garbage_rarely() -> None:
    """Imports and traces make millions of live objects, which Python would search for cycles."""
    gc.set_threshold(200_000)


def reuse_freed_memory() -> None:
    """Stops glibc from returning blocks of up to 64 MiB, a thread's heap, to the system.

    On a CPU, XLA allocates a program's scratch memory anew for every call, and the page faults of
    touching it again can take a third of a training step.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TOP_PAD, 2**26)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def huge_pages() -> dict[str, str]:
    """The environment that makes a new process allocate in 2 MiB pages, unless it is set already.

    Scratch memory that is too large to reuse then costs 500 times fewer page faults.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] != "glibc" or "glibc.malloc.hugetlb" in tunables:
        return {}
    return {"GLIBC_TUNABLES": f"{tunables}:glibc.malloc.hugetlb=1".lstrip(":")}


def restart_with_huge_pages() -> None:
    """glibc reads that setting only as a process starts, so a command does this first."""
    if setting := huge_pages():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | setting)


def split_cpu(devices: int) -> None:
    """Makes the CPU this many devices, unless the user has chosen a count. GPUs are unaffected."""
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not chosen and jax.config.values["jax_num_cpu_devices"] < 0:
        jax.config.update("jax_num_cpu_devices", devices)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def tune_for_cpu(group_size: int) -> None:
    """Gives each core its own tables, which a small model's operations use better than threads."""
    reuse_freed_memory()
    devices = largest_divisor(group_size, usable_cores())
    split_cpu(devices)
    os.environ.setdefault("PJRT_NPROC", str(usable_cores() // devices))  # XLA's threads.

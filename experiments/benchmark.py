"""Times this package and `tabicl` side by side, with the same shapes and weights.

    pip install ".[benchmark]"
    python -m experiments.benchmark [--cases=predict,cached] [--output=speed.csv]

Times are in seconds. Every figure comes from a new process with an empty compile cache.
"""

import importlib.util
import tempfile
from pathlib import Path

from absl import flags

from experiments import command
from tabloop_jax.errors import TabLoopError
from tabloop_jax.files import local_path

CASES = flags.DEFINE_list("cases", None, "What to time. By default, all that suits the hardware.")
OUTPUT = flags.DEFINE_string("output", None, "A CSV file, rewritten after each result.")
COMPILE_PEER = flags.DEFINE_bool(
    "compile_peer", None, "Also train tabicl under torch.compile. By default, only on a GPU."
)


def main() -> None:
    if not importlib.util.find_spec("tabicl"):
        raise TabLoopError('the benchmark needs tabicl: pip install ".[benchmark]"')

    import pandas as pd

    from experiments.speed.cases import Cases
    from experiments.speed.floors import Machine
    from experiments.speed.timing import isolated
    from tabloop_jax.data.table_files import write_table
    from tabloop_jax.runtime import usable_cores

    machine, rows = isolated(Machine.measure), []
    print(
        f"{machine.name}, {usable_cores()} cores: {machine.flops_per_second / 1e9:,.0f} GFLOP/s, "
        f"{machine.bytes_per_second / 1e9:,.0f} GB/s"
    )
    with tempfile.TemporaryDirectory() as folder:
        compile_peer = not machine.is_cpu if COMPILE_PEER.value is None else COMPILE_PEER.value
        cases = Cases(machine, Path(folder), compile_peer)
        names = CASES.value or cases.usual
        if unknown := set(names) - set(cases.by_name):
            raise TabLoopError(f"unknown case {min(unknown)!r}: use {', '.join(cases.by_name)}")
        for row in (row for name in names for row in cases.by_name[name]()):
            figures = ", ".join(f"{k} {v:.3g}" for k, v in row.items() if k != "work")
            print(f"{row['work']}: {figures.replace(', floor nan', '')}", flush=True)
            rows.append({**row, "machine": machine.name})
            if OUTPUT.value:
                write_table(local_path(OUTPUT.value), pd.DataFrame(rows))


if __name__ == "__main__":
    command.run(main)

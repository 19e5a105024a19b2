"""Writes independent tables from the prior, and can draw a gallery of them.

python -m experiments.sample_prior --tables=512 --seed=0 --output=tables.npz --plot
"""

from pathlib import Path

from absl import flags

from experiments import command, plots, prior_tables
from tabloop_jax import runtime
from tabloop_jax.data.saved_tables import save_tables
from tabloop_jax.errors import TabLoopError
from tabloop_jax.files import local_path

read_config = command.define_config(str(Path(__file__).with_name("configs") / "paper.py"))
TABLES = flags.DEFINE_integer("tables", 512, "How many tables to make.", lower_bound=1)
SEED = flags.DEFINE_integer("seed", 0, "Selects the tables.", 0, 2**31 - 1)
OUTPUT = flags.DEFINE_string("output", "tables.npz", "The .npz file to write.")
PLOT = flags.DEFINE_bool("plot", False, "Also draw the first tables, in a .png beside the output.")


def main() -> None:
    config, output = read_config(), local_path(OUTPUT.value)
    if output.suffix != ".npz":
        raise TabLoopError(f"--output must end in .npz, unlike {output}")
    runtime.use_compile_cache()
    runtime.split_cpu(runtime.usable_cores())
    tables = prior_tables.sample(config, TABLES.value, SEED.value, config.stage)
    save_tables(output, tables)
    print(f"wrote {len(tables)} tables to {output}")
    if PLOT.value:
        plots.gallery(tables, output.with_suffix(".png"))
        print(f"drew {output.with_suffix('.png')}")


if __name__ == "__main__":
    command.run(main)

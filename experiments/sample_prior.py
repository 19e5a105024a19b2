"""Writes independent tables from the prior, and can draw a gallery of them.

python -m experiments.sample_prior --tables=512 --seed=0 --output=tables.npz --plot
"""

import time
from pathlib import Path

from absl import flags
from tqdm import tqdm

from experiments import command, plots
from tabloop_jax import runtime
from tabloop_jax.config import TrainConfig
from tabloop_jax.data.saved_tables import save_tables
from tabloop_jax.errors import TabLoopError
from tabloop_jax.tables import HostTable, unstack
from tabloop_jax.train import batching
from tabloop_jax.train.mesh import Compiler, data_mesh
from tabloop_jax.train.sources import PriorSource, stream_key

read_config = command.define_config(str(Path(__file__).with_name("configs") / "paper.py"))
TABLES = flags.DEFINE_integer("tables", 512, "How many tables to make.", lower_bound=1)
SEED = flags.DEFINE_integer("seed", 0, "Selects the tables.", 0, 2**31 - 1)
OUTPUT = flags.DEFINE_string("output", "tables.npz", "The .npz file to write.")
PLOT = flags.DEFINE_bool("plot", False, "Also draw the first tables, in a .png beside the output.")


def sample(config: TrainConfig, count: int, seed: int) -> list[HostTable]:
    mesh, compiler = data_mesh(), Compiler()
    batches = list(batching.independent_tables(config, mesh.size, count, seed, config.stage))
    source = PriorSource(config, mesh, compiler, stream_key(seed, config.stage))
    started = time.perf_counter()
    for program in [source.prepare(batch) for batch in batches]:
        program.result()
    compiled, tables = time.perf_counter(), {}
    with tqdm(total=count, unit="table", leave=False) as bar:
        for batch, made in source.load(batches):
            pairs = zip(batch.slots, unstack(made), strict=True)
            tables.update({slot.number: table for slot, table in pairs if slot.shape.rows})
            bar.update(len(tables) - bar.n)
    rate = count / (time.perf_counter() - compiled)
    print(f"compiled in {compiled - started:.0f} s, then made {rate:.1f} tables a second")
    return [tables[i] for i in range(count)]


def main() -> None:
    config, output = read_config(), Path(OUTPUT.value)
    if output.suffix != ".npz":
        raise TabLoopError(f"--output must end in .npz, unlike {output}")
    runtime.use_compile_cache()
    runtime.split_cpu(runtime.usable_cores())
    tables = sample(config, TABLES.value, SEED.value)
    save_tables(output, tables)
    print(f"wrote {len(tables)} tables to {output}")
    if PLOT.value:
        plots.gallery(tables, output.with_suffix(".png"))
        print(f"drew {output.with_suffix('.png')}")


if __name__ == "__main__":
    command.run(main)

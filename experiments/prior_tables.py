"""Makes independent tables from the prior, and brings them to the host."""

import time
import zlib
from pathlib import Path

from tqdm import tqdm

from tabloop_jax.config import TrainConfig
from tabloop_jax.data.saved_tables import load_tables, save_tables
from tabloop_jax.tables import HostTable, unstack
from tabloop_jax.train import batching, heldout
from tabloop_jax.train.mesh import Compiler, data_mesh
from tabloop_jax.train.sources import PriorSource, stream_key


def sample(config: TrainConfig, count: int, seed: int, stage: int) -> list[HostTable]:
    mesh, compiler = data_mesh(), Compiler()
    batches = list(batching.independent_tables(config, mesh.size, count, seed, stage))
    source = PriorSource(config, mesh, compiler, stream_key(seed, stage))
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


def heldout_tables(config: TrainConfig, folder: Path) -> list[HostTable]:
    """The tables that the trainer holds out under this config, made once and kept in `folder`."""
    count = config.heldout_tables
    task = config.model.task
    path = folder / f"{task}-{count}-{zlib.crc32(repr(config.prior).encode()):08x}.npz"
    if not path.exists():
        save_tables(path, sample(config, count, heldout.SEED, heldout.STAGE))
    return load_tables(path, task)

"""What the scan over loops costs: rolled or unrolled, with or without truncated backprop."""

import itertools
import json
import time
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

from experiments.speed.timing import first_and_warm
from tabloop_jax.config import DepthConfig, TrainConfig
from tabloop_jax.files import write_text
from tabloop_jax.model import TabLoop
from tabloop_jax.tables import HostTable, stack
from tabloop_jax.train.losses import objective
from tabloop_jax.train.step import training_model

LOOPS = (1, 2, 4, 8, 16, 32)
TRUNCATED = DepthConfig().backprop_loops


def variants(recipe: TrainConfig) -> Iterator[tuple[dict, TrainConfig]]:
    for k, unroll, truncate in itertools.product(LOOPS, (False, True), (False, True)):
        backprop = min(k, TRUNCATED) if truncate else k
        depth = DepthConfig(min_loops=k, max_loops=k, backprop_loops=backprop)
        config = replace(recipe, depth=depth, compute=replace(recipe.compute, unroll=unroll))
        yield {"loops": k, "unrolled": unroll, "truncated": truncate}, config


def measure(config: TrainConfig) -> dict[str, float | str]:
    """The loss's gradient for one of the recipe's largest tables, on one device."""
    rows, columns = config.prior.max_rows, config.prior.max_columns
    x = np.random.default_rng(0).normal(size=(rows, columns))
    table = HostTable(x, (x[:, 0] > 0).astype(int), int(config.prior.max_context * rows))
    model, k = training_model(config, rows), np.int32(config.depth.max_loops)
    inputs = jax.device_put((TabLoop(config.model).init(0), stack([table], rows, columns), k))
    gradient = jax.grad(lambda p, tables, k: objective(model, p, tables, k, config.depth).loss[0])
    start = time.perf_counter()
    program = jax.jit(gradient).lower(*inputs).compile()
    compiling, plan = time.perf_counter() - start, program.memory_analysis()
    assert plan is not None
    return {
        "compile_seconds": compiling,
        "step_seconds": first_and_warm(lambda: jax.block_until_ready(program(*inputs))).warm,
        "scratch_gb": plan.temp_size_in_bytes / 1e9,
        "device": jax.local_devices()[0].device_kind,
    }


def study(recipe: TrainConfig, folder: Path, measuring: bool) -> pd.DataFrame:
    """Each result is saved under its config, so equal variants, and reruns, measure nothing."""
    rows = []
    for names, config in tqdm(list(variants(recipe)), "measuring", leave=False, disable=None):
        settings = repr((config.model, config.prior, config.depth, config.compute))
        path = folder / "cache" / f"{zlib.crc32(settings.encode()):08x}.json"
        if measuring and not path.exists():
            write_text(path, json.dumps(measure(config)))
        if path.exists():
            rows.append(names | json.loads(path.read_text()))
    return pd.DataFrame(rows)

"""This package's side of each comparison."""

import contextlib
import dataclasses
import itertools
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import pandas as pd

from experiments.speed.timing import (
    Timing,
    between_steps,
    first_and_warm,
    peak_gb,
    resident_gb,
    seconds,
)
from experiments.speed.workloads import TUNING_STEPS, Job
from tabloop_jax import TabLoop, TrainConfig, runtime


def convert(checkpoint: Path, path: Path) -> None:
    """Writes the peer's weights as a model file, so that timing them imports no PyTorch."""
    from tabloop_jax import load_weights

    load_weights(checkpoint).save(path)


def predict(job: Job, checkpoint: Path) -> Timing:
    from tabloop_jax import TabLoopClassifier

    return first_and_warm(job.work(TabLoopClassifier(checkpoint)))


def finetune(job: Job, checkpoint: Path) -> Timing:
    from tabloop_jax import FitConfig, TabLoopClassifier
    from tabloop_jax.train import fitting

    settings = FitConfig(steps=TUNING_STEPS, held_out=0.1)  # The peer's share.
    return between_steps(
        job.work(TabLoopClassifier(checkpoint, finetune=settings)), fitting, "gradients_in_threads"
    )


def command(job: Job) -> Timing:
    """The whole process of `tabloop predict`, with the bundled model."""
    x, y, queries = job.data()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        pd.DataFrame(x).assign(y=y).to_csv("train.csv", index=False)
        pd.DataFrame(queries).to_csv("test.csv", index=False)
        files = {name: Path(f"{name}.csv").resolve() for name in ("train", "test", "output")}
        words = [sys.executable, "-m", "tabloop_jax", "predict", "--target=y"]
        words += [f"--{name}={path}" for name, path in files.items()]
        root = Path(runtime.__file__).parents[1]
        timing = first_and_warm(
            lambda: subprocess.run(words, cwd=root, check=True, stdout=subprocess.DEVNULL)
        )
    return timing._replace(peak_gb=resident_gb(resource.RUSAGE_CHILDREN))


def train(config: TrainConfig, steps: int) -> tuple[Timing, Timing]:
    """The trainer's own step, with the prior and with the tables given.

    The first time runs from nothing to the end of the first step.
    """
    from tabloop_jax.train import batching
    from tabloop_jax.train.mesh import WHOLE, Compiler, data_mesh, place
    from tabloop_jax.train.sources import PriorSource, stream_key
    from tabloop_jax.train.step import Stepper, initial_state

    start = time.perf_counter()
    runtime.use_compile_cache()
    if config.tune_for_cpu:
        runtime.tune_for_cpu(config.group_size)
    mesh, compiler = data_mesh(), Compiler()
    source = PriorSource(config, mesh, compiler, stream_key(config.seed, config.stage))
    stepper = Stepper(config, mesh, compiler)
    plan = [
        batch
        for step in range(steps)
        for batch in batching.micro_batches(config, mesh.size, step, source.slots(step))
    ]
    programs = [*map(source.prepare, plan), *map(stepper.prepare, plan), stepper.prepare_update()]
    state = place(initial_state(config, TabLoop(config.model).init(0)), mesh, WHOLE)
    for program in programs:
        program.result()

    def run(loaded: list | None = None, count: int = steps) -> None:
        nonlocal state
        by_step = itertools.groupby(loaded or source.load(plan), lambda pair: pair[0].step)
        for step, batches in itertools.islice(by_step, count):
            state, metrics = stepper.step(state, step, list(batches))
            if not metrics.finite:
                raise FloatingPointError(f"step {step} is not finite")

    run(count=1)
    first = time.perf_counter() - start
    ready = jax.block_until_ready(list(source.load(plan)))  # This also compiles their slicing.
    whole, given = seconds(run) / steps, seconds(lambda: run(ready)) / steps
    return Timing(first, whole, peak_gb()), Timing(first, given, peak_gb())


def gradient_gb(config: TrainConfig, rows: int, columns: int, most_loops: int) -> float:
    """The memory that XLA plans for one table's gradient. Nothing runs."""
    from tabloop_jax.tables import abstract_tables
    from tabloop_jax.train.losses import Losses
    from tabloop_jax.train.step import Totals, accumulate

    depth = dataclasses.replace(config.depth, max_loops=most_loops)
    config = dataclasses.replace(config, depth=depth)
    params, tables = TabLoop(config.model).shapes, abstract_tables(1, rows, columns)
    totals = Totals(params, Losses._make([jax.ShapeDtypeStruct((), "float32")] * 3))
    program = jax.jit(accumulate, static_argnums=0, donate_argnums=2)
    plan = program.lower(config, params, totals, tables, tables.n_rows).compile().memory_analysis()
    assert plan is not None
    return (plan.temp_size_in_bytes + plan.argument_size_in_bytes) / 1e9

"""Trains and scores one arm with one seed. Its folder holds its workdirs and its results."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from experiments.depth.arms import MILESTONES, Study
from tabloop_jax import TabLoopClassifier, checkpoint, interrupts, load_weights
from tabloop_jax.config import TrainConfig
from tabloop_jax.data.table_files import write_table
from tabloop_jax.errors import TabLoopError
from tabloop_jax.evaluation import sweep
from tabloop_jax.evaluation.suites import Entry
from tabloop_jax.files import write_text
from tabloop_jax.model.network import Readout
from tabloop_jax.tables import Tables
from tabloop_jax.train import workdir
from tabloop_jax.train.heldout import Heldout, losses
from tabloop_jax.train.mesh import Compiler, data_mesh
from tabloop_jax.train.metrics import read_metrics
from tabloop_jax.train.trainer import train

FORMAT_VERSION = 1
SUMMARY = "summary.json"  # Written last, so a run that has one has all of its results.
FINAL, CONTINUED = "stage 1", "stage 2"
EARLY = {f"{100 * i // MILESTONES}% of stage 1": i for i in (1, 2)}
_EARLY_LOOPS = 4


class Reading(NamedTuple):
    """A checkpoint, and the depths at which it is scored."""

    name: str
    path: Path
    config: TrainConfig
    loops: Sequence[int]


def state_change(states: Float[Array, "loops B T D"], tables: Tables) -> Float[Array, "B loops"]:
    """|S_k - S_(k-1)| / |S_(k-1)| over a table's query rows. The first loop has none."""
    queries = jnp.where(tables.is_query[..., None], states, 0)
    size, moved = (jnp.linalg.norm(x, axis=(2, 3)) for x in (queries, jnp.diff(queries, axis=0)))
    return jnp.pad((moved / size[:-1]).T, ((0, 0), (1, 0)), constant_values=jnp.nan)


def run_arm(
    study: Study,
    name: str,
    seed: int,
    folder: Path,
    suite: Sequence[Entry],
    should_pause: Callable[[], bool],
) -> None:
    """Resumes wherever it stopped. Raises `Paused` if asked to stop."""
    stages = {FINAL: (study.first_stage(name, seed), folder / "stage1")}
    if study.arms[name].continued:
        later = study.second_stage(name, seed, str(folder / "stage1"))
        stages[CONTINUED] = workdir.as_begun(later, folder / "stage2"), folder / "stage2"
    for config, path in stages.values():
        with interrupts.deferred():
            train(config, path, None, should_pause)

    readings, first = list(_readings(study, name, stages)), stages[FINAL][0]
    scored_on = [study.heldout_tables, [[r.name, list(r.loops)] for r in readings]]
    before = json.loads((folder / SUMMARY).read_text()) if (folder / SUMMARY).exists() else {}
    if before.get("scored_on") != scored_on:
        (folder / SUMMARY).unlink(missing_ok=True)
        # Every checkpoint meets stage 1's tables, so that the stages are paired too.
        on = replace(first, heldout_tables=study.heldout_tables)
        write_table(folder / "heldout.csv", _heldout(on, readings))
    if study.members:
        write_table(folder / "real.csv", _real(readings, suite, study.members, folder / "cache"))
    write_table(folder / "curve.csv", _curve(folder / "stage1"))
    saved = checkpoint.load(folder / "stage1")
    summary = {
        "format_version": FORMAT_VERSION,
        "parameters": sum(x.size for x in jax.tree.leaves(saved.params)),
        "steps": saved.step,
        "flops": saved.progress["flops"],
        "skipped": saved.progress["skipped"],
        "scored_on": scored_on,
    }
    write_text(folder / SUMMARY, json.dumps(summary))


def _readings(
    study: Study, name: str, stages: dict[str, tuple[TrainConfig, Path]]
) -> Iterator[Reading]:
    arm, (config, path) = study.arms[name], stages[FINAL]
    defaults = {config.model.loops for config, _ in stages.values()}
    loops = sorted({*study.loops, *defaults}) if arm.is_looped else [1]
    if config.model.feeds_back:  # Its cost grows with the square of the depth.
        loops = [k for k in loops if k <= 2 * arm.loops]
    for title, milestone in EARLY.items() if study.members else ():
        folder = path / checkpoint.FOLDER / str(milestone * config.milestone_every)
        yield Reading(
            title, folder, config, [k for k in loops if k <= max(_EARLY_LOOPS, arm.loops)]
        )
    for title, (config, path) in stages.items():
        yield Reading(title, path, config, loops)


def _heldout(config: TrainConfig, readings: Sequence[Reading]) -> pd.DataFrame:
    def measure(readout: Readout, tables: Tables) -> Float[Array, "B loops 2"]:
        return jnp.stack([losses(readout, tables), state_change(readout.states, tables)], -1)

    frames, mesh = [], data_mesh()
    with contextlib.closing(Compiler()) as compiler:
        for name, path, _, loops in readings:
            heldout = Heldout(replace(config, eval_loops=max(loops)), mesh, compiler, measure)
            values = heldout.by_table(load_weights(path).params)[:, np.array(loops) - 1]
            index = pd.MultiIndex.from_product([[name], range(len(values)), loops])
            frames.append(pd.DataFrame(values.reshape(-1, 2), index, ["log_loss", "state_change"]))
    return pd.concat(frames).rename_axis(["checkpoint", "dataset", "loops"]).reset_index()


def _real(
    readings: Sequence[Reading], suite: Sequence[Entry], members: int, cache: Path
) -> pd.DataFrame:
    methods = [
        sweep.checkpoint(r.name, TabLoopClassifier(r.path, n_estimators=members), max(r.loops))
        for r in readings
    ]
    scores, _ = sweep.evaluate(suite, methods, cache)
    if scores.empty:
        raise TabLoopError("no dataset could be scored")
    scores["loops"] = scores["loops"].astype(float).fillna(1).astype(int)
    read = {(r.name, k) for r in readings for k in r.loops}
    scores = scores[[pair in read for pair in zip(scores["model"], scores["loops"], strict=True)]]
    return scores.drop(columns="method").rename(columns={"model": "checkpoint"})


def _curve(path: Path) -> pd.DataFrame:
    """The held-out losses during training, with the FLOPs spent by then."""
    lines = read_metrics(path)
    spent = [(0, 0), *((line["step"], line["flops"]) for line in lines if "flops" in line)]
    rows = [
        (line["step"], np.interp(line["step"], *np.array(spent, float).T), int(k), loss)
        for line in lines
        for k, loss in line.get("heldout_log_loss", {}).items()
    ]
    return pd.DataFrame(rows, columns=["step", "flops", "loops", "log_loss"])

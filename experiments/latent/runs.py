"""Trains every arm on every dataset and seed. Each result is saved at once, so a rerun resumes."""

import queue
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pandas as pd
from tqdm import tqdm

from experiments.latent.arms import Arm
from experiments.latent.problems import Problem
from tabloop_jax.evaluation.sweep import Record, digest, remembered


def run_all(
    arms: Sequence[Arm], problems: Mapping[str, Problem], seeds: Sequence[int], cache: Path
) -> pd.DataFrame:
    """A row for each run, and for each simple model. A device takes one arm at a time."""
    idle, stopped = queue.SimpleQueue[jax.Device](), threading.Event()
    for device in jax.local_devices():
        idle.put(device)

    def described(name: str, arm: str, record: Record) -> Record:
        problem = problems[name]
        about = {"setting": problem.setting, "dataset": name, "metric": problem.metric, "arm": arm}
        return {**about, "score": record[problem.metric], **record}

    def run_arm(arm: Arm) -> list[Record]:
        rows = []
        with jax.default_device(device := idle.get()):
            try:
                for name, problem in problems.items():
                    for seed in seeds:
                        if stopped.is_set():
                            return []
                        key = digest(problem.digest, arm.model, seed)
                        (record,) = remembered(cache, key, problem.run, arm.model, seed)
                        record |= {"rounds": arm.rounds, "seed": seed}
                        rows.append(described(name, arm.name, record))
                        bar.update()
            finally:
                idle.put(device)
        return rows

    total = len(arms) * len(problems) * len(seeds)
    with (
        tqdm(desc="runs", total=total, smoothing=0) as bar,
        ThreadPoolExecutor(idle.qsize()) as pool,
    ):
        try:
            rows = [row for made in pool.map(run_arm, arms) for row in made]
        finally:
            stopped.set()
    for name, problem in problems.items():
        for check in problem.checks:
            (record,) = remembered(cache, digest(problem.digest, check), problem.check, check)
            rows.append(described(name, check, {**record, "rounds": 0}))
    return pd.DataFrame(rows)

"""Scores methods on a suite. Each result is saved under a digest of all that determines it."""

import dataclasses
import functools
import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

from tabloop_jax.data.datasets import read_ahead
from tabloop_jax.evaluation import baselines, scores
from tabloop_jax.evaluation.suites import Entry, Problem
from tabloop_jax.files import write_text
from tabloop_jax.inference.estimator import TabLoopEstimator
from tabloop_jax.tables import Rows
from tabloop_jax.weights import load_weights

FORMAT_VERSION = 1  # Part of every digest, so a result of another version is never misread.
_ENSEMBLE_VERSION = 2  # Raised when the same weights and settings come to predict otherwise.
Record = dict[str, Any]


class Method(NamedTuple):
    """`run(x, labels, train, test)` gives one record of scores, or one for each loop count."""

    name: str
    digest: str
    run: Callable[[pd.DataFrame, Rows, Rows, Rows], list[Record]]


class Outcome(NamedTuple):
    scores: pd.DataFrame  # A row for each dataset, split, model and loop count.
    failures: pd.DataFrame


def baseline(name: str) -> Method:
    return Method(name, digest(name), lambda *split: [baselines.score(name, *split)])


def checkpoint(name: str, estimator: TabLoopEstimator, loops: int | None = None) -> Method:
    """Every loop count up to `loops`, by default twice the model's depth, from one pass."""
    weights = load_weights(estimator.get_params()["checkpoint"], task=estimator.task)
    most = 1 if weights.config.untied else loops or weights.config.scored_loops
    settings = {**estimator.get_params(), "checkpoint": dataclasses.asdict(weights.config)}

    def run(x: pd.DataFrame, labels: Rows, train: Rows, test: Rows) -> list[Record]:
        records = scores.scores_by_loop(estimator, x, labels, train, test, most)
        return [{**records[0], "loops": None}] if weights.config.untied else records

    return Method(
        name, digest(_ENSEMBLE_VERSION, settings, most, *jax.tree.leaves(weights.params)), run
    )


def evaluate(
    entries: Sequence[Entry],
    methods: Sequence[Method],
    cache: Path,
    after_each: Callable[[Outcome], None] | None = None,
) -> Outcome:
    """What fails is reported, and tried again by the next call. The rest goes on."""
    records, failures = list[Record](), list[Record]()

    def outcome() -> Outcome:
        columns = ["dataset", "model", "error"]
        return Outcome(pd.DataFrame(records), pd.DataFrame(failures, columns=columns))

    def fail(dataset: str, model: str, error: Exception) -> None:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        tqdm.write(f"{dataset} failed{f' for {model}' * bool(model)}: {cause}")
        failures.append({"dataset": dataset, "model": model, "error": cause})

    loaded = read_ahead(entries, lambda entry: entry.load())
    for entry, problem in zip(tqdm(entries, "datasets", disable=None), loaded, strict=True):
        if isinstance(problem, Exception):
            fail(entry.name, "", problem)
        elif problem is not None:
            for method in methods:
                try:
                    records += list(_records(problem, method, cache))
                except Exception as error:  # Any model may fail in any way, memory included.
                    fail(problem.name, method.name, error)
        if after_each:
            after_each(outcome())
    return outcome()


def _records(problem: Problem, method: Method, cache: Path) -> Iterator[Record]:
    name, x, labels, splits = problem
    cells = pd.util.hash_pandas_object(x, index=False).to_numpy()
    key = functools.partial(digest, method.digest, list(map(str, x.dtypes)), cells, labels)
    for split, (train, test) in enumerate(splits):
        made = remembered(cache, key(train, test), method.run, x, labels, train, test)
        sizes = {"n_train": len(train), "n_test": len(test), "columns": x.shape[1]}
        shared = {"dataset": name, "split": split, **sizes, "classes": scores.count_classes(labels)}
        for record in made:
            loops = record.pop("loops", None)
            label = f"{method.name} k={loops}" if loops else method.name
            yield {**shared, "method": label, "model": method.name, "loops": loops, **record}


def remembered(
    cache: Path, key: str, run: Callable[..., list[Record]], *inputs: Any
) -> list[Record]:
    """The saved records of this key. If there are none, `run` makes them, and is timed."""
    path = cache / f"{key}.json"
    if not path.exists():
        start, made = time.perf_counter(), run(*inputs)
        seconds = time.perf_counter() - start
        write_text(path, json.dumps([{**record, "seconds": seconds} for record in made]))
    return json.loads(path.read_text("utf-8"))


def digest(*parts: Any) -> str:
    total = hashlib.sha256(str(FORMAT_VERSION).encode())
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        total.update(hashlib.sha256(part.tobytes() if is_array else repr(part).encode()).digest())
    return total.hexdigest()[:32]

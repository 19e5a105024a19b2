"""Benchmark suites: each is a list of datasets that load on demand, with their splits."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from tabloop_jax.config import CLASSIFICATION, REGRESSION, TASKS
from tabloop_jax.data import datasets, talent
from tabloop_jax.data.targets import guess_task
from tabloop_jax.errors import TabLoopError
from tabloop_jax.evaluation import scores
from tabloop_jax.files import local_path
from tabloop_jax.tables import HostTable, Rows, task_of

TABARENA_SUITE = 457
_MANY_CLASSES = 100
_TABARENA_SMALL = 2500  # Below this many rows TabArena uses ten repeats, and from it on three.


class Problem(NamedTuple):
    name: str
    x: pd.DataFrame
    labels: Rows
    splits: list[tuple[Rows, Rows]]  # Training and test rows.


class Entry(NamedTuple):
    name: str  # What to call it if it cannot be loaded.
    load: Callable[[], Problem | None]  # None if it is of the other task.


def named(
    suite: str, data: str, folds: int, max_train: int, max_test: int, task: str = CLASSIFICATION
) -> list[Entry]:
    """A suite of real tables, as the flags `--suite` and `--data` name it."""
    if suite.startswith("tabarena"):
        ids = data.split(",") if data else []
        if not all(word.isdecimal() for word in ids):
            raise TabLoopError(f"for TabArena, --data takes OpenML task ids, not {data!r}")
        return tabarena(list(dict.fromkeys(map(int, ids))), suite == "tabarena_lite", task)
    if not data:
        raise TabLoopError(f"--suite={suite} needs --data=FOLDER")
    if suite == "talent":
        return talent_folder(local_path(data), task)
    return folder(data, folds, max_train, max_test, task)


def folder(
    source: str, folds: int, max_train: int, max_test: int, task: str = CLASSIFICATION
) -> list[Entry]:
    """The first `folds` of five folds of each file, each part cut to its limit."""

    def load(name: str, path: str | Path) -> Problem:
        _, x, y, _ = datasets.load_dataset(path, task)
        if task != REGRESSION and y.nunique() > _MANY_CLASSES and guess_task(y) == REGRESSION:
            raise TabLoopError("its target looks continuous, and the task is classification")
        labels = scores.encode_labels(y, task)
        splits = [
            (scores.capped(train, labels, max_train), scores.capped(test, labels, max_test))
            for train, test in itertools.islice(scores.splits(labels), folds)
        ]
        return Problem(name, x, labels, splits)

    paths = datasets.find_datasets(source)
    stems = [Path(path).stem for path in paths]
    names = [s if stems.count(s) == 1 else Path(p).name for s, p in zip(stems, paths, strict=True)]
    return [Entry(n, functools.partial(load, n, p)) for n, p in zip(names, paths, strict=True)]


def usual_task(source: str) -> str:
    """That of most of a folder's tables, as their targets suggest."""
    loaded = datasets.read_ahead(
        datasets.find_datasets(source), lambda s: datasets.load_dataset(s, None)
    )
    tasks = [dataset.task for dataset in loaded if not isinstance(dataset, Exception)]
    return max(TASKS, key=tasks.count)


def tabarena(task_ids: Sequence[int], lite: bool, task: str = CLASSIFICATION) -> list[Entry]:
    """These OpenML tasks, or else TabArena's. Split `3 * repeat + fold` is TabArena's `fold`."""
    try:
        import openml
    except ImportError:
        raise TabLoopError('TabArena needs the OpenML client: pip install ".[openml]"') from None

    def load(task_id: int) -> Problem | None:
        tasks, found = openml.tasks, openml.tasks.get_task(task_id)
        if not isinstance(found, tasks.OpenMLSupervisedTask):
            return None
        if isinstance(found, tasks.OpenMLRegressionTask) != (task == REGRESSION):
            return None
        dataset = found.get_dataset()
        x, y, *_ = dataset.get_data(found.target_name, dataset_format="dataframe")
        stored, folds, _ = found.get_split_dimensions()
        repeats = min(stored, 10 if len(x) < _TABARENA_SMALL else 3)
        wanted = [(0, 0)] if lite else itertools.product(range(repeats), range(folds))
        splits = [found.get_train_test_split_indices(repeat=r, fold=f) for r, f in wanted]
        return Problem(dataset.name, x, scores.encode_labels(y, task), splits)

    try:
        task_ids = task_ids or openml.study.get_suite(TABARENA_SUITE).tasks or []
    except Exception as error:  # The client passes on whatever its HTTP library raises.
        raise TabLoopError(
            f"could not list TabArena's tasks at OpenML ({type(error).__name__}). "
            "Tasks that are in the client's cache can be named by their ids"
        ) from error
    return [Entry(f"task {i}", functools.partial(load, i)) for i in task_ids]


def talent_folder(root: Path, task: str = CLASSIFICATION) -> list[Entry]:
    """TALENT's one official split. The validation rows are not used."""

    def load(path: Path) -> Problem | None:
        if talent.task(path) != task:
            return None
        (x, y), (x_test, y_test) = (talent.read_part(path, part) for part in ("train", "test"))
        labels = scores.encode_labels(pd.concat([y, y_test]), task)
        return _one_split(path.name, pd.concat([x, x_test], ignore_index=True), labels, len(x))

    paths = sorted(info.parent for info in root.glob("*/info.json"))
    if not paths:
        raise TabLoopError(f"{root} is not TALENT's folder: no folder in it has an info.json")
    return [Entry(path.name, functools.partial(load, path)) for path in paths]


def synthetic(tables: Sequence[HostTable]) -> list[Entry]:
    """Tables of the prior, each split into its own context and queries."""

    def load(name: str, table: HostTable) -> Problem:
        labels = scores.encode_labels(pd.Series(table.y), task_of(table.y))
        return _one_split(name, pd.DataFrame(table.x), labels, table.n_context)

    named = {f"table {i}": table for i, table in enumerate(tables)}
    return [Entry(name, functools.partial(load, name, table)) for name, table in named.items()]


def _one_split(name: str, x: pd.DataFrame, labels: Rows, n_train: int) -> Problem:
    return Problem(name, x, labels, [(np.arange(n_train), np.arange(n_train, len(x)))])

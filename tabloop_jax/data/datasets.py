"""Real datasets, read ahead through Grain."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import grain
import pandas as pd
from sklearn import datasets

from tabloop_jax.data import targets
from tabloop_jax.data.table_files import is_table_file, read_labelled
from tabloop_jax.errors import TabLoopError
from tabloop_jax.files import local_path

BUNDLED = ("iris", "wine", "breast_cancer", "digits", "diabetes")  # They come with scikit-learn.
TARGET = "target"


class Dataset(NamedTuple):
    name: str
    x: pd.DataFrame
    y: pd.Series
    task: str


def find_datasets(source: str) -> list[str | Path]:
    """The CSV and Parquet files of a folder, or comma-separated names out of BUNDLED."""
    if set(names := source.split(",")) <= set(BUNDLED):
        return list(names)
    files = list(filter(is_table_file, sorted(local_path(source).glob("*"))))
    if not files:
        raise TabLoopError(
            f"{source!r} is neither a folder with CSV or Parquet files, nor names out of "
            f"{', '.join(BUNDLED)}"
        )
    return list(files)


def load_dataset(source: str | Path, task: str | None) -> Dataset:
    """With no `task`, the target's values decide it."""
    if isinstance(source, Path):
        x, y, _, task = read_labelled(source, TARGET, task=task)
        return Dataset(source.stem, x, y, task)
    x, y = getattr(datasets, f"load_{source}")(return_X_y=True, as_frame=True)
    return Dataset(source, x, y, task or targets.guess_task(y))


def read_ahead[Source, Loaded](
    sources: Sequence[Source], load: Callable[[Source], Loaded]
) -> Iterable[Loaded | Exception]:
    """Loads the next dataset while one is in use. One that cannot be read arrives as its error."""

    def attempt(index: int) -> Loaded | Exception:
        try:
            return load(sources[index])
        except Exception as error:  # Each format's library has error types of its own.
            return error

    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=1)
    indices = grain.MapDataset.range(len(sources))
    return indices.map(attempt).to_iter_dataset(options, allow_nones=True)

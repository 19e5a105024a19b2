"""Synthetic tables in .npz files, and a Grain stream over them.

A file holds `x` [tables, rows, columns] with each table's live columns first, `y` [tables, rows],
`n_features` [tables] and `n_context` [tables]. `n_rows` [tables] and `format_version` are optional.
"""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import grain
import numpy as np

from tabloop_jax.config import CLASSIFICATION, MAX_CLASSES
from tabloop_jax.errors import TabLoopError, check_version
from tabloop_jax.files import replacing
from tabloop_jax.tables import LABEL_DTYPES, HostTable, stack

FORMAT_VERSION = 1
_REQUIRED = ("x", "y", "n_features", "n_context")


def save_tables(path: Path, tables: Sequence[HostTable]) -> None:
    x, y, n_rows, n_context, n_columns = stack(tables, *largest(tables))
    sizes = {"n_rows": n_rows, "n_context": n_context, "n_features": n_columns}
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(file, allow_pickle=False, x=x, y=y, format_version=FORMAT_VERSION, **sizes)


def load_tables(path: Path, task: str = CLASSIFICATION) -> list[HostTable]:
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise TabLoopError(f"{path} is not a readable .npz file ({error})") from error
    check_version(path, int(arrays.get("format_version", FORMAT_VERSION)), FORMAT_VERSION)
    if missing := [name for name in _REQUIRED if name not in arrays]:
        raise TabLoopError(f"{path} lacks {', '.join(missing)}")
    x, y, n_columns, n_context = (arrays[name] for name in _REQUIRED)
    n_rows = arrays.get("n_rows", np.full(x.shape[:1], x.shape[1:2]))
    sizes = (n_rows, n_context, n_columns)
    if x.ndim != 3 or y.shape != x.shape[:2] or any(n.shape != x.shape[:1] for n in sizes):
        raise TabLoopError(
            f"{path} needs x [tables, rows, columns], y [tables, rows], sizes [tables]"
        )
    tables = []
    for i, (rows, context, columns) in enumerate(np.stack(sizes, axis=1).astype(int)):
        if not (1 <= context < rows <= x.shape[1] and 1 <= columns <= x.shape[2]):
            raise TabLoopError(f"{path}, table {i}: needs a context, a query, and sizes within x")
        table = HostTable(x[i, :rows, :columns], y[i, :rows], int(context))
        for name, values in (("x", table.x), ("y", table.y)):
            if not np.isfinite(values).all():
                raise TabLoopError(f"{path}, table {i}: {name} is not finite")
        if task == CLASSIFICATION and not np.isin(table.y, range(MAX_CLASSES)).all():
            raise TabLoopError(f"{path}, table {i}: labels must be 0 to {MAX_CLASSES - 1}")
        tables.append(table._replace(y=table.y.astype(LABEL_DTYPES[task])))
    return tables


def largest(tables: Sequence[HostTable]) -> tuple[int, int]:
    """The most rows, and the most columns."""
    return max(t.x.shape[0] for t in tables), max(t.x.shape[1] for t in tables)


def table_stream(path: Path, seed: int, task: str) -> tuple[grain.MapDataset, tuple[int, int]]:
    """An endless, indexable shuffle of the tables in a file or folder, and their largest size."""
    files = sorted(path.glob("*.npz")) if path.is_dir() else [path]
    tables = [table for file in files for table in load_tables(file, task)]
    if not tables:
        raise TabLoopError(f"{path} holds no tables")
    return grain.MapDataset.source(tables).shuffle(seed).repeat(), largest(tables)

"""Reads CSV and Parquet files as people save them, and writes predictions."""

import re
import tempfile
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import duckdb
import pandas as pd

from tabloop_jax.data.spreadsheet import Spelling, respell
from tabloop_jax.errors import TabLoopError
from tabloop_jax.files import replacing

_OFFLINE: dict = {"autoinstall_known_extensions": False}
_TITLE_ROWS = 50  # The header is looked for among this many leading rows.


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


class Labelled(NamedTuple):
    x: pd.DataFrame
    y: pd.Series  # Labels from a CSV file are text, as they were spelled.
    spelling: Spelling


def read_labelled(path: Path, target: str, decimal: str | None = None) -> Labelled:
    table, separator = _read(path, [target])
    (name,) = _find(table, [target], path)
    if table.empty:
        raise TabLoopError(f"{path} has no rows")
    labels = table.pop(name)
    if table.empty:
        raise TabLoopError(f"{path} has no column besides {name!r}")
    if labels.isna().any():
        row = int(labels.isna().argmax()) + 1
        raise TabLoopError(f"{path}: {name!r} is empty in data row {row}; fill or remove that row")
    x, spelling = _respell(table, path, separator, decimal, None)
    return Labelled(x, labels, spelling)


def read_features(path: Path, training: Labelled, decimal: str | None = None) -> pd.DataFrame:
    """The training table's columns, in its order, matched by header. Others are ignored."""
    columns = list(training.x.columns)
    table, separator = _read(path, columns)
    table = table[_find(table, columns, path)].set_axis(columns, axis="columns")
    return _respell(table, path, separator, decimal, training.spelling)[0]


def _respell(
    table: pd.DataFrame, path: Path, separator: str, decimal: str | None, training: Spelling | None
) -> tuple[pd.DataFrame, Spelling]:
    if is_parquet(path):
        return table, Spelling.of_typed(table)
    try:
        return respell(table, separator, decimal, training)
    except TabLoopError as error:
        raise TabLoopError(f"{path}: {error}") from None


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Writes Parquet or CSV, by the path's extension, all at once or not at all."""
    with replacing(path) as temporary:
        if is_parquet(path):
            table.to_parquet(temporary, index=False)
        else:
            table.to_csv(temporary, index=False)


def _key(name: object) -> str:
    """Headers match whatever their letter case and spacing."""
    return re.sub(r"[\s_]+", " ", str(name)).strip().casefold()


def _find(table: pd.DataFrame, wanted: Collection[str], path: Path) -> list[str]:
    counts = Counter(map(_key, table.columns))
    loosely = {_key(name): name for name in table.columns if counts[_key(name)] == 1}
    found = {name: name if name in table.columns else loosely.get(_key(name)) for name in wanted}
    if missing := [name for name, match in found.items() if match is None]:
        raise TabLoopError(f"{path} has no column {_few(missing)}; it has {_few(table.columns)}")
    return [match for match in found.values() if match is not None]


def _few(names: Collection[str]) -> str:
    return ", ".join(map(repr, list(names)[:12])) + ", ..." * (len(names) > 12)


def _read(path: Path, expected: Collection[str]) -> tuple[pd.DataFrame, str]:
    """The table, and its separator if it is CSV."""
    if not path.is_file():
        raise TabLoopError(f"there is no file {path}")
    try:
        if is_parquet(path):
            return pd.read_parquet(path).reset_index(drop=True).rename(columns=str), ""
        cells, separator = _read_cells(path)
    except (duckdb.Error, ValueError, OSError) as error:
        cause = " ".join(str(error).split("\n\n")[0].split())[:300]
        raise TabLoopError(f"cannot read {path} as Parquet or as UTF-8 CSV: {cause}") from error
    return _below_header(cells, expected, path), separator


def _read_cells(path: Path) -> tuple[pd.DataFrame, str]:
    """Every cell as text. DuckDB finds the separator."""
    options = "header = false, all_varchar = true, quote = '\"', comment = '', null_padding = true"
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=_OFFLINE) as connection:
        # A copy with one kind of line end, under a name that DuckDB cannot take for a pattern.
        copy = Path(folder) / "table.csv"
        copy.write_text(path.read_text("utf-8-sig"), "utf-8")
        sniffed = connection.execute(f"SELECT Delimiter FROM sniff_csv(?, {options})", [str(copy)])
        separator = sniffed.fetchall()[0][0]
        query = f"FROM read_csv(?, {options}, parallel = false, hive_partitioning = false)"
        return connection.execute(query, [str(copy)]).df(), separator


def _below_header(cells: pd.DataFrame, expected: Collection[str], path: Path) -> pd.DataFrame:
    """Finds the header by the names that it should hold, and drops empty rows and columns."""
    cells = cells.astype("string").apply(lambda column: column.str.strip())
    cells = cells.mask(cells.eq("").fillna(False)).dropna(how="all")
    if cells.empty:
        raise TabLoopError(f"{path} is empty")
    keys, top = set(map(_key, expected)), cells.head(_TITLE_ROWS).to_numpy(object, na_value="")
    matches = [len(keys.intersection(map(_key, row))) for row in top]
    # A title that happens to be a column's name fills one cell, and the header more.
    at = max(range(len(top)), key=lambda i: (matches[i], sum(map(bool, top[i])) > 1))
    names = [name or f"column {i}" for i, name in enumerate(top[at], start=1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1 and matches[at]]:
        raise TabLoopError(f"{path} has more than one column named {_few(repeated)}")
    table = cells.iloc[at + 1 :].set_axis(names, axis="columns").reset_index(drop=True)
    # A column without a name may be a saved row index, or what a trailing separator leaves.
    named = top[at].astype(bool)
    stray = table.iloc[:, 1:].loc[:, ~named[1:]].notna().any(axis="columns")
    if matches[at] and stray.any():
        raise TabLoopError(
            f"{path}: data row {stray.argmax() + 1} has a value in a column with no header"
        )
    return table.loc[:, named]

"""Reads CSV and Parquet files as people save them, and writes predictions."""

import re
import tempfile
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pandas as pd

from tabloop_jax.config import CLASSIFICATION, REGRESSION
from tabloop_jax.data import parsing, series, targets
from tabloop_jax.data.spreadsheet import Spelling, respell
from tabloop_jax.errors import TabLoopError
from tabloop_jax.files import replacing

_OFFLINE: dict = {"autoinstall_known_extensions": False}
_TITLE_ROWS = 50  # The header is looked for among this many leading rows.


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def is_table_file(path: Path) -> bool:
    return is_parquet(path) or path.suffix.lower() == ".csv"


class Labelled(NamedTuple):
    x: pd.DataFrame
    y: pd.Series  # Classes that are fractions, or from a CSV file, are text.
    spelling: Spelling
    task: str


def read_labelled(
    path: Path, target: str, decimal: str | None = None, task: str | None = CLASSIFICATION
) -> Labelled:
    """With no `task`, the target's values decide it."""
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
    if task == REGRESSION or (task is None and not targets.are_few(labels)):
        as_number = Spelling({name: ""}, decimal=spelling.decimal)
        plain = _respell(labels.to_frame(), path, separator, decimal, as_number)[0][name]
        plain = plain.where(plain.notna(), labels)  # An error then names the "NA" that it met.
        if (task or targets.guess_task(plain)) == REGRESSION:
            return Labelled(
                x, pd.Series(targets.as_numbers(plain), name=name), spelling, REGRESSION
            )
    if pd.api.types.is_float_dtype(labels) and (labels % 1).any():
        labels = labels.astype(str)  # A classifier takes fractions for a measurement.
    return Labelled(x, labels, spelling, CLASSIFICATION)


def read_series(
    path: Path, time: str | None = None, wanted: Collection[str] = (), decimal: str | None = None
) -> tuple[pd.DataFrame, Any]:
    """These columns, or all, beside the times as they were spelled; and the times' name, if any."""
    table, separator = _read(path, [*wanted, *filter(None, [time])], keep_index=True)
    name: Any = _find(table, [time], path)[0] if time else series.time_column(table)
    if not (wanted or time or is_parquet(path)) and _is_a_row_of_values(table.columns, name):
        raise TabLoopError(f"{path} starts with {_few(table.columns)}: add a row of column names")
    if name is None and (holes := table.index.diff() > 1).any():
        raise TabLoopError(
            f"{path} has an empty row after data row {holes.argmax()}, and no times to tell "
            "whether it is a step: write NA there, or remove it"
        )
    times, rest = (None, table) if name is None else (table[name], table.drop(columns=name))
    rest = rest[_find(rest, wanted, path)] if wanted else rest
    return pd.concat([times, _respell(rest, path, separator, decimal, None)[0]], axis=1), name


def _is_a_row_of_values(header: pd.Index, time: Any) -> bool:
    """Numbers that count from zero are names: pandas writes them for columns without any."""
    numbers = parsing.parse_numbers(parsing.as_text(header.to_series()))
    are_values = pd.notna(numbers).all() and list(numbers) != list(range(len(header)))
    return are_values or parsing.looks_like_date(str(time))


def has_column(path: Path, name: str) -> bool:
    return _key(name) in map(_key, _read(path, [name])[0].columns)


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


def _read(
    path: Path, expected: Collection[str], keep_index: bool = False
) -> tuple[pd.DataFrame, str]:
    """The table, and its separator if it is CSV. `keep_index` keeps a saved index of dates, or
    with a name, as a column, and leaves a hole in the row numbers for each empty row.
    """
    if not path.is_file():
        raise TabLoopError(f"there is no file {path}")
    try:
        if is_parquet(path):
            table = pd.read_parquet(path)
            is_kept = keep_index and _holds_data(table.index, table.columns)
            return table.reset_index(drop=not is_kept).rename(columns=str), ""
        cells, separator = _read_cells(path)
    except (duckdb.Error, ValueError, OSError) as error:
        cause = " ".join(str(error).split("\n\n")[0].split())[:300]
        raise TabLoopError(f"cannot read {path} as Parquet or as UTF-8 CSV: {cause}") from error
    return _below_header(cells, expected, path, keep_index), separator


def _holds_data(index: pd.Index, columns: pd.Index) -> bool:
    if any(index.names):
        return not columns.isin(index.names).any()
    return series.time_column(index.to_frame()) is not None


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


def _below_header(
    cells: pd.DataFrame, expected: Collection[str], path: Path, keep_index: bool
) -> pd.DataFrame:
    """Finds the header by the names that it should hold, and drops empty rows and columns."""
    cells = cells.astype("string").apply(lambda column: column.str.strip())
    cells = cells.mask(cells.eq("").fillna(False)).dropna(how="all")
    if cells.empty:
        raise TabLoopError(f"{path} is empty")
    keys, top = set(map(_key, expected)), cells.head(_TITLE_ROWS).to_numpy(object, na_value="")
    matches = [len(keys.intersection(map(_key, row))) for row in top]
    # A title that happens to be a column's name fills one cell, and the header more.
    # So does the header above a saved index, but it leaves the first cell empty.
    at = max(range(len(top)), key=lambda i: (matches[i], any(top[i][1:])))
    is_header = matches[at] or not keys
    names = [name or f"column {i}" for i, name in enumerate(top[at], start=1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1 and is_header]:
        raise TabLoopError(f"{path} has more than one column named {_few(repeated)}")
    table = cells.iloc[at + 1 :].set_axis(names, axis="columns")
    # A column without a name may be a saved row index, or what a trailing separator leaves.
    named = top[at].astype(bool)
    stray = table.iloc[:, 1:].loc[:, ~named[1:]].notna().any(axis="columns")
    if is_header and stray.any():
        raise TabLoopError(
            f"{path}: data row {stray.argmax() + 1} has a value in a column with no header"
        )
    named[0] |= keep_index and series.time_column(table.iloc[:, :1]) is not None
    table = table.loc[:, named]
    return table if keep_index else table.reset_index(drop=True)

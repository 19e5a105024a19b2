"""Reads CSV and Parquet files as people save them, and writes predictions."""

import glob
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import duckdb
import pandas as pd

from tabloop_jax.data.spreadsheet import typed_columns
from tabloop_jax.errors import TabLoopError
from tabloop_jax.files import replacing

_TITLE_ROWS = 50  # The header is looked for among this many leading rows.


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def read_labelled(
    path: Path, target: str, decimal: str | None = None
) -> tuple[pd.DataFrame, pd.Series]:
    """The features and the labels. Labels from a CSV file stay text, as they were spelled."""
    table = _read(path, [target])
    (name,) = _find(table, [target], path)
    if table.empty:
        raise TabLoopError(f"{path} has no rows")
    labels = table.pop(name)
    if table.empty:
        raise TabLoopError(f"{path} has no column besides {name!r}")
    if labels.isna().any():
        row = int(labels.isna().argmax()) + 1
        raise TabLoopError(f"{path}: {name!r} is empty in data row {row}; fill or remove that row")
    return table if is_parquet(path) else typed_columns(table, path, decimal), labels


def read_features(path: Path, columns: Collection[str], decimal: str | None = None) -> pd.DataFrame:
    """These columns, in this order, matched by header. Others in the file are ignored."""
    table = _read(path, columns)
    table = table[_find(table, columns, path)].set_axis(list(columns), axis="columns")
    return table if is_parquet(path) else typed_columns(table, path, decimal)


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


def _read(path: Path, expected: Collection[str]) -> pd.DataFrame:
    if not path.is_file():
        raise TabLoopError(f"there is no file {path}")
    try:
        if is_parquet(path):
            return pd.read_parquet(path).reset_index(drop=True).rename(columns=str)
        cells = _read_cells(path)
    except (duckdb.Error, ValueError, OSError) as error:
        cause = " ".join(str(error).split("\n\n")[0].split())[:300]
        raise TabLoopError(f"cannot read {path} as Parquet or as UTF-8 CSV: {cause}") from error
    return _below_header(cells, expected, path)


def _read_cells(path: Path) -> pd.DataFrame:
    """Every cell as text. DuckDB finds the separator, the line ends and any lines of title."""
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        pattern = glob.escape(str(path.absolute()))
        options = {"header": False, "all_varchar": True, "hive_partitioning": False}
        return connection.read_csv(
            pattern, quotechar='"', comment="", sample_size=-1, **options
        ).df()


def _below_header(cells: pd.DataFrame, expected: Collection[str], path: Path) -> pd.DataFrame:
    """Finds the header by the names that it should hold, and drops empty rows and columns."""
    cells = cells.astype("string").apply(lambda column: column.str.strip())
    cells = cells.mask(cells.eq("").fillna(False)).dropna(how="all")
    if cells.empty:
        raise TabLoopError(f"{path} is empty")
    keys, top = set(map(_key, expected)), cells.head(_TITLE_ROWS).to_numpy(object, na_value="")
    matches = [len(keys.intersection(map(_key, row))) for row in top]
    # A title that happens to be a column's name fills fewer cells than the header does.
    at = max(range(len(top)), key=lambda i: (matches[i], matches[i] and sum(map(bool, top[i]))))
    names = [name or f"column {i}" for i, name in enumerate(top[at], start=1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1 and matches[at]]:
        raise TabLoopError(f"{path} has more than one column named {_few(repeated)}")
    table = cells.iloc[at + 1 :].set_axis(names, axis="columns").reset_index(drop=True)
    # A column without a name is a saved row index, or what a trailing separator leaves.
    return table.loc[:, [bool(name) for name in top[at]]]

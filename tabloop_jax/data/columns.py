"""Turns columns of any type into numbers. Fitting fixes each column's type for good."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from pandas.api import types
from sklearn.utils import check_array

from tabloop_jax.data import parsing
from tabloop_jax.data.parsing import Values
from tabloop_jax.errors import TabLoopError

UNKNOWN = -1.0  # The code of a missing or unseen category.
_IDENTIFIER_ROWS = 20  # From this many values on, text that never repeats is an identifier.


def as_frame(table: Any) -> pd.DataFrame:
    """Takes a pandas or Polars frame, or anything that NumPy reads as a matrix."""
    if hasattr(table, "to_pandas") and hasattr(table, "columns"):
        table = table.to_pandas()
    if isinstance(table, pd.DataFrame):
        return table
    if isinstance(table, list | tuple):
        table = np.array(table, dtype=object)  # Otherwise one text cell would make all cells text.
    if isinstance(table, np.ma.MaskedArray):
        return pd.DataFrame(table)
    return pd.DataFrame(
        check_array(table, dtype=None, ensure_all_finite=False, ensure_min_samples=0)
    )


@dataclass(frozen=True)
class Number:
    """Numbers, booleans as 0 and 1, and durations in seconds."""

    def __call__(self, column: pd.Series) -> Values:
        if types.is_timedelta64_dtype(column):
            column = column.dt.total_seconds()
        if types.is_numeric_dtype(column):
            return column.to_numpy(np.float64, na_value=np.nan)
        text = parsing.without_gaps(parsing.as_text(column))
        return _report_unread(parsing.parse_numbers(text), text, "a number")


@dataclass(frozen=True)
class Date:
    """Dates and times, as seconds since 1970."""

    spelling: str = parsing.ISO

    def __call__(self, column: pd.Series) -> Values:
        if isinstance(column.dtype, pd.PeriodDtype):
            column = column.dt.to_timestamp()
        if types.is_datetime64_any_dtype(column):
            return parsing.to_seconds(column)
        # Each value is read as in training, or as ISO 8601, whatever other rows come with it.
        text = parsing.without_gaps(parsing.as_text(column))
        seconds, iso = (parsing.parse_dates(text, s) for s in (self.spelling, parsing.ISO))
        return _report_unread(
            np.where(np.isnan(seconds), iso, seconds), text, "a date as in training"
        )


@dataclass(frozen=True)
class Category:
    """Levels, coded by their position. 1, "1" and "1.0" match, and so do "a" and "A"."""

    levels: tuple[str, ...]

    def __call__(self, column: pd.Series) -> Values:
        index, values = pd.factorize(parsing.as_text(column))
        values, levels = pd.Series(values), pd.Series(self.levels, dtype="string")
        codes = values.map(dict(zip(levels, levels.index, strict=True)))
        if codes.isna().any():
            loose = _loosely(levels).drop_duplicates(keep=False)
            codes = codes.fillna(_loosely(values).map(dict(zip(loose, loose.index, strict=True))))
        return np.append(codes.to_numpy(np.float64, na_value=UNKNOWN), UNKNOWN)[index]


Reader = Number | Date | Category


def _loosely(text: pd.Series) -> pd.Series:
    numbers = parsing.parse_numbers(text)
    return text.str.casefold().str.rstrip(".").where(np.isnan(numbers), numbers.astype(str))


def warn_of_lookalikes(distinct: pd.Series) -> None:
    """Points out values such as "Yes" and "yes", which may be one value typed two ways."""
    keys = _loosely(distinct)
    if len(repeats := keys[keys.duplicated()]):
        a, b = distinct[keys == repeats.iloc[0]].iloc[:2]
        message = f"column {distinct.name!r} has both {a!r} and {b!r}, which count as different"
        warnings.warn(message, stacklevel=2)


def _report_unread(values: Values, text: pd.Series, kind: str) -> Values:
    unread = text[np.isnan(values) & text.notna().to_numpy()]
    if len(unread):
        message = f"column {text.name!r}: {unread.iloc[0]!r} is not {kind}, and counts as missing"
        warnings.warn(message, stacklevel=2)
    return values


def choose_reader(column: pd.Series) -> Reader | None:
    """How to read a column, judged from its training values. None if it is of no use."""
    if types.is_complex_dtype(column):
        raise TabLoopError(f"Complex data not supported: column {column.name!r}")
    if column.isna().all():
        return None
    if types.is_numeric_dtype(column) or types.is_timedelta64_dtype(column):
        return Number()
    if types.is_datetime64_any_dtype(column) or isinstance(column.dtype, pd.PeriodDtype):
        return Date()
    if isinstance(column.dtype, pd.CategoricalDtype):
        declared = column.cat.categories
        if column.cat.ordered or types.is_numeric_dtype(declared):
            levels = (
                declared if column.cat.ordered else declared[declared.isin(column)].sort_values()
            )
            return Category(tuple(parsing.as_text(levels.to_series()).dropna().unique()))
    return _reader_of_text(column)


def _reader_of_text(column: pd.Series) -> Reader | None:
    text = parsing.as_text(column).dropna()
    distinct = text.drop_duplicates()
    content = parsing.without_gaps(distinct).dropna()
    is_number = ~np.isnan(parsing.parse_numbers(content))
    if len(content) and not isinstance(column.dtype, pd.CategoricalDtype):
        if is_number.all():
            return Number()
        if is_number.sum() >= _IDENTIFIER_ROWS and is_number.mean() >= parsing.MOSTLY:
            return Number()  # Measurements with a stray word, which reading then reports.
    if spelling := parsing.date_spelling(content, column.name):
        return Date(spelling)
    if len(distinct) == len(text) >= _IDENTIFIER_ROWS:
        message = f"column {column.name!r} has a different text in every row, and is ignored"
        warnings.warn(message, stacklevel=2)
        return None
    warn_of_lookalikes(distinct)
    return Category(tuple(sorted(distinct)))


@dataclass(frozen=True)
class ColumnEncoder:
    """The reader of each useful column, by position. Categories come first, as in TabICLv2."""

    names: tuple[Hashable, ...]
    readers: tuple[tuple[int, Reader], ...]

    @classmethod
    def fit(cls, frame: pd.DataFrame) -> "ColumnEncoder":
        chosen = ((i, choose_reader(column)) for i, (_, column) in enumerate(frame.items()))
        useful = [(i, reader) for i, reader in chosen if reader]
        useful.sort(key=lambda pair: not isinstance(pair[1], Category))
        return cls(tuple(frame.columns), tuple(useful))

    def transform(self, frame: pd.DataFrame) -> Float[np.ndarray, "rows columns"]:
        """Float64 values, with NaN for a missing or infinite number."""
        x = np.empty((len(frame), len(self.readers)), order="F")
        # Plain numbers are read in one go: pandas takes longer to hand over a short column.
        is_plain = [isinstance(t, np.dtype) and t.kind in "biuf" for t in frame.dtypes]
        plain = {
            j: i for j, (i, r) in enumerate(self.readers) if is_plain[i] and isinstance(r, Number)
        }
        x[:, list(plain)] = frame.take(list(plain.values()), axis=1).to_numpy(np.float64)
        for j, (i, reader) in enumerate(self.readers):
            if j not in plain:
                x[:, j] = reader(frame.iloc[:, i].rename(self.names[i]).reset_index(drop=True))
        x[np.isinf(x)] = np.nan
        return x

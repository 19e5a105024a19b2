"""Puts a time series on an even grid of times, or names what prevents that."""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from tabloop_jax.data import parsing
from tabloop_jax.data.columns import Number, choose_reader
from tabloop_jax.errors import TabLoopError

_OFFSET = r" ?(?:Z|[+-]\d\d:?\d\d)$"
_PACKED_DATE = r"(1[89]|20)\d\d(0[1-9]|1[0-2])([0-3]\d)?"
_DATE_NAMES = ("date", "timestamp")  # Text under these must be dates, in whatever spelling.
_NAMES = (*_DATE_NAMES, "time", "year")
_DAYS_IN_MONTH = 30.44


def time_column(table: pd.DataFrame) -> Hashable | None:
    """The one column of dates, or else of whole numbers under a name such as "year"."""

    def has_dates(column: pd.Series) -> bool:
        if types.is_datetime64_any_dtype(column) or isinstance(column.dtype, pd.PeriodDtype):
            return True
        text = parsing.as_text(column.head(100)).dropna()
        return len(text) > 0 and text.map(parsing.looks_like_date).mean() >= parsing.MOSTLY

    def is_named_as_times(name: Hashable, column: pd.Series) -> bool:
        key = str(name).lower()
        return key in _NAMES and (
            _are_whole(column) or (key in _DATE_NAMES and _share_of_numbers(column) == 0)
        )

    names = [name for name, column in table.items() if has_dates(column)]
    if not names and not isinstance(table.index, pd.DatetimeIndex | pd.PeriodIndex):
        names = [name for name, column in table.items() if is_named_as_times(name, column)][:1]
    if len(names) > 1:
        raise TabLoopError(f"both {names[0]!r} and {names[1]!r} hold dates: name the time column")
    return names[0] if names else None


def regular(table: pd.DataFrame, time: Hashable | None, ahead: int = 0) -> pd.DataFrame:
    """The numeric columns in order of time, with NaN for each gap and for `ahead` further steps.

    Without `time`, the times are a column of dates, or else the index.
    """
    time = time_column(table) if time is None else time
    if time is not None and time not in table:
        raise TabLoopError(f"there is no time column {time!r}")
    stamps = _index_as_times(table.index) if time is None else table[time]
    if len(table) < 3:
        raise TabLoopError(f"a series needs more than {len(table)} rows")
    values = _numbers(table if time is None else table.drop(columns=time))
    values.index = _times(stamps.reset_index(drop=True))
    values = values[~values.reset_index(allow_duplicates=True).duplicated().to_numpy()].sort_index()
    if values.index.has_duplicates:
        at = values.index[values.index.duplicated()][0]
        raise TabLoopError(f"the time {at} has rows that differ: keep one, or add them up")
    if (last := values.last_valid_index()) not in (None, values.index[-1]):
        warnings.warn(f"the rows after {last} have no values, and are left out", stacklevel=2)
        values = values.loc[:last]
    if len(values) == 1:
        raise TabLoopError("every value has the same time")
    grid = _grid(values.index, ahead)
    if len(absent := grid[: len(grid) - ahead].difference(values.index)):
        message = f"{len(absent)} missing times count as gaps; the first is {absent[0]}"
        warnings.warn(message, stacklevel=2)
    return values.reindex(grid)


def _index_as_times(index: pd.Index) -> pd.Series:
    is_in_order = index.is_monotonic_increasing and index.is_unique
    if index.name is None and types.is_integer_dtype(index) and not is_in_order:
        raise TabLoopError(
            "the index is out of order, and could be times or old row numbers: give it a name "
            "to sort by it, or call reset_index(drop=True) to keep the rows' order"
        )
    return index.to_series(name=index.name or "step")


def _numbers(table: pd.DataFrame) -> pd.DataFrame:
    kept = {name: Number()(c) for name, c in table.items() if choose_reader(c) == Number()}
    if table.columns.has_duplicates or not kept:
        raise TabLoopError("a series needs numeric columns, each with a name of its own")
    if others := [name for name in table if name not in kept]:
        warnings.warn(f"the columns {others} are not numbers, and are left out", stacklevel=3)
    return pd.DataFrame(kept).replace([np.inf, -np.inf], np.nan)


def _share_of_numbers(column: pd.Series) -> float:
    """NaN for an empty column."""
    text = parsing.as_text(column).dropna()
    return pd.Series(np.isfinite(parsing.parse_numbers(text))).mean()


def _are_whole(column: pd.Series) -> bool:
    return bool(np.mean(parsing.parse_numbers(parsing.as_text(column)) % 1 == 0) >= parsing.MOSTLY)


def _times(column: pd.Series) -> pd.Index:
    """Dates, or whole numbers such as years."""
    times: Any = column.dt.to_timestamp() if isinstance(column.dtype, pd.PeriodDtype) else column
    if not types.is_datetime64_any_dtype(times):
        text = parsing.as_text(column)
        if text.str.fullmatch(_PACKED_DATE).all():
            times = pd.to_datetime((text + "01").str[:8], format="%Y%m%d", errors="coerce")
        elif _are_whole(column):
            times = pd.Series(parsing.parse_numbers(text)).where(lambda x: x % 1 == 0)
        else:
            times = _dates(text)
    if times.isna().any():
        row = int(times.isna().argmax())
        found = (
            "empty"
            if pd.isna(column[row])
            else f"{str(column[row])!r}, not a date or whole number,"
        )
        raise TabLoopError(f"the time {column.name!r} is {found} in data row {row + 1}")
    if types.is_datetime64_any_dtype(times) and not times.dt.nanosecond.any():
        times = times.dt.as_unit("us")  # Nanoseconds reach only from 1678 to 2261.
    return pd.Index(times.astype(int) if types.is_float_dtype(times) else times, name=column.name)


def _dates(text: pd.Series) -> pd.Series:
    """NaT where the text is not spelled as the column's dates are."""
    dates = text[text.fillna("").map(parsing.looks_like_date).astype(bool)]
    spelling = parsing.date_spelling(dates, text.name) or parsing.month_spelling(dates)
    zoned = bool(text.str.contains(rf"\d:\d\d.*{_OFFSET}").any())
    if zoned and spelling == parsing.ISO:
        local = text.str.replace(_OFFSET, "", regex=True)
        if local.str[11:].nunique() == 1:  # In UTC, summer time would make daily steps uneven.
            text, zoned = local, False
    times = pd.to_datetime(text, format=spelling or parsing.ISO, errors="coerce", utc=zoned)
    if "%y" in (spelling or "") and times.max().year > pd.Timestamp.now().year + 1:
        raise TabLoopError(
            f"the time {text[times.idxmax()]!r} could be in {times.max().year} or a century "
            "before: write the years with four digits"
        )
    return times


def _grid(times: pd.Index, ahead: int) -> pd.Index:
    """The shortest even grid that holds the times, at their commonest step."""
    step = times.to_series().diff().mode().iloc[0]
    if (count := int((times[-1] - times[0]) // step) + 1) > 3 * len(times):
        at = times[times.to_series().diff().argmax()]
        raise TabLoopError(f"most times are missing at steps of {step}, above all before {at}")
    if isinstance(times, pd.DatetimeIndex):
        size, unit = 2 * count + ahead, times.unit
        grids = [pd.date_range(times[0], periods=size, freq=f, unit=unit) for f in _steps(step)]
        if months := round(step.days / _DAYS_IN_MONTH):  # Each from the first, for the 30th's sake.
            later = (pd.DateOffset(months=months * i) for i in range(size))
            grids.append(pd.DatetimeIndex([times[0] + offset for offset in later]))
    else:
        grids = [pd.Index(times[0] + int(step) * np.arange(count + ahead))]
    grid = min(grids, key=lambda grid: (len(times.difference(grid)), np.sum(grid <= times[-1])))
    if len(stray := times.difference(grid)):
        raise TabLoopError(f"the time {stray[0]} is off the steps of {step}: resample the series")
    return grid[: grid.get_loc(times[-1]) + 1 + ahead].rename(times.name)


def _steps(step: pd.Timedelta) -> list[Any]:
    """A duration, and what it may stand for on a calendar."""
    days, months, offsets = step.days, round(step.days / _DAYS_IN_MONTH), pd.offsets
    steps = [step, *[offsets.Day(days)] * (days > 0), *[offsets.BusinessDay()] * (days == 1)]
    kinds = offsets.MonthEnd, offsets.BusinessMonthBegin, offsets.BusinessMonthEnd
    return steps + [kind(months) for kind in kinds] * (days >= 28)

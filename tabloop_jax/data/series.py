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

_ZONE = r"\d:\d\d.*(?:Z|[+-]\d\d:?\d\d)$"
_PACKED_DATE = r"(1[89]|20)\d\d(0[1-9]|1[0-2])([0-3]\d)?"
_NAMES = ("date", "time", "timestamp", "year")
_DAYS_IN_MONTH = 30.44


def time_column(table: pd.DataFrame) -> Hashable | None:
    """The one column of dates, or else of whole numbers under a name such as "year"."""

    def has_dates(column: pd.Series) -> bool:
        if types.is_datetime64_any_dtype(column) or isinstance(column.dtype, pd.PeriodDtype):
            return True
        text = parsing.as_text(column.head(100)).dropna()
        return len(text) > 0 and text.map(parsing.looks_like_date).mean() >= parsing.MOSTLY

    names = [name for name, column in table.items() if has_dates(column)]
    if not names and not isinstance(table.index, pd.DatetimeIndex | pd.PeriodIndex):
        names = [n for n, c in table.items() if str(n).lower() in _NAMES and _are_whole(c)][:1]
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
    stamps = table.index.to_series(name=table.index.name or "step") if time is None else table[time]
    if len(table) < 3:
        raise TabLoopError(f"a series needs more than {len(table)} rows")
    values = _numbers(table if time is None else table.drop(columns=time))
    values.index = _times(stamps.reset_index(drop=True))
    values = values[~values.reset_index(allow_duplicates=True).duplicated().to_numpy()].sort_index()
    if values.index.has_duplicates:
        at = values.index[values.index.duplicated()][0]
        raise TabLoopError(f"the time {at} has rows that differ: keep one, or add them up")
    if len(values) == 1:
        raise TabLoopError("every row has the same time")
    grid = _grid(values.index, ahead)
    if len(absent := grid[: len(grid) - ahead].difference(values.index)):
        message = f"{len(absent)} missing times count as gaps; the first is {absent[0]}"
        warnings.warn(message, stacklevel=2)
    return values.reindex(grid)


def _numbers(table: pd.DataFrame) -> pd.DataFrame:
    kept = {name: Number()(c) for name, c in table.items() if choose_reader(c) == Number()}
    if table.columns.has_duplicates or not kept:
        raise TabLoopError("a series needs numeric columns, each with a name of its own")
    if others := [name for name in table if name not in kept]:
        warnings.warn(f"the columns {others} are not numbers, and are left out", stacklevel=3)
    return pd.DataFrame(kept).replace([np.inf, -np.inf], np.nan)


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
            dates = text[text.fillna("").map(parsing.looks_like_date).astype(bool)]
            spelling = parsing.date_spelling(dates, column.name) or parsing.ISO
            zoned = bool(text.str.contains(_ZONE).any())
            times = pd.to_datetime(text, format=spelling, errors="coerce", utc=zoned)
            if zoned and spelling == parsing.ISO and text.str[11:19].nunique() == 1:
                # One local time each day: in UTC, summer time would make the steps uneven.
                times = pd.to_datetime(text.str[:19], format=spelling, errors="coerce")
    if times.isna().any():
        row = int(times.isna().argmax())
        found = (
            "empty"
            if pd.isna(column[row])
            else f"{str(column[row])!r}, not a date or whole number,"
        )
        raise TabLoopError(f"the time {column.name!r} is {found} in data row {row + 1}")
    return pd.Index(times.astype(int) if types.is_float_dtype(times) else times, name=column.name)


def _grid(times: pd.Index, ahead: int) -> pd.Index:
    """The shortest even grid that holds the times, at their commonest step."""
    step = times.to_series().diff().mode().iloc[0]
    if (count := int((times[-1] - times[0]) // step) + 1) > 3 * len(times):
        at = times[times.to_series().diff().argmax()]
        raise TabLoopError(f"most times are missing at steps of {step}, above all before {at}")
    if isinstance(times, pd.DatetimeIndex):
        grids = [pd.date_range(times[0], periods=2 * count + ahead, freq=f) for f in _steps(step)]
        if months := round(step.days / _DAYS_IN_MONTH):  # Each from the first, for the 30th's sake.
            later = (pd.DateOffset(months=months * i) for i in range(2 * count + ahead))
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

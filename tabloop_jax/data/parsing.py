"""Reads numbers and dates out of a column of text, or of mixed Python objects."""

import re
import warnings

import numpy as np
import pandas as pd
from jaxtyping import Float
from pandas.tseries.api import guess_datetime_format

from tabloop_jax.errors import TabLoopError

Values = Float[np.ndarray, " rows"]

MISSING = ("na", "n/a", "nan", "nat", "null", "#n/a", "<na>")  # How programs write a gap.
GAPS = (*MISSING, "none", "?", "-")  # Among numbers or dates, these are gaps too.
MOSTLY = 0.9  # With this share of its values numbers, the rest of a column are stray words.
ISO = "ISO8601"
_TRUTH = {"true": "1", "false": "0"}
_DATE_SHAPE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d\d(\d\d)?"
    r"|\d\d?[ -][a-z]{3,9}[ -]\d\d(\d\d)?|[a-z]{3,9} \d\d?,? \d{4})([ T].*)?",
    re.IGNORECASE,
)
_MONTH_SHAPE = re.compile(
    r"\d{4}[-/]\d\d|\d\d?[-/]\d{4}"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}[ -]\d\d(\d\d)?",
    re.IGNORECASE,
)
# "Jan-20" is not among them: it could be a day.
_MONTHS = ("%Y-%m", "%Y/%m", "%m/%Y", "%m-%Y", "%b %Y", "%B %Y", "%b-%Y", "%B-%Y")
_SHORT_YEARS = ("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%m-%d-%y", "%d-%m-%y", "%d-%b-%y", "%d %b %y")


def as_text(column: pd.Series) -> pd.Series:
    """Each value's text, in Unicode's plain form and without outer spaces. Gaps become NA."""
    is_text = isinstance(column.dtype, pd.StringDtype)
    text = (column if is_text else column.astype(object).map(str, na_action="ignore")).astype(
        "string"
    )
    text = text.str.normalize("NFKC").str.strip()
    return text.mask(column.isna() | text.eq("").fillna(False))


def without_gaps(text: pd.Series) -> pd.Series:
    return text.mask(text.str.lower().isin(GAPS))


def parse_numbers(text: pd.Series) -> Values:
    """NaN where the text is not a number, "true" or "false"."""
    numbers = pd.to_numeric(text.str.lower().replace(_TRUTH), errors="coerce")
    return numbers.to_numpy(np.float64, na_value=np.nan)


def to_seconds(times: pd.Series) -> Values:
    """Seconds since 1970. Times without a zone count as UTC."""
    naive = pd.to_datetime(times, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")
    return (naive - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def parse_dates(text: pd.Series, spelling: str) -> Values:
    return to_seconds(pd.to_datetime(text, format=spelling, errors="coerce", utc=True))


def looks_like_date(text: str) -> bool:
    """A date in any usual spelling, or a month such as 2024-03."""
    return bool(_DATE_SHAPE.fullmatch(text) or _MONTH_SHAPE.fullmatch(text))


def month_spelling(text: pd.Series) -> str | None:
    """The `strptime` format that reads every value as a month, if there is one."""
    return next((s for s in _MONTHS if not np.isnan(parse_dates(text, s)).any()), None)


def date_spelling(text: pd.Series, name: object, preferred: str = ISO) -> str | None:
    """The one `strptime` format that reads every value, or None if these are not dates."""
    values = text.dropna().drop_duplicates()
    if values.empty or not all(map(_DATE_SHAPE.fullmatch, values)):
        return None
    for spelling in (preferred, ISO):
        if not np.isnan(parse_dates(values, spelling)).any():
            return spelling
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns when a date rules out the order asked for.
        guesses = {guess_datetime_format(v, dayfirst=d) for v in values[:20] for d in (False, True)}
    readings = {
        spelling: seconds
        for spelling in (*sorted(guesses - {None}), *_SHORT_YEARS)
        if not np.isnan(seconds := parse_dates(values, spelling)).any()
    }
    if len({seconds.tobytes() for seconds in readings.values()}) > 1:
        raise TabLoopError(
            f"column {name!r} has dates such as {values.iloc[0]!r} that could be day first or "
            "month first: write them as YYYY-MM-DD"
        )
    return next(iter(readings), None)

"""Respells the numbers and dates of a CSV file in the one way that the estimator reads."""

import re
from dataclasses import dataclass, field

import pandas as pd
from pandas.api import types

from tabloop_jax.data import parsing
from tabloop_jax.errors import TabLoopError

_SPACES = " '\u2019"  # These group digits under either decimal mark.
_OTHER_MARK = {".": ",", ",": "."}
_UNIT = r"\d ?([^\W\d_][^\d\s.,]{0,7}|°\w?)$"


@dataclass(frozen=True)
class Spelling:
    """How a training file wrote its columns, which settles what a test file leaves open."""

    numbers: dict[str, str] = field(default_factory=dict)  # Each numeric column's unit, or "".
    dates: dict[str, str] = field(default_factory=dict)  # Each date column's format.
    decimal: str | None = None

    @classmethod
    def of_typed(cls, table: pd.DataFrame) -> "Spelling":
        numbers = [name for name in table if types.is_numeric_dtype(table[name])]
        dates = [name for name in table if types.is_datetime64_any_dtype(table[name])]
        return cls(dict.fromkeys(numbers, ""), dict.fromkeys(dates, parsing.ISO))


def _is_number(text: pd.Series, decimal: str) -> pd.Series:
    group, mark = f"[{_SPACES}{_OTHER_MARK[decimal]}]", re.escape(decimal)
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}})"
    pattern = rf"[-+]?(?:{whole}(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+|%)?"
    return text.str.fullmatch(pattern).fillna(False).astype(bool)


def _shared_unit(text: pd.Series) -> str:
    """The unit, such as "kg", that every value ends with."""
    found = re.search(_UNIT, text.iloc[0]) if len(text) else None
    return found[1] if found and text.str.endswith(found[1]).all() else ""


def _bare(text: pd.Series, unit: str) -> pd.Series:
    """Without units and currency signs, and with a plain minus for brackets or a typeset one."""
    text = text.str.removesuffix(unit) if unit else text
    text = text.str.replace(" ?[$€£¥] ?| (%?)$", r"\1", regex=True)
    return text.str.replace("\u2212", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)


def _plain_numbers(text: pd.Series, unit: str, decimal: str) -> pd.Series:
    """Numbers as Python writes them. Other text stays, for the estimator to judge."""
    bare = _bare(text, unit)
    plain = bare.str.replace(f"[{_SPACES}{_OTHER_MARK[decimal]}]", "", regex=True)
    return (
        plain.str.replace(",", ".").str.replace("%", "e-2").where(_is_number(bare, decimal), text)
    )


def _evidence(bare: pd.Series) -> tuple[float, str | None]:
    """The share of values that are numbers, and the decimal mark if only one reads that many."""
    point, comma = (_is_number(bare, mark).sum() for mark in ".,")
    return max(point, comma) / max(len(bare), 1), None if point == comma else ".,"[
        int(comma > point)
    ]


def respell(
    table: pd.DataFrame, separator: str, decimal: str | None, training: Spelling | None
) -> tuple[pd.DataFrame, Spelling]:
    """A number such as "1,234" follows `decimal`, the other columns, or the training file."""
    columns = {name: parsing.as_text(column) for name, column in table.items()}
    columns = {name: c.mask(c.str.lower().isin(parsing.MISSING)) for name, c in columns.items()}
    units, dates, numeric = {}, {}, {}
    for name, column in columns.items():
        values = parsing.without_gaps(column).dropna().drop_duplicates()
        unit = (training.numbers.get(name) if training else "") or _shared_unit(values)
        share, mark = _evidence(bare := _bare(values, unit))
        if name in training.numbers if training else share >= parsing.MOSTLY:
            units[name], numeric[name] = unit, (bare, mark)
        elif not training or name in training.dates:
            preferred = training.dates[name] if training else parsing.ISO
            if spelling := parsing.date_spelling(values, name, preferred):
                dates[name] = spelling
                columns[name] = pd.to_datetime(
                    parsing.without_gaps(column), format=spelling, utc=True
                )

    marks = {mark for _, mark in numeric.values() if mark}
    usual = decimal or (marks.pop() if len(marks) == 1 else training and training.decimal) or None
    for name, (bare, mark) in numeric.items():
        # Without other evidence a point is decimal, except where semicolons hint at the opposite.
        unclear = bare[
            bare.str.contains("[.,]" if separator == ";" else ",") & _is_number(bare, ",")
        ]
        if not (mark or usual) and len(unclear):
            raise TabLoopError(
                f"in column {name!r}, the mark in {unclear.iloc[0]!r} could be decimal or separate "
                "thousands: pass --decimal=, or --decimal=."
            )
        columns[name] = _plain_numbers(columns[name], units[name], mark or usual or ".")
    return pd.DataFrame(columns), Spelling(units, dates, usual)

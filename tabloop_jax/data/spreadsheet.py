"""Gives types to the text of a CSV file, whichever way its numbers and dates are spelled."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from tabloop_jax.errors import TabLoopError
from tabloop_jax.inference import parsing

DECIMAL_MARKS = (".", ",")
_SPACES = " \u00a0\u202f'\u2019"  # These group digits under either decimal mark.
_CURRENCY = "$€£¥"


def _number_pattern(decimal: str) -> str:
    group, mark = f"[{_SPACES}{'.,'.replace(decimal, '')}]", re.escape(decimal)
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}})"
    return rf"[-+]?(?:(?:{whole}(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+)?|[iI]nf(?:inity)?)%?"


def _bare(text: pd.Series) -> pd.Series:
    """Without currency signs, and with a plain minus in place of brackets or a typeset one."""
    text = text.str.replace(f"[ \u00a0]?[{_CURRENCY}][ \u00a0]?|[ \u00a0](%)$", r"\1", regex=True)
    return text.str.replace("\u2212", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)


def _to_numbers(text: pd.Series, decimal: str) -> pd.Series:
    digits = text.str.replace(f"[{_SPACES}%{'.,'.replace(decimal, '')}]", "", regex=True)
    numbers = digits.str.replace(",", ".").astype(object).fillna(np.nan).astype(np.float64)
    return numbers.where(~text.str.endswith("%").fillna(False), numbers / 100)


def typed_columns(table: pd.DataFrame, path: Path, decimal: str | None = None) -> pd.DataFrame:
    """Parses the columns that the estimator would misread as text. The others stay text.

    A column such as "1,234" reads both ways. It follows `decimal`, or else the file's other columns.
    """
    table = table.mask(table.apply(lambda c: c.str.lower().isin(parsing.MISSING)))
    content = {name: parsing.without_gaps(column) for name, column in table.items()}
    bare = {name: _bare(column) for name, column in content.items()}
    marks = {
        name: [m for m in DECIMAL_MARKS if text.dropna().str.fullmatch(_number_pattern(m)).all()]
        for name, text in bare.items()
    }
    certain = {found[0] for found in marks.values() if len(found) == 1}
    usual = decimal or (min(certain) if len(certain) == 1 else None)
    typed = {}
    for name, text in bare.items():
        with_comma = text[text.str.contains(",").fillna(False)]
        if len(marks[name]) == 2 and len(with_comma) and not usual:
            raise TabLoopError(
                f"{path}: in column {name!r}, {with_comma.iloc[0]!r} could have a decimal comma or "
                "a thousands separator: pass --decimal=, or --decimal=."
            )
        if marks[name]:
            mark = marks[name][0] if len(marks[name]) == 1 else usual or "."
            is_plain = mark == "." and content[name].dropna().str.fullmatch(r"[-+.\deE]+").all()
            # Plain numbers stay text, so that "007" can still match a category of that name.
            typed[name] = table[name] if is_plain else _to_numbers(text, mark)
        elif spelling := parsing.date_spelling(content[name], name):
            typed[name] = pd.to_datetime(content[name], format=spelling, utc=True)
        else:
            typed[name] = table[name]
    return pd.DataFrame(typed)

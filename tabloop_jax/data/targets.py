"""Tells classes from measurements, and reads the latter."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from tabloop_jax.config import CLASSIFICATION, MAX_CLASSES, REGRESSION
from tabloop_jax.data import parsing
from tabloop_jax.errors import TabLoopError

_FEW_WHOLE_NUMBERS = 20


def are_few(y: pd.Series, most: int = MAX_CLASSES) -> bool:
    """Whether the values are two, or at most this many that occur twice each on average."""
    return y.nunique() <= max(2, min(most, len(y) / 2))


def guess_task(y: pd.Series) -> str:
    """Numbers are measurements, unless they are few and repeat, or count classes from 0 or 1."""
    if isinstance(y.dtype, pd.CategoricalDtype) or are_few(y):
        return CLASSIFICATION
    counts = parsing.without_gaps(parsing.as_text(y)).value_counts()
    text = pd.Series(counts.index, dtype="string")
    numbers = parsing.parse_numbers(text)
    is_number = np.isfinite(numbers)
    # Values that seldom repeat are no classes, even with many such as "<5" among them.
    needed = 0.5 if len(text) > len(y) / 2 else parsing.MOSTLY
    if len(text) < 3 or is_number.mean() < needed or text.str.fullmatch(r"0\d+").any():
        return CLASSIFICATION
    values = np.unique(numbers[is_number])
    few = MAX_CLASSES if (values % 1).any() else _FEW_WHOLE_NUMBERS
    if are_few(y, few):
        return CLASSIFICATION
    is_counted = values[0] in (0, 1) and (np.diff(values) == 1).all()
    return CLASSIFICATION if is_counted and (counts.min() > 1 or len(values) <= few) else REGRESSION


def as_numbers(y: pd.Series) -> Float[np.ndarray, " rows"]:
    is_numeric = pd.api.types.is_numeric_dtype(y)
    numbers = (
        y.to_numpy(float, na_value=np.nan)
        if is_numeric
        else parsing.parse_numbers(parsing.as_text(y))
    )
    if (bad := np.flatnonzero(~np.isfinite(numbers))).size:
        raise TabLoopError(
            f"regression needs finite numbers, but {y.name!r} is {str(y.iloc[bad[0]])!r} "
            f"in data row {bad[0] + 1}"
        )
    return numbers

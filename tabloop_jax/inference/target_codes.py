"""Replaces arbitrary category codes by what each level says about the label.

Pretraining shows no column with more than nine levels, so a model reads many levels poorly.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tabloop_jax.config import REGRESSION
from tabloop_jax.tables import task_of

Column = Float[np.ndarray, " rows"]
Indices = Int[np.ndarray, " rows"]

_FOLDS = 10
_PRIOR_ROWS = 5  # A level's mean is shrunk as if it had this many more rows, of average label.


class TargetCodes(NamedTuple):
    levels: Float[np.ndarray, " levels"]  # Sorted.
    values: Float[np.ndarray, " levels"]

    @classmethod
    def fit(cls, column: Column, y: np.ndarray, shuffled: Indices) -> tuple["TargetCodes", Column]:
        """The codes, and the context's values, each made without the labels of its own fold."""
        levels, level = np.unique(column, return_inverse=True)
        score = y if task_of(y) == REGRESSION else _class_scores(level, y)[y]
        held_out = np.zeros(len(y))
        for fold in np.array_split(shuffled, min(_FOLDS, len(y))):
            rest = np.delete(level, fold), np.delete(score, fold)
            held_out[fold] = _level_means(*rest, len(levels))[level[fold]]
        # If no level repeats, the context's values are all zero, and so must the queries' be.
        scale = held_out.std() + 1e-9 if held_out.any() else np.inf
        return cls(levels, _level_means(level, score, len(levels)) / scale), held_out / scale

    def __call__(self, column: Column) -> Column:
        """A level that training did not have is average."""
        at = np.minimum(np.searchsorted(self.levels, column), len(self.levels) - 1)
        return np.where(self.levels[at] == column, self.values[at], 0)


def _level_means(level: Indices, score: Column, levels: int) -> Float[np.ndarray, " levels"]:
    sums = np.bincount(level, score - score.mean(), levels)
    return sums / (np.bincount(level, minlength=levels) + _PRIOR_ROWS)


def _class_scores(level: Indices, y: Indices) -> Float[np.ndarray, " classes"]:
    """A number for each class, such that the levels' means differ most: a power iteration."""
    scores = np.arange(y.max() + 1.0)
    for _ in range(10 if len(scores) > 2 else 0):
        pulled = np.bincount(y, _level_means(level, scores[y], level.max() + 1)[level])
        scores = pulled / (np.abs(pulled).max() + 1e-9)
    return scores

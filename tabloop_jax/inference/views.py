"""The two ways in which ensemble members see a standardised table."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Real

from tabloop_jax.inference.normalise import Matrix, Normaliser
from tabloop_jax.inference.target_codes import TargetCodes

# By `Member.power`: the table as it is, and with target codes and the power transform.
Views = dict[bool, Float[np.ndarray, "columns rows"]]


class Viewer(NamedTuple):
    normalisers: dict[bool, Normaliser]
    codes: dict[int, TargetCodes]  # By column.

    @classmethod
    def fit(
        cls,
        z: Matrix,
        y: Real[np.ndarray, " rows"],
        categories: Sequence[int],
        wanted: Collection[bool],
        rng: np.random.RandomState,
    ) -> tuple["Viewer", Views]:
        """The viewer, and its views of the context."""
        viewer, views = cls({}, {}), {}
        for power in wanted:
            table = z
            if power and categories:
                table, shuffled = z.copy(), rng.permutation(len(y))
                for j in categories:
                    viewer.codes[j], table[:, j] = TargetCodes.fit(z[:, j], y, shuffled)
            viewer.normalisers[power] = Normaliser.fit(table, power)
            views[power] = viewer.normalisers[power](table).T.copy()
        return viewer, views

    def __call__(self, z: Matrix) -> Views:
        coded = z.copy() if self.codes else z
        for j, codes in self.codes.items():
            coded[:, j] = codes(z[:, j])
        return {
            p: normalise(coded if p else z).T.copy() for p, normalise in self.normalisers.items()
        }


def count_rows(views: Views) -> int:
    return next(iter(views.values())).shape[1]


def take_rows(views: Views, index: slice | np.ndarray) -> Views:
    return {power: view[:, index] for power, view in views.items()}

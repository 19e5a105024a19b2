"""The four ways in which ensemble members see a standardised table."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Real

from tabloop_jax.inference.normalise import Decorrelator, Matrix, Normaliser
from tabloop_jax.inference.target_codes import TargetCodes


class View(NamedTuple):
    power: bool = False  # Whether the columns get target codes and the power transform.
    decorrelated: bool = False


Views = dict[View, Float[np.ndarray, "columns rows"]]


class Viewer(NamedTuple):
    views: list[View]
    codes: dict[int, TargetCodes]  # By column.
    normalisers: dict[bool, Normaliser]  # By `View.power`.
    decorrelators: dict[bool, Decorrelator]  # Likewise.

    @classmethod
    def fit(
        cls,
        z: Matrix,
        y: Real[np.ndarray, " rows"],
        categories: Sequence[int],
        wanted: Collection[View],
        rng: np.random.RandomState,
    ) -> tuple["Viewer", Views]:
        """The viewer, and its views of the context."""
        viewer, tables = cls(sorted(wanted), {}, {}, {}), {}
        for power in sorted({view.power for view in wanted}):
            table = z
            if power and categories:
                table, shuffled = z.copy(), rng.permutation(len(y))
                for j in categories:
                    viewer.codes[j], table[:, j] = TargetCodes.fit(z[:, j], y, shuffled)
            viewer.normalisers[power] = Normaliser.fit(table, power)
            tables[power] = viewer.normalisers[power](table)
            if View(power, True) in wanted:
                viewer.decorrelators[power] = Decorrelator.fit(tables[power])
        return viewer, viewer._finish(tables)

    def __call__(self, z: Matrix) -> Views:
        coded = z.copy() if self.codes else z
        for j, codes in self.codes.items():
            coded[:, j] = codes(z[:, j])
        return self._finish({p: f(coded if p else z) for p, f in self.normalisers.items()})

    def _finish(self, normalised: dict[bool, Matrix]) -> Views:
        def table(power: bool, decorrelated: bool) -> Matrix:
            v = normalised[power]
            return self.decorrelators[power](v) if decorrelated else v

        return {view: table(*view).T.copy() for view in self.views}


def count_rows(views: Views) -> int:
    return next(iter(views.values())).shape[1]


def take_rows(views: Views, index: slice | np.ndarray) -> Views:
    return {view: table[:, index] for view, table in views.items()}

"""Regression: the target's scale, and an ensemble whose members each give 999 quantiles."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from tabloop_jax.config import QUANTILES
from tabloop_jax.errors import TabLoopError
from tabloop_jax.inference.context import Rows
from tabloop_jax.inference.ensemble import Ensemble, Team
from tabloop_jax.inference.normalise import exact_unit
from tabloop_jax.inference.views import Views
from tabloop_jax.tables import LEVELS

Quantiles = Float[np.ndarray, "*rows 999"]
Levels = Float[np.ndarray, " levels"]

_TAIL = 20  # Each exponential tail is fitted to this many of the outermost quantiles.
_LEAST_LEVEL = 1e-6


class TargetScale(NamedTuple):
    """Standardises in float64."""

    unit: float
    mean: float
    deviation: float

    @classmethod
    def fit(cls, y: Float[np.ndarray, " rows"]) -> "TargetScale":
        unit = exact_unit(np.abs(y).max())
        if y.min() == y.max():
            return cls(unit, y[0] / unit, 1.0)
        return cls(unit, np.mean(y / unit), np.std(y / unit))

    def __call__(self, y: np.ndarray) -> np.ndarray:
        return (y / self.unit - self.mean) / self.deviation

    def undo(self, z: np.ndarray) -> np.ndarray:
        return (z * self.deviation + self.mean) * self.unit


def checked_levels(levels: Any) -> Levels:
    values = np.atleast_1d(levels)
    if values.ndim > 1 or values.dtype.kind != "f" or not np.all((values > 0) & (values < 1)):
        raise TabLoopError(f"levels must be numbers above 0 and below 1, not {levels!r}")
    return values.astype(float)


def at_levels(sorted_quantiles: Quantiles, levels: Levels) -> Float[np.ndarray, "*rows levels"]:
    """Linear between the model's levels, and exponential beyond them. The results never cross."""
    q, place = sorted_quantiles, np.interp(levels, LEVELS, np.arange(QUANTILES))
    low, high = (q[..., f(place).astype(int)].astype(float) for f in (np.floor, np.ceil))
    inner = np.minimum(low + place % 1 * (high - low), high)
    return inner + _tail(q[..., :_TAIL], levels) - _tail(q[..., : -_TAIL - 1 : -1], 1 - levels)


def _tail(outermost: Float[np.ndarray, "*rows 20"], levels: Levels) -> np.ndarray:
    """beta ln(level / 0.001) below 0.001, where beta is the quantiles' slope on ln(level)."""
    x = np.log(LEVELS[:_TAIL]) - np.log(LEVELS[:_TAIL]).mean()
    slope = np.clip(np.abs(outermost @ x / (x @ x)), 0.01, 100)
    return slope[..., None] * np.log(np.clip(levels, _LEAST_LEVEL, LEVELS[0]) / LEVELS[0])


class QuantileEnsemble(Ensemble):
    """`y` is standardised. Members are averaged level by level, not mixed as distributions."""

    def read(
        self, views: Views, loops: Sequence[int], levels: Levels, progress: bool = False
    ) -> Float[np.ndarray, "loops rows 1+levels"]:
        """The mean and the quantiles, whose distance from it the temperature multiplies."""

        def summarise(q: Quantiles) -> np.ndarray:
            mean = q.mean(-1, float)[..., None]
            if not len(levels):
                return mean
            spread = self.temperature * (at_levels(np.sort(q), levels) - mean)
            return np.concatenate([mean, mean + spread], axis=-1)

        def answer(team: Team, queries: Rows, n: int) -> np.ndarray:
            (choice,), results = team.choices, []
            sign = np.array([member.sign for member in team.encoder.members], "f4")[:, None, None]
            for loop, states in enumerate(choice.states(queries, n, loops[-1]), start=1):
                if loop in loops:  # A chunk at a time: all rows' 999 outputs would be large.
                    chunks = [summarise(sign * choice.outputs([s])).sum(axis=0) for s in states]
                    results.append(np.concatenate(chunks)[:n])
            return np.stack(results, axis=1)

        shape = (len(loops), 1 + len(levels))
        return self._mean_over_members(answer, views, shape, progress).swapaxes(0, 1)

    def _change(self, before: Quantiles, now: Quantiles) -> float:
        """The KL divergence that a shift of this size would make in a normal distribution."""
        shift = np.mean((np.sort(now) - np.sort(before)) ** 2, axis=-1)
        return float(np.mean(shift / (2 * now.var(axis=-1) + 1e-12)))

"""TabICLv2's numeric chain, and decorrelation: fitted on the context alone, in float64."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float
from scipy import optimize, special

Matrix = Float[np.ndarray, "rows columns"]
Row = Float[np.ndarray, " columns"]

_BLOCK_CELLS = 2**22
_NOISE = 0.02  # Added to each direction's variance, so that none grows more than sevenfold.
_POWER_ROWS = 20_000  # Yeo-Johnson exponents are fitted on at most this many evenly spaced rows.


def _fit_in_blocks(fit: Callable[[Matrix], Any], x: Matrix) -> Any:
    """Every statistic belongs to one column, so a few columns at a time bound the temporaries."""
    step = max(1, _BLOCK_CELLS // len(x))
    parts = [
        fit(np.asarray(x[:, j : j + step], np.float64)) for j in range(0, x.shape[1] or 1, step)
    ]
    return jax.tree.map(lambda *rows: np.concatenate(rows), *parts)


def in_row_blocks(transform: Callable[[Any], Matrix], table: Any) -> Matrix:
    """Transforms an array or a frame a few rows at a time, into float32."""
    step, rows = max(4096, _BLOCK_CELLS // (table.shape[1] or 1)), getattr(table, "iloc", table)
    starts = range(0, len(table) or 1, step)
    return np.concatenate([transform(rows[i : i + step]).astype(np.float32) for i in starts])


def exact_unit(largest: Any) -> Any:
    """A power of two near the largest value. In that unit, no square overflows or vanishes."""
    return np.ldexp(0.5, np.frexp(largest)[1])


class Standardiser(NamedTuple):
    """Drops constant columns, fills gaps with the mean, and scales to deviation 1 within +-100."""

    kept: Bool[np.ndarray, " columns"]
    unit: Row
    mean: Row
    deviation: Row

    @classmethod
    def fit(cls, x: Matrix) -> "Standardiser":
        return _fit_in_blocks(cls._fit, x)

    @classmethod
    def _fit(cls, x: Matrix) -> "Standardiser":
        low, high = np.fmin.reduce(x), np.fmax.reduce(x)
        kept = low < high
        unit = exact_unit(np.maximum(-low, high)[kept])
        x = x[:, kept] / unit
        mean = np.nanmean(x, axis=0)
        return cls(kept, unit, mean, np.sqrt(np.nansum((x - mean) ** 2, axis=0) / len(x)))

    def __call__(self, x: Matrix) -> Matrix:
        with np.errstate(over="ignore"):
            z = (x[:, self.kept] / self.unit - self.mean) / self.deviation
        return np.nan_to_num(np.clip(z, -100, 100, out=z), copy=False)


def yeo_johnson(z: np.ndarray, exponent: np.ndarray | float) -> np.ndarray:
    power = np.where(z >= 0, exponent, 2 - exponent)
    return np.sign(z) * np.minimum(special.boxcox1p(np.abs(z), power), 1e100)


def best_exponent(z: Float[np.ndarray, " rows"]) -> float:
    """The Yeo-Johnson exponent under which a column is likeliest to be Gaussian."""
    values, counts = np.unique(z[:: -(-len(z) // _POWER_ROWS)], return_counts=True)
    share = counts / counts.sum()
    jacobian = share @ (np.sign(values) * np.log1p(np.abs(values)))

    def cost(exponent: float) -> float:
        output = yeo_johnson(values, exponent)
        return 0.5 * np.log(share @ (output - share @ output) ** 2 + 1e-300) - exponent * jacobian

    return optimize.fminbound(cost, -100, 100, xtol=1e-5) if len(values) > 1 else 1.0


class PowerTransform(NamedTuple):
    exponent: Row
    mean: Row
    deviation: Row

    @classmethod
    def fit(cls, z: Matrix) -> "PowerTransform":
        exponent = np.array([best_exponent(column) for column in z.T])
        output = yeo_johnson(z, exponent)
        return cls(exponent, output.mean(axis=0), np.maximum(output.std(axis=0), 1e-100))

    def __call__(self, z: Matrix) -> Matrix:
        return (yeo_johnson(z, self.exponent) - self.mean) / self.deviation


class OutlierSoftener(NamedTuple):
    """Beyond 4 deviations, as measured without the values beyond 4, growth is logarithmic."""

    low: Row
    high: Row

    @classmethod
    def fit(cls, v: Matrix) -> "OutlierSoftener":
        def band(counted: np.ndarray | bool) -> tuple[Row, Row]:
            deviation = np.maximum(v.std(axis=0, ddof=1, where=counted), 1e-6)
            return v.mean(axis=0, where=counted), 4 * deviation

        centre, reach = band(True)
        centre, reach = band(np.abs(v - centre) <= reach)
        return cls(centre - reach, centre + reach)

    def __call__(self, v: Matrix) -> Matrix:
        v = np.maximum(v, self.low - np.log1p(np.abs(v)))
        return np.minimum(v, self.high + np.log1p(np.abs(v)))


class Normaliser(NamedTuple):
    """What one ensemble member does to standardised columns."""

    power: PowerTransform | None
    soften: OutlierSoftener

    @classmethod
    def fit(cls, z: Matrix, use_power: bool) -> "Normaliser":
        def fit(z: Matrix) -> Normaliser:
            power = PowerTransform.fit(z) if use_power else None
            return cls(power, OutlierSoftener.fit(power(z) if power else z))

        return _fit_in_blocks(fit, z)

    def __call__(self, z: Matrix) -> Matrix:
        return in_row_blocks(lambda z: self.soften(self.power(z) if self.power else z), z)


class Decorrelator(NamedTuple):
    """Whitens columns, and keeps each as near to its old self as whitening can (ZCA).

    A small model hardly sees a difference between two columns that nearly agree.
    """

    mean: Row
    mixing: Float[np.ndarray, "columns columns"]
    soften: OutlierSoftener

    @classmethod
    def fit(cls, v: Matrix) -> "Decorrelator":
        mean, covariance = v.mean(axis=0, dtype=float), np.atleast_2d(np.cov(v.T))
        variances, directions = np.linalg.eigh(covariance)
        mixing = directions / np.sqrt(variances + _NOISE) @ directions.T
        mixing /= np.sqrt(np.maximum(np.diag(mixing.T @ covariance @ mixing), 1e-12))
        return cls(mean, mixing, OutlierSoftener.fit((v - mean) @ mixing))

    def __call__(self, v: Matrix) -> Matrix:
        return in_row_blocks(lambda v: self.soften((v - self.mean) @ self.mixing), v)

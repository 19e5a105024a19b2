"""The scikit-learn regressor."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin

from tabloop_jax.config import REGRESSION, FitConfig, ModelConfig
from tabloop_jax.errors import TabLoopError
from tabloop_jax.inference.estimator import TabLoopEstimator
from tabloop_jax.inference.quantiles import QuantileEnsemble, TargetScale, checked_levels


class TabLoopRegressor(RegressorMixin, TabLoopEstimator):
    """Predicts a number and its quantiles in context. `TabLoopEstimator` describes the parameters.

    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> TabLoopRegressor().fit(X[:400], y[:400]).predict_quantiles(X[400:], [0.1, 0.9]).shape
    (42, 2)
    """

    task = REGRESSION
    ensemble_: QuantileEnsemble | None

    def __init__(
        self,
        checkpoint: str | os.PathLike | ModelConfig | None = None,
        n_loops: int | str | None = None,
        n_estimators: int = 8,
        kv_cache: bool = False,
        precision: str = "auto",
        temperature: float = 1.0,
        progress: bool = False,
        random_state: int | np.random.RandomState | None = 42,
        finetune: bool | FitConfig = False,
    ) -> None:
        """Only the default temperature differs from the classifier's."""
        settings = n_loops, n_estimators, kv_cache, precision, temperature, progress, random_state
        super().__init__(checkpoint, *settings, finetune)

    def predict(self, X: Any) -> Float[np.ndarray, " rows"]:
        """Each row's mean. A row's answer does not depend on the other rows of `X`."""
        return self.predict_with_quantiles(X, ())[:, 0]

    def predict_quantiles(self, X: Any, levels: ArrayLike) -> Float[np.ndarray, "rows levels"]:
        """Quantiles at levels between 0 and 1, in the order given. They never cross."""
        return self.predict_with_quantiles(X, levels)[:, 1:]

    def predict_with_quantiles(
        self, X: Any, levels: ArrayLike
    ) -> Float[np.ndarray, "rows 1+levels"]:
        """The mean and then these quantiles, from one pass."""
        return self._read(X, self._each_loop(None)[-1:], levels)[0]

    def predict_by_loop(
        self, X: Any, n_loops: int | None = None, levels: ArrayLike = ()
    ) -> Float[np.ndarray, "loops rows 1+levels"]:
        """The same after 1, 2, ... loops: up to `n_loops_used_` by default."""
        return self._read(X, self._each_loop(n_loops), levels)

    def _read(self, X: Any, loops: Sequence[int], levels: ArrayLike) -> np.ndarray:
        z, levels = self._standardised(X), checked_levels(levels)
        if self.ensemble_ is None:
            answer = np.append(0, np.quantile(self.targets_, levels))
            return np.tile(self.scale_.undo(answer), (len(loops), len(z), 1))
        return self.scale_.undo(self.ensemble_.read(self.viewer_(z), loops, levels, self.progress))

    def _fit_labels(self, y: np.ndarray) -> np.ndarray:
        if y.dtype.kind in "cmM":
            raise TabLoopError(f"y must be real numbers, not {y.dtype}")
        numbers = np.asarray(pd.to_numeric(y, errors="coerce"), np.float64)
        if (bad := np.flatnonzero(~np.isfinite(numbers))).size:
            value = y[bad[:1]].tolist()[0]
            raise TabLoopError(f"y must be finite numbers, but row {bad[0]} holds {value!r}")
        self.scale_ = TargetScale.fit(numbers)
        self.targets_ = self.scale_(numbers)
        return self.targets_

    def _ensemble_type(self, members: int) -> type[QuantileEnsemble]:
        return QuantileEnsemble

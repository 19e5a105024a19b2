"""The forecaster that users call."""

import numbers
import warnings
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from tabloop_jax.config import FROM_SCRATCH, ModelConfig
from tabloop_jax.data.columns import as_frame
from tabloop_jax.data.series import regular
from tabloop_jax.errors import TabLoopError
from tabloop_jax.files import locate, save_figure
from tabloop_jax.forecast import baselines
from tabloop_jax.forecast.network import PATCH, PatchNetwork
from tabloop_jax.forecast.windows import Series, errors, predictor
from tabloop_jax.train.fitting import UNTRAINED

BLOCKS = ModelConfig(
    cell_width=16, cls_tokens=2, icl_blocks=2, icl_heads=2, injection="none", zero_init=False
)
_USUAL_LOOKBACK = 336
_LIMITS = {"horizon": (1, 1024), "lookback": (PATCH, 4096), "rounds": (0, 8), "steps": (1, 10**7)}
_PLOTTED = 8


class TabLoopForecaster(BaseEstimator):
    """Trains a small patch transformer on one series, with latent chain-of-thought.

    Parameters
    ----------
    horizon
        How many steps to forecast.
    lookback
        How many steps a forecast reads. By default 336, or a quarter of a shorter series.
    rounds
        Rounds of feedback. Zero gives the plain transformer.
    steps
        The most training steps. The last 15% of the series decides when to stop.

    Attributes
    ----------
    history_
        The series on its even grid of times.
    scores_
        The mean squared error on that last part, in standardised units, beside simple forecasters.
    """

    def __init__(
        self,
        horizon: int = 24,
        lookback: int | None = None,
        rounds: int = 2,
        steps: int = FROM_SCRATCH.steps,
        progress: bool = False,
        random_state: int | np.random.RandomState | None = 42,
    ) -> None:
        self.horizon = horizon
        self.lookback = lookback
        self.rounds = rounds
        self.steps = steps
        self.progress = progress
        self.random_state = random_state

    def fit(self, table: Any, time: Hashable | None = None) -> Self:
        """Takes a frame, a series or an array. Each numeric column is forecast from its own past.

        `time` names the column of times. By default it is the one of dates, or else the index.
        """
        for name, (least, most) in _LIMITS.items():
            value = least if name == "lookback" and self.lookback is None else getattr(self, name)
            if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
                raise TabLoopError(f"{name} must be a whole number from {least} to {most}")
        frame = pd.DataFrame(table) if np.ndim(table) == 1 else as_frame(table)
        grid = regular(frame, time, self.horizon)
        history, n = grid.iloc[: -self.horizon], len(grid) - self.horizon
        lookback = self.lookback or int(np.clip(n // 4, PATCH, _USUAL_LOOKBACK))
        train_end = max(0, n - max(self.horizon, round(FROM_SCRATCH.held_out * n)))
        series = Series(history.to_numpy(), train_end, lookback, self.horizon)
        config = replace(BLOCKS, loops=self.rounds + 1, feedback="mlp" if self.rounds else "none")
        network = PatchNetwork(config, lookback, self.horizon)
        seed = check_random_state(self.random_state).randint(2**31)
        settings = replace(FROM_SCRATCH, steps=self.steps, learning_rate=3e-3, query_rows=64)
        fitted = series.fit(network, n, settings, seed, self.progress)
        if not fitted.best_step and fitted.losses[0]:
            warnings.warn(UNTRAINED, stacklevel=2)
        predict = predictor(network, fitted.params)

        models = {"network": predict} | {k: fit(series) for k, fit in baselines.MODELS.items()}
        held_out, channels = series.between(train_end, n), np.arange(history.shape[1])
        z = predict(series.past(np.full_like(channels, n), channels)).T
        self.scores_ = pd.Series({name: errors(f, held_out)["mse"] for name, f in models.items()})
        values = series.mean + series.deviation * z
        self.history_, self.forecast_ = history, pd.DataFrame(values, grid.index[n:], grid.columns)
        return self

    def predict(self) -> pd.DataFrame:
        """The next `horizon` steps of each column, by time."""
        check_is_fitted(self)
        return self.forecast_.copy()

    def plot(self, path: Path | str) -> None:
        """Draws the recent past and the forecast of the first eight columns, as a PNG."""
        future = self.predict().iloc[:, :_PLOTTED]
        figure = Figure(figsize=(10, 1 + 1.8 * future.shape[1]), layout="constrained")
        panels = figure.subplots(future.shape[1], sharex=True, squeeze=False)[:, 0]
        for axes, name in zip(panels, future, strict=True):
            axes.plot(self.history_[name].iloc[-max(100, 4 * len(future)) :], label="past")
            axes.plot(future[name], ".-", markersize=3, label="forecast")
            axes.set_title(str(name), loc="left", parse_math=False)
        panels[0].legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 1))
        save_figure(figure, locate(path))

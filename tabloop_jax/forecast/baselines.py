"""Two simple forecasters, fitted on training windows, that a network ought to match."""

import numpy as np
from sklearn.linear_model import RidgeCV

from tabloop_jax.forecast.windows import Predict, Series, errors

_WINDOWS = 8192


def seasonal_naive(series: Series) -> Predict:
    """Repeats the last season, whose length is the best on training windows. It may be one step."""

    def repeating(season: int) -> Predict:
        return lambda past: np.nan_to_num(past[:, np.arange(series.horizon) % season - season])

    windows = series.between(series.lookback, series.train_end)
    seasons = map(repeating, range(1, series.lookback + 1))
    return min(seasons, key=lambda predict: errors(predict, windows)["mse"])


def linear(series: Series) -> Predict:
    """Ridge regression of the future on the past, both less the last value."""

    def relative(values: np.ndarray, past: np.ndarray) -> np.ndarray:
        return np.nan_to_num(values - past[:, -1:]).astype(float)

    past, future = map(np.asarray, series.between(series.lookback, series.train_end, _WINDOWS))
    model = RidgeCV(np.logspace(-1, 4, 6)).fit(relative(past, past), relative(future, past))
    return lambda past: (
        np.nan_to_num(past[:, -1:]) + model.predict(relative(past, past)).reshape(len(past), -1)
    )


MODELS = {"seasonal naive": seasonal_naive, "linear": linear}

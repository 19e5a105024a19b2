"""Cuts a series into windows, channel by channel, and fits a network to them."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from tabloop_jax import compiling
from tabloop_jax.config import FitConfig
from tabloop_jax.errors import TabLoopError
from tabloop_jax.forecast.network import PatchNetwork, Windows
from tabloop_jax.model import Params
from tabloop_jax.tables import spans
from tabloop_jax.train.fitting import Fitted, fit_weights

Predict = Callable[[Float[np.ndarray, "B lookback"]], Float[np.ndarray, "B horizon"]]

_CHUNK = 256
_VALIDATION_WINDOWS = 256
_LEAST_ORIGINS = 8
_forecast = compiling.jit(PatchNetwork.forecast, static_argnums=0)


class Series:
    """Times before `train_end` train, and they alone set each channel's scale.

    A window's past has its gaps filled with the last known value. Its future keeps them.
    """

    def __init__(
        self,
        values: Float[np.ndarray, "times channels"],
        train_end: int,
        lookback: int,
        horizon: int,
    ) -> None:
        self.train_end, self.lookback, self.horizon = train_end, lookback, horizon
        if train_end < lookback + horizon:
            raise TabLoopError(
                f"{train_end} training steps cannot hold a look-back of {lookback} and a horizon "
                f"of {horizon}: lower one of them, or bring a longer series"
            )
        train = pd.DataFrame(values[:train_end])
        varies = (train.min() < train.max()).to_numpy()
        self.deviation = np.where(varies, train.std(ddof=0), 1.0)
        self.mean = train.mean().fillna(pd.DataFrame(values).bfill().iloc[0]).fillna(0).to_numpy()
        self.z = ((values - self.mean) / self.deviation).astype(np.float32)
        self._filled = pd.DataFrame(self.z).ffill().to_numpy(copy=True)
        if varies.any():  # A channel that has no scale would swamp the others' errors.
            self.z[:, ~varies] = np.nan

    def past(self, now: Int[np.ndarray, " B"], channel: Int[np.ndarray, " B"]) -> np.ndarray:
        return self._filled[now[:, None] + np.arange(-self.lookback, 0), channel[:, None]]

    def windows(self, now: Int[np.ndarray, " B"], channel: Int[np.ndarray, " B"]) -> Windows:
        """`now` is the first time to forecast."""
        future = self.z[now[:, None] + np.arange(self.horizon), channel[:, None]]
        return Windows(self.past(now, channel), future)

    def draw(self, rng: np.random.Generator, count: int) -> Windows:
        now = rng.integers(self.lookback, self.train_end - self.horizon + 1, count)
        return self.windows(now, rng.integers(self.z.shape[1], size=count))

    def between(self, start: int, end: int, most: int = _VALIDATION_WINDOWS) -> Windows:
        """Evenly spaced windows of every channel, whose futures lie within these times."""
        if end - start < self.horizon:
            raise TabLoopError(f"{end - start} held-out steps are fewer than the horizon")
        channels, origins = self.z.shape[1], end - self.horizon - start + 1
        count = min(origins, max(_LEAST_ORIGINS, most // channels))
        now = np.linspace(start, end - self.horizon, count).round().astype(int)
        windows = self.windows(now.repeat(channels), np.tile(np.arange(channels), count))
        if np.isnan(np.asarray(windows.future)).all():
            raise TabLoopError(f"the series has no values to score on from step {start} to {end}")
        return windows

    def fit(
        self, network: PatchNetwork, end: int, config: FitConfig, seed: int, progress: bool = False
    ) -> Fitted:
        """From random weights. The times from `train_end` to `end` decide when to stop."""
        held_out = self.between(self.train_end, end)
        return fit_weights(
            network,
            network.init(seed),
            lambda rng: [self.draw(rng, config.query_rows)],
            lambda params: errors(predictor(network, params), held_out)["mse"],
            config,
            seed,
            progress,
        )


def predictor(network: PatchNetwork, params: Params) -> Predict:
    """Runs in chunks of one size, so that any count of windows shares one compilation."""

    def predict(past: np.ndarray) -> np.ndarray:
        padded = np.pad(past, ((0, -len(past) % _CHUNK), (0, 0)))
        parts = [_forecast(network, params, padded[span]) for span in spans(len(padded), _CHUNK)]
        return np.concatenate(parts)[: len(past)]

    return predict


def errors(predict: Predict, windows: Windows) -> dict[str, float]:
    """In standardised units, over the values that are known."""
    past, future = np.asarray(windows.past), np.asarray(windows.future)
    error = (predict(past) - future)[~np.isnan(future)]
    return {"mse": float(np.mean(error**2)), "mae": float(np.mean(np.abs(error)))}

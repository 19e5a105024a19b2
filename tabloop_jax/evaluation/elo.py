"""TabArena's Elo: a Bradley-Terry fit to every match on every split, each dataset counting once."""

import math

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import optimize, special

ANCHOR_RATING = 1000
_POINTS = 400 / math.log(10)  # 400 points are odds of ten to one.
_RIDGE = 1e-6  # Keeps a method that wins or loses every match finite.


def win_shares(errors: pd.DataFrame) -> Float[np.ndarray, "datasets methods methods"]:
    """The share of a dataset's splits on which one method beats another. A tie is half a win."""

    def shares(e: Float[np.ndarray, "splits methods"]) -> np.ndarray:
        return (0.5 + 0.5 * np.sign(e[:, None, :] - e[:, :, None])).mean(axis=0)

    return np.stack([shares(part.to_numpy()) for _, part in errors.groupby(level="dataset")])


def bradley_terry(wins: Float[np.ndarray, "methods methods"]) -> Float[np.ndarray, " methods"]:
    """The likeliest ratings, in points around zero."""

    def cost(strength: np.ndarray) -> tuple[float, np.ndarray]:
        lead = strength[:, None] - strength
        surprise = wins * special.expit(-lead)
        value = 0.5 * _RIDGE * strength @ strength - np.sum(wins * special.log_expit(lead))
        return value, _RIDGE * strength + surprise.sum(axis=0) - surprise.sum(axis=1)

    start, exact = np.zeros(len(wins)), {"ftol": 1e-14, "gtol": 1e-9}
    return _POINTS * optimize.minimize(cost, start, jac=True, method="L-BFGS-B", options=exact).x


def ratings(errors: pd.DataFrame, anchor: str, rounds: int = 200) -> pd.DataFrame:
    """Each method's Elo, with a 95% interval from resampling the datasets.

    `errors` has a row for each dataset and split, a column for each method, and no gaps. All
    ratings are shifted alike at the end, so the anchor is at 1,000 and has an interval too.
    """
    shares, rng = win_shares(errors), np.random.default_rng(0)
    elo, n = bradley_terry(shares.sum(axis=0)), len(shares)
    resampled = [bradley_terry(shares[rng.integers(n, size=n)].sum(axis=0)) for _ in range(rounds)]
    low, high = np.quantile(resampled, [0.025, 0.975], axis=0)
    table = pd.DataFrame({"elo": elo, "elo_low": low, "elo_high": high}, errors.columns)
    return table + ANCHOR_RATING - table.loc[anchor, "elo"]

"""Cross-validates one table: Tab-Loop at every loop count, beside gradient boosting."""

import pandas as pd
from tqdm import tqdm

from tabloop_jax.evaluation import baselines, scores
from tabloop_jax.inference.estimator import TabLoopEstimator


def cross_validate(
    estimator: TabLoopEstimator, x: pd.DataFrame, y: pd.Series, folds: int, loops: int
) -> pd.DataFrame:
    """Each model's mean scores over the folds, and the standard deviation of the first."""
    labels, rows = scores.encode_labels(y, estimator.task), []
    for train, test in tqdm(
        scores.splits(labels, folds), "folds", folds, leave=False, disable=None
    ):
        for row in scores.scores_by_loop(estimator, x, labels, train, test, loops):
            k = row["loops"]
            name = (
                "untied model"
                if estimator.weights_.config.untied
                else f"Tab-Loop, {k} loop{'s' * (k > 1)}"
            )
            rows.append({"model": name + " *" * (k == estimator.n_loops_used_), **row})
        boosting = baselines.score("boosting", x, labels, train, test)
        rows.append({"model": "gradient boosting", **boosting})
    by_model = pd.DataFrame(rows).drop(columns="loops").groupby("model", sort=False)
    first = scores.METRICS[estimator.task][0]
    return by_model.mean().assign(**{f"{first}_sd": by_model[first].std()})

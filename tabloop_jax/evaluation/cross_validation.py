"""Cross-validates one table: Tab-Loop at every loop count, beside gradient boosting."""

import pandas as pd
from tqdm import tqdm

from tabloop_jax.evaluation import baselines, scores
from tabloop_jax.inference.classifier import TabLoopClassifier


def cross_validate(
    classifier: TabLoopClassifier, x: pd.DataFrame, y: pd.Series, folds: int, loops: int
) -> pd.DataFrame:
    """Each model's mean scores over the folds, and the standard deviation of its ROC AUC."""
    labels, rows = scores.encode_labels(y), []
    for train, test in tqdm(
        scores.splits(labels, folds), "folds", folds, leave=False, disable=None
    ):
        for row in scores.scores_by_loop(classifier, x, labels, train, test, loops):
            k = row["loops"]
            name = (
                "untied model"
                if classifier.weights_.config.untied
                else f"Tab-Loop, {k} loop{'s' * (k > 1)}"
            )
            rows.append({"model": name + " *" * (k == classifier.n_loops_used_), **row})
        boosting = baselines.score("boosting", x, labels, train, test)
        rows.append({"model": "gradient boosting", **boosting})
    by_model = pd.DataFrame(rows).groupby("model", sort=False)
    return by_model[scores.METRICS].mean().assign(roc_auc_sd=by_model["roc_auc"].std())

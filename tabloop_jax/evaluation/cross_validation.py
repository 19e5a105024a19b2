"""Cross-validates one table: Tab-Loop at every loop count, beside gradient boosting."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from tqdm import tqdm

from tabloop_jax.evaluation import scores
from tabloop_jax.evaluation.scores import Rows
from tabloop_jax.inference.classifier import TabLoopClassifier
from tabloop_jax.inference.columns import Category, ColumnEncoder

_BOOSTING_LEVELS = 254  # Beyond this many levels, boosting takes a category's codes as numbers.


def boosting_scores(
    encoder: ColumnEncoder, x: pd.DataFrame, labels: Rows, train: Rows, test: Rows
) -> dict[str, float]:
    """scikit-learn's default HistGradientBoosting, on the columns that Tab-Loop was given."""
    values = encoder.transform(x)
    native = [
        isinstance(r, Category) and len(r.levels) <= _BOOSTING_LEVELS for _, r in encoder.readers
    ]
    values = np.column_stack([values, np.zeros(len(x))])  # It needs a column, even a useless one.
    # Early stopping splits off stratified rows, which a class of one row does not allow.
    stopping = "auto" if np.unique(labels[train], return_counts=True)[1].min() > 1 else False
    model = HistGradientBoostingClassifier(
        categorical_features=[*native, False], early_stopping=stopping, random_state=0
    ).fit(values[train], labels[train])
    proba = model.predict_proba(values[test])[:, : len(model.classes_)]
    return scores.score(labels[test], proba, model.classes_)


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
        boosting = boosting_scores(classifier.encoder_, x, labels, train, test)
        rows.append({"model": "gradient boosting", **boosting})
    by_model = pd.DataFrame(rows).groupby("model", sort=False)
    return by_model[scores.METRICS].mean().assign(roc_auc_sd=by_model["roc_auc"].std())

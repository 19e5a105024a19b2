"""Splits and metrics for one real table. Labels are integer classes, or floating-point targets."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn import metrics
from sklearn.model_selection import KFold, StratifiedKFold, train_test_split

from tabloop_jax.config import CLASSIFICATION, REGRESSION
from tabloop_jax.data.targets import as_numbers
from tabloop_jax.errors import TabLoopError
from tabloop_jax.tables import Rows, task_of

METRICS = {
    CLASSIFICATION: ["roc_auc", "log_loss", "accuracy"],
    REGRESSION: ["r2", "pinball", "coverage_80"],
}
DECILES = np.arange(1, 10) / 10


def metrics_in(scores: pd.DataFrame) -> list[str]:
    """The metrics that can be averaged over tables, for the task that these scores are of."""
    return METRICS[REGRESSION if "r2" in scores else CLASSIFICATION]


def encode_labels(y: pd.Series, task: str) -> np.ndarray:
    if task == REGRESSION:
        return as_numbers(y)
    return np.unique(y.to_numpy(dtype=str), return_inverse=True)[1]


def count_classes(labels: np.ndarray) -> int:
    return 0 if task_of(labels) == REGRESSION else int(labels.max()) + 1


def splits(labels: Rows, folds: int = 5, seed: int = 0) -> Iterator[tuple[Rows, Rows]]:
    """Shuffled folds of training and test rows. Classes are stratified."""
    if task_of(labels) == REGRESSION:
        if len(labels) < 2 * folds or labels.min() == labels.max():
            raise TabLoopError(f"{folds} folds need {2 * folds} rows, and a target that varies")
        return KFold(folds, shuffle=True, random_state=seed).split(labels)
    counts = np.bincount(labels)
    if len(counts) < 2 or counts.max() < folds:
        raise TabLoopError(f"{folds} folds need two classes, and one with at least {folds} rows")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        return iter(
            list(StratifiedKFold(folds, shuffle=True, random_state=seed).split(labels, labels))
        )


def capped(rows: Rows, labels: Rows, limit: int) -> Rows:
    """At most `limit` of the rows, stratified if every class has two."""
    if len(rows) <= limit:
        return rows
    counts = np.unique(labels[rows], return_counts=True)[1]
    possible = counts.min() > 1 and len(counts) <= min(limit, len(rows) - limit)
    strata = labels[rows] if possible and count_classes(labels) else None
    return np.sort(train_test_split(rows, train_size=limit, stratify=strata, random_state=0)[0])


def score(labels: Rows, proba: Float[np.ndarray, "n seen"], seen: Rows) -> dict[str, float]:
    """`seen` gives the class of each column; others have no mass. ROC AUC is one-vs-rest, macro."""
    full = np.zeros((len(labels), max(labels.max(), seen.max()) + 1))
    full[:, seen] = proba
    present = np.unique(labels)
    areas = [metrics.roc_auc_score(labels == c, full[:, c]) for c in present if len(present) > 1]
    return {
        "roc_auc": float(np.mean(areas)) if areas else np.nan,
        "log_loss": float(metrics.log_loss(labels, full, labels=np.arange(full.shape[1]))),
        "accuracy": float(np.mean(full.argmax(axis=1) == labels)),
    }


def score_numbers(
    y: Float[np.ndarray, " n"],
    mean: Float[np.ndarray, " n"],
    deciles: Float[np.ndarray, "n 9"] | None = None,
) -> dict[str, float]:
    """The pinball loss is a mean over the deciles, in standard deviations of the target."""
    pinball = coverage = np.nan
    if deciles is not None:
        error = y[:, None] - deciles
        pinball = float(np.mean(error * (DECILES - (error < 0))) / (y.std() or np.nan))
        coverage = float(np.mean((deciles[:, 0] <= y) & (y <= deciles[:, -1])))
    return {
        "r2": float(metrics.r2_score(y, mean)),
        "rmse": float(metrics.root_mean_squared_error(y, mean)),
        "pinball": pinball,
        "coverage_80": coverage,
    }


def scores_by_loop(
    estimator: Any, x: pd.DataFrame, labels: Rows, train: Rows, test: Rows, loops: int
) -> list[dict[str, Any]]:
    """One split's scores after each loop up to `loops`, from one pass."""
    estimator.fit(x.iloc[train], labels[train])
    if estimator.task == REGRESSION:
        by_loop = estimator.predict_by_loop(x.iloc[test], loops, DECILES)
        rows = [score_numbers(labels[test], out[:, 0], out[:, 1:]) for out in by_loop]
    else:
        by_loop = estimator.predict_proba_by_loop(x.iloc[test], loops)
        rows = [score(labels[test], proba, estimator.classes_) for proba in by_loop]
    return [{"loops": k, **row} for k, row in enumerate(rows, start=1)]

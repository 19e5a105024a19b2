"""Splits and metrics for one real table."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from sklearn import metrics
from sklearn.model_selection import StratifiedKFold, train_test_split

from tabloop_jax.errors import TabLoopError
from tabloop_jax.inference.classifier import TabLoopClassifier

Rows = Int[np.ndarray, " n"]
METRICS = ["roc_auc", "log_loss", "accuracy"]


def encode_labels(y: pd.Series) -> Rows:
    return np.unique(y.to_numpy(dtype=str), return_inverse=True)[1]


def splits(labels: Rows, folds: int = 5, seed: int = 0) -> Iterator[tuple[Rows, Rows]]:
    """Shuffled, stratified folds of training and test rows."""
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
    strata = labels[rows] if possible else None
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


def scores_by_loop(
    classifier: TabLoopClassifier,
    x: pd.DataFrame,
    labels: Rows,
    train: Rows,
    test: Rows,
    loops: int,
) -> list[dict[str, Any]]:
    """One split's scores after each loop up to `loops`, from one pass."""
    classifier.fit(x.iloc[train], labels[train])
    by_loop = classifier.predict_proba_by_loop(x.iloc[test], loops)
    return [
        {"loops": k, **score(labels[test], proba, classifier.classes_)}
        for k, proba in enumerate(by_loop, start=1)
    ]

"""scikit-learn's default models, given the columns as Tab-Loop reads them."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tabloop_jax.config import CLASSIFICATION, REGRESSION
from tabloop_jax.data.columns import Category, ColumnEncoder
from tabloop_jax.evaluation import scores
from tabloop_jax.tables import Rows

_BOOSTING_LEVELS = 254  # Beyond this many levels, boosting takes a category's codes as numbers.
Levels = np.ndarray  # How many each column has, or zero for a number.


def _linear(levels: Levels, labels: Rows) -> Any:
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    categories = OneHotEncoder(handle_unknown="ignore")
    encoder = make_column_transformer((numbers, levels == 0), (categories, levels > 0))
    model = LogisticRegression(max_iter=1000) if scores.count_classes(labels) else Ridge()
    return make_pipeline(encoder, model)


def _forest(_: Levels, labels: Rows) -> Any:
    kind = (
        ensemble.RandomForestClassifier
        if scores.count_classes(labels)
        else ensemble.RandomForestRegressor
    )
    return kind(random_state=0, n_jobs=-1)


def _boosting(levels: Levels, labels: Rows) -> Any:
    options = {
        "categorical_features": (levels > 0) & (levels <= _BOOSTING_LEVELS),
        "random_state": 0,
    }
    if not scores.count_classes(labels):
        return ensemble.HistGradientBoostingRegressor(**options)
    # Early stopping splits off stratified rows, which a class of one row does not allow.
    stopping = "auto" if np.unique(labels, return_counts=True)[1].min() > 1 else False
    return ensemble.HistGradientBoostingClassifier(early_stopping=stopping, **options)


MODELS: dict[str, Callable[[Levels, Rows], Any]] = {
    "logistic": _linear,
    "ridge": _linear,
    "forest": _forest,
    "boosting": _boosting,
}
NAMES = {
    CLASSIFICATION: ("logistic", "forest", "boosting"),
    REGRESSION: ("ridge", "forest", "boosting"),
}


def score(name: str, x: pd.DataFrame, labels: Rows, train: Rows, test: Rows) -> dict[str, float]:
    encoder = ColumnEncoder.fit(x.iloc[train])
    levels = [len(r.levels) if isinstance(r, Category) else 0 for _, r in encoder.readers]

    def values(rows: Rows) -> np.ndarray:
        """A constant column comes last, because a model needs at least one."""
        return np.column_stack([encoder.transform(x.iloc[rows]), np.zeros(len(rows))])

    model = MODELS[name](np.array([*levels, 0]), labels[train])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(values(train), labels[train])
    if not scores.count_classes(labels):
        return scores.score_numbers(labels[test], model.predict(values(test)))
    proba = model.predict_proba(values(test))[:, : len(model.classes_)]
    return scores.score(labels[test], proba, model.classes_)

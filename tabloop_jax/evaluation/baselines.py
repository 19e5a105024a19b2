"""scikit-learn's default classifiers, given the columns as Tab-Loop reads them."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from tabloop_jax.evaluation import scores
from tabloop_jax.evaluation.scores import Rows
from tabloop_jax.inference.columns import Category, ColumnEncoder

_BOOSTING_LEVELS = 254  # Beyond this many levels, boosting takes a category's codes as numbers.
Levels = np.ndarray  # How many each column has, or zero for a number.


def _logistic(levels: Levels, _: Rows) -> Any:
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    categories = OneHotEncoder(handle_unknown="ignore")
    encoder = make_column_transformer((numbers, levels == 0), (categories, levels > 0))
    return make_pipeline(encoder, LogisticRegression(max_iter=1000))


def _forest(*_: Any) -> Any:
    return RandomForestClassifier(random_state=0, n_jobs=-1)


def _boosting(levels: Levels, labels: Rows) -> Any:
    # Early stopping splits off stratified rows, which a class of one row does not allow.
    stopping = "auto" if np.unique(labels, return_counts=True)[1].min() > 1 else False
    native = (levels > 0) & (levels <= _BOOSTING_LEVELS)
    return HistGradientBoostingClassifier(
        categorical_features=native, early_stopping=stopping, random_state=0
    )


MODELS: dict[str, Callable[[Levels, Rows], Any]] = {
    "logistic": _logistic,
    "forest": _forest,
    "boosting": _boosting,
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
    proba = model.predict_proba(values(test))[:, : len(model.classes_)]
    return scores.score(labels[test], proba, model.classes_)

import numpy as np
import pandas as pd

from tabloop_jax import TabLoopClassifier


def table(rows=120, columns=4, classes=2, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, columns))
    y = np.argsort(np.argsort(x[:, 0])) * classes // rows
    return pd.DataFrame(x, columns=[f"x{i}" for i in range(columns)]), y


def valid(classifier, test):
    proba = classifier.predict_proba(test)
    assert proba.shape == (len(test), len(classifier.classes_)) and np.isfinite(proba).all()
    np.testing.assert_allclose(proba.sum(axis=1), 1, atol=1e-9)
    return proba


def predict(x, y, test=None, **options):
    """Fits on the first hundred rows, and returns checked probabilities for the rest."""
    classifier = TabLoopClassifier(**options).fit(x[:100], y[:100])
    return valid(classifier, x[100:] if test is None else test)


def assert_equal(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)

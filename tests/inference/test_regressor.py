import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import make_friedman1
from sklearn.utils.estimator_checks import check_estimator

from tabloop_jax import TabLoopClassifier, TabLoopError, TabLoopRegressor, weights
from tabloop_jax.inference.quantiles import at_levels
from tabloop_jax.tables import LEVELS

RNG = np.random.default_rng(0)
X = RNG.normal(size=(220, 4))
MEAN = 2 * X[:, 0] - X[:, 1]
Y = MEAN + RNG.exponential(size=220) - 1


def fit(y=Y, x=X, **options):
    return TabLoopRegressor(**options).fit(x[:120], y[:120])


def test_scikit_learns_checks():
    check_estimator(TabLoopRegressor(n_estimators=1, n_loops=1))
    assert TabLoopRegressor().get_params().keys() == TabLoopClassifier().get_params().keys()


def test_the_mean_and_the_quantiles_follow_the_truth():
    model = fit()
    mean, (low, middle, high) = (
        model.predict(X[120:]),
        model.predict_quantiles(X[120:], [0.1, 0.5, 0.9]).T,
    )
    assert np.mean((mean - MEAN[120:]) ** 2) < 0.25
    assert 0.7 < np.mean((low <= Y[120:]) & (Y[120:] <= high)) < 0.92
    assert np.mean(high - middle) > np.mean(middle - low)  # The noise is skewed to the right.
    everything = model.predict_quantiles(X[120:], LEVELS)
    np.testing.assert_allclose(everything.mean(axis=1), mean, atol=1e-6)
    np.testing.assert_allclose(model.predict_by_loop(X[120:])[-1, :, 0], mean)
    wider = fit(temperature=2).predict_quantiles(X[120:], 0.9)[:, 0]
    np.testing.assert_allclose(wider - mean, 2 * (high - mean), atol=1e-6)
    assert model.predict_quantiles(X[:0], [0.5, 0.1]).shape == (0, 2)


@given(st.lists(st.floats(1e-12, 1 - 1e-12), min_size=2, max_size=30), st.integers(0, 99))
def test_quantiles_never_cross(levels, seed):
    outputs = np.sort(np.random.default_rng(seed).standard_cauchy((5, 999)).round(1).astype("f4"))
    levels = np.sort([*levels, *np.nextafter(levels, 0), 0.001, 0.999])
    assert (np.diff(at_levels(outputs, levels)) >= 0).all()


def test_exponential_tails_are_exact_for_a_laplace_distribution():
    levels = np.array([1e-5, 0.0004, 0.3, 0.4567, 0.9995])
    expected = stats.laplace(scale=3).ppf
    np.testing.assert_allclose(at_levels(expected(LEVELS), levels), expected(levels), atol=1e-4)


@pytest.mark.parametrize(
    ("scale", "shift"), [(1, 1e9), (1e-9, 0), (1e-15, 1e-9), (1e200, 0), (1e-200, 0)]
)
def test_units_change_nothing(scale, shift):
    moved = fit(Y * scale + shift).predict_with_quantiles(X[120:], [0.2])
    expected = fit().predict_with_quantiles(X[120:], [0.2])
    np.testing.assert_allclose((moved - shift) / scale, expected, atol=1e-4)


def test_a_constant_target_or_table():
    assert (fit(np.full(120, 0.1)).predict_with_quantiles(X[:2], [0.01, 0.9]) == 0.1).all()
    answer = fit(x=0 * X).predict_with_quantiles(X[:1], [0.25])
    np.testing.assert_allclose(answer, [[Y[:120].mean(), np.quantile(Y[:120], 0.25)]])


@pytest.mark.parametrize("value", [np.nan, None, np.inf, "many"])
def test_a_bad_target_is_named_by_row(value):
    with pytest.raises(TabLoopError, match="row 7"):
        fit([*Y[:7], value, *Y[8:]])


@pytest.mark.parametrize("levels", [[0, 0.5], [50], [np.nan], [[0.5]], "median", None])
def test_bad_levels(levels):
    with pytest.raises(TabLoopError, match="above 0 and below 1"):
        fit().predict_quantiles(X, levels)


def test_the_cache_auto_depth_and_pickling_keep_the_answer():
    auto = pickle.loads(pickle.dumps(fit(n_loops="auto", kv_cache=True)))
    expected = fit(n_loops=auto.n_loops_used_).predict(X[120:])
    np.testing.assert_allclose(auto.predict(X[120:]), expected, atol=1e-4)


def test_a_checkpoint_of_the_other_task_is_refused():
    with pytest.raises(TabLoopError, match="is a classifier"):
        fit(checkpoint=weights.BUNDLED["classification"])
    assert weights.BUNDLED["regression"].stat().st_size <= 10e6


def test_it_finds_the_difference_of_two_columns_that_nearly_agree():
    rng = np.random.default_rng(0)
    x = 10 * rng.normal(size=(120, 1)) + rng.normal(size=(120, 4))
    y = x[:, 0] - x[:, 1]
    assert TabLoopRegressor().fit(x[:100], y[:100]).score(x[100:], y[100:]) > 0.6


@pytest.mark.parametrize("rows", [30, 120])
def test_the_bundled_intervals_hold_on_short_tables(rows):
    def coverage(seed):
        x, y = make_friedman1(rows + 100, n_features=6, noise=2, random_state=seed)
        model = TabLoopRegressor().fit(x[:rows], y[:rows])
        low, high = model.predict_quantiles(x[rows:], [0.1, 0.9]).T
        return np.mean((low <= y[rows:]) & (y[rows:] <= high))

    # One short table's coverage varies by 0.1, so the mean needs many.
    assert 0.72 < np.mean([coverage(seed) for seed in range(32)]) < 0.88

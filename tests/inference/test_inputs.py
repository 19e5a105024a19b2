"""Inputs that have broken other tabular models."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tabloop_jax import TabLoopClassifier, TabLoopError
from tabloop_jax.data.columns import ColumnEncoder
from tests.inference.common import assert_equal, predict, table, valid

X, Y = table()
WORDS = np.resize(["a", "b", "c", "b", "a"], 120)
DAYS = pd.Series(pd.date_range("2024-01-01", periods=120))


def encoded(train, test=None):
    encoder = ColumnEncoder.fit(pd.DataFrame({"c": train}))
    return encoder.transform(pd.DataFrame({"c": train if test is None else test}))[:, 0]


def test_gaps_in_frames_arrays_and_test_rows_only():
    holed = X.mask(np.random.default_rng(0).random(X.shape) < 0.1)
    assert_equal(predict(holed.to_numpy(), Y), predict(holed, Y))
    assert_equal(predict(X, Y, holed[100:]), predict(X, Y, holed[100:].fillna(X[:100].mean())))


@pytest.mark.parametrize("dtype", ["float64", object])
def test_a_column_that_is_empty_in_training_is_ignored(dtype):
    sparse = X.assign(x3=X["x3"].where(X.index < 3))
    empty = sparse.assign(empty=pd.Series(np.nan, X.index, dtype))[["empty", *X]]
    assert_equal(predict(empty, Y, empty[100:].assign(empty="red")), predict(sparse, Y))


@pytest.mark.parametrize("dtype", [object, "str", "string", "category"])
def test_every_kind_of_gap_in_every_kind_of_text(dtype):
    column = pd.Series(["b", "a", pd.NA, None, np.nan], dtype=object).astype(dtype)
    assert list(encoded(column)) == [1, 0, -1, -1, -1]


def test_booleans_and_nullable_numbers_equal_floats():
    gappy = X["x1"].where(X.index % 7 > 0)
    typed = pd.DataFrame(
        {
            "text": WORDS,
            "bool": X["x0"] > 0,
            "boolean": gappy.astype("Float64") > 0,
            "Int64": (gappy * 10).round().astype("Int64"),
            "Float64": gappy.astype("Float64"),
        }
    )
    assert_equal(
        predict(typed, Y), predict(typed.astype(dict.fromkeys(typed.columns[1:], float)), Y)
    )


def test_fitting_fixes_a_columns_type():
    assert list(encoded(pd.Categorical(["1", "2", "x"]), [2, 1, 3])) == [1, 0, -1]
    assert list(encoded(["1", "2", "x"], [2.0, np.nan])) == [1, -1]
    assert list(encoded(pd.Categorical([10, 2, 1]), ["2", "10", "x"])) == [1, 2, -1]
    with pytest.warns(UserWarning, match="both 'a' and 'A'"):
        assert list(encoded(["a", "A", "Yes"], ["A", " yes"])) == [0, 1]
    with pytest.warns(UserWarning, match="'c': 'x' is not a number"):
        np.testing.assert_array_equal(encoded([1, 2], ["2", "x", "NA"]), [2, np.nan, np.nan])


def test_declared_orders_mixed_objects_and_durations():
    assert list(encoded(pd.Categorical(["high", "low", "mid"], ["low", "mid", "high"], True))) == [
        2,
        0,
        1,
    ]
    assert list(encoded(pd.Series([1.5, 2, "3"], dtype=object), [9.25])) == [9.25]
    assert list(encoded(pd.Series([1.5, "x", 2], dtype=object))) == [0, 2, 1]
    assert list(encoded(pd.to_timedelta([1, 2], "min"))) == [60, 120]


def test_an_object_array_equals_its_frame():
    mixed = X.assign(x3=WORDS)
    assert_equal(predict(mixed.to_numpy(), Y), predict(mixed, Y))
    assert_equal(predict(mixed.to_numpy().tolist(), list(Y)), predict(mixed, Y))


@pytest.mark.parametrize(
    "spelling", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%d %b %Y"]
)
def test_dates_are_seconds_however_they_are_held(spelling):
    seconds = 1_704_067_200 + 86_400 * np.arange(120)
    for column in (DAYS, DAYS.dt.date, DAYS.dt.tz_localize("UTC"), DAYS.dt.strftime(spelling)):
        np.testing.assert_array_equal(encoded(column), seconds)
    np.testing.assert_array_equal(encoded(DAYS.dt.strftime(spelling), DAYS[:3]), seconds[:3])


def test_ambiguous_dates_are_refused_by_name():
    with pytest.raises(TabLoopError, match="'c' has dates such as '01/02/2024'"):
        encoded(["01/02/2024", "03/04/2024"])


def test_an_identifier_is_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="'id' has a different text in every row"):
        assert_equal(predict(X.assign(id=[f"row {i}" for i in range(120)]), Y), predict(X, Y))


def test_infinite_and_huge_values():
    wild = X.copy()
    wild.iloc[[3, 4, 105], 1], wild.iloc[[5, 6], 2] = [np.inf, -np.inf, np.inf], [1e300, -1.7e308]
    wild.iloc[110, :], wild.iloc[111, :] = 1e12, -1e308
    assert_equal(predict(wild, Y), predict(wild.replace([np.inf, -np.inf], np.nan), Y))


@given(st.integers(-200, 200))
def test_units_do_not_matter(power):
    assert_equal(predict(X * 10.0**power, Y), predict(X, Y))


def test_a_small_signal_on_a_large_offset_survives():
    assert_equal(predict(X * 30 + 1.7e9, Y), predict(X, Y))


def test_constant_columns_and_tiny_tables():
    assert_equal(predict(X.assign(c=np.float32(5000)), Y), predict(X, Y))
    assert_equal(predict(X * 0 + 0.1, Y), np.tile(np.bincount(Y[:100]) / 100, (20, 1)))
    assert (valid(TabLoopClassifier().fit(X[:1], ["only"]), X) == 1).all()
    valid(TabLoopClassifier(n_loops="auto").fit(X[:2], [0, 1]), X[100:])


def test_a_table_of_duplicates():
    x = np.random.default_rng(0).integers(2, size=(5000, 2))
    classifier = TabLoopClassifier(n_estimators=2).fit(x, x[:, 0])
    assert list(valid(classifier, [[0, 1], [1, 1]]).argmax(axis=1)) == [0, 1]


def test_three_thousand_columns():
    x, y = table(32, 3000)
    with pytest.warns(UserWarning, match="3000 columns"):
        valid(TabLoopClassifier(n_estimators=2).fit(x[:30], y[:30]), x[30:])


def test_other_columns_at_prediction_are_refused_by_name():
    classifier = TabLoopClassifier().fit(X, Y)
    with pytest.raises(ValueError, match=r"got \['x2', 'x0', 'x1', 'x3'"):
        classifier.predict(X[["x2", "x0", "x1", "x3"]])
    with pytest.raises(ValueError, match="x1"):
        classifier.predict(X.drop(columns="x1"))


def test_polars_equals_pandas():
    columns = {
        "text": [None, *WORDS[1:].tolist()],
        "kind": WORDS[::-1].tolist(),
        "flag": [None, *(X["x0"] > 0)[1:]],
        "day": list(DAYS.dt.date),
    }
    twin = pl.DataFrame(columns).cast({"kind": pl.Categorical})
    assert_equal(predict(twin, pl.Series(Y)), predict(pd.DataFrame(columns), Y))


@pytest.mark.parametrize("labels", [[0, 1, 2, 4, 5, 6], ["z", "a", "m"], [True, False]])
def test_columns_follow_the_sorted_labels(labels):
    group = np.arange(120) % len(labels)
    x, y = X * 0.05 + group[:, None], np.array(labels)[group]
    classifier = TabLoopClassifier().fit(x[:100], y[:100])
    assert list(classifier.classes_) == sorted(labels)
    assert (classifier.predict(x[100:]) == y[100:]).mean() >= 0.9


@pytest.mark.parametrize("classes", [11, 25, 101])
def test_many_classes_of_two_rows(classes):
    x, y = table(2 * classes, classes=classes)
    assert (valid(TabLoopClassifier(n_estimators=4).fit(x, y), x[:20]) > 0).all()


def test_a_class_of_one_row_survives_the_holdout():
    classifier = TabLoopClassifier(n_loops="auto").fit(X, np.append(Y[1:], 2))
    assert list(classifier.classes_) == [0, 1, 2] and valid(classifier, X)[:, 2].all()


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (X["x0"], "continuous"),
        (["a", np.nan] * 60, "missing label, first in row 1"),
        (["a", 1] * 60, "mixes"),
    ],
)
def test_unusable_labels(y, message):
    with pytest.raises(TabLoopError, match=message):
        TabLoopClassifier().fit(X, y)

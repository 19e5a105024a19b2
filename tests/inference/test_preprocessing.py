import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg
from sklearn.preprocessing import PowerTransformer

from tabloop_jax import ModelConfig
from tabloop_jax.inference import members, normalise, sizes


def test_the_power_transform_matches_scikit_learn():
    rng = np.random.default_rng(0)
    x = np.column_stack(
        [rng.lognormal(size=300), -rng.exponential(size=300), rng.random(300) < 0.3]
    )
    z = normalise.Standardiser.fit(x[:200])(x)
    expected = PowerTransformer().fit(z[:200]).transform(z)
    np.testing.assert_allclose(normalise.PowerTransform.fit(z[:200])(z), expected, atol=1e-4)


def test_a_rare_indicator_is_softened():
    x = (np.arange(1000) < 10)[:, None] * 1.0
    z = normalise.Standardiser.fit(x)(x)
    assert round(z.max(), 2) == 9.95
    assert round(float(normalise.Normaliser.fit(z, use_power=False)(z).max()), 2) == 2.29


@given(st.integers(2, 9), st.integers(0, 99))
def test_decorrelation_is_the_inverse_square_root_of_the_covariance(columns, seed):
    rng = np.random.default_rng(seed)
    v = rng.uniform(-1, 1, (400, columns)) @ rng.normal(size=(columns, columns))
    v[:, -1] = v[:, 0]  # A copied column leaves a direction with no variance.
    covariance = np.cov(v[:300].T) + 0.02 * np.eye(columns)
    expected = (v - v[:300].mean(axis=0)) @ linalg.inv(linalg.sqrtm(covariance))
    expected /= expected[:300].std(axis=0, ddof=1)
    np.testing.assert_allclose(normalise.Decorrelator.fit(v[:300])(v), expected, atol=1e-4)


def test_eight_members_see_each_view_with_each_sign():
    drawn = members.draw_members(8, 5, 2, np.random.RandomState(0), decorrelate=True)
    assert len({(m.view, m.sign) for m in drawn}) == 8


@given(st.integers(2, 60), st.integers(1, 12), st.integers(2, 12))
def test_members_are_distinct_and_balanced(count, columns, classes):
    drawn = members.draw_members(count, columns, classes, np.random.RandomState(0))
    assert len({(tuple(m.order), tuple(m.labels), m.view.power) for m in drawn}) == min(
        count, 2 * columns * classes
    )
    shown = np.bincount([m.labels[0] for m in drawn[::2]], minlength=classes)
    assert np.ptp(shown) <= 1 or classes > 10
    square = np.array([m.order for m in drawn[::2][:columns]])
    assert all(sorted(row) == list(range(columns)) for row in square)
    assert all(len(set(position)) == len(square) for position in square.T)


@given(st.integers(2, 1200))
def test_digits_and_trees_tell_all_classes_apart(classes):
    digits = members.label_digits(np.arange(classes), classes)
    assert digits.max() < 10 and len(np.unique(digits.T, axis=0)) == classes
    tree = list(members.class_tree(np.arange(classes)))
    assert max(map(len, tree)) <= 10
    assert [g[0] for node in tree for g in node if len(g) == 1] == list(range(classes))


@given(st.integers(1, sizes.MAX_ROWS), st.integers(1, 5000), st.sampled_from([16, 128]))
def test_chunks_hold_every_row_with_little_padding(rows, queries, cell_width):
    budget, width = sizes.Budget.for_model(ModelConfig(cell_width=cell_width)), 4 * cell_width
    context = budget.context_chunks(rows, width)
    for n, padded in (
        (rows, budget.padded_rows(rows)),
        (rows, sum(context)),
        (queries, sum(budget.query_chunks(queries, width, context[0]))),
    ):
        assert n <= padded <= 1.13 * n + 2 * budget.row_step

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor

from tabloop_jax.prior import forest, postprocess
from tabloop_jax.prior.draws import Draws
from tabloop_jax.prior.padded import Axis
from tests.prior.common import ROWS, cases

DRAWS = Draws.from_key(jax.random.key(0))
FEATURES = Axis(jnp.asarray(4), 6)


@jax.jit
def finish(x, y):
    x = jnp.pad(x.T, ((0, 2), (0, 6)), constant_values=jnp.nan)
    return postprocess.finish(DRAWS, x, jnp.pad(y, (0, 6)), Axis(250, 256), FEATURES, 150, 3)


def table(seed, signal=1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(250, 4)).astype(np.float32)
    return x, np.digitize(signal * x[:, 0] + (1 - signal) * rng.normal(size=250), [-0.3, 0.3])


def test_columns_are_clamped_scaled_and_compacted():
    x, y = table(0)
    x[:, 1], x[:3, 2] = 7, [50, -80, 9]
    result = jax.device_get(finish(x, y))
    assert result.accepted and result.n_columns == 3 and not result.x[:, 3:].any()
    for column in x.T[[0, 2, 3]].astype(float):
        inliers = column[np.abs(column - column.mean()) <= 4 * column.std(ddof=1)]
        column = column.clip(*(inliers.mean() + 4 * inliers.std(ddof=1) * np.array([-1, 1])))
        expected = (column - column.mean()) / column.std(ddof=1)
        assert np.abs(result.x[:250].T - expected).max(axis=1).min() < 1e-5
    assert len(set(zip(y, result.y, strict=False))) == len(set(result.y[:250])) == 3


def test_rejections():
    x, y = table(0)
    with_nan = x.copy()
    with_nan[5, 3] = np.nan
    lone_class = np.where(np.arange(250) == 0, 2, y.clip(0, 1))
    for case in ((with_nan, y), (x * 0, y), (x, y * 0), (x, lone_class), table(0, signal=0)):
        assert not finish(*case).accepted


def test_rows_are_reordered_only_to_cover_the_classes():
    labels = np.array([[0, 1] * 20, [0] * 20 + [1] * 20])
    for orders, covered in cases(
        lambda d: jax.vmap(lambda y: postprocess.covering_order(d, y, ROWS, 20))(labels)
    ):
        assert covered.all() and list(orders[0]) == list(range(40))
        assert sorted(orders[1, :37]) == list(range(37))
        assert set(labels[1, orders[1, :20]]) == set(labels[1, orders[1, 20:37]]) == {0, 1}


@pytest.mark.filterwarnings("ignore:Some inputs do not have OOB")
def test_the_forest_decides_as_scikit_learns_does():
    def expected(x, y):
        truth = np.eye(3)[y]
        trees = ExtraTreesRegressor(25, max_depth=6, bootstrap=True, oob_score=True, random_state=0)
        predicted = trees.fit(x, truth).oob_prediction_
        gain = ((truth - truth.mean(axis=0)) ** 2 - (truth - predicted) ** 2).sum(axis=1)
        return gain.mean() > 1.645 * gain.std() / 250**0.5

    ours = jax.jit(lambda x, y: forest.is_predictable(DRAWS, x.T, y, Axis(250, 250), Axis(4, 4)))
    tables = [table(seed, signal) for seed, signal in enumerate(np.linspace(0, 0.7, 40))]
    tables.append((x := table(0)[0], (x[:, 0] * x[:, 1] > 0).astype(int)))  # No linear signal.
    decisions = np.array([(ours(*t), expected(*t)) for t in tables])
    assert 0.25 < decisions.mean() < 0.75 and decisions[-1].all()
    assert (decisions[:, 0] == decisions[:, 1]).mean() >= 0.9


def test_a_numeric_target_is_clamped_and_scaled_and_must_be_predictable():
    x, _ = table(0)
    y = 50 + 7 * np.where(np.arange(250) == 9, 1000, x[:, 0] ** 2).astype(np.float32)
    result = jax.device_get(finish(x, y))
    inliers = np.delete(y, 9).astype(float)
    clamped = y.clip(max=inliers.mean() + 4 * inliers.std(ddof=1))
    assert result.accepted and not result.y[250:].any()
    np.testing.assert_allclose(
        result.y[:250], (clamped - clamped.mean()) / clamped.std(ddof=1), atol=1e-4
    )
    for bad in (table(1)[0][:, 0], 0 * y + 0.1, np.where(y > 1000, np.nan, y)):
        assert not finish(x, bad).accepted

"""Weights, matrices and points, against NumPy samplers written from their definitions."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

from tabloop_jax.prior import activations, matrices
from tabloop_jax.prior.padded import Axis
from tests.prior.common import INPUTS, OUTPUTS, ROWS, cases, samples


class Reference:
    def __init__(self, seed):
        self.rng, self.laws = np.random.default_rng(seed), {}
        self.normal = self.rng.standard_normal

    def log(self, low, high, tag, edge=False):
        mean, size = self.laws.setdefault(tag, (self.rng.random(), 0.1 * 1e5 ** self.rng.random()))
        t = self.rng.beta(mean * size, (1 - mean) * size)
        return low * (high / low) ** (np.clip(1.2 * t - 0.1, 0, 1) if edge else t)

    def weights(self, n):
        decay, spread = (
            self.log(0.1 / np.log(1 + n), 6, "decay", True),
            self.log(1e-4, 10, "spread"),
        )
        v = self.rng.permutation(np.arange(1, n + 1) ** -decay * np.exp(spread * self.normal(n)))
        return v / np.sqrt(np.mean(v**2))

    def gaussian(self):
        return self.normal((3, 5))

    def weighted(self):
        return np.array([self.weights(5) for _ in range(3)]) * self.normal((3, 5))

    def spectral(self):
        return self.normal((3, 3)) @ np.diag(self.weights(3)) @ self.normal((3, 5))

    def kernel(self):
        count = min(int(self.log(1, 16, "mixture")), 15)
        shares, (g0, g1) = self.weights(count), self.normal(2)
        maps = [
            (
                self.normal(3),
                np.exp(g0 + g1 * self.normal()) * self.normal((3, 3)) * self.weights(3),
            )
            for _ in range(count)
        ]
        chosen = self.rng.choice(count, 8, p=shares / shares.sum())
        points = np.array([maps[j][0] + maps[j][1] @ self.normal(3) for j in chosen])
        signs = self.rng.choice([-1, 1], (3, 5))
        return signs * np.exp(-self.log(0.1, 10, "kernel") * cdist(points[:3], points[3:]))


def same_law(a, b):
    return stats.ks_2samp(a.astype(float).round(4), b.round(4)).pvalue > 0.001


def test_weights():
    ours = samples(lambda d: matrices.weights(d, INPUTS))
    expected = np.array([Reference(i).weights(5) for i in range(2000)])
    assert not ours[:, 5:].any()
    np.testing.assert_allclose((ours**2).sum(axis=1), 5, rtol=1e-5)
    assert same_law(ours[:, 0], expected[:, 0]) and same_law(ours.max(axis=1), expected.max(axis=1))


@pytest.mark.parametrize("kind", matrices.PLAIN_KINDS)
def test_plain_kinds(kind):
    ours = samples(lambda d: kind(d, 1, OUTPUTS, INPUTS))[:, 0, :3, :5]
    expected = np.array([getattr(Reference(i), kind.__name__)() for i in range(2000)])
    if kind is matrices.weighted:
        expected /= np.linalg.norm(expected, axis=2, keepdims=True)
    for statistic in (
        lambda m: m[:, 2, 4],
        lambda m: np.abs(m).max(axis=(1, 2)),
        lambda m: np.linalg.svd(m)[1][:, 1],
    ):
        assert same_law(statistic(ours), statistic(expected))


def test_the_activated_kind_sees_the_live_matrix_as_one_row(monkeypatch):
    monkeypatch.setattr(
        matrices, "pick_nonlinearity", lambda *_: activations.NAMES.index("argsort")
    )
    m = np.random.default_rng(0).normal(size=(2, 4, 8)).astype(np.float32)
    (ours,) = cases(lambda d: matrices.activated(d, jnp.asarray(m), OUTPUTS, INPUTS), 1)
    noise = ours[:, :3, :5] - np.argsort(m[:, :3, :5].reshape(2, 15)).reshape(2, 3, 5)
    assert noise.std() == pytest.approx(1e-3, rel=0.4)


def test_the_five_kinds_are_equally_likely_and_have_unit_rows(monkeypatch):
    def marked(column):
        return lambda *_: jnp.zeros((1, 4, 8)).at[..., column].set(3).at[..., 5:].set(jnp.nan)

    monkeypatch.setattr(matrices, "PLAIN_KINDS", [marked(i) for i in range(4)])
    monkeypatch.setattr(matrices, "activated", marked(4))
    ours = samples(lambda d: matrices.matrices(d, 1, OUTPUTS, INPUTS))
    np.testing.assert_allclose(np.linalg.norm(ours, axis=-1), 1, atol=1e-5)
    np.testing.assert_allclose(ours.mean(axis=(0, 1, 2)), [0.2] * 5 + [0] * 3, atol=0.025)


def test_base_points():
    kind, points = samples(
        lambda d: (d.pick("kind", 4), matrices.base_points(d, ROWS, Axis(jnp.asarray(3), 8)))
    )
    gauss, cube, ball, image = (points[kind == i, :3] for i in range(4))
    assert stats.kstest(gauss.ravel(), "norm").pvalue > 0.001
    assert stats.kstest(cube.ravel(), stats.uniform(-1, 2).cdf).pvalue > 0.001
    assert stats.kstest(np.linalg.norm(ball, axis=1).ravel() ** 3, "uniform").pvalue > 0.001
    # Three Gaussian mixtures of weights with mean square 1, of points with variance 1 or 1/3.
    assert np.mean(image**2) == pytest.approx(3 * (1 + 1 / 3) / 2, rel=0.1)

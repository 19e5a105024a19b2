import jax
import numpy as np
import pytest
from scipy import stats

from tabloop_jax.prior import kernels
from tabloop_jax.prior.draws import Draws, Position, log_gamma
from tests.prior.common import samples

DRAWS = Draws.from_key(jax.random.key(1))


def test_values_have_their_laws_and_are_uncorrelated():
    u = np.asarray(DRAWS.uniform("a", 300, 300))
    assert stats.kstest(u.ravel(), "uniform").pvalue > 0.01
    assert stats.kstest(np.ravel(DRAWS.normal("a", 30, 30, 100)), "norm").pvalue > 0.01
    others = [np.roll(u, 1, 0), np.roll(u, 1, 1), u.T, DRAWS.uniform("b", 300, 300)]
    others += [d.uniform("a", 300, 300) for d in (DRAWS["scope"], DRAWS.fold(0), DRAWS.fold(1))]
    correlations = np.corrcoef([np.ravel(x) for x in (u, *others)]) - np.eye(8)
    assert np.abs(correlations).max() < 0.015


def test_padding_leaves_live_values_alone():
    np.testing.assert_array_equal(DRAWS.bits("a", 9, 70)[:4, :5], DRAWS.bits("a", 4, 5))
    np.testing.assert_array_equal(DRAWS.permutation("a", 5, 64)[:5], DRAWS.permutation("a", 5, 5))


def test_discrete_draws():
    orders = np.asarray(DRAWS.permutation("p", 3, 6000, 5))
    kinds, counts = np.unique(orders, axis=0, return_counts=True)
    assert (
        len(kinds) == 6 and (kinds[:, 3:] == [3, 4]).all() and stats.chisquare(counts).pvalue > 0.01
    )
    chosen = DRAWS.choice("c", np.array([1.0, 0, 3, 0]), 8000)
    np.testing.assert_allclose(np.bincount(chosen) / 8000, [0.25, 0, 0.75], atol=0.015)


def test_positions_map_into_ranges():
    t = Position(np.array([0, 0.3, 0.5, 1], np.float32))
    np.testing.assert_allclose(t.linear(2, 4), [2, 2.6, 3, 4], rtol=1e-6)
    np.testing.assert_allclose(t.log(0.1, 10), [0.1, 0.1 * 100**0.3, 1, 10], rtol=1e-6)
    np.testing.assert_array_equal(t.integer(2, 5), [2, 3, 4, 5])
    np.testing.assert_array_equal(t.log_integer(1, 31), [1, 2, 5, 31])
    np.testing.assert_allclose(t.edge().t, [0, 0.26, 0.5, 1], atol=1e-6)


@pytest.mark.parametrize("shape", [0.02, 1.0, 5000.0])
def test_gamma_law(shape):
    logs = jax.jit(log_gamma)(DRAWS, np.full(20_000, shape, np.float32))
    assert stats.kstest(np.asarray(logs), stats.loggamma(shape).cdf).pvalue > 0.01


def test_draws_of_one_tag_are_correlated():
    t, other = samples(lambda d: (d.tagged("gain", 2).t, d.tagged("slope").t))
    assert t.var() == pytest.approx(0.118, abs=0.006)
    assert [(t < 0.01).mean(), (t > 0.99).mean()] == pytest.approx([0.094, 0.094], abs=0.015)
    assert np.corrcoef(t.T)[0, 1] == pytest.approx(0.71, abs=0.04)
    assert abs(np.corrcoef(t[:, 0], other)[0, 1]) < 0.06


def test_fast_kernels_match_numpy():
    x = np.geomspace(1e-6, 1e6, 5001, dtype=np.float32)
    for p in (0.5, 1.0, 4.0):
        np.testing.assert_allclose(
            jax.jit(kernels.rough_power)(x, p), x.astype(float) ** p, rtol=3e-5
        )
    assert kernels.rough_power(np.zeros(1, np.float32), 0.5) < 1e-18
    turns = np.linspace(-9, 9, 5001, dtype=np.float32)
    np.testing.assert_allclose(
        jax.jit(kernels.cosine)(turns), np.cos(2 * np.pi * turns.astype(float)), atol=1e-6
    )
    ties = np.random.default_rng(0).integers(3, size=(6, 50)).astype(np.float32)
    np.testing.assert_array_equal(kernels.first_minimum(ties, 0), ties.argmin(axis=0))

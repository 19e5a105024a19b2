"""Each map against its formula in NumPy, given the same random parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial.distance import cdist

from tabloop_jax.prior import activations, converters, functions
from tabloop_jax.prior.converters import Leaves, Merge
from tabloop_jax.prior.matrices import weights
from tabloop_jax.prior.padded import Axis
from tests.prior.common import INPUTS, OUTPUTS, ROWS, cases, samples, signal, std

X, PADDED = signal()
FORMULAS = {
    "identity": lambda z: z,
    "square": lambda z: z**2,
    "abs": abs,
    "exp": np.exp,
    "bell": lambda z: np.exp(-z * z),
    "log_abs": lambda z: np.log(np.clip(abs(z), 1e-6, None)),
    "sin": np.sin,
    "tanh": np.tanh,
    "sigmoid": special.expit,
    "log_sigmoid": special.log_expit,
    "softplus": lambda z: np.log1p(np.exp(z)),
    "silu": lambda z: z * special.expit(z),
    "elu": lambda z: np.where(z > 0, z, np.expm1(z)),
    "selu": lambda z: 1.050701 * np.where(z > 0, z, 1.673263 * np.expm1(z)),
    "relu": lambda z: z * (z > 0),
    "leaky_relu": lambda z: np.where(z > 0, z, z / 100),
    "relu6": lambda z: z.clip(0, 6),
    "hard_tanh": lambda z: z.clip(-1, 1),
    "sign": lambda z: 2.0 * (z >= 0) - 1,
    "step": lambda z: np.heaviside(z, 1),
    "window": lambda z: 1.0 * (abs(z) <= 1),
    "round": np.rint,
    "fraction": lambda z: z % 1,
    "softmax": lambda z: special.softmax(z, axis=1),
    "is_max": lambda z: 1.0 * (z == z.max(axis=1, keepdims=True)),
    "rank": lambda z: stats.rankdata(z, "ordinal", axis=1) - 1,
    "argsort": lambda z: np.argsort(z, axis=1, kind="stable"),
}


def live(result, channels=3):
    return result[:channels, :37].T


@pytest.fixture
def gaussian_matrices(monkeypatch):
    """The kinds of matrix have tests of their own, and take long to compile."""

    def stand_in(draws, stack, outputs, inputs):
        return draws.normal("m", stack, outputs.padded, inputs.padded)

    monkeypatch.setattr(functions, "matrices", stand_in)


def test_every_nonlinearity():
    z = np.vstack([4 * X[:35], [0, 0.5, 1.5, 1, -1], [-2, -2, -3, -4, -5]])
    padded = PADDED.at[:5, :37].set(z.T)

    def run(d):
        outputs = jax.lax.map(
            lambda i: activations.nonlinearity(d, i, padded, INPUTS), jnp.arange(31)
        )
        return outputs, [d.tagged(tag).t for tag in activations.POWERS]

    for outputs, (a, b, c, n) in cases(run, 8):
        expected = {name: formula(z) for name, formula in FORMULAS.items()}
        expected["relu-power"] = z.clip(0) ** (0.1 * 100**a)
        expected["odd-power"] = np.sign(z) * abs(z) ** (0.1 * 100**b)
        expected["inverse-power"] = (abs(z) + 1e-3) ** -(0.1 * 100**c)
        expected["integer-power"] = z ** min(int(2 + 4 * n), 5)
        assert tuple(expected) == activations.NAMES and not outputs[:, 5:].any()
        for output, (name, values) in zip(outputs, expected.items(), strict=True):
            np.testing.assert_allclose(live(output, 5), values, rtol=1e-4, atol=1e-5, err_msg=name)


def test_nonlinearities_have_their_probabilities():
    for powers in (2, 4):
        picks = samples(lambda d, n=powers: activations.pick_nonlinearity(d, n))
        expected = [2 / 3 / 27] * 27 + [1 / 3 / powers] * powers
        assert stats.chisquare(np.bincount(picks), 2000 * np.array(expected)).pvalue > 0.001


def test_activation(monkeypatch):
    monkeypatch.setattr(activations, "nonlinearity", lambda d, i, z, channels: jnp.tanh(z))

    def run(d):
        return (
            activations.activate(d, PADDED, ROWS, INPUTS),
            d.pick("shift", 37, 8, 1),
            d.tagged("slope").t,
        )

    for output, rows, t in cases(run):
        z = std(X)
        expected = std(np.tanh(10**t * (z - z[rows[:5, 0], range(5)])))
        np.testing.assert_allclose(live(output, 5), expected, atol=1e-4)


def test_linear_and_quadratic(gaussian_matrices):
    def run(d):
        outputs = [
            f(d, PADDED, ROWS, INPUTS, OUTPUTS) for f in (functions.linear, functions.quadratic)
        ]
        return (
            *outputs,
            d.normal("m", 1, 3, 5),
            d["forms"].normal("m", 3, 6, 6),
            d.permutation("channels", 5, 5),
        )

    for linear, quadratic, m, forms, order in cases(run):
        np.testing.assert_allclose(live(linear), X @ m[0].T, atol=1e-5)
        terms = np.column_stack([np.ones(37), X[:, order]])
        np.testing.assert_allclose(
            live(quadratic), [[t @ f @ t for f in forms] for t in terms], atol=1e-4
        )


def test_a_quadratic_reads_twenty_channels_at_most(gaussian_matrices):
    x, wide = jnp.ones((32, 40)), Axis(jnp.asarray(27), 32)
    for gradient in cases(
        lambda d: jax.grad(lambda x: functions.quadratic(d, x, ROWS, wide, OUTPUTS).sum())(x)
    ):
        assert gradient[:27].any(axis=1).sum() == 20 and not gradient[27:].any()


def test_fourier_features():
    def run(d):
        shape = (
            d.coin("radial"),
            d.tagged("tail").t,
            d.tagged("frequency").t,
            d.uniform("radii", 256, 5),
        )
        radial = (
            d.normal("directions", 256, 5),
            d.normal("mixing", 5, 5),
            weights(d["weights"], INPUTS),
        )
        waves = (
            functions.frequencies(d, INPUTS),
            d.uniform("phases", 256, 1),
            d.normal("amplitudes", 3, 256),
        )
        return functions.fourier(d, PADDED, ROWS, INPUTS, OUTPUTS), shape, radial, waves

    kinds = set()
    for output, (is_radial, tail, scale, u), (v, g, w), (omega, phases, amplitudes) in cases(run):
        rho = u.astype(float).clip(1e-6, 1 - 1e-6) ** (1 / (1 - 2 * 10**tail)) - 1
        v = v / np.linalg.norm(v, axis=1, keepdims=True) * rho[:, :1]
        expected = 0.5 * 20**scale * np.diag(w[:5]) @ g @ v.T if is_radial else rho.T
        np.testing.assert_allclose(omega[:, :5].T, expected, rtol=1e-3, atol=1e-3)
        waves = np.cos(X @ omega[:, :5].T + 2 * np.pi * phases.T)
        np.testing.assert_allclose(live(output), waves @ amplitudes.T / 16, atol=2e-3)
        kinds.add(bool(is_radial))
    assert kinds == {True, False}


@pytest.mark.parametrize("tile", [4, 32])
def test_oblivious_trees(tile):
    def run(d):
        tests = d.choice("channels", jnp.asarray(X.std(axis=0)), 128, 7), d.pick("rows", 37, 128, 7)
        leaves = jax.vmap(lambda i: d.fold(i).normal("leaves", 128, 3))(jnp.arange(128))
        output = functions.trees(d, PADDED, ROWS, INPUTS, OUTPUTS, tile)
        return output, d.tagged("trees").t, d.tagged("depth").t, *tests, leaves

    for output, count, depth, channels, rows, leaves in cases(run):
        count, depth = round(128.0**count), min(int(1 + 7 * depth), 7)
        outputs = []
        for j, i, values in zip(channels[:count, :depth], rows[:, :depth], leaves, strict=False):
            outputs.append(values[(X[:, j] > X[i, j]) @ 2 ** np.arange(depth)])
        np.testing.assert_allclose(live(output), np.mean(outputs, axis=0), atol=1e-5)


@pytest.mark.parametrize("tile", [4, 32])
def test_quantiser(tile):
    def run(d):
        output = functions.quantise(d, PADDED, ROWS, INPUTS, tile)
        return output, d.tagged("centres").t, d.tagged("metric").t, d.uniform("rows", 37)

    for output, count, p, u in cases(run):
        centres = X[np.argsort(-u)[: min(int(2 * 18.5**count), 36)]]
        nearest = cdist(X, centres, "minkowski", p=0.5 * 8**p).argmin(axis=1)
        np.testing.assert_array_equal(live(output, 5), centres[nearest])


def test_soft_clusters():
    def run(d):
        output = functions.memberships(d, PADDED, ROWS, INPUTS, Axis(jnp.asarray(11), 20), 4)
        tags = [d.tagged(tag).t for tag in ("scatter", "norm", "falloff")]
        return (
            output,
            d.pick("rows", 37, 11),
            d.normal("offsets", 5, 11),
            d.normal("widths", 11, 1),
            *tags,
        )

    for output, rows, offsets, g, s, p, q in cases(run):
        sigma = np.exp(s * g.T)
        distance = cdist(X, X[rows] + offsets.T, "minkowski", p=4**p)
        logits = -0.5 * np.log(2 * np.pi * sigma**2) - (distance / sigma) ** (1 + q)
        np.testing.assert_allclose(live(output, 11), special.softmax(logits, axis=1), atol=1e-4)


def test_merges():
    a, b = X, X[::-1]
    expected = [a + b, a * b, np.maximum(a, b), np.log(np.exp(a) + np.exp(b)), b]
    for how, values in zip(Merge, expected, strict=True):
        np.testing.assert_allclose(jax.jit(converters.merge)(int(how), a, b), values, atol=1e-6)


def test_normalising_and_warping():
    marked = np.arange(8) % 2 == 0

    def run(d):
        outputs = (
            converters.normalise(d, PADDED, ROWS, INPUTS),
            converters.warp(d, PADDED, ROWS, marked),
        )
        return (
            *outputs,
            weights(d["weights"], INPUTS),
            d.tagged("warp-a", 5, 1).t,
            d.tagged("warp-b", 5, 1).t,
        )

    for normalised, warped, w, a, b in cases(run):
        h = std(X) * w[:5]
        np.testing.assert_allclose(
            live(normalised, 5), h / np.sqrt((h**2).sum(1).mean()), atol=1e-5
        )
        u = (X - X.min(axis=0)) / np.ptp(X, axis=0)
        expected = np.where(marked[:5], 1 - (1 - u ** (0.2 * 25**a.T)) ** (0.2 * 25**b.T), X)
        np.testing.assert_allclose(live(warped, 5), expected, atol=1e-4)


def test_softmax_categories_follow_their_probabilities():
    z = np.tile(X[:2, :3].T, 10_000)
    rows, categories = Axis(jnp.asarray(20_000), 20_000), Axis(jnp.asarray(3), 4)

    def run(d):
        index = converters.sample_categories(d, jnp.pad(z, ((0, 1), (0, 0))), rows, categories)
        return index, weights(d["weights"], categories), d.tagged("sharpness").t

    for index, w, t in cases(run):
        expected = special.softmax(0.1 * 100**t * std(z.T)[0] + np.log(w[:3] + 1e-4))
        np.testing.assert_allclose(
            np.bincount(index[::2], minlength=3) / 10_000, expected, atol=0.02
        )


def test_what_a_categorical_converter_leaves():
    embedding, five = jnp.arange(64.0).reshape(8, 8), Axis(jnp.asarray(5), 8)
    kinds = np.array([(softmax, leaves) for softmax in (0, 1) for leaves in Leaves][:7])

    def run(d):
        def convert(kind):
            return converters.categorise(
                d, PADDED, ROWS, INPUTS, five, kind[0] == 1, kind[1], embedding
            )

        return *jax.lax.map(convert, kinds), d.uniform("rows", 37), d.tagged("metric").t

    for indices, values, u, p in cases(run):
        centres = X[np.argsort(-u)[:5]]
        for (softmax, leaves), index, value in zip(kinds, indices[:, :37], values, strict=True):
            if not softmax:
                np.testing.assert_array_equal(
                    index, cdist(X, centres, "minkowski", p=0.5 * 8**p).argmin(1)
                )
            vector = (np.asarray(embedding).T[:, :5] if softmax else centres)[index]
            expected = [X, index[:, None] + 0 * X, vector, vector][leaves]
            np.testing.assert_array_equal(live(value, 5), expected)

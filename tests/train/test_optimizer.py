import jax
import numpy as np
import optax
import pytest

from tabloop_jax import ModelConfig, TabLoop
from tabloop_jax.config import OptimConfig
from tabloop_jax.train.optimizer import labels, make_optimizer, rate_multiplier
from tests.helpers import TINY, assert_trees_close, random_params


@pytest.mark.parametrize(
    ("blocks", "muon", "adamw"), [(4, 10_092_544, 303_610), (12, 26_869_760, 682_490)]
)
def test_the_split_by_name(blocks, muon, adamw):
    shapes, counts = TabLoop(ModelConfig(icl_blocks=blocks)).shapes, {"muon": 0, "adamw": 0}
    for label, leaf in zip(jax.tree.leaves(labels(shapes)), jax.tree.leaves(shapes), strict=True):
        counts[label] += leaf.size
    assert counts == {"muon": muon, "adamw": adamw}


def muon_direction(d):
    if d.ndim == 3:
        return np.stack([muon_direction(matrix) for matrix in d])
    x = d / (np.linalg.norm(d) + 1e-7)
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    for _ in range(5):  # The iteration acts on singular values alone.
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return 0.2 * np.sqrt(max(d.shape)) * (u * s) @ vt


def test_steps_match_the_formulas():
    config, rng = OptimConfig(muon_lr=0.02, adam_lr=0.01), np.random.default_rng(0)
    params = random_params(TabLoop(TINY))
    optimizer = make_optimizer(config)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    weights, structure = jax.tree.flatten(jax.tree.map(np.float64, params))
    first, second = [0] * len(weights), [0] * len(weights)
    for step, size in enumerate((1.0, 0.01, 0.3), start=1):  # Only the second escapes the clip.
        gradients = [size * rng.normal(size=w.shape).astype(np.float32) for w in weights]
        updates, state = update(structure.unflatten(gradients), state, params)
        params = optax.apply_updates(params, updates)
        clip = min(1, 10 / np.sqrt(sum((g**2).sum() for g in gradients)))
        for i, label in enumerate(jax.tree.leaves(labels(params))):
            g = clip * gradients[i]
            if label == "muon":
                first[i] = 0.95 * first[i] + g
                rate, direction = 0.02, muon_direction(g + 0.95 * first[i])
            else:
                first[i], second[i] = 0.95 * first[i] + 0.05 * g, 0.95 * second[i] + 0.05 * g**2
                m, v = first[i] / (1 - 0.95**step), second[i] / (1 - 0.95**step)
                rate, direction = 0.01, m / (np.sqrt(v) + 1e-8)
            weights[i] = (1 - 0.1 * rate) * weights[i] - rate * direction
        assert_trees_close(params, structure.unflatten(weights), atol=2e-6)


def test_the_schedule():
    t = np.arange(500)
    expected = np.where(t < 10, t / 10, 0.5 * (1 + np.cos(np.pi * (t - 10) / 490)))
    np.testing.assert_allclose(rate_multiplier(t, 500, OptimConfig()), expected, atol=1e-6)
    assert rate_multiplier(0, 1, OptimConfig(warmup_fraction=0.9)) == 1

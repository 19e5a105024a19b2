import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_blobs
from sklearn.metrics import log_loss, roc_auc_score

from tabloop_jax import TabLoopClassifier
from tabloop_jax.inference.members import class_groups, draw_members
from tabloop_jax.inference.subsets import couple
from tabloop_jax.inference.target_codes import TargetCodes


@given(st.integers(11, 130), st.integers(2, 8), st.integers(0, 99))
def test_coupling_recovers_a_distribution_from_its_conditionals(classes, count, seed):
    rng = np.random.RandomState(seed)
    groups = np.stack([class_groups(m.labels) for m in draw_members(count, 3, classes, rng)])
    assert np.bincount(groups[0]).max() <= 10
    p = rng.dirichlet(np.ones(classes), size=3)
    within = np.stack([p / (p @ (g[:, None] == g)) for g in groups])
    np.testing.assert_allclose(couple(within, groups), p, atol=1e-4)


def test_many_separate_classes_are_told_apart():
    x, y = make_blobs(300, 4, centers=25, cluster_std=0.5, random_state=0)
    proba = TabLoopClassifier(n_estimators=4).fit(x[:200], y[:200]).predict_proba(x[200:])
    assert np.mean(proba.argmax(axis=1) == y[200:]) > 0.8
    assert log_loss(y[200:], proba, labels=range(25)) < 1.5


def test_target_codes_show_no_row_its_own_label():
    rng = np.random.default_rng(0)
    level, y = rng.integers(1500, size=4000).astype(float), rng.integers(2, size=4000)
    codes, held_out = TargetCodes.fit(level, y, rng.permutation(4000))
    assert abs(roc_auc_score(y, held_out) - 0.5) < 0.04 and roc_auc_score(y, codes(level)) > 0.8
    assert list(codes(np.array([-1.0, 0.5, 1e9]))) == [0, 0, 0]


def test_levels_that_never_repeat_have_no_codes():
    level = np.arange(50.0)
    codes, held_out = TargetCodes.fit(level, np.sin(level), np.arange(50))
    assert not held_out.any() and not codes(level).any()


def test_a_category_of_many_levels_is_learnt():
    rng = np.random.default_rng(0)
    level = rng.integers(20, size=120)
    y = rng.permutation(np.arange(20) % 2)[level]
    x = pd.DataFrame({"town": [f"town {i}" for i in level], "noise": rng.normal(size=120)})
    assert TabLoopClassifier().fit(x[:100], y[:100]).score(x[100:], y[100:]) > 0.85

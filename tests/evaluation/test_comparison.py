import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tabloop_jax import TabLoopError
from tabloop_jax.evaluation import comparison, elo


def scores(seed=0, methods=("a", "b", "forest")):
    """Datasets have different numbers of splits, and rounding makes ties."""
    rng = np.random.default_rng(seed)
    rows = [
        {
            "dataset": f"d{d}",
            "split": split,
            "method": method,
            "classes": 2 + d % 2,
            "n_train": 700 * (d + 1),
            "roc_auc": round(rng.uniform(0.6, 0.9) - 0.03 * i, 2),
            "log_loss": round(rng.uniform(0.3, 0.6) + 0.03 * i, 2),
            "accuracy": 0.5,
        }
        for d in range(12)
        for split in range(1 + d % 4)
        for i, method in enumerate(methods)
    ]
    return pd.DataFrame(rows)


def tidy(errors):
    return errors.rename_axis(["dataset", "fold"]).stack().rename("metric_error").reset_index()


@given(st.floats(0.02, 0.98))
def test_two_methods_differ_by_their_log_odds(share):
    ratings = elo.bradley_terry(np.array([[0, share], [1 - share, 0]]))
    assert ratings[0] - ratings[1] == pytest.approx(400 * np.log10(share / (1 - share)), abs=0.1)


def test_elo_matches_tabarenas_evaluator():
    """Recorded from bencheval 0.1.0, which needs Python 3.13 or older.

    Its `BenchmarkEvaluator.leaderboard` got `tidy(comparison.errors(scores()))`, with 200 bootstrap
    rounds and the forest at 1,000.
    """
    ours = comparison.summary(scores()).loc[["a", "b", "forest"]]
    np.testing.assert_allclose(ours["elo"], [1157.6, 1045.7, 1000], atol=0.1)
    np.testing.assert_allclose(ours["elo_high"] - ours["elo_low"], [145.7, 189, 127.5], rtol=0.25)


def test_pairs_are_over_datasets():
    table = scores()
    means = table.pivot_table("log_loss", "dataset", "method")
    pairs = comparison.pairs(table).set_index(["method", "against", "metric"])
    row, interval = pairs.loc["a", "b", "log_loss"], stats.ttest_rel(means["a"], means["b"])
    assert (row["low"], row["high"]) == pytest.approx(interval.confidence_interval())
    assert row["p_value"] == pytest.approx(stats.wilcoxon(means["a"], means["b"]).pvalue)
    assert row["wins"] == (means["a"] < means["b"]).sum() > row["losses"]
    assert list(pairs.loc["a", "b", "accuracy"][["ties", "p_value"]]) == [12, 1]


def test_a_failed_dataset_leaves_every_mean_and_is_filled_for_elo():
    table = scores()
    summary = comparison.summary(table.query("not (method == 'a' and dataset == 'd3')"))
    rest = table.query("dataset != 'd3'").pivot_table("roc_auc", "dataset", "method")
    np.testing.assert_allclose(summary["roc_auc"], rest.mean())
    assert list(summary["filled"]) == [4, 0, 0]
    assert list(comparison.by_size(table)["datasets"][::3]) == [1, 6, 5]


def test_public_results_join_on_shared_splits(tmp_path):
    path, ours = tmp_path / "public.csv", scores().query("dataset != 'd0'")
    public = tidy(comparison.errors(scores()).set_axis(["x", "y", "RF (default)"], axis=1))
    public = public.set_axis(["dataset", "fold", "method", "metric_error"], axis=1)
    public.to_csv(path, index=False)
    board = comparison.leaderboard(ours, comparison.read_public(path))
    assert board.loc["a", "elo"] == pytest.approx(board.loc["x", "elo"])
    assert board.loc["forest", "elo"] == pytest.approx(1000) and set(board["splits"]) == {29}
    public.query("method == 'x'").to_csv(path)
    with pytest.raises(TabLoopError, match="RF"):
        comparison.read_public(path)

"""Turns scores by split into means, Elo ratings and paired comparisons."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

from tabloop_jax.data.table_files import is_parquet
from tabloop_jax.errors import TabLoopError
from tabloop_jax.evaluation import elo
from tabloop_jax.evaluation.scores import metrics_in

PUBLIC_ANCHOR = "RF (default)"
_PUBLIC_COLUMNS = ["method", "dataset", "fold", "metric_error"]
_SIZES = {"up to 1,000": 1000, "1,001 to 5,000": 5000, "over 5,000": np.inf}


def errors(scores: pd.DataFrame) -> pd.DataFrame:
    """TabArena's error, by split and method: RMSE, 1 - ROC AUC for two classes, or log loss."""
    if "rmse" in scores:
        error = scores["rmse"]
    else:
        is_binary = (scores["classes"] == 2) & scores["roc_auc"].notna()
        error = (1 - scores["roc_auc"]).where(is_binary, scores["log_loss"])
    table = scores.assign(error=error).pivot(
        index=["dataset", "split"], columns="method", values="error"
    )
    return table[scores["method"].unique()]


def by_dataset(scores: pd.DataFrame) -> pd.DataFrame:
    """Means over splits, for the datasets that every method finished, so that means compare."""
    means = scores.groupby(["dataset", "method"], sort=False)[
        [*metrics_in(scores), "n_train"]
    ].mean()
    finished = means.groupby(level="dataset")["n_train"].transform("size")
    return means[finished == scores["method"].nunique()]


def summary(scores: pd.DataFrame) -> pd.DataFrame:
    """Mean scores and Elo. The forest, or else the last method, stands in for missing results."""
    table = errors(scores)
    anchor = "forest" if "forest" in table else table.columns[-1]
    means = by_dataset(scores).groupby(level="method", sort=False)[metrics_in(scores)].mean()
    return means.reindex(table.columns).join(_rated(table, anchor))


def by_size(scores: pd.DataFrame) -> pd.DataFrame:
    """Mean scores by the number of training rows."""
    means = by_dataset(scores).reset_index()
    means["rows"] = pd.cut(means["n_train"], [0, *_SIZES.values()], labels=list(_SIZES))
    groups = means.groupby(["rows", "method"], observed=True)
    return groups[metrics_in(scores)].mean().assign(datasets=groups.size())


def paired_interval(lead: Float[np.ndarray, " n"]) -> dict[str, float]:
    """The mean of paired differences, with Student's 95% interval."""
    margin = stats.t.ppf(0.975, len(lead) - 1) * stats.sem(lead) if len(lead) > 1 else np.nan
    return {"difference": lead.mean(), "low": lead.mean() - margin, "high": lead.mean() + margin}


def pairs(scores: pd.DataFrame) -> pd.DataFrame:
    """For each two methods and each metric: the first's lead over datasets, and its wins.

    The test is Wilcoxon's signed ranks, two-sided.
    """
    means, rows = scores.groupby(["method", "dataset"])[metrics_in(scores)].mean(), []
    for (a, b), metric in itertools.product(
        itertools.combinations(scores["method"].unique(), 2), metrics_in(scores)
    ):
        lead = (means.loc[a, metric] - means.loc[b, metric]).dropna().to_numpy()
        if not len(lead) or metric == "coverage_80":  # More coverage is no win.
            continue
        gain = -lead if metric in ("log_loss", "pinball") else lead
        rows.append(
            {
                "method": a,
                "against": b,
                "metric": metric,
                **paired_interval(lead),
                "wins": np.sum(gain > 0),
                "ties": np.sum(gain == 0),
                "losses": np.sum(gain < 0),
                "p_value": stats.wilcoxon(lead[lead != 0]).pvalue if lead.any() else 1.0,
            }
        )
    return pd.DataFrame(rows)


def read_public(path: Path) -> pd.DataFrame:
    """TabArena's published errors, by split and method."""
    try:
        table = pd.read_parquet(path) if is_parquet(path) else pd.read_csv(path)
    except ValueError as error:
        raise TabLoopError(f"cannot read {path}: {error}") from error
    if missing := [name for name in _PUBLIC_COLUMNS if name not in table]:
        raise TabLoopError(f"{path} has no column {missing[0]!r}; it needs {_PUBLIC_COLUMNS}")
    if PUBLIC_ANCHOR not in set(table["method"]):
        raise TabLoopError(f"{path} has no results of {PUBLIC_ANCHOR!r}, which anchors Elo")
    if table.duplicated(_PUBLIC_COLUMNS[:3]).any():
        raise TabLoopError(f"{path} has two results for one method, dataset and fold")
    table = table.pivot(index=["dataset", "fold"], columns="method", values="metric_error")
    return table.rename_axis(["dataset", "split"])


def leaderboard(scores: pd.DataFrame, public: pd.DataFrame) -> pd.DataFrame:
    """Elo in one field with the public methods, on the splits that both have."""
    ours = errors(scores).rename(columns=lambda name: f"{name} (here)" if name in public else name)
    field = public.join(ours, how="inner").dropna(axis=1, how="all")
    if PUBLIC_ANCHOR not in field:
        raise TabLoopError("the public results have none of the datasets that were scored")
    return _rated(field, PUBLIC_ANCHOR).sort_values("elo", ascending=False)


def _rated(table: pd.DataFrame, anchor: str) -> pd.DataFrame:
    table = table[table[anchor].notna()]
    filled = table.apply(lambda column: column.fillna(table[anchor]))
    return elo.ratings(filled, anchor).assign(splits=table.count(), filled=table.isna().sum())

"""Figures, drawn from saved results."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression

from tabloop_jax.config import REGRESSION, DepthConfig
from tabloop_jax.evaluation.scores import metrics_in
from tabloop_jax.files import save_figure
from tabloop_jax.tables import HostTable, task_of
from tabloop_jax.train.heldout import METRICS as HELDOUT

TITLES = {
    "roc_auc": "ROC AUC",
    "log_loss": "Log loss",
    "accuracy": "Accuracy",
    "r2": "R²",
    "pinball": "Pinball loss",
    "coverage_80": "Coverage of 80% intervals",
}
_NAMED_LINES = 10  # With more datasets than this, their lines are grey and have no legend.
_GALLERY = 24


def _titles(scores: pd.DataFrame) -> dict[str, str]:
    return {metric: TITLES[metric] for metric in metrics_in(scores)}


def depth_sweep(results: pd.DataFrame, depth: DepthConfig, path: Path) -> None:
    """Each score against the loop count: the mean above, and each dataset's change below."""
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    named = results["dataset"].nunique() <= _NAMED_LINES
    columns = figure.subplots(2, len(_titles(results)), sharex=True).T
    for (top, bottom), (metric, title) in zip(columns, _titles(results).items(), strict=True):
        table = results.pivot_table(metric, "loops", "dataset", sort=False)
        top.plot(table.mean(axis=1), "o-", color="black")
        top.set_title(f"{title}, mean of {table.shape[1]} tables")
        top.ticklabel_format(useOffset=False)
        lines = bottom.plot(
            table - table.iloc[0], ".-", **({} if named else {"color": "grey", "alpha": 0.5})
        )
        bottom.set(
            title="Change from one loop, by table", xlabel="Loops (shaded: seen in training)"
        )
        bottom.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        for axes in (top, bottom):
            axes.axvspan(
                depth.min_loops, min(depth.max_loops, len(table)), color="tab:blue", alpha=0.08
            )
    if named:
        legend = figure.legend(
            lines, table.columns, loc="outside lower center", ncols=5, frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    save_figure(figure, path)


def training(metrics: Sequence[dict[str, Any]], task: str, path: Path) -> None:
    """The training loss, and the held-out loss at a few loop counts."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    steps = [line for line in metrics if "loss" in line]
    for name, style in (("loss", {"alpha": 0.3, "marker": "."}), ("smoothed_loss", {})):
        x, y = [line["step"] for line in steps], [line[name] for line in steps]
        left.plot(x, y, color="tab:blue", label=name.replace("_", " "), **style)
    left.set(title="Training", xlabel="Step")
    left.legend(frameon=False)
    scored = [line for line in metrics if HELDOUT[task] in line]
    heldout = pd.DataFrame({line["step"]: line[HELDOUT[task]] for line in scored}, dtype=float).T
    shown = [k for k in heldout if int(k) in (1, 2, 3, 4, 6, 8, 12, 16, 32)]
    for k, colour in zip(shown, colormaps["viridis"](np.linspace(0, 0.9, len(shown))), strict=True):
        right.plot(heldout[k], "o-", color=colour, label=k, markersize=4)
    right.set(title="Loss on held-out prior tables", xlabel="Step")
    if shown:
        right.legend(title="Loops", frameon=False)
    save_figure(figure, path)


def evaluation(summary: pd.DataFrame, methods: pd.DataFrame, path: Path) -> None:
    """Mean scores and Elo against the loop count. A model that has no loops is a level line."""
    figure = Figure(figsize=(14, 4), layout="constrained")
    titles = {**_titles(summary), "elo": "Elo, with 95% intervals"}
    models = summary.join(methods).groupby("model", sort=False)
    for axes, (metric, title) in zip(figure.subplots(1, len(titles)), titles.items(), strict=True):
        most = max(2, methods["loops"].astype(float).fillna(1).max())
        for i, (model, rows) in enumerate(models):
            is_looped = rows["loops"].notna().all()
            rows = rows if is_looped else rows.iloc[[0, 0]].assign(loops=[1, most])
            x, style = rows["loops"].astype(float), "o-" if is_looped else "--"
            axes.plot(x, rows[metric], style, color=f"C{i}", label=model, markersize=4)
            if metric == "elo":
                axes.fill_between(x, rows["elo_low"], rows["elo_high"], fc=f"C{i}", alpha=0.12)
        axes.set(title=title, xlabel="Loops")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    handles = axes.get_legend_handles_labels()
    for text in figure.legend(*handles, loc="outside lower center", ncols=6, frameon=False).texts:
        text.set_parse_math(False)
    save_figure(figure, path)


def gallery(tables: Sequence[HostTable], path: Path) -> None:
    """The two columns of each table that say most about its label, coloured by it."""
    tables = tables[:_GALLERY]
    across = min(6, len(tables))
    down = math.ceil(len(tables) / across)
    figure = Figure(figsize=(2.4 * across, 2.4 * down), layout="constrained")
    rng = np.random.default_rng(0)
    for i, (x, y, _) in enumerate(tables, start=1):
        x, y = x[:1024], y[:1024]
        is_numeric = task_of(y) == REGRESSION
        information = mutual_info_regression if is_numeric else mutual_info_classif
        best = np.resize(np.argsort(-information(x, y, random_state=0)), 2)
        # Categories are jittered, so that their rows do not hide each other.
        jitter = [0.06 * np.ptp(column) * (len(np.unique(column)) <= 10) for column in x.T[best]]
        points = x[:, best] + jitter * rng.uniform(-1, 1, (len(x), 2))
        axes = figure.add_subplot(down, across, i, xticks=[], yticks=[])
        colours = y if is_numeric else colormaps["tab10"](y)
        axes.scatter(points[:, 0], points[:, 1], c=colours, s=5, linewidths=0)
        classes = f", {len(np.unique(y))} classes" * (not is_numeric)
        axes.set_title(f"{x.shape[1]} columns{classes}", fontsize=9)
    save_figure(figure, path)

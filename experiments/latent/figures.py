"""The study's three figures."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from experiments.latent.arms import ABLATIONS, BASELINE, LATENT
from tabloop_jax.files import save_figure

_GAIN = "Gain over the same depth, %"
_METRICS = {"roc_auc": "ROC AUC, higher is better", "rmse": "RMSE", "mse": "MSE"}


def _colour(arm: str) -> str:
    return "tab:red" if arm == LATENT else "tab:grey" if arm in ABLATIONS else "tab:blue"


def per_dataset(chosen: pd.DataFrame, path: Path) -> None:
    """Each trained arm's score, with its deviation over seeds. Simple models are in the label."""
    datasets = chosen.groupby(["setting", "dataset"], sort=False)
    across = min(4, len(datasets))
    down = math.ceil(len(datasets) / across)
    figure = Figure(figsize=(1.5 + 3.3 * across, 3.2 * down), layout="constrained")
    panels = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
    for axes, ((_, name), rows) in zip(panels, datasets, strict=False):
        for row in rows[rows["validation"].notna()].itertuples():
            axes.errorbar(row.score, row.arm, xerr=row.score_sd, fmt="o", c=_colour(row.arm), ms=4)
        axes.axvline(rows.loc[rows["arm"] == BASELINE, "score"].item(), c="black", lw=0.6)
        simple = (f"{r.arm} {r.score:.3f}" for r in rows[rows["validation"].isna()].itertuples())
        axes.set_xlabel(f"{_METRICS[rows['metric'].iloc[0]]}\n{', '.join(simple)}", fontsize=9)
        axes.set_title(str(name), fontsize=9, parse_math=False)
        axes.locator_params(axis="x", nbins=4)
    for axes in panels[len(datasets) :]:
        axes.remove()
    panels[0].invert_yaxis()
    save_figure(figure, path)


def wins(table: pd.DataFrame, path: Path) -> None:
    settings = table[table["against"] == BASELINE].groupby("setting", sort=False)
    figure = Figure(figsize=(6.5 * len(settings), 4), layout="constrained")
    for axes, (setting, rows) in zip(
        np.ravel(figure.subplots(1, len(settings))), settings, strict=True
    ):
        labels = [
            f"{r.arm}: {r.wins} of {r.wins + r.losses}, p = {r.p:.2f}" for r in rows.itertuples()
        ]
        colours = list(map(_colour, rows["arm"]))
        axes.barh(labels, rows["mean_gain"], xerr=rows["standard_error"].fillna(0), color=colours)
        axes.axvline(0, c="black", lw=0.6)
        axes.set(title=f"{setting}: wins and sign test".capitalize(), xlabel=_GAIN)
        axes.invert_yaxis()
    save_figure(figure, path)


def gain_by_rounds(table: pd.DataFrame, path: Path) -> None:
    settings = table[~table["arm"].isin([BASELINE, *ABLATIONS])].groupby("setting", sort=False)
    figure = Figure(figsize=(5.5 * len(settings), 4), layout="constrained")
    for axes, (setting, rows) in zip(
        np.ravel(figure.subplots(1, len(settings))), settings, strict=True
    ):
        for i, (arm, line) in enumerate(rows.groupby("arm", sort=False)):
            x, y = [0, *line["rounds"] + 0.04 * (i - 1.5)], [0, *line["mean_gain"]]
            axes.errorbar(x, y, [0, *line["standard_error"].fillna(0)], fmt="o-", ms=4, label=arm)
        axes.axhline(0, c="black", lw=0.6)
        axes.set(title=f"{setting}: mean and standard error".capitalize(), ylabel=_GAIN)
        axes.set(xlabel="R", xticks=[0, *rows["rounds"].unique()])
    axes.legend(frameon=False)
    save_figure(figure, path)

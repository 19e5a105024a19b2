"""The layer study's figures, numbered as in its paper. Each model gets a column."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tabloop_jax.files import save_figure
from tabloop_jax.layer_study.interventions import interventions

Tables = dict[str, pd.DataFrame]
_PROBES = {
    "logistic": (2, "Logistic regression"),
    "neighbours": (6, "Nearest neighbours"),
    "decoder": (7, "Fine-tuned decoder"),
}
_KINDS = {"swap": (3, 11), "repeat": (4, 10), "skip": (5, 9)}  # The scores' figure, the counts'.
_METRICS = {"roc_auc": "ROC AUC", "log_loss": "Log loss"}
_OUTCOMES = {"win": "C0", "tie": "lightgrey", "lose": "C1"}
_DRAWN_TABLES = 3


def draw_all(tables: Tables, counts: pd.DataFrame, folder: Path) -> None:
    for name, figure in _figures(tables, counts):
        save_figure(figure, folder / f"{name}.png")


def _figures(tables: Tables, counts: pd.DataFrame) -> Iterator[tuple[str, Figure]]:
    yield "figure1", schematic()
    for name, scores in tables["probes"].groupby("probe"):
        n, title = _PROBES[str(name)]
        title = f"Figure {n}. {title}: ROC AUC"
        yield f"figure{n}", matrices(scores, "roc_auc", "train_layer", "test_layer", title)
    changed = tables["interventions"]
    for kind, (n, m) in _KINDS.items():
        scores, won = (t[(t["kind"] == kind) & (t["scope"] == "layer")] for t in (changed, counts))
        if len(scores):
            at = scores.assign(layer=scores["position"] + 0.5 * (kind == "swap"))
            yield f"figure{n}", by_layer(at, "roc_auc", f"Figure {n}. One layer's {kind}")
            yield f"figure{m}", outcomes(won, f"Figure {m}. One layer's {kind}")
    for measure, name, title in (("cosine", "figure8", "Figure 8. |cos|"), ("cka", "cka", "CKA")):
        title = f"{title} between layers"
        yield name, matrices(tables["similarity"], measure, "layer", "other_layer", title)
    for n, metric in enumerate(_METRICS, start=12):
        yield f"figure{n}", by_layer(tables["exits"], metric, f"Figure {n}. Early exit")
    if "loops" in tables:
        yield "tied", tied(changed[changed["scope"] == "block"])
        yield "loops", loops(tables["loops"])
        yield "block_similarity", block_similarity(tables["block_similarity"])
        yield "trajectories", trajectories(tables["trajectories"], tables["fates"])


def _panels(
    table: pd.DataFrame, title: str, down: int = 1
) -> tuple[Figure, list[tuple[np.ndarray, pd.DataFrame]]]:
    """The figure, and each model's column of axes with its rows of the table."""
    groups = table.groupby("model", sort=False)
    figure = Figure(figsize=(max(6, 4.2 * len(groups)), 0.6 + 3.1 * down), layout="constrained")
    figure.suptitle(title)
    columns = figure.subplots(down, len(groups), squeeze=False).T
    for column, (name, _) in zip(columns, groups, strict=True):
        column[0].set_title(str(name), parse_math=False)
    return figure, [(column, rows) for column, (_, rows) in zip(columns, groups, strict=True)]


def _lines(axes: Axes, rows: pd.DataFrame, x: str, y: str) -> pd.Series:
    """A thin line for each dataset, and their mean."""
    table = rows.pivot_table(y, x, "dataset")
    axes.plot(table, color="grey", lw=0.6, alpha=0.5)
    axes.plot(table.mean(axis=1), ".-", color="C0", lw=2.2)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel(x.capitalize())
    return table.mean(axis=1)


def _matrix(axes: Axes, rows: pd.DataFrame, value: str, y: str, x: str, least: float) -> None:
    table = rows.pivot_table(value, y, x)
    least = min(least, table.min(axis=None))
    image = axes.imshow(table, vmin=least, vmax=max(least + 0.01, table.max(axis=None)))
    axes.set_xticks(range(table.shape[1]), table.columns, fontsize=8)
    axes.set_yticks(range(table.shape[0]), table.index, fontsize=8)
    axes.set(xlabel=x.replace("_", " ").capitalize(), ylabel=y.replace("_", " ").capitalize())
    axes.figure.colorbar(image, ax=axes)


def schematic() -> Figure:
    """Figure 1, from the schedules themselves."""
    edits = {i.kind: i.order for i in interventions(blocks=4, loops=1) if i.position == 2}
    rows = {"intact": [0, 1, 2, 3], **edits, "exit or probe": [0, 1]}
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    for y, order in enumerate(rows.values()):
        axes.arrow(-0.6, y, len(order) + 0.1, 0, head_width=0.15, color="grey", lw=0.5)
        for x, block in enumerate(order):
            box = {"boxstyle": "round,pad=0.5", "fc": f"C{block}", "lw": 0}
            axes.text(x, y, f"B{block + 1}", ha="center", va="center", c="white", bbox=box)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(
        title="Figure 1. The interventions at layer 2", xticks=[], ylim=(len(rows) - 0.5, -0.5)
    )
    axes.set_frame_on(False)
    return figure


def matrices(table: pd.DataFrame, value: str, y: str, x: str, title: str) -> Figure:
    figure, panels = _panels(table, title)
    for (axes,), rows in panels:
        _matrix(axes, rows, value, y, x, least=0.5 * (value == "roc_auc"))
    return figure


def by_layer(table: pd.DataFrame, metric: str, title: str) -> Figure:
    """The score above, and its change from the intact model's below."""
    figure, panels = _panels(table, f"{title}\nGrey: datasets. Dashed: the intact model", down=2)
    for (top, bottom), rows in panels:
        intact = rows[f"intact_{metric}"]
        mean = _lines(top, rows, "layer", metric)
        _lines(bottom, rows.assign(change=rows[metric] - intact), "layer", "change")
        for axes, level, label in ((top, intact.mean(), ""), (bottom, 0, "Change of ")):
            axes.axhline(level, color="black", ls="--", lw=0.8)
            axes.set_ylabel(label + _METRICS[metric])
        if "ends_loop" in rows:
            ends = mean[rows.loc[rows["ends_loop"], "layer"].unique()]
            top.plot(ends, "o", color="C1", label="ends of whole loops")
            top.legend(frameon=False)
    return figure


def outcomes(counts: pd.DataFrame, title: str) -> Figure:
    figure, panels = _panels(counts, f"{title}: a tie is within {counts['threshold'].iloc[0]:g}")
    for (axes,), rows in panels:
        below = np.zeros(len(rows))
        for outcome, colour in _OUTCOMES.items():
            axes.bar(rows["position"], rows[outcome], bottom=below, color=colour, label=outcome)
            below = below + rows[outcome].to_numpy()
        axes.set(xlabel="Layer", ylabel="Datasets", xticks=rows["position"])
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def tied(table: pd.DataFrame) -> Figure:
    table = table.assign(change=table["roc_auc"] - table["intact_roc_auc"])
    figure, panels = _panels(table, "A tied block, changed in every loop", len(_KINDS))
    for column, rows in panels:
        for axes, kind in zip(column, _KINDS, strict=True):
            own = rows[rows["kind"] == kind]
            _lines(
                axes, own.assign(block=own["position"] + (kind == "swap") / 2), "block", "change"
            )
            axes.axhline(0, color="black", ls="--", lw=0.8)
            axes.set_ylabel(f"Change of ROC AUC: {kind}")
    return figure


def loops(table: pd.DataFrame) -> Figure:
    labels = {
        "state_change": "Relative change of the state",
        "direction_change": "Change of its direction",
        "log_loss": "Log loss",
    }
    figure, panels = _panels(table, "Loop by loop", len(labels))
    for column, rows in panels:
        for axes, (value, label) in zip(column, labels.items(), strict=True):
            _lines(axes, rows, "loop", value)
            axes.set(ylabel=label, yscale="linear" if value == "log_loss" else "log")
    return figure


def block_similarity(table: pd.DataFrame) -> Figure:
    figure, panels = _panels(table, "CKA of a block's outputs in two loops", table["block"].max())
    for column, rows in panels:
        for axes, (block, own) in zip(column, rows.groupby("block"), strict=False):
            _matrix(axes, own, "cka", "loop", "other_loop", least=min(0.9, rows["cka"].min()))
            axes.set_ylabel(f"Block {block}: loop")
    return figure


def trajectories(paths: pd.DataFrame, fates: pd.DataFrame) -> Figure:
    shown = paths["dataset"].unique()[:_DRAWN_TABLES]
    title = "Query rows' directions, by class, from loop 1 (o) to 32 (x)"
    figure, panels = _panels(paths, title, len(shown) + 1)
    for (bars, *column), rows in panels:
        own = fates[fates["model"] == rows["model"].iloc[0]]
        shares = own.pivot_table("share", "of", "fate", sort=False)
        shares.plot.bar(
            ax=bars, rot=0, xlabel="", ylabel="Share of rows, all tables", ylim=(0, 1.2)
        )
        bars.legend(ncols=3, frameon=False, loc="upper center", columnspacing=1)
        for axes, dataset in zip(column, shown, strict=True):
            for (_, label), path in rows[rows["dataset"] == dataset].groupby(["row", "label"]):
                x, y, colour = path["x"].to_numpy(), path["y"].to_numpy(), f"C{label}"
                axes.plot(x, y, "o-", color=colour, lw=0.8, markevery=[0], fillstyle="none")
                axes.plot(x[-1], y[-1], "x", color=colour)
            axes.set_xlabel(f"{dataset}: principal components", parse_math=False, fontsize=9)
    return figure

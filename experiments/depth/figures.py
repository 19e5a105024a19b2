"""The paper's figures, drawn from a study's results."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.depth.results import Results
from experiments.depth.runs import CONTINUED, EARLY, FINAL
from tabloop_jax.files import save_figure
from tabloop_jax.train.batching import draw_loops

_PANELS = {
    "heldout_log_loss": "Held-out prior: log loss",
    "elo": "Real tables: Elo, with 95% intervals",
    "accuracy": "Real tables: accuracy",
}
_PAPER_COLOURS = {"tabloop": "C0", "baseline": "C1", "control": "C2"}
_NEAR_LOOPS = 6  # Figures 1 and 4 stay near the depths of stage 1.


def _colour(results: Results, arm: str) -> str:
    others = [name for name in results.study.arms if name not in _PAPER_COLOURS]
    offset = len(_PAPER_COLOURS) * (len(others) < len(results.study.arms))
    return _PAPER_COLOURS.get(arm) or f"C{offset + others.index(arm)}"


def _figure(down: int = 1, across: int = 3) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(13, 0.5 + 3.6 * down), layout="constrained")
    return figure, figure.subplots(down, across, squeeze=False)


def _finish(figure: Figure, title: str, path: Path) -> None:
    lines = {
        label: line
        for axes in figure.axes
        for line, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if lines:
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=7, frameon=False)
    figure.suptitle(title)
    save_figure(figure, path)


def _log_loops(axes: Axes, loops: Sequence[int]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(loops, map(str, loops))
    axes.set_xticks([], minor=True)
    axes.set_xlabel("Loops")


def _near(results: Results, arm: str, checkpoint: str) -> pd.DataFrame:
    means = results.means.xs((arm, checkpoint), level=("arm", "checkpoint"))
    return means[means.index <= max(_NEAR_LOOPS, results.study.arms[arm].loops + 2)]


def equal_compute(results: Results, checkpoints: Sequence[str], title: str, path: Path) -> None:
    """Figures 1 and 7: each arm, and each depth of a looped one, side by side."""
    figure, grid = _figure(len(checkpoints))
    for row, checkpoint in zip(grid, checkpoints, strict=True):
        for axes, (measure, name) in zip(row, _PANELS.items(), strict=True):
            for arm, settings in results.study.arms.items():
                means, colour = _near(results, arm, checkpoint), _colour(results, arm)
                labels = [f"{arm} k={k}" if settings.is_looped else arm for k in means.index]
                axes.plot(means[measure], labels, "o", color=colour)
                if measure == "elo":
                    axes.hlines(labels, means["elo_low"], means["elo_high"], colour)
            axes.set(title=name, xlabel=f"After {checkpoint}")
            axes.invert_yaxis()
            axes.locator_params("x", nbins=5)
            axes.grid(alpha=0.2)
    _finish(figure, title, path)


def training_curves(results: Results, path: Path) -> None:
    """Figure 3. Bands span the seeds."""
    figure, (row,) = _figure(across=2)
    for axes, x in zip(row, ("step", "flops"), strict=True):
        for (arm, k), curve in results.curves.groupby(["arm", "loops"], sort=False):
            settings, by_step = results.study.arms[arm], curve.groupby("step")
            own = k == settings.loops
            style = "-" if own else ("--", ":", "-.", (0, (5, 5)))[k % 4]
            label, losses = f"{arm} k={k}" if settings.is_looped else arm, by_step["log_loss"]
            at, colour = by_step[x].mean(), _colour(results, arm)
            axes.plot(at, losses.mean(), linestyle=style, color=colour, label=label, lw=1 + own)
            if own:
                axes.fill_between(at, losses.min(), losses.max(), color=colour, alpha=0.15, lw=0)
        axes.set(xlabel="Steps" if x == "step" else "Training FLOPs", ylabel="Log loss")
    _finish(figure, "Figure 3. Held-out log loss during stage 1", path)


def by_depth(results: Results, checkpoint: str, title: str, path: Path) -> None:
    """Figures 4 and 5. Untied arms are level lines; shading marks 95% of the training depths."""
    figure, (row,) = _figure()
    study, rng = results.study, np.random.default_rng(0)
    arms = {name: arm for name, arm in study.arms.items() if arm.continued or checkpoint == FINAL}
    for axes, (measure, name) in zip(row, _PANELS.items(), strict=True):
        shown = {1}
        for arm, settings in arms.items():
            colour = _colour(results, arm)
            for stage in dict.fromkeys((FINAL, checkpoint)):
                means = results.means.xs((arm, stage), level=("arm", "checkpoint"))
                means = _near(results, arm, stage) if checkpoint == FINAL else means
                alpha = 1 if stage == checkpoint else 0.35
                style = {"color": colour, "label": f"{arm}, {stage}", "alpha": alpha}
                if not settings.is_looped:
                    axes.axhline(means[measure].item(), linestyle="--", **style)
                    continue
                axes.plot(means[measure], "o-", markersize=4, **style)
                shown |= set(means.index)
                if measure == "elo" and stage == checkpoint:
                    axes.vlines(means.index, means["elo_low"], means["elo_high"], colour, alpha=0.4)
            if settings.is_looped:
                is_later = study.stage_2 and checkpoint == CONTINUED
                config = study.second_stage(arm, 0, ".") if is_later else study.first_stage(arm, 0)
                depths = [draw_loops(rng, config.depth) for _ in range(4000)]
                axes.axvspan(*np.quantile(depths, [0.025, 0.975]), color=colour, alpha=0.07, lw=0)
        axes.set_title(name)
        _log_loops(axes, sorted(shown))
    _finish(figure, title, path)


def main_study(results: Results, folder: Path) -> None:
    equal_compute(results, [FINAL], "Figure 1. Equal training compute", folder / "figure1.png")
    training_curves(results, folder / "figure3.png")
    by_depth(results, FINAL, "Figure 4. Depth after stage 1", folder / "figure4.png")
    if any(arm.continued for arm in results.study.arms.values()):
        by_depth(results, CONTINUED, "Figure 5. Depth after stage 2", folder / "figure5.png")
    equal_compute(results, list(EARLY), "Figure 7. Smaller equal budgets", folder / "figure7.png")


def injection(results: Results, gains: pd.DataFrame, path: Path) -> None:
    """Figure 6. The curves are those of the arms that train at several depths, if any do."""
    figure, ((gain, loss, change),) = _figure()
    if len(gains):
        gain.plot(gains["difference"], gains["first"], "o", color="black")
        gain.hlines(gains["first"], gains["low"], gains["high"], "black")
        for seed in ("least_seed", "greatest_seed"):
            gain.plot(gains[seed], gains["first"], "|", color="grey", label="extreme seeds")
    gain.axvline(0, color="grey", lw=0.5)
    gain.set(title="Log loss above additive injection's", xlabel="With paired 95% intervals")
    gain.locator_params("x", nbins=5)
    arms = results.study.arms
    for arm in [name for name in arms if arms[name].spread] or arms:
        scores, colour = results.heldout[results.heldout["arm"] == arm], _colour(results, arm)
        by_seed = scores.groupby(["loops", "seed"])["log_loss"].mean(skipna=False).unstack()
        loss.plot(by_seed.mean(axis=1, skipna=False), "o-", color=colour, label=arm, markersize=4)
        loss.fill_between(
            by_seed.index, by_seed.min(axis=1), by_seed.max(axis=1), fc=colour, alpha=0.15
        )
        change.plot(scores.groupby("loops")["state_change"].median(), "o-", c=colour, markersize=4)
    loss.set(title="Held-out log loss, and the seeds' range")
    change.set(title="Median relative change of the state", yscale="log")
    for axes in (loss, change):
        _log_loops(axes, results.study.loops)
    _finish(figure, "Figure 6. Input injection", path)


def scan(table: pd.DataFrame, path: Path) -> None:
    titles = {
        "compile_seconds": "Compile time (s)",
        "step_seconds": "One table's gradient (s)",
        "scratch_gb": "Planned scratch memory (GB)",
    }
    figure, (row,) = _figure()
    for axes, (column, title) in zip(row, titles.items(), strict=True):
        for (unrolled, truncated), rows in table.groupby(["unrolled", "truncated"]):
            label = ("unrolled" if unrolled else "rolled") + ", truncated" * bool(truncated)
            style = "o--" if truncated else "o-"
            axes.plot(rows["loops"], rows[column], style, c=f"C{unrolled:d}", label=label, ms=4)
        axes.set(title=title, yscale="log")
        _log_loops(axes, table["loops"].unique().tolist())
    _finish(figure, f"The scan over loops, on {', '.join(table['device'].unique())}", path)

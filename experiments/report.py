"""What a finished run, and a finished evaluation, print and draw."""

from pathlib import Path

import pandas as pd

from experiments import plots
from tabloop_jax.config import TrainConfig
from tabloop_jax.data.table_files import write_table
from tabloop_jax.evaluation import comparison
from tabloop_jax.evaluation.depth_sweep import depth_sweep
from tabloop_jax.evaluation.scores import metrics_in
from tabloop_jax.train.metrics import read_metrics


def report(config: TrainConfig, workdir: Path, sources: list[str | Path]) -> None:
    plots.training(read_metrics(workdir), config.model.task, workdir / "training.png")
    if not sources:
        return
    results = depth_sweep(workdir, sources, config.scored_loops)
    write_table(workdir / "depth_sweep.csv", results)
    plots.depth_sweep(results, config.depth, workdir / "depth_sweep.png")
    metrics = metrics_in(results)
    areas = results.pivot_table(metrics[0], "dataset", "loops", sort=False)
    means = results.groupby("loops")[metrics].mean().T
    for title, table in (
        (plots.TITLES[metrics[0]], areas),
        (f"Means over {len(areas)} tables", means),
    ):
        _show(f"{title}, by loop count", table.rename_axis(None))


def compare(scores: pd.DataFrame, public: pd.DataFrame | None, workdir: Path) -> None:
    """Writes every table that follows from the scores by split, and prints the short ones."""
    methods = scores.groupby("method", sort=False)[["model", "loops"]].first()
    summary, pairs = comparison.summary(scores), comparison.pairs(scores)
    write_table(workdir / "summary.csv", summary.reset_index())
    write_table(workdir / "by_size.csv", comparison.by_size(scores).reset_index())
    write_table(workdir / "pairs.csv", pairs)
    plots.evaluation(summary, methods, workdir / "summary.png")
    finished = len(comparison.by_dataset(scores)) // len(methods)
    _show(f"Means over the {finished} datasets that every method finished, and Elo", summary)
    if len(pairs):
        # Of each model, the line for its last loop count.
        last = methods.drop_duplicates("model", keep="last").index
        shown = pairs[pairs["method"].isin(last) & pairs["against"].isin(last)]
        if len(shown):
            _show("Paired over datasets", shown.set_index(["method", "against", "metric"]))
    if public is not None:
        board = comparison.leaderboard(scores, public)
        write_table(workdir / "leaderboard.csv", board.rename_axis("method").reset_index())
        _show(f"Elo among the public results, with {comparison.PUBLIC_ANCHOR} at 1,000", board)


def _show(title: str, table: pd.DataFrame) -> None:
    whole = {name: "{:.0f}".format for name in table if str(name).startswith("elo")}
    print(
        f"\n{title}\n{table.to_string(float_format='{:.4f}'.format, formatters=whole, na_rep='')}"
    )

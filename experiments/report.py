"""What a finished run prints and draws."""

from pathlib import Path

from experiments import plots
from tabloop_jax.config import TrainConfig
from tabloop_jax.data.table_files import write_table
from tabloop_jax.evaluation.depth_sweep import depth_sweep
from tabloop_jax.evaluation.scores import METRICS
from tabloop_jax.train.metrics import read_metrics


def report(config: TrainConfig, workdir: Path, sources: list[str | Path]) -> None:
    plots.training(read_metrics(workdir), workdir / "training.png")
    if not sources:
        return
    results = depth_sweep(workdir, sources, config.scored_loops)
    write_table(workdir / "depth_sweep.csv", results)
    plots.depth_sweep(results, config.depth, workdir / "depth_sweep.png")
    areas = results.pivot_table("roc_auc", "dataset", "loops", sort=False)
    means = results.groupby("loops")[METRICS].mean().T
    for title, table in (("ROC AUC", areas), (f"Means over {len(areas)} tables", means)):
        print(f"\n{title}, by loop count")
        print(table.rename_axis(None).to_string(float_format="{:.4f}".format))

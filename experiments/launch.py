"""Pretrains a model, then scores it on real tables at each loop count.

    python -m experiments.launch --workdir=runs/quick
    python -m experiments.launch --config=experiments/configs/paper.py:baseline --workdir=runs/base

Running the same command again resumes the run.
"""

from pathlib import Path

from absl import flags

from experiments import command, plots
from tabloop_jax import runtime
from tabloop_jax.config import TrainConfig
from tabloop_jax.data.datasets import BUNDLED, find_datasets
from tabloop_jax.data.table_files import write_table
from tabloop_jax.errors import TabLoopError
from tabloop_jax.evaluation.depth_sweep import depth_sweep
from tabloop_jax.evaluation.scores import METRICS
from tabloop_jax.train.metrics import read_metrics
from tabloop_jax.train.trainer import train

read_config = command.define_config(str(Path(__file__).with_name("configs") / "quick.py"))
WORKDIR = flags.DEFINE_string("workdir", None, "The folder for this run.", required=True)
SWEEP = flags.DEFINE_string(
    "sweep",
    ",".join(BUNDLED),
    "The real tables to score at the end: scikit-learn's by name, or a folder of CSV or Parquet "
    "files with a `target` column. Empty for none.",
)


def report(config: TrainConfig, workdir: Path, sources: list[str | Path]) -> None:
    results = depth_sweep(workdir, sources, config.scored_loops)
    write_table(workdir / "depth_sweep.csv", results)
    plots.depth_sweep(results, config.depth, workdir / "depth_sweep.png")
    areas = results.pivot_table("roc_auc", "dataset", "loops", sort=False)
    means = results.groupby("loops")[METRICS].mean().T
    for title, table in (("ROC AUC", areas), (f"Means over {len(areas)} tables", means)):
        print(f"\n{title}, by loop count")
        print(table.rename_axis(None).to_string(float_format="{:.4f}".format))


def main() -> None:
    config = read_config()
    if not WORKDIR.value:
        raise TabLoopError("--workdir is empty")
    sources = find_datasets(SWEEP.value) if SWEEP.value else []
    runtime.use_compile_cache()
    runtime.tune_cpu_training(config)
    train(config, WORKDIR.value)
    workdir = Path(WORKDIR.value)
    plots.training(read_metrics(workdir), workdir / "training.png")
    if sources:
        report(config, workdir, sources)
    print(f"\nThe checkpoints, metrics and plots are in {workdir}")


if __name__ == "__main__":
    command.run(main)

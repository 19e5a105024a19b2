"""The paper's depth studies: equal compute, input injection, and the cost of the scan.

    python -m experiments.depth_scaling --workdir=runs/depth --data=FOLDER
    python -m experiments.depth_scaling --workdir=runs/depth --study=injection
    python -m experiments.depth_scaling --workdir=runs/depth --study=scan

Running the same command again resumes. `experiments/configs/depth.py` has the arms and sizes.
"""

import math
import runpy
import time
from pathlib import Path
from typing import TYPE_CHECKING

import jax
from absl import flags

from experiments import command
from tabloop_jax.errors import TabLoopError

if TYPE_CHECKING:
    import pandas as pd

    from experiments.depth.arms import Study

WORKDIR = flags.DEFINE_string("workdir", None, "Each study gets a folder in it.", required=True)
STUDY = flags.DEFINE_enum("study", "main", ("main", "injection", "scan"), "Which to run.")
SIZE = flags.DEFINE_string("size", "cpu", 'One of the config\'s sizes: "cpu" or "paper".')
CONFIG = flags.DEFINE_string(
    "config", str(Path(__file__).with_name("configs") / "depth.py"), "A file that has STUDIES."
)
SEEDS = flags.DEFINE_list("seeds", "0,1", "The seeds to train.")
ARMS = flags.DEFINE_list("arms", None, "The arms to train. By default, all.")
SUITE = flags.DEFINE_enum(
    "suite", "folder", ("folder", "tabarena", "tabarena_lite", "talent"), "The real tables."
)
DATA = flags.DEFINE_string("data", "", "As for evaluate. By default, scikit-learn's four tables.")
REDRAW = flags.DEFINE_bool("redraw", False, "Only draw and print what has been saved.")
MINUTES = flags.DEFINE_float(
    "stop_after_minutes", math.inf, "Save and exit after the step that passes this.", lower_bound=0
)


def main() -> None:
    deadline = time.monotonic() + 60 * MINUTES.value
    folder = command.local_folder(WORKDIR.value) / STUDY.value
    sizes = runpy.run_path(CONFIG.value).get("STUDIES", {})
    if SIZE.value not in sizes:
        raise TabLoopError(f"{CONFIG.value} has no size {SIZE.value!r}, only {list(sizes)}")
    study = sizes[SIZE.value]["main" if STUDY.value == "scan" else STUDY.value]
    if not REDRAW.value:
        command.tune_process([study.recipe], "experiments.depth_scaling")
    if STUDY.value == "scan":
        _scan(study, folder)
    elif REDRAW.value or _train(study, folder, deadline):
        report(study, STUDY.value, folder)
    else:
        return
    print(f"\nThe tables and figures are in {folder}")


def _train(study: "Study", folder: Path, deadline: float) -> bool:
    """Returns whether every run has finished."""
    from experiments.depth.runs import run_arm
    from tabloop_jax.config import TrainConfig
    from tabloop_jax.evaluation import suites
    from tabloop_jax.train.trainer import Paused

    if unknown := set(ARMS.value or ()) - set(study.arms):
        raise TabLoopError(f"unknown arm {min(unknown)!r}: use {', '.join(study.arms)}")
    data = DATA.value or TrainConfig.sweep * (SUITE.value == "folder")
    suite = suites.named(SUITE.value, data, *study.folder_limits) if study.members else []
    for seed in command.seeds(SEEDS.value):
        for arm in ARMS.value or study.arms:
            print(f"\n{arm}, seed {seed}", flush=True)
            path = folder / arm / f"seed{seed}"
            try:
                run_arm(study, arm, seed, path, suite, lambda: time.monotonic() > deadline)
            except Paused as pause:
                print(f"{path}: {pause}. Run the same command to go on")
                return False
    return True


def report(study: "Study", name: str, folder: Path) -> None:
    from experiments.depth import figures
    from experiments.depth.results import Results

    results = Results.load(study, folder)
    print(f"\nSeeds: {', '.join(map(str, results.runs['seed'].unique()))}")
    _publish("Table 2. The arms", results.models(), folder / "table2.csv")
    if name == "main":
        _publish("Table 5. Inference compute", results.inference_costs(), folder / "table5.csv")
        differences = results.differences(list(results.depth_pairs()))
        figures.main_study(results, folder)
    else:
        differences = results.differences(list(results.injection_pairs()))
        figures.injection(results, differences, folder / "figure6.png")
    _publish("Means", results.means.reset_index(), folder / "means.csv")
    _publish("First minus second, with 95% intervals", differences, folder / "differences.csv")


def _scan(study: "Study", folder: Path) -> None:
    from experiments.depth import figures, scan

    jax.config.update("jax_enable_compilation_cache", False)
    table = scan.study(study.recipe, folder, measuring=not REDRAW.value)
    if table.empty:
        raise TabLoopError(f"{folder} has no results of this size")
    _publish("The scan", table, folder / "scan.csv")
    figures.scan(table, folder / "scan.png")


def _publish(title: str, table: "pd.DataFrame", path: Path) -> None:
    from tabloop_jax.data.table_files import write_table

    write_table(path, table)
    print(f"\n{title}\n{table.to_string(index=False, float_format='{:.4g}'.format)}")


if __name__ == "__main__":
    command.run(main)

"""Compares latent chain-of-thought with deeper and looped models, each trained on one dataset.

    python -m experiments.latent_cot --data=FOLDER --workdir=runs/latent

Running the same command again resumes.
"""

import runpy
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from experiments import command
from experiments.latent.arms import Study
from tabloop_jax import runtime
from tabloop_jax.errors import TabLoopError
from tabloop_jax.files import local_path

if TYPE_CHECKING:
    import pandas as pd

    from experiments.latent.problems import Problem

DATA = flags.DEFINE_string(
    "data", None, "A folder of tables and series, at any depth.", required=True
)
WORKDIR = flags.DEFINE_string("workdir", None, "The folder for the results.", required=True)
DATASETS = flags.DEFINE_list("datasets", None, "File names without extension. By default, all.")
SEEDS = flags.DEFINE_list("seeds", "0,1,2", "The seeds to train.")
SIZE = flags.DEFINE_string("size", "cpu", 'One of the config\'s sizes: "cpu" or "full".')
CONFIG = flags.DEFINE_string(
    "config", str(Path(__file__).with_name("configs") / "latent.py"), "A file that has STUDIES."
)


def find_files(folder: Path, workdir: Path) -> dict[str, Path]:
    from tabloop_jax.data.table_files import is_table_file

    if folder.resolve().is_relative_to(workdir.resolve()):
        raise TabLoopError("--workdir must not hold --data")
    found = filter(is_table_file, sorted(folder.rglob("*")))
    paths = [path for path in found if workdir.resolve() not in path.resolve().parents]
    stems = [path.stem for path in paths]
    if not paths:
        raise TabLoopError(f"{folder} is not a folder with CSV or Parquet files")
    if unknown := set(DATASETS.value or ()) - set(stems):
        raise TabLoopError(f"{folder} has no dataset {min(unknown)!r}")
    return {
        path.stem if stems.count(path.stem) == 1 else str(path.relative_to(folder)): path
        for path in paths
        if path.stem in (DATASETS.value or stems)
    }


def load_all(files: dict[str, Path], study: Study, workdir: Path) -> dict[str, "Problem"]:
    """The usable datasets, tables first. The others are reported."""
    import pandas as pd

    from experiments.latent import problems
    from tabloop_jax.data.table_files import write_table

    loaded, failures = {}, []
    for name, path in files.items():
        try:
            with warnings.catch_warnings(record=True) as caught:
                loaded[name] = problems.load(path, study)
        except TabLoopError as error:
            failures.append((name, str(error)))
            print(f"left out {name}: {error}", file=sys.stderr)
        else:
            for warning in caught:
                print(f"{name}: {warning.message}", file=sys.stderr)
    write_table(workdir / "failures.csv", pd.DataFrame(failures, columns=["dataset", "error"]))
    if not loaded:
        raise TabLoopError("no dataset could be used")
    return dict(sorted(loaded.items(), key=lambda item: item[1].setting != problems.TABLES))


def report(runs: "pd.DataFrame", study: Study, workdir: Path) -> None:
    from experiments.latent import figures, results
    from tabloop_jax.data.table_files import write_table

    write_table(workdir / "runs.csv", runs)
    write_table(workdir / "by_rounds.csv", table := results.by_rounds(runs))
    wins = results.wins(table, study.ablation_rounds)
    for draw, result in (
        (figures.per_dataset, results.chosen(table)),
        (figures.wins, wins),
        (figures.gain_by_rounds, results.gain_by_rounds(table)),
    ):
        write_table(workdir / f"{draw.__name__}.csv", result)
        draw(result, workdir / f"{draw.__name__}.png")
    print(f"\nGains in percent\n{wins.to_string(index=False, float_format='{:.2f}'.format)}")
    print(f"\nThe tables and figures are in {workdir}")


def main() -> None:
    workdir, studies = (
        command.local_folder(WORKDIR.value),
        runpy.run_path(CONFIG.value).get("STUDIES", {}),
    )
    if SIZE.value not in studies:
        raise TabLoopError(f"{CONFIG.value} has no size {SIZE.value!r}, only {list(studies)}")
    study, seeds = studies[SIZE.value], command.seeds(SEEDS.value)
    runtime.use_compile_cache()
    runtime.tune_for_cpu(runtime.usable_cores())

    from experiments.latent.runs import run_all

    problems = load_all(find_files(local_path(DATA.value), workdir), study, workdir)
    report(run_all(study.arms, problems, seeds, workdir / "cache"), study, workdir)


if __name__ == "__main__":
    command.run(main)

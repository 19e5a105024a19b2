"""Scores checkpoints at every loop count, beside scikit-learn's default models.

    python -m experiments.evaluate --data=FOLDER --workdir=runs/scores
    python -m experiments.evaluate --suite=tabarena_lite --checkpoint=runs/quick --workdir=runs/lite

Running the same command again resumes. `--config` matters to `--suite=heldout` alone.
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from experiments import command
from tabloop_jax import runtime
from tabloop_jax.config import CLASSIFICATION, TASKS
from tabloop_jax.errors import TabLoopError
from tabloop_jax.files import local_path

if TYPE_CHECKING:
    from tabloop_jax.evaluation.suites import Entry
    from tabloop_jax.evaluation.sweep import Method

read_config = command.define_config(str(Path(__file__).with_name("configs") / "paper.py"))
_SUITES = ("folder", "heldout", "tabarena", "tabarena_lite", "talent")
SUITE = flags.DEFINE_enum("suite", "folder", _SUITES, "What to score on.")
DATA = flags.DEFINE_string(
    "data", "", "The folder of tables, TALENT's folder, or some of TabArena's task ids."
)
WORKDIR = flags.DEFINE_string("workdir", None, "The folder for the results.", required=True)
CHECKPOINTS = flags.DEFINE_multi_string(
    "checkpoint", "bundled", 'A workdir, a model file, "bundled" or "tabicl-v2". It may repeat.'
)
TASK = flags.DEFINE_enum("task", None, TASKS, "By default, the checkpoint's or the tables'.")
BASELINES = flags.DEFINE_list("baselines", None, "Out of logistic or ridge, forest, and boosting.")
FINETUNE = flags.DEFINE_bool("finetune", False, "Also score each checkpoint after fine-tuning.")
LOOPS = flags.DEFINE_integer("max_loops", None, "By default, twice a model's depth.", 1)
MEMBERS = flags.DEFINE_integer("n_estimators", 8, "Ensemble members.", 1)
PRECISION = flags.DEFINE_enum("precision", "auto", ("auto", "float32", "bfloat16"), "Of products.")
FOLDS = flags.DEFINE_integer("folds", 3, "How many of a folder's five folds to use.", 1, 5)
MAX_TRAIN = flags.DEFINE_integer("max_train", 10_000, "A folder's most training rows.", 2)
MAX_TEST = flags.DEFINE_integer("max_test", 2000, "A folder's most test rows.", 2)
PUBLIC = flags.DEFINE_string("public_results", None, "TabArena's results, to rate against.")


def find_task() -> str:
    from tabloop_jax.evaluation import suites
    from tabloop_jax.weights import TABICL_V2, load_weights

    if TASK.value:
        return TASK.value
    if named := [name for name in CHECKPOINTS.value if name not in ("bundled", TABICL_V2)]:
        return load_weights(named[0]).config.task
    if SUITE.value == "folder" and DATA.value:
        return suites.usual_task(DATA.value)
    return read_config().model.task if SUITE.value == "heldout" else CLASSIFICATION


def find_suite(workdir: Path, task: str) -> list["Entry"]:
    from tabloop_jax.evaluation import suites

    suite, data = SUITE.value, DATA.value
    cuts = [f"--{flag.name}" for flag in (FOLDS, MAX_TRAIN, MAX_TEST) if flag.present]
    if cuts and suite != "folder":
        raise TabLoopError(f"{cuts[0]} is for a folder of tables; {suite} has splits of its own")
    if suite == "heldout":
        from experiments.prior_tables import heldout_tables

        if not (config := read_config()).heldout_tables:
            raise TabLoopError("heldout_tables must be at least 1 for this suite")
        config = replace(config, model=replace(config.model, task=task))
        return suites.synthetic(heldout_tables(config, workdir / "cache"))
    return suites.named(suite, data, FOLDS.value, MAX_TRAIN.value, MAX_TEST.value, task)


def find_methods(task: str) -> list["Method"]:
    from tabloop_jax.evaluation import baselines, sweep
    from tabloop_jax.inference.tasks import ESTIMATORS

    known, methods = baselines.NAMES[task], []
    wanted = dict.fromkeys(known if BASELINES.value is None else BASELINES.value)
    if unknown := set(wanted) - set(known):
        raise TabLoopError(f"unknown baseline {min(unknown)!r}: use {', '.join(known)}")
    for name in dict.fromkeys(CHECKPOINTS.value):
        source, label = None if name == "bundled" else name, "./" * (name in known) + name
        for tuned in (False, True)[: 1 + FINETUNE.value]:
            model = ESTIMATORS[task](
                source, None, MEMBERS.value, precision=PRECISION.value, finetune=tuned
            )
            methods.append(sweep.checkpoint(label + " tuned" * tuned, model, LOOPS.value))
    return methods + [sweep.baseline(name) for name in wanted]


def main() -> None:
    workdir = command.local_folder(WORKDIR.value)
    runtime.use_compile_cache()
    if SUITE.value == "heldout":
        runtime.split_cpu(runtime.usable_cores())  # Each core then makes its own tables.

    from experiments.report import compare
    from tabloop_jax.data.table_files import write_table
    from tabloop_jax.evaluation import comparison, sweep

    if PUBLIC.value and not SUITE.value.startswith("tabarena"):
        raise TabLoopError("--public_results are comparable only on TabArena's own splits")
    if DATA.value and local_path(DATA.value).resolve() == workdir.resolve():
        raise TabLoopError("--workdir must differ from --data, or results would count as tables")
    public = comparison.read_public(local_path(PUBLIC.value)) if PUBLIC.value else None
    task = find_task()
    methods, suite = find_methods(task), find_suite(workdir, task)
    print(f"task: {task}")
    scores, failures = sweep.evaluate(suite, methods, workdir / "cache")
    write_table(workdir / "failures.csv", failures)
    if scores.empty:
        raise TabLoopError("no dataset could be scored")
    write_table(workdir / "scores.csv", scores)
    compare(scores, public, workdir)
    print(f"\nThe tables and the plot are in {workdir}")
    if len(failures):
        names = ", ".join(failures["dataset"].unique())
        print(f"warning: no full results for {names}; see failures.csv", file=sys.stderr)


if __name__ == "__main__":
    command.run(main)

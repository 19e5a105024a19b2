"""Scores checkpoints at every loop count, beside scikit-learn's default models.

    python -m experiments.evaluate --data=FOLDER --workdir=runs/scores
    python -m experiments.evaluate --suite=tabarena_lite --checkpoint=runs/quick --workdir=runs/lite

Running the same command again resumes. `--config` matters to `--suite=heldout` alone.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from experiments import command
from tabloop_jax import runtime
from tabloop_jax.errors import TabLoopError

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
BASELINES = flags.DEFINE_list("baselines", "logistic,forest,boosting", "Some, or none, of these.")
LOOPS = flags.DEFINE_integer("max_loops", None, "By default, twice a model's depth.", 1)
MEMBERS = flags.DEFINE_integer("n_estimators", 8, "Ensemble members.", 1)
PRECISION = flags.DEFINE_enum("precision", "auto", ("auto", "float32", "bfloat16"), "Of products.")
FOLDS = flags.DEFINE_integer("folds", 3, "How many of a folder's five folds to use.", 1, 5)
MAX_TRAIN = flags.DEFINE_integer("max_train", 10_000, "A folder's most training rows.", 2)
MAX_TEST = flags.DEFINE_integer("max_test", 2000, "A folder's most test rows.", 2)
PUBLIC = flags.DEFINE_string("public_results", None, "TabArena's results, to rate against.")


def find_suite(workdir: Path) -> list["Entry"]:
    from tabloop_jax.evaluation import suites

    suite, data = SUITE.value, DATA.value
    cuts = [f"--{flag.name}" for flag in (FOLDS, MAX_TRAIN, MAX_TEST) if flag.present]
    if cuts and suite != "folder":
        raise TabLoopError(f"{cuts[0]} is for a folder of tables; {suite} has splits of its own")
    if suite == "heldout":
        from experiments.prior_tables import heldout_tables

        if not (config := read_config()).heldout_tables:
            raise TabLoopError("heldout_tables must be at least 1 for this suite")
        return suites.synthetic(heldout_tables(config, workdir / "cache"))
    return suites.named(suite, data, FOLDS.value, MAX_TRAIN.value, MAX_TEST.value)


def find_methods() -> list["Method"]:
    from tabloop_jax import TabLoopClassifier
    from tabloop_jax.evaluation import baselines, sweep

    if unknown := set(BASELINES.value) - set(baselines.MODELS):
        raise TabLoopError(f"unknown baseline {min(unknown)!r}: use {', '.join(baselines.MODELS)}")
    methods = []
    for name in dict.fromkeys(CHECKPOINTS.value):
        source = None if name == "bundled" else name
        model = TabLoopClassifier(source, n_estimators=MEMBERS.value, precision=PRECISION.value)
        label = f"./{name}" if name in baselines.MODELS else name
        methods.append(sweep.checkpoint(label, model, LOOPS.value))
    return methods + [sweep.baseline(name) for name in dict.fromkeys(BASELINES.value)]


def main() -> None:
    if not WORKDIR.value:
        raise TabLoopError("--workdir is empty")
    workdir = Path(WORKDIR.value)
    runtime.use_compile_cache()
    if SUITE.value == "heldout":
        runtime.split_cpu(runtime.usable_cores())  # Each core then makes its own tables.

    from experiments.report import compare
    from tabloop_jax.data.table_files import write_table
    from tabloop_jax.evaluation import comparison, sweep

    if PUBLIC.value and not SUITE.value.startswith("tabarena"):
        raise TabLoopError("--public_results are comparable only on TabArena's own splits")
    if DATA.value and Path(DATA.value).resolve() == workdir.resolve():
        raise TabLoopError("--workdir must differ from --data, or results would count as tables")
    public = comparison.read_public(Path(PUBLIC.value)) if PUBLIC.value else None
    methods = find_methods()
    scores, failures = sweep.evaluate(find_suite(workdir), methods, workdir / "cache")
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

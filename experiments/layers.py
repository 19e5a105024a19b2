"""The layer study: skip, swap and repeat layers, exit early, probe, and follow the loop.

    python -m experiments.layers --data=FOLDER --workdir=runs/layers
    python -m experiments.layers --data=FOLDER --workdir=runs/layers --checkpoint=tabicl-v2

Running the same command again resumes.
"""

import runpy
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from experiments import command
from tabloop_jax import runtime
from tabloop_jax.errors import TabLoopError
from tabloop_jax.files import local_path

if TYPE_CHECKING:
    import pandas as pd

    from tabloop_jax.layer_study import LayeredModel

WORKDIR = flags.DEFINE_string("workdir", None, "The folder for the results.", required=True)
SUITE = flags.DEFINE_enum(
    "suite", "folder", ("folder", "tabarena", "tabarena_lite", "talent"), "The real tables."
)
DATA = flags.DEFINE_string("data", "", "As for evaluate: a folder, or some of TabArena's task ids.")
CHECKPOINTS = flags.DEFINE_multi_string(
    "checkpoint",
    "bundled",
    'A workdir, a model file, "bundled", "tabicl-v2", or a .py with get_model(). It may repeat.',
)
NAMES = flags.DEFINE_list("names", None, "What to call the checkpoints in tables and figures.")
LOOPS = flags.DEFINE_integer("loops", None, "A looped model's depth. By default, its own.", 1)
MAX_TRAIN = flags.DEFINE_integer("max_train", 10_000, "A folder's most training rows.", 4)
MAX_TEST = flags.DEFINE_integer("max_test", 2000, "A folder's most test rows.", 2)
TIE = flags.DEFINE_float("tie", 0.001, "A change of ROC AUC up to this is a tie.", lower_bound=0)


def find_models() -> dict[str, "LayeredModel"]:
    from tabloop_jax.layer_study import CheckpointModel

    def load(source: str) -> "LayeredModel":
        if not source.endswith(".py"):
            return CheckpointModel(None if source == "bundled" else source, LOOPS.value)
        if not (make := runpy.run_path(source).get("get_model")):
            raise TabLoopError(f"{source} has no function get_model")
        model = make()
        model.version = getattr(model, "version", None), Path(source).read_bytes()
        return model

    names = NAMES.value or CHECKPOINTS.value
    if not len(set(names)) == len(names) == len(CHECKPOINTS.value):
        raise TabLoopError("each --checkpoint needs a name of its own: see --names")
    return {name: load(source) for name, source in zip(names, CHECKPOINTS.value, strict=True)}


def summarise(tables: dict[str, "pd.DataFrame"], counts: "pd.DataFrame") -> None:
    def show(title: str, table: "pd.DataFrame") -> None:
        print(f"\n{title}\n{table.to_string(float_format='{:.3f}'.format, na_rep='')}")

    key = ["model", "scope", "kind", "position"]
    text = counts[["win", "tie", "lose"]].astype(str).agg("/".join, axis=1)
    title = f"Datasets that win/tie/lose, where a change of ROC AUC up to {TIE.value:g} is a tie"
    show(title, counts.assign(text=text).set_index(key)["text"].unstack())
    show("Mean ROC AUC at each exit", tables["exits"].pivot_table("roc_auc", "model", "layer"))
    probes = tables["probes"][tables["probes"]["train_layer"] != tables["probes"]["test_layer"]]
    way = (probes["train_layer"] < probes["test_layer"]).map({True: "later", False: "earlier"})
    by_way = probes.assign(applied=way).pivot_table("roc_auc", ["model", "probe"], "applied")
    show("Mean ROC AUC of probes at earlier and later layers than their own", by_way)
    if "fates" in tables:
        show("Shares of query rows", tables["fates"].pivot_table("share", ["model", "of"], "fate"))


def main() -> None:
    workdir = command.local_folder(WORKDIR.value)
    if DATA.value and local_path(DATA.value).resolve() == workdir.resolve():
        raise TabLoopError("--workdir must differ from --data, or results would count as tables")
    if SUITE.value != "folder" and (MAX_TRAIN.present or MAX_TEST.present):
        raise TabLoopError(f"only a folder's tables are cut; {SUITE.value} has splits of its own")
    runtime.use_compile_cache()

    from experiments import layer_figures
    from tabloop_jax.data.table_files import write_table
    from tabloop_jax.evaluation import suites
    from tabloop_jax.layer_study import study_suite, win_tie_lose

    entries = suites.named(SUITE.value, DATA.value, 1, MAX_TRAIN.value, MAX_TEST.value)
    tables = study_suite(find_models(), entries, workdir)
    counts = win_tie_lose(tables["interventions"], TIE.value)
    write_table(workdir / "win_tie_lose.csv", counts)
    summarise(tables, counts)
    layer_figures.draw_all(tables, counts, workdir)
    print(f"\nThe tables and figures are in {workdir}")
    if len(failures := tables["failures"]):
        names = ", ".join(failures["dataset"].unique())
        print(f"warning: no full results for {names}; see failures.csv", file=sys.stderr)


if __name__ == "__main__":
    command.run(main)

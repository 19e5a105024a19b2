"""The study over many tables, saved by the evaluation's cache as each one finishes."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import pandas as pd

from tabloop_jax.data.table_files import write_table
from tabloop_jax.errors import TabLoopError
from tabloop_jax.evaluation import sweep
from tabloop_jax.evaluation.suites import Entry
from tabloop_jax.layer_study.models import CheckpointModel, LayeredModel
from tabloop_jax.layer_study.study import study_table
from tabloop_jax.tables import Rows

TABLES = (
    *("interventions", "exits", "probes", "similarity"),
    *("loops", "block_similarity", "fates", "trajectories"),
)


def study_suite(
    models: Mapping[str, LayeredModel], entries: Sequence[Entry], workdir: Path | str
) -> dict[str, pd.DataFrame]:
    """Studies each dataset's first split, and rewrites the workdir's CSV files after each.

    A rerun reads what is saved. It knows a checkpoint by its weights, and any other model by its
    name and its `version` attribute, if it has one.
    """
    workdir, tables = Path(workdir), dict[str, pd.DataFrame]()

    def save(outcome: sweep.Outcome) -> None:
        tables.update(_tidy(outcome.scores), failures=outcome.failures)
        for name in (*TABLES, "failures"):
            if name in tables:
                write_table(workdir / f"{name}.csv", tables[name])

    methods = [_method(name, model) for name, model in models.items()]
    sweep.evaluate([_first_split(entry) for entry in entries], methods, workdir / "cache", save)
    if "exits" not in tables:
        raise TabLoopError("no dataset could be studied")
    for name in set(TABLES) - set(tables):  # Those of an earlier run with a looped model.
        (workdir / f"{name}.csv").unlink(missing_ok=True)
    return tables


def _method(name: str, model: LayeredModel) -> sweep.Method:
    def run(x: pd.DataFrame, labels: Rows, train: Rows, test: Rows) -> list[sweep.Record]:
        tables = study_table(model, x, labels, train, test)
        return [{"table": key, "rows": table.to_dict("list")} for key, table in tables.items()]

    identity = [name, getattr(model, "version", None)]
    if isinstance(model, CheckpointModel):
        weights = model.weights
        identity = [dataclasses.asdict(weights.config), *jax.tree.leaves(weights.params)]
    return sweep.Method(name, sweep.digest("layers", model.blocks, model.loops, *identity), run)


def _first_split(entry: Entry) -> Entry:
    return entry._replace(load=lambda: (p := entry.load()) and p._replace(splits=p.splits[:1]))


def _tidy(records: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {
        str(name): pd.concat(
            [
                pd.DataFrame({"model": record.model, "dataset": record.dataset, **record.rows})
                for record in group.itertuples()
            ],
            ignore_index=True,
        )
        for name, group in (records.groupby("table", sort=False) if len(records) else ())
    }

"""The whole study of one model on one table, as tidy tables."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tabloop_jax.data.columns import ColumnEncoder, as_frame
from tabloop_jax.errors import TabLoopError
from tabloop_jax.evaluation import scores
from tabloop_jax.layer_study import geometry
from tabloop_jax.layer_study.interventions import interventions
from tabloop_jax.layer_study.models import LayeredModel, States, intact_order
from tabloop_jax.layer_study.probes import Probabilities, probabilities, probe_predictions
from tabloop_jax.tables import Rows

LOOPS = 32  # How far a looped model is followed.
COMPARED_LOOPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_DRAWN_ROWS = 16
Record = dict[str, Any]
Scorer = Callable[[np.ndarray], dict[str, float]]


def study_table(
    model: LayeredModel, x: pd.DataFrame, labels: Rows, train: Rows, test: Rows
) -> dict[str, pd.DataFrame]:
    """Every result for one split. `train` and `test` are positions in `x` and `labels`."""
    x, labels = as_frame(x), np.unique(labels, return_inverse=True)[1]
    seen, context_labels = np.unique(labels[train], return_inverse=True)
    if len(seen) < 2 or len(np.unique(labels[test])) < 2:
        raise TabLoopError("the training rows and the test rows each need at least two classes")
    table = _embed(model, x.iloc[train], context_labels, x.iloc[test])
    intact = model.apply(table, intact_order(model))

    def score(states: np.ndarray) -> dict[str, float]:
        return scores.score(labels[test], probabilities(model.decode(states), len(seen)), seen)

    base = {f"intact_{name}": value for name, value in score(intact[-1]).items()}
    results = {
        "interventions": [
            {"kind": kind, "scope": scope, "position": m, **score(model.apply(table, order)[-1])}
            | base
            for kind, scope, m, order in interventions(model.blocks, model.loops)
        ],
        "exits": [
            {"layer": i, "ends_loop": i > 0 and i % model.blocks == 0, **score(states), **base}
            for i, states in enumerate(intact)
        ],
        "probes": [
            {"probe": name, "train_layer": i, "test_layer": j, **scores.score(labels[test], p, own)}
            for name, i, by_layer, own in probe(model, x, labels[train], train, test)
            for j, p in enumerate(by_layer)
        ],
        "similarity": list(_similarity(intact, "layer", range(len(intact)))),
    }
    if model.loops > 1:
        deep = model.apply(table, list(range(model.blocks)) * LOOPS)
        results |= _dynamics(deep, model.blocks, score, labels[test])
    return {name: pd.DataFrame(records) for name, records in results.items()}


def probe(
    model: LayeredModel, x: pd.DataFrame, train_labels: Rows, train: Rows, test: Rows
) -> Iterator[tuple[str, int, Probabilities, Rows]]:
    """Each probe's probabilities for the test rows, whose labels it is not given, and the classes.

    A context row's state holds its label. So half of the training rows leave the context, pass
    through the model as queries, and are what the probes are fitted on.
    """
    everyone = np.arange(len(train))
    context = scores.capped(everyone, train_labels, (len(train) + 1) // 2)
    seen, context_labels = np.unique(train_labels[context], return_inverse=True)
    others = np.delete(everyone, context)
    others = others[np.isin(train_labels[others], seen)]
    labels = np.searchsorted(seen, train_labels[others])
    if len(np.unique(labels)) < 2:
        raise TabLoopError("probes need two classes in each half of the training rows")
    queries = x.iloc[np.concatenate([train[others], test])]
    table = _embed(model, x.iloc[train[context]], context_labels, queries)
    fitted_on, applied_to = np.split(model.apply(table, intact_order(model)), [len(others)], axis=1)
    for found in probe_predictions(fitted_on, labels, applied_to, len(seen), model.head):
        yield (*found, seen)


def _embed(model: LayeredModel, context: pd.DataFrame, labels: Rows, queries: pd.DataFrame) -> Any:
    encoder = ColumnEncoder.fit(context)
    return model.embed(encoder.transform(context), labels, encoder.transform(queries))


def _similarity(states: States, axis: str, names: Sequence[int]) -> Iterator[Record]:
    cosine, cka = geometry.cosine(states), geometry.linear_cka(states)
    for (i, a), (j, b) in itertools.product(enumerate(names), repeat=2):
        yield {axis: a, f"other_{axis}": b, "cosine": float(cosine[i, j]), "cka": float(cka[i, j])}


def _dynamics(deep: States, blocks: int, score: Scorer, labels: Rows) -> dict[str, list[Record]]:
    ends = deep[::blocks]
    views = {"state": ends, "direction": geometry.direction(ends)}
    changes = {f"{name}_change": geometry.relative_change(view) for name, view in views.items()}
    outputs = deep[1:].reshape(LOOPS, blocks, *deep.shape[1:])
    # Rows are drawn from each class in turn, so that a rare one is among them.
    turn = pd.Series(labels).groupby(labels).cumcount().to_numpy()
    drawn = np.argsort(turn, kind="stable")[:_DRAWN_ROWS]
    paths = geometry.in_plane(views["direction"][1:, drawn])
    return {
        "loops": [
            {"loop": k + 1, **{name: float(c[k]) for name, c in changes.items()}, **score(states)}
            for k, states in enumerate(ends[1:])
        ],
        "block_similarity": [
            {"block": block + 1, **record}
            for block in range(blocks)
            for record in _similarity(
                outputs[np.array(COMPARED_LOOPS) - 1, block], "loop", COMPARED_LOOPS
            )
        ],
        "fates": [
            {"of": name, "fate": fate, "share": float(np.mean(found == fate))}
            for name, found in ((name, geometry.fates(view)) for name, view in views.items())
            for fate in geometry.FATES
        ],
        "trajectories": [
            {"row": int(row), "label": int(labels[row]), "loop": k, "x": float(x), "y": float(y)}
            for row, path in zip(drawn, paths.swapaxes(0, 1), strict=True)
            for k, (x, y) in enumerate(path, start=1)
        ],
    }

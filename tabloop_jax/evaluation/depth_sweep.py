"""Scores a checkpoint on real tables at every loop count."""

from pathlib import Path

import pandas as pd
from absl import logging
from tqdm import tqdm

from tabloop_jax.data.datasets import load_dataset, read_ahead
from tabloop_jax.errors import TabLoopError
from tabloop_jax.evaluation import scores
from tabloop_jax.inference.tasks import ESTIMATORS
from tabloop_jax.weights import load_weights

MAX_CONTEXT = 1000
MAX_QUERIES = 500


def depth_sweep(checkpoint: Path, sources: list[str | Path], loops: int) -> pd.DataFrame:
    """A row for each dataset and loop count, on the first of five folds, cut to the sizes above.

    A dataset that cannot be used is reported, and left out.
    """
    task = load_weights(str(checkpoint)).config.task
    estimator, results = ESTIMATORS[task](str(checkpoint)), []
    loaded = read_ahead(sources, lambda source: load_dataset(source, task))
    for source, dataset in zip(tqdm(sources, "scoring", leave=False), loaded, strict=True):
        try:
            if isinstance(dataset, Exception):
                raise dataset
            labels = scores.encode_labels(dataset.y, task)
            train, test = next(scores.splits(labels))
            train, test = (
                scores.capped(train, labels, MAX_CONTEXT),
                scores.capped(test, labels, MAX_QUERIES),
            )
            rows = scores.scores_by_loop(estimator, dataset.x, labels, train, test, loops)
        except TabLoopError as error:
            logging.warning("left out %s: %s", source, error)
        else:
            results += [
                {"dataset": dataset.name, "classes": scores.count_classes(labels), **row}
                for row in rows
            ]
    if not results:
        raise TabLoopError("no dataset could be scored")
    return pd.DataFrame(results)

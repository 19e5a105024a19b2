"""Scores a checkpoint on real tables at every loop count."""

from pathlib import Path

import pandas as pd
from absl import logging
from tqdm import tqdm

from tabloop_jax.data.datasets import load_dataset, read_ahead
from tabloop_jax.errors import TabLoopError
from tabloop_jax.evaluation import scores
from tabloop_jax.inference.classifier import TabLoopClassifier

MAX_CONTEXT = 1000
MAX_QUERIES = 500


def depth_sweep(checkpoint: Path, sources: list[str | Path], loops: int) -> pd.DataFrame:
    """A row for each dataset and loop count, on the first of five folds, cut to the sizes above.

    A dataset that cannot be used is reported, and left out.
    """
    classifier, results = TabLoopClassifier(str(checkpoint)), []
    for source, dataset in zip(
        tqdm(sources, "scoring", leave=False), read_ahead(sources, load_dataset), strict=True
    ):
        try:
            if isinstance(dataset, Exception):
                raise dataset
            labels = scores.encode_labels(dataset.y)
            train, test = next(scores.splits(labels))
            train, test = (
                scores.capped(train, labels, MAX_CONTEXT),
                scores.capped(test, labels, MAX_QUERIES),
            )
            rows = scores.scores_by_loop(classifier, dataset.x, labels, train, test, loops)
        except TabLoopError as error:
            logging.warning("left out %s: %s", source, error)
        else:
            results += [
                {"dataset": dataset.name, "classes": labels.max() + 1, **row} for row in rows
            ]
    if not results:
        raise TabLoopError("no dataset could be scored")
    return pd.DataFrame(results)

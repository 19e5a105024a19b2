"""One dataset, split 70/10/20, on which any arm can be trained from scratch and scored."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import special

from experiments.latent.arms import Study
from tabloop_jax.config import MAX_CLASSES, REGRESSION, ModelConfig
from tabloop_jax.data import datasets, table_files
from tabloop_jax.data.columns import ColumnEncoder
from tabloop_jax.data.series import regular
from tabloop_jax.errors import TabLoopError
from tabloop_jax.evaluation import baselines, scores
from tabloop_jax.evaluation.sweep import Record, digest
from tabloop_jax.forecast import baselines as forecasters
from tabloop_jax.forecast.network import PatchNetwork
from tabloop_jax.forecast.windows import Series, errors, predictor
from tabloop_jax.inference.episodes import Episodes, hold_out
from tabloop_jax.inference.members import count_labels, draw_members
from tabloop_jax.inference.normalise import Standardiser
from tabloop_jax.inference.quantiles import TargetScale
from tabloop_jax.inference.views import View, Viewer
from tabloop_jax.model import TabLoop
from tabloop_jax.train.fitting import Fitted

TABLES, SERIES = "tables", "series"
_SHORT_SERIES = 2000
_LEAST_ROWS = 50
_EVALUATED_ROWS = 2048


class TableProblem:
    """Scored by ROC AUC, or by RMSE in standard deviations of the training target."""

    setting, checks = TABLES, ("boosting",)

    def __init__(self, path: Path, study: Study) -> None:
        _, self.x, y, self.task = datasets.load_dataset(path, None)
        self.y, rng = scores.encode_labels(y, self.task), np.random.RandomState(0)
        if (
            len(y) < _LEAST_ROWS
            or not len(np.unique(self.y)) > 1
            or count_labels(self.y) > MAX_CLASSES
        ):
            raise TabLoopError(f"a table needs {_LEAST_ROWS} rows, and numbers or 2 to 10 classes")
        rows = scores.capped(np.arange(len(y)), self.y, study.most_rows)
        rest, self.test = (rows[i] for i in hold_out(self.y[rows], len(rows) // 5, rng))
        count = min(_EVALUATED_ROWS, len(rows) // 10)
        self.train, self.validation = (rest[i] for i in hold_out(self.y[rest], count, rng))
        if self.task == REGRESSION:
            self.y = TargetScale.fit(self.y[self.train])(self.y)
        values = ColumnEncoder.fit(self.x.iloc[self.train]).transform(self.x)
        z = Standardiser.fit(values[self.train])(values)
        if not z.shape[1]:
            raise TabLoopError("no column varies")
        views = Viewer.fit(z[self.train], self.y[self.train], (), [View()], rng)[0](z)
        members = draw_members(1, z.shape[1], count_labels(self.y), rng)
        padded = study.column_step * math.ceil(z.shape[1] / study.column_step)
        self.episodes = Episodes(views, self.y, members, self.train, study.tables, padded)
        self.metric = "rmse" if self.task == REGRESSION else "roc_auc"
        self.digest = digest(z, self.y, self.train, self.validation, self.test, study.tables)

    def run(self, model: ModelConfig, seed: int) -> list[Record]:
        model = replace(model, task=self.task)
        loss = self.episodes.loss(model, "float32")
        fitted = self.episodes.fit(loss, TabLoop(model).init(seed), self.validation, seed)
        _, (out,) = self.episodes.evaluate(loss, fitted.params, self.test, len(self.validation))
        y = self.y[self.test]
        if self.task == REGRESSION:
            return _record(scores.score_numbers(y, out.mean(axis=1)), fitted)
        classes = np.arange(count_labels(self.y))
        return _record(scores.score(y, special.softmax(out[:, classes], axis=1), classes), fitted)

    def check(self, name: str) -> list[Record]:
        return [baselines.score(name, self.x, self.y, self.train, self.test)]


class SeriesProblem:
    """Split in order of time, and scored by MSE in the training part's standard deviations."""

    setting, checks, metric = SERIES, tuple(forecasters.MODELS), "mse"

    def __init__(self, path: Path, study: Study) -> None:
        table, time = table_files.read_series(path)
        values = regular(table, time).to_numpy()
        if time is None and values.shape[1] < table.shape[1]:
            raise TabLoopError("it has no `target`, no times, and not only numbers")
        n, self.config = len(values), study.series
        self.window = study.short_window if n < _SHORT_SERIES else (study.lookback, study.horizon)
        self.series, self.validation_end = Series(values, 7 * n // 10, *self.window), 8 * n // 10
        self.series.between(self.series.train_end, self.validation_end)  # It may refuse.
        self.test = self.series.between(self.validation_end, n, study.test_windows)
        self.digest = digest(values, self.window, study.test_windows, study.series)

    def run(self, model: ModelConfig, seed: int) -> list[Record]:
        network = PatchNetwork(model, *self.window)
        fitted = self.series.fit(network, self.validation_end, self.config, seed)
        return _record(errors(predictor(network, fitted.params), self.test), fitted)

    def check(self, name: str) -> list[Record]:
        return [errors(forecasters.MODELS[name](self.series), self.test)]


Problem = TableProblem | SeriesProblem


def load(path: Path, study: Study) -> Problem:
    """A file with a column named `target` is a table, and any other is a series."""
    is_table = table_files.has_column(path, datasets.TARGET)
    return (TableProblem if is_table else SeriesProblem)(path, study)


def _record(test: dict[str, float], fitted: Fitted) -> list[Record]:
    return [{**test, "validation": fitted.losses[fitted.best_step], "best_step": fitted.best_step}]

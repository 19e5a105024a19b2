"""What the classifier and the regressor share: parameters, preprocessing and fine-tuning."""

import abc
import copy
import dataclasses
import itertools
import math
import numbers
import os
import sys
import warnings
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state, column_or_1d
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from tabloop_jax.config import FROM_SCRATCH, ComputeConfig, FitConfig, ModelConfig
from tabloop_jax.data.columns import Category, ColumnEncoder, as_frame
from tabloop_jax.errors import TabLoopError
from tabloop_jax.inference import sizes
from tabloop_jax.inference.ensemble import Ensemble
from tabloop_jax.inference.members import Member, count_labels, draw_members
from tabloop_jax.inference.normalise import Matrix, Standardiser, in_row_blocks
from tabloop_jax.inference.runner import Runner
from tabloop_jax.inference.views import Viewer
from tabloop_jax.model import TabLoop
from tabloop_jax.weights import Weights, load_weights

_PRETRAINED_COLUMNS = 100
_ROWS_PER_COLUMN = 5
_BFLOAT16_ROWS = 1024
_LEAST_TUNING_ROWS = 20
_MOST_HELD_OUT = 2048


class TabLoopEstimator(BaseEstimator, abc.ABC):
    """Predicts in context: `fit` stores the table, and changes no weight unless it fine-tunes.

    Parameters
    ----------
    checkpoint
        A training workdir, a model file, a TabICLv2 `.ckpt`, or "tabicl-v2" to download the
        released one. The default is the bundled model. A `ModelConfig` means random weights,
        which `finetune` then trains.
    n_loops
        How often the tied blocks run: a positive integer, or "auto" to stop once predictions for
        held-out training rows have settled. The default is the checkpoint's own depth.
    n_estimators
        Ensemble members, which differ in column order, label order and normalisation.
    kv_cache
        Encode the training table once, in `fit`, and keep the result. It trades memory for speed
        when `predict` is called repeatedly.
    precision
        "float32", "bfloat16", or "auto": bfloat16 on an accelerator from 1,024 training rows on.
    temperature
        Divides the logits, or multiplies each quantile's distance from the mean.
    progress
        Show a progress bar for long predictions. Fine-tuning also shows one on a terminal.
    random_state
        Seeds the ensemble's column orders, and the rows that `n_loops="auto"` holds out.
    finetune
        True, or a `FitConfig`, makes `fit` first train the weights on the table.

    Attributes
    ----------
    n_loops_used_
        The number of loops that this table gets.
    finetuning_
        The held-out losses by step, and the best step. None without fine-tuning.
    """

    task: ClassVar[str]

    def __init__(
        self,
        checkpoint: str | os.PathLike | ModelConfig | None = None,
        n_loops: int | str | None = None,
        n_estimators: int = 8,
        kv_cache: bool = False,
        precision: str = "auto",
        temperature: float = 0.9,
        progress: bool = False,
        random_state: int | np.random.RandomState | None = 42,
        finetune: bool | FitConfig = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.n_loops = n_loops
        self.n_estimators = n_estimators
        self.kv_cache = kv_cache
        self.precision = precision
        self.temperature = temperature
        self.progress = progress
        self.random_state = random_state
        self.finetune = finetune

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "ensemble_")

    def fit(self, X: Any, y: Any) -> Self:
        """Takes a NumPy, pandas or Polars table, and a label or a target for each row."""
        self.__dict__.pop("ensemble_", None)  # A fit that fails must not leave half of a new model.
        self._check_parameters()
        frame = as_frame(X)
        if frame.empty:
            raise TabLoopError(f"cannot fit on an empty table, of shape {frame.shape}")
        sizes.check_limits(*frame.shape)
        validate_data(self, frame, y, skip_check_array=True)
        labels = self._fit_labels(_as_column(y))
        check_consistent_length(frame, labels)
        rng = check_random_state(self.random_state)
        self.weights_ = self._load(rng)
        self.finetuning_: Any = None
        self.n_loops_used_ = self._checked_loops(None if self.n_loops == "auto" else self.n_loops)

        self.encoder_ = ColumnEncoder.fit(frame)
        x = self.encoder_.transform(frame)
        self.standardiser_ = Standardiser.fit(x)
        trivial = labels.min() == labels.max() or not self.standardiser_.kept.any()
        x = in_row_blocks(self.standardiser_.__call__, x)
        self.ensemble_ = None if trivial else self._fit_ensemble(x, labels, rng)
        return self

    def save(self, path: Path | str) -> None:
        """Writes the weights, fine-tuned or not, as a model file. The table is not in it."""
        check_is_fitted(self)
        self.weights_.save(path)

    def embed(self, X: Any, n_loops: int | None = None) -> Float[np.ndarray, "rows width"]:
        """Each row's state as a query, averaged over the members. Zero loops give the encoder's."""
        z, ensemble = self._standardised(X), self._network()
        loops = self.n_loops_used_ if n_loops is None else n_loops and self._checked_loops(n_loops)
        return ensemble.embeddings(self.viewer_(z), loops, self.progress)

    def encode(self, X: Any) -> Float[np.ndarray, "rows width"]:
        """The first member's input to the in-context stage: the training rows, and then `X`."""
        z, ensemble = self._standardised(X), self._network()
        return ensemble.first_inputs(self.viewer_(z))

    def _network(self) -> Ensemble:
        if self.ensemble_ is None:
            raise TabLoopError("embeddings need labels and a training column that vary")
        return self.ensemble_

    @abc.abstractmethod
    def _fit_labels(self, y: np.ndarray) -> np.ndarray:
        """Classes from zero up, or standardised targets."""

    @abc.abstractmethod
    def _ensemble_type(self, members: int) -> type[Ensemble]: ...

    def _load(self, rng: np.random.RandomState) -> Weights:
        if isinstance(self.checkpoint, ModelConfig):
            config = dataclasses.replace(self.checkpoint, task=self.task)
            return Weights(config, TabLoop(config).init(rng.randint(2**31)))
        return load_weights(self.checkpoint, task=self.task)

    def _fit_ensemble(self, z: Matrix, labels: np.ndarray, rng: np.random.RandomState) -> Ensemble:
        rows, columns = z.shape
        if columns > _PRETRAINED_COLUMNS:
            message = (
                f"{columns} columns are more than the {_PRETRAINED_COLUMNS} of any pretraining"
            )
            warnings.warn(f"{message} recipe, so accuracy may suffer", stacklevel=3)
        # Correlations need rows, and TabICLv2 keeps the views that its authors chose for it.
        decorrelate = 1 < columns <= min(_PRETRAINED_COLUMNS, rows / _ROWS_PER_COLUMN)
        decorrelate &= not self.weights_.is_from_tabicl
        members = draw_members(self.n_estimators, columns, count_labels(labels), rng, decorrelate)
        if self.finetune:
            # A copy leaves later draws alone, so weights that gain nothing predict as before.
            self._tune(z, labels, members, copy.deepcopy(rng))
        config = self.weights_.config
        # The programs are single blocks without backprop, so they need no scan of their own.
        compute = ComputeConfig(dtype=self._dtype(rows), unroll=True, remat_rows=2 * sizes.MAX_ROWS)
        runner = Runner(TabLoop(config, compute), self.weights_, is_cached=self.kv_cache)
        readers = itertools.compress(self.encoder_.readers, self.standardiser_.kept)
        categories = [
            j for j, (_, r) in enumerate(readers) if isinstance(r, Category) and len(r.levels) > 2
        ]
        self.viewer_, views = Viewer.fit(z, labels, categories, {m.view for m in members}, rng)
        kind = self._ensemble_type(len(members))
        ensemble = kind(runner, views, labels, members, self.temperature)
        if self.n_loops == "auto" and not config.untied:
            self.n_loops_used_ = ensemble.settled_loops(max(8, 2 * config.loops), rng)
        if self.kv_cache:
            ensemble.fill_cache(self.n_loops_used_)
        return ensemble

    def _tune(
        self, z: Matrix, labels: np.ndarray, members: list[Member], rng: np.random.RandomState
    ) -> None:
        from tabloop_jax.inference.episodes import Episodes, hold_out  # Grain is slow to import.
        from tabloop_jax.train.fitting import UNTRAINED

        if len(z) < _LEAST_TUNING_ROWS:
            raise TabLoopError(f"fine-tuning needs {_LEAST_TUNING_ROWS} rows, not {len(z)}")
        usual = FROM_SCRATCH if isinstance(self.checkpoint, ModelConfig) else FitConfig()
        settings = self.finetune if isinstance(self.finetune, FitConfig) else usual
        count = min(_MOST_HELD_OUT, math.ceil(settings.held_out * len(z)))
        train, held_out = hold_out(labels, count, rng)
        # No target codes: those of context rows would carry the labels of queries.
        _, views = Viewer.fit(z, labels, (), {member.view for member in members}, rng)
        episodes = Episodes(views, labels, members, train, settings)
        config, params, origin = self.weights_.config, self.weights_.params, self.weights_.origin
        config = dataclasses.replace(config, loops=self.n_loops_used_)
        loss = episodes.loss(config, self._dtype(len(z)), self.temperature)
        progress = self.progress or sys.stderr.isatty()
        self.finetuning_ = tuned = episodes.fit(
            loss, params, held_out, rng.randint(2**31), progress
        )
        if tuned.best_step:
            origin = {"finetuned_steps": tuned.best_step, "base": origin}
            self.weights_ = Weights(config, tuned.params, origin)
        elif isinstance(self.checkpoint, ModelConfig):
            warnings.warn(UNTRAINED, stacklevel=4)

    def _dtype(self, rows: int) -> str:
        if self.precision != "auto":
            return self.precision
        is_worthwhile = jax.default_backend() != "cpu" and rows >= _BFLOAT16_ROWS
        return "bfloat16" if is_worthwhile else "float32"

    def _standardised(self, X: Any) -> Matrix:
        check_is_fitted(self)
        frame, fitted = as_frame(X), list(self.encoder_.names)
        given = list(frame.columns)
        if given != fitted and len(given) == len(fitted) and set(given) == set(fitted):
            raise TabLoopError(
                "The feature names should match those that were passed during fit.\n"
                "Feature names must be in the same order as they were in fit.\n"
                f"Expected {fitted}, and got {given}"
            )
        validate_data(self, frame, reset=False, skip_check_array=True)
        return in_row_blocks(lambda rows: self.standardiser_(self.encoder_.transform(rows)), frame)

    def _each_loop(self, n_loops: int | None) -> range:
        check_is_fitted(self)
        most = self.n_loops_used_ if n_loops is None else self._checked_loops(n_loops)
        return range(1, most + 1)

    def _checked_loops(self, loops: Any) -> int:
        config = self.weights_.config
        if loops is not None and not _is_count(loops):
            raise TabLoopError(f"n_loops must be a positive integer, not {loops!r}")
        if config.untied and loops not in (None, 1):
            raise TabLoopError(f"n_loops={loops} needs a looped model; this checkpoint is untied")
        return int(loops or config.loops)

    def _check_parameters(self) -> None:
        loops, temperature = self.n_loops, self.temperature
        rules = {
            "n_loops": (
                loops in (None, "auto") or _is_count(loops),
                'a positive integer or "auto"',
            ),
            "n_estimators": (_is_count(self.n_estimators), "a positive integer"),
            "kv_cache": (self.kv_cache in (True, False), "True or False"),
            "precision": (
                self.precision in ("auto", "float32", "bfloat16"),
                '"auto", "float32" or "bfloat16"',
            ),
            "temperature": (
                isinstance(temperature, numbers.Real) and 0 < temperature < math.inf,
                "a positive number",
            ),
            "checkpoint": (
                isinstance(self.checkpoint, str | os.PathLike | None)
                or (isinstance(self.checkpoint, ModelConfig) and self.finetune),
                "a path, a name, or with finetune a ModelConfig",
            ),
            "finetune": (
                isinstance(self.finetune, bool | np.bool_ | FitConfig),
                "True, False or a FitConfig",
            ),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise TabLoopError(f"{name} must be {rule}, not {getattr(self, name)!r}")


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value > 0)


def _as_column(y: Any) -> np.ndarray:
    # NumPy would turn the NaN in a list of text into the label "nan".
    dtype = object if isinstance(y, list | tuple) else None
    gaps = np.ma.getmaskarray(y).ravel() if isinstance(y, np.ma.MaskedArray) else False
    y = np.asarray(y.to_numpy() if hasattr(y, "to_numpy") else y, dtype=dtype)
    y = y if y.ndim == 1 else column_or_1d(y, warn=True)
    if (rows := np.flatnonzero(pd.isna(y) | gaps)).size:
        raise TabLoopError(f"y contains NaN or a missing label, first in row {rows[0]}")
    return pd.Series(y).infer_objects().to_numpy() if y.dtype == object else y

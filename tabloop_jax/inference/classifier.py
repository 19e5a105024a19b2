"""The scikit-learn classifier."""

import itertools
import math
import numbers
import os
import warnings
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state, column_or_1d
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from tabloop_jax.config import ComputeConfig
from tabloop_jax.errors import TabLoopError
from tabloop_jax.inference import sizes
from tabloop_jax.inference.columns import Category, ColumnEncoder, as_frame
from tabloop_jax.inference.ensemble import Ensemble
from tabloop_jax.inference.members import draw_members, uses_subsets
from tabloop_jax.inference.normalise import Matrix, Standardiser, in_row_blocks
from tabloop_jax.inference.runner import Runner
from tabloop_jax.inference.subsets import SubsetEnsemble
from tabloop_jax.inference.views import Viewer
from tabloop_jax.model import TabLoop
from tabloop_jax.weights import load_weights

_PRETRAINED_COLUMNS = 100
_BFLOAT16_ROWS = 1024


class TabLoopClassifier(ClassifierMixin, BaseEstimator):
    """Classifies rows in context: `fit` stores the table, and no weight changes.

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> TabLoopClassifier().fit(X[::2], y[::2]).predict_proba(X[1::2]).shape
    (75, 3)

    Parameters
    ----------
    checkpoint
        A training workdir, a model file, a TabICLv2 `.ckpt`, or "tabicl-v2" to download the
        released one. The default is the bundled model.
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
        Divides the logits.
    progress
        Show a progress bar for long predictions.
    random_state
        Seeds the ensemble's column orders, and the rows that `n_loops="auto"` holds out.

    Attributes
    ----------
    classes_
        The sorted labels, which index the columns of `predict_proba`.
    n_loops_used_
        The number of loops that this table gets.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike | None = None,
        n_loops: int | str | None = None,
        n_estimators: int = 8,
        kv_cache: bool = False,
        precision: str = "auto",
        temperature: float = 0.9,
        progress: bool = False,
        random_state: int | np.random.RandomState | None = 42,
    ) -> None:
        self.checkpoint = checkpoint
        self.n_loops = n_loops
        self.n_estimators = n_estimators
        self.kv_cache = kv_cache
        self.precision = precision
        self.temperature = temperature
        self.progress = progress
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "ensemble_")

    def fit(self, X: Any, y: Any) -> Self:
        """Takes a NumPy, pandas or Polars table, and labels of any sortable type."""
        self.__dict__.pop("ensemble_", None)  # A fit that fails must not leave half of a new model.
        self._check_parameters()
        frame = as_frame(X)
        if frame.empty:
            raise TabLoopError(f"cannot fit on an empty table, of shape {frame.shape}")
        sizes.check_limits(*frame.shape)
        validate_data(self, frame, y, skip_check_array=True)
        self.classes_, labels = _encode_labels(y)
        check_consistent_length(frame, labels)
        self.weights_ = load_weights(self.checkpoint)
        self.n_loops_used_ = self._checked_loops(None if self.n_loops == "auto" else self.n_loops)

        self.encoder_ = ColumnEncoder.fit(frame)
        x = self.encoder_.transform(frame)
        self.standardiser_ = Standardiser.fit(x)
        self.class_prior_ = np.bincount(labels) / len(labels)
        trivial = len(self.classes_) == 1 or not self.standardiser_.kept.any()
        x = in_row_blocks(self.standardiser_.__call__, x)
        self.ensemble_ = None if trivial else self._fit_ensemble(x, labels)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> Float[np.ndarray, "rows classes"]:
        """Class probabilities. A row's answer does not depend on the other rows of `X`."""
        check_is_fitted(self)
        return self._probabilities(X, [self.n_loops_used_])[0]

    def predict_proba_by_loop(
        self, X: Any, n_loops: int | None = None
    ) -> Float[np.ndarray, "loops rows classes"]:
        """Probabilities after 1, 2, ... loops, from one pass: up to `n_loops_used_` by default."""
        check_is_fitted(self)
        most = self.n_loops_used_ if n_loops is None else self._checked_loops(n_loops)
        return self._probabilities(X, range(1, most + 1))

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
            raise TabLoopError("embeddings need two classes, and a training column that varies")
        return self.ensemble_

    def _fit_ensemble(self, z: Matrix, labels: np.ndarray) -> Ensemble:
        rows, columns = z.shape
        if columns > _PRETRAINED_COLUMNS:
            message = (
                f"{columns} columns are more than the {_PRETRAINED_COLUMNS} of any pretraining"
            )
            warnings.warn(f"{message} recipe, so accuracy may suffer", stacklevel=3)
        rng, config = check_random_state(self.random_state), self.weights_.config
        members = draw_members(self.n_estimators, columns, len(self.classes_), rng)
        # The programs are single blocks without backprop, so they need no scan of their own.
        compute = ComputeConfig(dtype=self._dtype(rows), unroll=True, remat_rows=2 * sizes.MAX_ROWS)
        runner = Runner(TabLoop(config, compute), self.weights_)
        readers = itertools.compress(self.encoder_.readers, self.standardiser_.kept)
        categories = [
            j for j, (_, r) in enumerate(readers) if isinstance(r, Category) and len(r.levels) > 2
        ]
        self.viewer_, views = Viewer.fit(z, labels, categories, {m.power for m in members}, rng)
        kind = SubsetEnsemble if uses_subsets(len(members), len(self.classes_)) else Ensemble
        ensemble = kind(runner, views, labels, members, self.temperature)
        if self.n_loops == "auto" and not config.untied:
            self.n_loops_used_ = ensemble.settled_loops(max(8, 2 * config.loops), rng)
        if self.kv_cache:
            ensemble.fill_cache(self.n_loops_used_)
        return ensemble

    def _dtype(self, rows: int) -> str:
        if self.precision != "auto":
            return self.precision
        is_worthwhile = jax.default_backend() != "cpu" and rows >= _BFLOAT16_ROWS
        return "bfloat16" if is_worthwhile else "float32"

    def _probabilities(self, X: Any, loops: Sequence[int]) -> np.ndarray:
        z = self._standardised(X)
        if self.ensemble_ is None:
            return np.tile(self.class_prior_, (len(loops), len(z), 1))
        return self.ensemble_.probabilities(self.viewer_(z), loops, self.progress)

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
                isinstance(self.checkpoint, str | os.PathLike | None),
                "a path or a name",
            ),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise TabLoopError(f"{name} must be {rule}, not {getattr(self, name)!r}")


def _is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value > 0)


def _encode_labels(y: Any) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's index into them."""
    y = np.asarray(y.to_numpy() if hasattr(y, "to_numpy") else y, dtype=_list_dtype(y))
    y = y if y.ndim == 1 else column_or_1d(y, warn=True)
    if (gaps := np.flatnonzero(pd.isna(y))).size:
        raise TabLoopError(f"y contains NaN or a missing label, first in row {gaps[0]}")
    if y.dtype == object:
        y = pd.Series(y).infer_objects().to_numpy()
    if y.dtype.kind in "fc" and type_of_target(y, input_name="y") == "continuous":
        raise TabLoopError("Unknown label type: y is continuous, and a classifier needs classes")
    try:
        return np.unique(y, return_inverse=True)
    except TypeError:
        raise TabLoopError("y mixes text and numbers: make all of its labels one type") from None


def _list_dtype(y: Any) -> type | None:
    """NumPy would turn the NaN in a list of text into the label "nan"."""
    return object if isinstance(y, list | tuple) else None

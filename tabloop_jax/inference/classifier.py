"""The scikit-learn classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted

from tabloop_jax.config import CLASSIFICATION
from tabloop_jax.errors import TabLoopError
from tabloop_jax.inference.estimator import TabLoopEstimator
from tabloop_jax.inference.members import uses_subsets
from tabloop_jax.inference.probabilities import ClassEnsemble
from tabloop_jax.inference.subsets import SubsetEnsemble


class TabLoopClassifier(ClassifierMixin, TabLoopEstimator):
    """Classifies rows in context. `TabLoopEstimator` describes the parameters.

    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> TabLoopClassifier().fit(X[::2], y[::2]).predict_proba(X[1::2]).shape
    (75, 3)

    Labels may have any sortable type. `classes_` holds them in order, and indexes the columns of
    `predict_proba`.
    """

    task = CLASSIFICATION
    ensemble_: ClassEnsemble | None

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
        return self._probabilities(X, self._each_loop(n_loops))

    def _probabilities(self, X: Any, loops: Sequence[int]) -> np.ndarray:
        z = self._standardised(X)
        if self.ensemble_ is None:
            return np.tile(self.class_prior_, (len(loops), len(z), 1))
        return self.ensemble_.probabilities(self.viewer_(z), loops, self.progress)

    def _fit_labels(self, y: np.ndarray) -> np.ndarray:
        if y.dtype.kind in "fc" and type_of_target(y, input_name="y") == "continuous":
            raise TabLoopError("Unknown label type: y is continuous. Use TabLoopRegressor")
        try:
            self.classes_, labels = np.unique(y, return_inverse=True)
        except TypeError:
            raise TabLoopError("y mixes text and numbers: make its labels one type") from None
        self.class_prior_ = np.bincount(labels) / len(labels)
        return labels

    def _ensemble_type(self, members: int) -> type[ClassEnsemble]:
        return SubsetEnsemble if uses_subsets(members, len(self.classes_)) else ClassEnsemble

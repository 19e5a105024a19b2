"""The tables that both sides are timed on."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

TUNING_STEPS = 10


class Job(NamedTuple):
    """A table to fit, and rows to predict."""

    rows: int
    columns: int
    queries: int
    classes: int = 3
    cached: bool = False  # Time the prediction alone, from a cache that `fit` has filled.
    mixed: bool = False  # A frame with text and gaps, rather than an array of numbers.

    def __str__(self) -> str:
        queries = f" + {self.queries:,}" * bool(self.queries)
        classes = f", {self.classes} classes" * (self.classes > 10)
        return f"{self.rows:,} x {self.columns}{queries}{classes}"

    def data(self) -> tuple[Any, np.ndarray, Any]:
        rng = np.random.default_rng(0)
        x: Any = rng.lognormal(size=(self.rows + self.queries, self.columns))
        y = np.argsort(np.argsort(x[: self.rows, 0])) * self.classes // self.rows
        if self.mixed:
            x = pd.DataFrame(x).mask(rng.random(x.shape) < 0.05).add_prefix("x")
            for name in x.columns[::4]:
                x[name] = rng.choice([f"level {i}" for i in range(12)], len(x))
        return x[: self.rows], y, x[self.rows :]

    def work(self, classifier: Any) -> Any:
        """The call to time, for a classifier with scikit-learn's interface."""
        x, y, queries = self.data()
        if self.cached:
            classifier.set_params(kv_cache=True).fit(x, y)
            return lambda: classifier.predict_proba(queries)
        if not self.queries:
            return lambda: classifier.fit(x, y)
        return lambda: classifier.fit(x, y).predict_proba(queries)

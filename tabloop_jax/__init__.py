"""Tab-Loop: a tabular foundation model whose in-context stage loops four tied blocks."""

import importlib
from typing import TYPE_CHECKING, Any

from tabloop_jax.config import ComputeConfig, FitConfig, ModelConfig, PriorConfig, TrainConfig
from tabloop_jax.errors import TabLoopError

if TYPE_CHECKING:
    from tabloop_jax.forecast.forecaster import TabLoopForecaster
    from tabloop_jax.inference.classifier import TabLoopClassifier
    from tabloop_jax.inference.regressor import TabLoopRegressor
    from tabloop_jax.model import Schedule, TabLoop
    from tabloop_jax.tables import Tables
    from tabloop_jax.weights import load_weights

__all__ = [
    "ComputeConfig",
    "FitConfig",
    "ModelConfig",
    "PriorConfig",
    "Schedule",
    "TabLoop",
    "TabLoopClassifier",
    "TabLoopError",
    "TabLoopForecaster",
    "TabLoopRegressor",
    "Tables",
    "TrainConfig",
    "load_weights",
]

# These import JAX or scikit-learn, so they load on first use.
_LAZY = {
    "Schedule": "model",
    "TabLoop": "model",
    "TabLoopClassifier": "inference.classifier",
    "TabLoopForecaster": "forecast.forecaster",
    "TabLoopRegressor": "inference.regressor",
    "Tables": "tables",
    "load_weights": "weights",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)

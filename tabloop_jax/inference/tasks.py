"""The estimator of each task."""

from tabloop_jax.inference.classifier import TabLoopClassifier
from tabloop_jax.inference.estimator import TabLoopEstimator
from tabloop_jax.inference.regressor import TabLoopRegressor

ESTIMATORS: dict[str, type[TabLoopEstimator]] = {
    TabLoopClassifier.task: TabLoopClassifier,
    TabLoopRegressor.task: TabLoopRegressor,
}

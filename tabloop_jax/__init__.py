"""Tab-Loop: a tabular foundation model whose in-context stage loops four tied blocks."""

from tabloop_jax.config import ComputeConfig, ModelConfig, PriorConfig, TrainConfig
from tabloop_jax.errors import TabLoopError
from tabloop_jax.tables import Tables

__all__ = ["ComputeConfig", "ModelConfig", "PriorConfig", "TabLoopError", "Tables", "TrainConfig"]

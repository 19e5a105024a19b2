"""The settings of `python -m experiments.latent_cot`, by size."""

from dataclasses import replace

from experiments.latent.arms import Study
from tabloop_jax.config import FitConfig, ModelConfig

SMALL = FitConfig(
    steps=400,
    learning_rate=4e-3,
    weight_decay=1e-4,
    validate_every=40,
    members=1,
    context_rows=128,
    query_rows=64,
)
# The paper gives the rate, the decay and the batch. The rest is ours.
FULL = FitConfig(
    steps=10_000,
    learning_rate=3e-4,
    weight_decay=1e-4,
    validate_every=100,
    patience=10,
    members=1,
    context_rows=1024,
    query_rows=128,
)

STUDIES = {
    "cpu": Study(
        ModelConfig(
            cell_width=16,
            column_blocks=1,
            column_heads=1,
            inducing_vectors=8,
            row_blocks=1,
            row_heads=2,
            cls_tokens=2,
            icl_blocks=2,
            icl_heads=2,
            zero_init=False,
        ),
        tables=SMALL,
        series=replace(SMALL, query_rows=16),
        rounds=(1, 2, 4),
        lookback=192,
        most_rows=5000,
        column_step=12,
        test_windows=2048,
    ),
    "full": Study(
        ModelConfig(cell_width=32, column_heads=2, inducing_vectors=32, row_heads=2, icl_heads=4),
        tables=FULL,
        series=FULL,
        rounds=(1, 2, 4, 8),
    ),
}

"""The bundled models: the classifier, and then the regressor from its weights, on one H100.

    python -m experiments.launch --config=experiments/configs/h100.py --curriculum \
        --workdir=runs/classifier --export=classifier.safetensors
    python -m experiments.launch --config=experiments/configs/h100.py:regression --curriculum \
        --config.init_from=classifier.safetensors --workdir=runs/regressor \
        --export=regressor.safetensors
"""

from dataclasses import replace

from ml_collections import ConfigDict

from experiments.configs import of_stage
from tabloop_jax.config import (
    ComputeConfig,
    DepthConfig,
    ModelConfig,
    OptimConfig,
    PriorConfig,
    TrainConfig,
)

STAGE_1 = TrainConfig(
    model=ModelConfig(
        cell_width=64,
        column_blocks=2,
        column_heads=2,
        inducing_vectors=64,
        row_heads=2,
        icl_heads=4,
        zero_init=False,
    ),
    prior=PriorConfig(
        min_rows=512,
        max_rows=512,
        min_context=0.2,
        max_columns=44,
        max_nodes=16,
        column_buckets=(12, 28),
        channel_buckets=((32, 32), (128, 128)),
    ),
    optim=OptimConfig(muon_lr=2e-3, adam_lr=1e-3, adam_b1=0.9, weight_decay=0.05, clip_norm=1.0),
    steps=12_000,
    batch_size=32,
    group_size=32,
    checkpoint_every=2000,
    heldout_tables=0,
    sweep="",
)
STAGE_2 = replace(
    STAGE_1,
    prior=replace(
        STAGE_1.prior,
        min_rows=256,
        max_rows=8192,
        min_context=0.5,
        max_columns=60,
        row_buckets=(768, 2560),
        column_buckets=(28,),
    ),
    depth=DepthConfig(min_loops=2, max_loops=8),
    optim=replace(STAGE_1.optim, muon_lr=2e-4, adam_lr=2e-4, warmup_fraction=0.05),
    compute=ComputeConfig(dtype="bfloat16", remat_cells=2_000_000),
    steps=1000,
    batch_size=8,
    group_size=4,
    checkpoint_every=250,
)
STAGES = (STAGE_1, STAGE_2)
REGRESSION_STEPS = (5000, 600)


def get_config(variant: str = "") -> ConfigDict:
    return of_stage(STAGES, variant, REGRESSION_STEPS)

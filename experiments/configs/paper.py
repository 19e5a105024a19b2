"""The paper's three stages (Table 6), for Tab-Loop, the untied baseline and the control.

    python -m experiments.launch --config=experiments/configs/paper.py:tabloop --curriculum \
        --workdir=runs/paper

The paper takes Tab-Loop through stage 2 and the control through stage 1. Their later stages here
use the baseline's settings for that stage, with Tab-Loop keeping its stage-2 depths.
"""

from dataclasses import replace

from ml_collections import ConfigDict

from experiments.configs import of_stage, parse_variant
from tabloop_jax.config import (
    ComputeConfig,
    DepthConfig,
    ModelConfig,
    OptimConfig,
    PriorConfig,
    TrainConfig,
)

CONTROL_STEPS = 660_000  # The control's steps are cheaper, so equal compute buys more of them.

STAGE_1 = TrainConfig()
STAGE_2 = replace(
    STAGE_1,
    model=ModelConfig(loops=12),
    prior=PriorConfig(
        min_rows=400,
        max_rows=10_240,
        min_context=0.8,
        max_context=0.8,
        row_buckets=(768, 1536, 3072, 4864, 7424),
        column_buckets=(24, 48, 76),
    ),
    depth=DepthConfig(sampler="poisson", min_loops=2, max_loops=32, consistency_weight=1.0),
    optim=OptimConfig(muon_lr=1e-4, adam_lr=1e-4),
    # Enough is recomputed that every micro-batch fits the 16 GB of a TPU v5e chip.
    compute=ComputeConfig(dtype="bfloat16", remat_loops=True, remat_cells=150_000),
    steps=40_000,
    checkpoint_every=1_000,
    milestone_every=10_000,
    heldout_every=1_000,
    eval_loops=32,
)
STAGE_3 = replace(
    STAGE_2,
    # The row buckets end where the column cap falls, so a long table is never padded wide.
    prior=replace(
        STAGE_2.prior,
        max_rows=60_000,
        row_buckets=(1024, 2560, 5120, 10_240, 20_000, 30_000, 40_000, 50_000),
        column_buckets=(20, 40, 60, 80),
    ),
    optim=OptimConfig(muon_lr=2e-5, adam_lr=2e-5, clip_norm=1.0),
    steps=10_000,
    checkpoint_every=250,
    milestone_every=2_500,
)
STAGES = (STAGE_1, STAGE_2, STAGE_3)


def get_config(variant: str = "") -> ConfigDict:
    config = of_stage(STAGES, variant)
    if parse_variant(variant, len(STAGES)).arm == "control" and config.stage == 1:
        config.steps = CONTROL_STEPS
        config.optim.warmup_fraction *= STAGE_1.steps / CONTROL_STEPS
    return config

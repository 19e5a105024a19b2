"""The bundled classifier: about 135 minutes on 2 CPU cores, on short tables, then longer ones.

    python -m experiments.launch --config=experiments/configs/bundled.py --curriculum \
        --workdir=runs/bundled --export=classifier.safetensors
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
        cell_width=32,
        column_blocks=2,
        column_heads=2,
        inducing_vectors=32,
        row_blocks=2,
        row_heads=2,
        icl_heads=4,
        loops=2,
        zero_init=False,
    ),
    prior=PriorConfig(
        min_rows=256,
        max_rows=256,
        min_context=0.45,
        max_context=0.8,
        max_columns=28,
        max_nodes=16,
        column_buckets=(8, 12, 16, 22),
        channel_buckets=((32, 32), (128, 128)),
    ),
    depth=DepthConfig(min_loops=1, max_loops=2),
    optim=OptimConfig(muon_lr=3e-3, adam_lr=2e-3, adam_b1=0.9, weight_decay=0.05, clip_norm=1.0),
    compute=ComputeConfig(unroll=True),
    steps=7500,
    batch_size=8,
    group_size=2,
    micro_batch_rows=256,
    tune_for_cpu=True,
    log_every=50,
    checkpoint_every=100,
    heldout_every=1500,
    heldout_tables=256,
    eval_loops=4,
    sweep="",
)
STAGE_2 = replace(
    STAGE_1,
    prior=replace(
        STAGE_1.prior,
        min_rows=640,
        max_rows=640,
        min_context=0.4,
        max_columns=48,
        column_buckets=(12, 24, 36),
    ),
    depth=DepthConfig(min_loops=1, max_loops=4),
    optim=replace(STAGE_1.optim, muon_lr=1.2e-3, adam_lr=1e-3, warmup_fraction=0.04),
    steps=1200,
    batch_size=4,
    log_every=20,
    checkpoint_every=50,
    heldout_every=1200,
    heldout_tables=64,
    eval_loops=8,
)
STAGE_3 = replace(
    STAGE_2,
    prior=replace(
        STAGE_2.prior,
        min_rows=1280,
        max_rows=1280,
        max_context=0.85,
        column_buckets=(16, 32),
        channel_buckets=((128, 128),),
    ),
    optim=replace(STAGE_2.optim, muon_lr=7e-4, adam_lr=7e-4),
    steps=500,
    heldout_tables=0,
)
STAGE_4 = replace(
    STAGE_3,
    prior=replace(
        STAGE_3.prior,
        min_rows=4096,
        max_rows=4096,
        min_context=0.6,
        max_context=0.9,
        max_columns=100,
        column_buckets=(48,),
    ),
    depth=DepthConfig(min_loops=2, max_loops=3),
    optim=replace(STAGE_3.optim, muon_lr=2e-4, adam_lr=3e-4),
    compute=replace(STAGE_3.compute, remat_cells=100_000),
    steps=70,
    batch_size=2,
    log_every=10,
    checkpoint_every=10,
)
STAGES = (STAGE_1, STAGE_2, STAGE_3, STAGE_4)
# The regressor starts from the classifier. Its later stages have contexts of every length: a model
# that ends on long ones alone is too sure of itself on short ones.
REGRESSION_2 = replace(
    STAGE_1,
    prior=replace(
        STAGE_1.prior,
        min_rows=384,
        max_rows=384,
        min_context=0.1,
        max_context=0.85,
        max_columns=22,
        column_buckets=(6, 10, 16),
    ),
    optim=replace(STAGE_1.optim, muon_lr=2e-3),
    steps=4000,
    micro_batch_rows=384,
    heldout_tables=0,
)
REGRESSION_3 = replace(
    REGRESSION_2,
    prior=replace(
        STAGE_3.prior,
        min_context=0.05,
        max_context=0.9,
        max_columns=28,
        column_buckets=(10, 18),
    ),
    depth=DepthConfig(min_loops=1, max_loops=3),
    optim=replace(STAGE_3.optim, muon_lr=5e-4, adam_lr=1e-3),
    steps=1000,
    batch_size=4,
)
REGRESSION_STAGES = (replace(STAGE_1, steps=1500), REGRESSION_2, REGRESSION_3)


def get_config(variant: str = "") -> ConfigDict:
    return of_stage(STAGES, variant, REGRESSION_STAGES)

"""A larger classifier, sized by its FLOPs for 20 minutes on one H100. It has not been run.

    python -m experiments.launch --config=experiments/configs/h100.py --curriculum \
        --workdir=runs/h100 --export=classifier.safetensors
"""

from dataclasses import replace

from ml_collections import ConfigDict

from experiments.configs import of_stage
from tabloop_jax.config import ComputeConfig, ModelConfig, OptimConfig, PriorConfig, TrainConfig

STAGE_1 = TrainConfig(
    model=ModelConfig(
        cell_width=64,
        column_heads=4,
        inducing_vectors=64,
        row_heads=4,
        icl_heads=4,
        zero_init=False,
    ),
    prior=PriorConfig(
        min_rows=512, max_rows=512, max_columns=44, max_nodes=16, column_buckets=(12, 28)
    ),
    optim=OptimConfig(muon_lr=2e-3, adam_lr=1e-3, adam_b1=0.9, weight_decay=0.05, clip_norm=1.0),
    steps=12_000,
    batch_size=32,
    group_size=16,
    checkpoint_every=2000,
    heldout_every=4000,
    heldout_tables=256,
    sweep="",
)
STAGE_2 = replace(
    STAGE_1,
    prior=PriorConfig(
        min_rows=1024,
        max_rows=10_240,
        min_context=0.5,
        max_nodes=16,
        row_buckets=(3072,),
        column_buckets=(44,),
    ),
    optim=replace(STAGE_1.optim, muon_lr=3e-4, adam_lr=3e-4, warmup_fraction=0.05),
    compute=ComputeConfig(dtype="bfloat16"),
    steps=1000,
    batch_size=8,
    group_size=2,
    checkpoint_every=250,
    heldout_tables=64,
    eval_loops=8,
)
STAGES = (STAGE_1, STAGE_2)


def get_config(variant: str = "") -> ConfigDict:
    return of_stage(STAGES, variant)

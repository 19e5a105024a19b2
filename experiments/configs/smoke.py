"""A tiny float32 run that exercises everything in under a minute, on 1, 2 or 4 devices.

    python -m experiments.launch --config=experiments/configs/smoke.py --workdir=runs/smoke

The variants `baseline` and `control` are the untied models at this size, `feedback` is latent
chain-of-thought, and `regression` or `baseline_regression` predicts numbers.
"""

from ml_collections import ConfigDict

from experiments.configs import of_stage
from tabloop_jax.config import ComputeConfig, ModelConfig, OptimConfig, PriorConfig, TrainConfig

SMOKE = TrainConfig(
    model=ModelConfig(
        cell_width=16,
        column_blocks=1,
        column_heads=1,
        inducing_vectors=8,
        row_blocks=1,
        row_heads=1,
        cls_tokens=2,
        icl_blocks=2,
        icl_heads=1,
        zero_init=False,
    ),
    prior=PriorConfig(
        min_rows=64,
        max_rows=64,
        max_context=0.8,
        max_columns=6,
        max_nodes=4,
        column_buckets=(),
        channel_buckets=((32, 32),),
    ),
    optim=OptimConfig(muon_lr=3e-3, adam_lr=1.5e-3, clip_norm=1.0, warmup_fraction=0.1),
    compute=ComputeConfig(dtype="float32"),
    steps=20,
    batch_size=8,
    group_size=4,
    log_every=1,
    checkpoint_every=5,
    heldout_every=10,
    heldout_tables=16,
    eval_loops=4,
    sweep="iris",
)


def get_config(variant: str = "") -> ConfigDict:
    return of_stage([SMOKE], variant)

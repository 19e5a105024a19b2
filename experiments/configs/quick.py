"""A small Tab-Loop that learns to classify real tables in minutes on a laptop's CPU.

    python -m experiments.launch --workdir=runs/quick

The variants `baseline` and `control` are the untied models at this size, `feedback` is latent
chain-of-thought, and `regression` or `baseline_regression` predicts numbers.
"""

from ml_collections import ConfigDict

from experiments.configs import of_stage
from tabloop_jax.config import ComputeConfig, ModelConfig, OptimConfig, PriorConfig, TrainConfig

QUICK = TrainConfig(
    model=ModelConfig(
        cell_width=16,
        column_blocks=1,
        column_heads=1,
        inducing_vectors=16,
        row_blocks=1,
        row_heads=1,
        cls_tokens=4,
        icl_heads=2,
        zero_init=False,
    ),
    prior=PriorConfig(
        min_rows=160,
        max_rows=160,
        min_context=0.5,
        max_context=0.85,
        max_columns=20,
        max_nodes=12,
        column_buckets=(),
        channel_buckets=((32, 32), (128, 128)),
    ),
    optim=OptimConfig(
        muon_lr=4e-3, adam_lr=2e-3, weight_decay=0.05, clip_norm=1.0, warmup_fraction=0.04
    ),
    compute=ComputeConfig(unroll=True),
    steps=2400,
    batch_size=8,
    group_size=8,
    micro_batch_rows=160,  # One table at a time keeps the scratch memory small enough to reuse.
    tune_for_cpu=True,
    log_every=20,
    checkpoint_every=200,
    heldout_every=600,
    heldout_tables=128,
)


def get_config(variant: str = "") -> ConfigDict:
    return of_stage([QUICK], variant)

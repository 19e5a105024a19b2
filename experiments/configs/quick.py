"""A small Tab-Loop that learns to classify real tables in minutes on a laptop's CPU.

    python -m experiments.launch --workdir=runs/quick

The variants `baseline` and `control` are the untied models at this size.
"""

from ml_collections import ConfigDict

from experiments.configs import editable, parse_variant, with_arm
from tabloop_jax.config import ComputeConfig, ModelConfig, OptimConfig, PriorConfig, TrainConfig

QUICK = TrainConfig(
    model=ModelConfig(
        cell_width=32,
        column_blocks=1,
        column_heads=2,
        inducing_vectors=16,
        row_blocks=1,
        row_heads=2,
        cls_tokens=2,
        icl_heads=2,
        zero_init=False,
    ),
    prior=PriorConfig(
        min_rows=128,
        max_rows=128,
        min_context=0.4,
        max_context=0.8,
        max_columns=12,
        max_nodes=12,
        column_buckets=(),
        channel_buckets=((32, 32), (128, 128)),
    ),
    optim=OptimConfig(
        muon_lr=3e-3, adam_lr=1.5e-3, weight_decay=0.05, clip_norm=1.0, warmup_fraction=0.04
    ),
    compute=ComputeConfig(unroll=True),
    steps=3000,
    batch_size=8,
    group_size=8,
    log_every=20,
    checkpoint_every=200,
    heldout_every=1000,
    heldout_tables=256,
)


def get_config(variant: str = "") -> ConfigDict:
    return editable(with_arm(QUICK, parse_variant(variant)[0]))

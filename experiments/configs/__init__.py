"""Recipes for `python -m experiments.launch --config=experiments/configs/<file>.py[:variant]`."""

import dataclasses
import re
from collections.abc import Sequence

from ml_collections import ConfigDict

from tabloop_jax.config import DepthConfig, TrainConfig
from tabloop_jax.errors import TabLoopError

ARMS = ("tabloop", "baseline", "control")


def editable(config: TrainConfig) -> ConfigDict:
    """The form that `--config.<key>=<value>` flags can override."""
    return ConfigDict(dataclasses.asdict(config))


def parse_variant(variant: str, stages: int = 1) -> tuple[str, int]:
    """Reads "baseline_stage2", "baseline" or "stage2". The defaults are Tab-Loop and stage 1."""
    match = re.fullmatch(rf"({'|'.join(ARMS)})?[_-]?(?:stage([1-{stages}]))?", variant)
    if not match:
        suffix = f", with or without _stage1 to _stage{stages}" if stages > 1 else ""
        raise TabLoopError(f"unknown variant {variant!r}: use {', '.join(ARMS)}{suffix}")
    return match[1] or "tabloop", int(match[2] or 1)


def with_arm(config: TrainConfig, arm: str) -> TrainConfig:
    """Turns a Tab-Loop recipe into the untied baseline, three times as deep, or the control."""
    if arm == "tabloop":
        return config
    blocks = config.model.icl_blocks * (3 if arm == "baseline" else 1)
    model = dataclasses.replace(config.model, icl_blocks=blocks, injection="none", loops=1)
    return dataclasses.replace(config, model=model, depth=DepthConfig(min_loops=1, max_loops=1))


def of_stage(stages: Sequence[TrainConfig], variant: str) -> ConfigDict:
    """The stage and the arm that a variant names."""
    arm, stage = parse_variant(variant, len(stages))
    config = editable(with_arm(stages[stage - 1], arm))
    config.stage = stage  # Set last: a later stage is valid only once `init_from` is given too.
    return config

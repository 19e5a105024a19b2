"""Recipes for `python -m experiments.launch --config=experiments/configs/<file>.py[:variant]`."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ml_collections import ConfigDict

from tabloop_jax.config import REGRESSION, DepthConfig, TrainConfig
from tabloop_jax.errors import TabLoopError

ARMS = ("tabloop", "baseline", "control", "feedback")


class Variant(NamedTuple):
    arm: str
    is_regression: bool
    stage: int


def editable(config: TrainConfig) -> ConfigDict:
    """The form that `--config.<key>=<value>` flags can override."""
    return ConfigDict(dataclasses.asdict(config))


def parse_variant(variant: str, stages: int = 1) -> Variant:
    """Reads "baseline_regression_stage2", or any of its parts. Tab-Loop classifies by default."""
    pattern = rf"({'|'.join(ARMS)})?[_-]?({REGRESSION})?[_-]?(?:stage([1-{stages}]))?"
    if not (match := re.fullmatch(pattern, variant)):
        suffix = f" and _stage1 to _stage{stages}" if stages > 1 else ""
        raise TabLoopError(
            f"unknown variant {variant!r}: use {', '.join(ARMS)}, "
            f"with or without _regression{suffix}"
        )
    return Variant(match[1] or "tabloop", bool(match[2]), int(match[3] or 1))


def with_arm(config: TrainConfig, arm: str) -> TrainConfig:
    """Turns a Tab-Loop recipe into the baseline, three times as deep, the control, or feedback."""
    if arm == "tabloop":
        return config
    blocks = config.model.icl_blocks * (3 if arm == "baseline" else 1)
    loops, feedback = (3, "mlp") if arm == "feedback" else (1, "none")
    model = replace(
        config.model, icl_blocks=blocks, injection="none", loops=loops, feedback=feedback
    )
    return replace(config, model=model, depth=DepthConfig(min_loops=loops, max_loops=loops))


def as_regression(config: TrainConfig) -> TrainConfig:
    model = replace(config.model, task=REGRESSION)
    return replace(config, model=model, sweep=config.sweep and "diabetes")


def stages_of(
    variant: str, stages: Sequence[TrainConfig], regression: Sequence[TrainConfig] = ()
) -> Sequence[TrainConfig]:
    """Regression may have its own stages."""
    return regression if regression and REGRESSION in variant else stages


def of_stage(
    stages: Sequence[TrainConfig], variant: str, regression: Sequence[TrainConfig] = ()
) -> ConfigDict:
    """The stage, the arm and the task that a variant names."""
    stages = stages_of(variant, stages, regression)
    arm, is_regression, stage = parse_variant(variant, len(stages))
    recipe = with_arm(stages[stage - 1], arm)
    config = editable(as_regression(recipe) if is_regression else recipe)
    config.stage = stage  # Set last: a later stage is valid only once `init_from` is given too.
    return config

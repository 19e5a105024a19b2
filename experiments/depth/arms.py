"""A study's arms: in-context stages that share everything else, FLOPs included."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tabloop_jax.config import DepthConfig, TrainConfig
from tabloop_jax.errors import TabLoopError
from tabloop_jax.train.batching import draw_slots
from tabloop_jax.train.flops import training_flops

MILESTONES = 5  # Checkpoints are kept at each fifth of stage 1.
_SAMPLED_STEPS = 1000


@dataclass(frozen=True)
class Arm:
    """`blocks` blocks, run `loops` times. One loop makes an untied model, which injects nothing."""

    blocks: int
    loops: int = 1
    spread: int = 0  # Training draws k uniformly from loops - spread to loops + spread.
    injection: str = "add"
    continued: bool = False  # Into stage 2.
    feedback: str = "none"  # "mlp" feeds tokens back, in place of the state. It takes no spread.

    @property
    def is_looped(self) -> bool:
        return self.loops > 1

    def applied_to(self, config: TrainConfig) -> TrainConfig:
        injection = self.injection if self.is_looped and self.feedback == "none" else "none"
        model = replace(config.model, icl_blocks=self.blocks, injection=injection, loops=self.loops)
        model = replace(model, feedback=self.feedback)
        fewest, most = self.loops - self.spread, self.loops + self.spread
        depth = DepthConfig(min_loops=fewest, max_loops=most, backprop_loops=most)
        return replace(config, model=model, depth=depth)


@dataclass(frozen=True)
class Study:
    """Every arm gets the FLOPs of `recipe`. Stage 2 has equal steps, as in the paper."""

    recipe: TrainConfig
    arms: Mapping[str, Arm]
    stage_2: TrainConfig | None = None
    curve_points: int = 10  # Held-out scores during stage 1. A multiple of MILESTONES.
    heldout_tables: int = 1024  # For the final, paired scores.
    loops: tuple[int, ...] = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32)  # The depths that are read.
    members: int = 8  # Of the ensemble, on real tables. Zero leaves real tables out.
    folder_limits: tuple[int, int, int] = (3, 10_000, 2000)  # Folds, training rows, test rows.

    def __post_init__(self) -> None:
        if self.curve_points < 1 or self.curve_points % MILESTONES:
            raise TabLoopError(f"curve_points must be a multiple of {MILESTONES}")
        for name, arm in self.arms.items():
            if not name or name.startswith(".") or "/" in name:
                raise TabLoopError(f"an arm's name is also a folder's, so it cannot be {name!r}")
            if arm.continued and not self.stage_2:
                raise TabLoopError(f"{name} is continued, but the study has no stage_2")

    def first_stage(self, name: str, seed: int) -> TrainConfig:
        """As many steps as the budget buys, with the recipe's number of them for warm-up."""
        recipe, config = self.recipe, self.arms[name].applied_to(self.recipe)
        affordable = recipe.steps * step_flops(recipe) / step_flops(config)
        interval = max(1, round(affordable / self.curve_points))
        steps = interval * self.curve_points
        warmup = min(0.5, recipe.optim.warmup_fraction * recipe.steps / steps)
        optim = replace(config.optim, warmup_fraction=warmup)
        config = replace(config, seed=seed, steps=steps, optim=optim)
        return replace(config, heldout_every=interval, milestone_every=steps // MILESTONES)

    def second_stage(self, name: str, seed: int, init_from: str) -> TrainConfig:
        """A looped arm takes stage 2's depths, and an untied one keeps its own."""
        assert self.stage_2
        arm, later = self.arms[name], self.stage_2
        config = arm.applied_to(later)
        if arm.is_looped:
            model = replace(config.model, loops=later.model.loops)
            config = replace(config, model=model, depth=later.depth)
        return replace(config, seed=seed, stage=2, init_from=init_from)


def step_flops(config: TrainConfig) -> float:
    """The mean over a fixed sample of shapes, which all arms share, and over a uniform k."""
    sample = replace(config, seed=0)
    shapes = [
        slot.shape
        for step in range(_SAMPLED_STEPS)
        for slot in draw_slots(sample, step)[:: config.group_size]
    ]
    depths = range(config.depth.min_loops, config.depth.max_loops + 1)
    each = [
        training_flops(config.model, config.depth, shape, k) for shape in shapes for k in depths
    ]
    return config.batch_size * float(np.mean(each))

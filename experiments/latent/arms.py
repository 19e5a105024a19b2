"""The study's settings, and the models that it compares."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tabloop_jax.config import FitConfig, ModelConfig

BASELINE, LATENT = "same depth", "latent CoT"
ABLATIONS = {
    "identity": "identity",
    "frozen projection": "frozen",
    "constant tokens": "constant",
    "random tokens": "random",
    "MLP, no recurrence": "head",
}


class Arm(NamedTuple):
    name: str
    rounds: int  # R: the model applies R + 1 times as many blocks as the baseline.
    model: ModelConfig


@dataclass(frozen=True)
class Study:
    model: ModelConfig  # The baseline.
    tables: FitConfig
    series: FitConfig  # A step has `query_rows` windows.
    rounds: tuple[int, ...]
    ablation_rounds: int = 2
    lookback: int = 336
    horizon: int = 96
    short_window: tuple[int, int] = (104, 24)  # For a series of under 2,000 steps.
    most_rows: int = 100_000  # A longer table is sampled.
    column_step: int = 4  # Columns are padded to a multiple of this, to share compilations.
    test_windows: int = 2**16

    @property
    def arms(self) -> list[Arm]:
        base = replace(self.model, injection="none", loops=1)
        arms = [Arm(BASELINE, 0, base)]
        for r in sorted({*self.rounds, self.ablation_rounds}):
            looped = replace(base, loops=r + 1)
            arms += [
                Arm("deeper", r, replace(base, icl_blocks=base.icl_blocks * (r + 1))),
                Arm("tied loop", r, looped),
                Arm("injected loop", r, replace(looped, injection="add")),
                Arm(LATENT, r, replace(looped, feedback="mlp")),
            ]
        for name, kind in ABLATIONS.items():
            r = 0 if kind == "head" else self.ablation_rounds
            arms.append(Arm(name, r, replace(base, loops=r + 1, feedback=kind)))
        return arms

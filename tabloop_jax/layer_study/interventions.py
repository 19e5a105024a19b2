"""Skipping, repeating and swapping layers, as edits to the list of blocks that a model runs."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from tabloop_jax.errors import TabLoopError

TIE = 0.001  # A change of ROC AUC up to this is a tie. The paper's own value is not known to us.


class Intervention(NamedTuple):
    kind: str  # "skip", "repeat" or "swap"
    scope: str  # "layer": one application. "block": a tied block, in every loop.
    position: int  # From 1. A swap exchanges this one and the next.
    order: list[int]


def interventions(blocks: int, loops: int) -> Iterator[Intervention]:
    one_loop = list(range(blocks))
    for kind, position, order in _edits(one_loop * loops):
        yield Intervention(kind, "layer", position, order)
    for kind, position, order in _edits(one_loop) if loops > 1 else ():
        yield Intervention(kind, "block", position, order * loops)


def _edits(order: list[int]) -> Iterator[tuple[str, int, list[int]]]:
    for m, block in enumerate(order):
        before, after = order[:m], order[m + 1 :]
        yield "skip", m + 1, before + after
        yield "repeat", m + 1, [*before, block, block, *after]
        if after:
            yield "swap", m + 1, [*before, after[0], block, *after[1:]]


def win_tie_lose(scores: pd.DataFrame, threshold: float = TIE) -> pd.DataFrame:
    """How many datasets each intervention helps, leaves alone and hurts, in ROC AUC."""
    if not threshold >= 0:
        raise TabLoopError(f"the threshold for a tie must be 0 or more, not {threshold}")
    key = [name for name in ("model", "kind", "scope", "position") if name in scores]
    change = scores["roc_auc"] - scores["intact_roc_auc"]
    outcomes = {"win": change > threshold, "tie": change.abs() <= threshold}
    outcomes["lose"] = change < -threshold
    counts = scores[key].assign(**outcomes).groupby(key, sort=False).sum()
    return counts.reset_index().assign(threshold=threshold)

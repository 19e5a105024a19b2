"""Scoring on held-out tables."""

from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from experiments.configs.smoke import SMOKE
from tabloop_jax.train.heldout import Heldout
from tabloop_jax.train.mesh import Compiler, data_mesh


def test_each_batch_is_awaited_before_the_next_starts_and_padding_is_dropped(monkeypatch):
    heldout, events = Heldout(replace(SMOKE, heldout_tables=10), data_mesh(), Compiler()), []

    class Pending:
        def __init__(self, _, batch):
            events.append("started")
            self.values = [[slot.number] for slot in batch.slots]

        def __array__(self, *_, **__):
            events.append("awaited")
            return np.array(self.values)

    (program := Future()).set_result(Pending)
    monkeypatch.setattr(heldout, "prepare", lambda _: program)
    monkeypatch.setattr(heldout.source, "load", lambda batches: zip(batches, batches, strict=True))
    assert heldout.by_table({}).ravel().tolist() == list(range(10))
    assert events == ["started", "awaited"] * 3

"""Decides, on the host, each group's sizes and depth, and which device takes which table."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tabloop_jax.config import DepthConfig, PriorConfig, TrainConfig
from tabloop_jax.errors import TabLoopError
from tabloop_jax.prior import Shape, draw_shape
from tabloop_jax.tables import bucket, largest_divisor


class Slot(NamedTuple):
    """One table of the training stream."""

    number: int  # Its global index: step * batch_size + its place in the step.
    shape: Shape
    loops: int


class MicroBatch(NamedTuple):
    """The tables that run together, in device order, and the padded shape that they run at."""

    step: int
    slots: Sequence[Slot]
    rows: int
    columns: int

    @property
    def padded_shape(self) -> tuple[int, int, int]:
        return len(self.slots), self.rows, self.columns


def draw_loops(rng: np.random.Generator, depth: DepthConfig) -> int:
    """k ~ U{2, 3, 4} in the paper's stage 1, and min(2 + Poisson(10), 32) in its stage 2."""
    if depth.sampler == "poisson":
        return min(depth.min_loops + int(rng.poisson(depth.poisson_mean)), depth.max_loops)
    return int(rng.integers(depth.min_loops, depth.max_loops + 1))


def draw_slots(config: TrainConfig, step: int) -> list[Slot]:
    """A step's tables. The shape comes first, so models of any depth see the same tables."""
    slots = []
    for group, first in enumerate(range(0, config.batch_size, config.group_size)):
        rng = np.random.default_rng([config.seed, config.stage, step, group])
        shape, loops = draw_shape(rng, config.prior), draw_loops(rng, config.depth)
        start = step * config.batch_size + first
        slots += [Slot(start + i, shape, loops) for i in range(config.group_size)]
    return slots


def check_mesh(config: TrainConfig, devices: int) -> None:
    group, batch = config.group_size, config.batch_size
    if group % devices and (devices % group or batch % devices):
        raise TabLoopError(
            f"batch_size={batch} in groups of group_size={group} does not fit {devices} devices: "
            f"make group_size a multiple of {devices}, and batch_size a multiple of group_size"
        )


def tables_per_device(config: TrainConfig, devices: int, rows: int) -> int:
    """The largest even part of a device's share of a group that fits `micro_batch_rows`."""
    return largest_divisor(max(1, config.group_size // devices), config.micro_batch_rows // rows)


def padded_size(slots: Sequence[Slot], prior: PriorConfig) -> tuple[int, int]:
    rows, _, columns = map(max, zip(*(slot.shape for slot in slots), strict=True))
    return bucket(rows, prior.padded_rows), bucket(columns, prior.padded_columns)


def micro_batches(
    config: TrainConfig, devices: int, step: int, slots: Sequence[Slot]
) -> Iterator[MicroBatch]:
    """Spreads each group evenly over the devices, so that they all do the same work.

    A mesh larger than a group runs several groups at once, those of similar size together.
    """
    groups = list(chunks(slots, config.group_size))
    if devices > config.group_size:
        groups.sort(key=lambda group: padded_size(group, config.prior))
    for together in chunks(list(itertools.chain(*groups)), max(devices, config.group_size)):
        rows, columns = padded_size(together, config.prior)
        for part in chunks(together, devices * tables_per_device(config, devices, rows)):
            yield MicroBatch(step, part, rows, columns)


def independent_tables(
    config: TrainConfig, devices: int, count: int, seed: int, stage: int
) -> Iterator[MicroBatch]:
    """Tables that each draw their own shape. Empty ones fill the last micro-batch of a length."""
    prior, empty = config.prior, Slot(0, Shape(0, 0, 0), 0)
    rngs = (np.random.default_rng([seed, stage, i]) for i in range(count))
    slots = [Slot(i, draw_shape(rng, prior), 0) for i, rng in enumerate(rngs)]
    slots.sort(key=lambda slot: slot.shape.rows)
    for _, run in itertools.groupby(slots, lambda slot: bucket(slot.shape.rows, prior.padded_rows)):
        alike = list(run)
        rows, columns = padded_size(alike, prior)
        size = devices * tables_per_device(config, devices, rows)
        for part in chunks(alike + [empty] * (-len(alike) % size), size):
            yield MicroBatch(0, part, rows, columns)


def chunks(slots: Sequence[Slot], size: int) -> Iterator[Sequence[Slot]]:
    return (slots[start : start + size] for start in range(0, len(slots), size))

"""The views of a table that an ensemble takes, and how many classes are fitted into ten outputs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tabloop_jax.config import MAX_CLASSES


class Member(NamedTuple):
    order: Int[np.ndarray, " columns"]  # The column at each position.
    shift: int  # Class c is shown to the network as (c - shift) mod C.
    power: bool  # Whether the columns go through the power transform.


def draw_members(
    count: int, columns: int, classes: int, rng: np.random.RandomState
) -> list[Member]:
    """Rows of a random Latin square, with the label shifts in turn, each with both normalisations.

    There are at most 2 * columns * classes different members. A single member changes nothing.
    """
    if count == 1:
        return [Member(np.arange(columns), 0, False)]
    symbols, rows, positions = (rng.permutation(columns) for _ in range(3))
    members = []
    for i in range(min(count, 2 * columns * classes)):
        pair, power = divmod(i, 2)
        order = symbols[(rows[pair % columns] + positions) % columns]
        shift = (pair + pair // math.lcm(columns, classes)) % classes
        members.append(Member(order, shift, bool(power)))
    return members


def label_digits(labels: Int[np.ndarray, "*n"], classes: int) -> Int[np.ndarray, "digits *n"]:
    """Labels in the smallest base that needs no more digits than base ten, the highest first."""
    digits = next(d for d in range(1, 20) if MAX_CLASSES**d >= classes)
    base = next(b for b in range(1, MAX_CLASSES + 1) if b**digits >= classes)
    return np.stack([labels // base**place % base for place in reversed(range(digits))])


def class_tree(classes: Int[np.ndarray, " C"]) -> Iterator[list[Int[np.ndarray, " n"]]]:
    """Each node's choice among at most ten groups of classes, the root first."""
    if len(classes) <= MAX_CLASSES:
        yield np.array_split(classes, len(classes))
        return
    groups = np.array_split(classes, min(MAX_CLASSES, math.ceil(len(classes) / MAX_CLASSES)))
    yield groups
    for group in groups:
        yield from class_tree(group)

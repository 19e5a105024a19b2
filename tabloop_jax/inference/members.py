"""The views of a table that an ensemble takes, and how many classes are fitted into ten outputs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Real
from scipy.sparse.csgraph import connected_components

from tabloop_jax.config import MAX_CLASSES, REGRESSION
from tabloop_jax.inference.views import View
from tabloop_jax.tables import task_of

_MOST_COUPLED = 1000  # Coupling subsets takes time in the cube of the classes.


class Member(NamedTuple):
    order: Int[np.ndarray, " columns"]  # The column at each position.
    labels: Int[np.ndarray, " classes"]  # The label under which the network sees each class.
    view: View

    @property
    def sign(self) -> int:
        """A numeric target counts as two classes, and swapping them negates it."""
        return -1 if self.labels[0] else 1

    def shown(self, y: Real[np.ndarray, " rows"]) -> Real[np.ndarray, " rows"]:
        return self.sign * y if task_of(y) == REGRESSION else self.labels[y]


def count_labels(y: Real[np.ndarray, " rows"]) -> int:
    return 2 if task_of(y) == REGRESSION else int(y.max()) + 1


def draw_members(
    count: int, columns: int, classes: int, rng: np.random.RandomState, decorrelate: bool = False
) -> list[Member]:
    """Rows of a random Latin square, with the label shifts in turn, each with both normalisations.

    There are at most 2 * columns * classes different members. A single member changes nothing.
    For subsets, labels are shuffled rather than shifted, so that each member has its own groups.
    """
    if count == 1:
        return [Member(np.arange(columns), np.arange(classes), View())]
    symbols, rows, positions = (rng.permutation(columns) for _ in range(3))
    members = []
    for i in range(min(count, 2 * columns * classes)):
        pair, power = divmod(i, 2)
        order = symbols[(rows[pair % columns] + positions) % columns]
        shift = (pair + pair // math.lcm(columns, classes)) % classes
        # With eight members and three columns or more, each view meets both signs of a target.
        view = View(bool(power), decorrelate and pair % 4 in (1, 2))
        members.append(Member(order, (np.arange(classes) - shift) % classes, view))
    while uses_subsets(count, classes):
        members = [member._replace(labels=rng.permutation(classes)) for member in members]
        if _link_all_classes([class_groups(member.labels) for member in members]):
            break
    return members


def uses_subsets(members: int, classes: int) -> bool:
    """Whether many classes go in subsets. Otherwise they go through TabICLv2's tree of choices."""
    return members > 1 and MAX_CLASSES < classes <= _MOST_COUPLED


def class_groups(labels: Int[np.ndarray, " C"]) -> Int[np.ndarray, " C"]:
    """Each class's group, out of as few even groups as hold ten classes at most."""
    return labels * math.ceil(len(labels) / MAX_CLASSES) // len(labels)


def _link_all_classes(groupings: list[Int[np.ndarray, " C"]]) -> bool:
    together = np.any([groups[:, None] == groups for groups in groupings], axis=0)
    return connected_components(together, return_labels=False) == 1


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

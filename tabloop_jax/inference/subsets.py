"""More than ten classes, as many problems of at most ten, like those of pretraining.

Each member splits the classes into its own groups, and sees one group's rows at a time. That gives
probabilities within each group, and the members' different groups tie them together.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from tabloop_jax.inference import sizes
from tabloop_jax.inference.members import Member, class_groups
from tabloop_jax.inference.probabilities import FLOOR, ClassEnsemble
from tabloop_jax.inference.runner import in_threads
from tabloop_jax.inference.views import Views, count_rows, take_rows
from tabloop_jax.tables import spans

_SOLVED_ELEMENTS = 2**22


def couple(
    within: Float[np.ndarray, "members rows C"], groups: Int[np.ndarray, "members C"]
) -> Float[np.ndarray, "rows C"]:
    """The distribution that these probabilities within groups are the conditionals of.

    It is the stationary one of a walk over classes that picks a member, and moves within the
    class's group by that member's probabilities. So it exists even where the members disagree.
    """
    members, rows, classes = within.shape
    together = (groups[:, :, None] == groups[:, None, :]).swapaxes(0, 1) / members
    result = np.empty((rows, classes))
    for span in spans(rows, max(1, _SOLVED_ELEMENTS // classes**2)):
        balance = ((within[:, span] + FLOOR).T @ together).swapaxes(0, 1)  # [row, to, from]
        balance -= np.eye(classes) * balance.sum(axis=1, keepdims=True)
        balance[:, 0] = 1  # One equation is spare, and makes way for the sum.
        result[span] = np.linalg.solve(balance, np.eye(classes)[0]).clip(min=FLOOR**2)
    return result / result.sum(axis=1, keepdims=True)


class SubsetEnsemble(ClassEnsemble):
    """It needs two members or more. Embeddings still come from the whole table."""

    cached_parts: Sequence[ClassEnsemble] = ()

    @functools.cached_property
    def groups(self) -> Int[np.ndarray, "members C"]:
        return np.stack([class_groups(member.labels) for member in self.members])

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """Each member with each of its groups."""
        return [(m, g) for m in range(len(self.members)) for g in range(self.groups.max() + 1)]

    def fill_cache(self, loops: int) -> None:
        parts = [self._part(*pair) for pair in self.pairs]
        needed = sum(part.cache_size(loops) for part in parts)
        sizes.check_cache_fits(needed, self.runner.model.compute.dtype)
        list(in_threads(lambda part: part.fill_cache(loops), parts, self.threads))
        self.cached_parts = parts

    def probabilities(
        self, views: Views, loops: Sequence[int], progress: bool = False
    ) -> Float[np.ndarray, "loops rows C"]:
        pairs = self.pairs

        def answer(i: int) -> np.ndarray:
            part = self.cached_parts[i] if self.cached_parts else self._part(*pairs[i])
            return part.probabilities(views, loops)

        within = np.empty((len(loops), len(self.members), count_rows(views), self.classes), "f4")
        answers = in_threads(answer, range(len(pairs)), self.threads)
        bar = tqdm(answers, "predicting", len(pairs), leave=False, disable=not progress, delay=2)
        for part, (member, group) in zip(bar, pairs, strict=True):
            within[:, member][..., self.groups[member] == group] = part
        return np.stack([couple(after_loop, self.groups) for after_loop in within])

    def settled_loops(self, most: int, rng: np.random.RandomState) -> int:
        return self._part(0, 0).settled_loops(most, rng)

    def _part(self, member: int, group: int) -> ClassEnsemble:
        order, labels, view = self.members[member]
        classes = np.flatnonzero(self.groups[member] == group)
        rows = np.flatnonzero(np.isin(self.y, classes))
        return ClassEnsemble(
            dataclasses.replace(self.runner, few_shapes=True),
            take_rows({view: self.views[view]}, rows),
            np.searchsorted(classes, self.y[rows]),
            [Member(order, labels[classes].argsort().argsort(), view)],
            self.temperature,
        )

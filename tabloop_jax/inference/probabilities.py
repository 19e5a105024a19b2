"""Classification: an ensemble whose members give logits, through a tree for many classes."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from tabloop_jax.config import MAX_CLASSES
from tabloop_jax.inference.context import Rows
from tabloop_jax.inference.ensemble import Ensemble, Team
from tabloop_jax.inference.members import class_tree, label_digits
from tabloop_jax.inference.views import Views
from tabloop_jax.tables import no_label

FLOOR = 1e-6  # With over ten classes, this keeps one choice from ruling a class out.


class ClassEnsemble(Ensemble):
    """`y` holds every class from zero up."""

    @functools.cached_property
    def classes(self) -> int:
        return int(self.y.max()) + 1

    @functools.cached_property
    def tree(self) -> list[list[np.ndarray]]:
        return list(class_tree(np.arange(self.classes)))

    def probabilities(
        self, views: Views, loops: Sequence[int], progress: bool = False
    ) -> Float[np.ndarray, "loops rows C"]:
        """The softmax of the members' mean logits, after each of these increasing loop counts."""
        answer, shape = functools.partial(self._logits, loops), (len(loops), self.classes)
        logits = self._mean_over_members(answer, views, shape, progress)
        return special.softmax(logits.swapaxes(0, 1), axis=-1)

    def _digits(self, labels: Int[np.ndarray, "*n"]) -> Int[np.ndarray, "digits *n"]:
        return label_digits(labels, self.classes)

    def _choices(self, labels: Int[np.ndarray, "*n"]) -> list[Int[np.ndarray, "*n"]]:
        group_of = np.full((len(self.tree), self.classes), no_label(labels))
        for row, node in zip(group_of, self.tree, strict=True):
            for i, group in enumerate(node):
                row[group] = i
        return list(group_of[:, labels])

    def _needed_rows(self, shuffled: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " n"]:
        return np.unique(self.y[shuffled], return_index=True)[1]

    def _change(self, before: np.ndarray, now: np.ndarray) -> float:
        p, q = (
            special.softmax(x[..., : len(self.tree[0])].astype(float) / self.temperature, axis=-1)
            for x in (now, before)
        )
        return special.rel_entr(p, q).sum(-1).mean()

    def _logits(
        self, loops: Sequence[int], team: Team, queries: Rows, n: int
    ) -> Float[np.ndarray, "rows loops C"]:
        """The sum of the members' log probabilities, each a sum along a path in the tree."""
        result = np.zeros((len(queries), n, len(loops), self.classes), np.float32)
        for node, choice in zip(self.tree, team.choices, strict=True):
            for loop, states in enumerate(choice.states(queries, n, loops[-1]), start=1):
                if loop in loops:
                    logits = choice.outputs(states)[:, :n, : len(node)] / self.temperature
                    spread = np.repeat(special.log_softmax(logits, -1), list(map(len, node)), -1)
                    result[:, :, loops.index(loop)][..., np.concatenate(node)] += spread
        floored = result if self.classes <= MAX_CLASSES else np.logaddexp(result, np.log(FLOOR))
        pairs = zip(floored, team.encoder.members, strict=True)
        return np.array([shown[..., m.labels] for shown, m in pairs], float).sum(axis=0)

"""An ensemble fitted to one numeric table: class probabilities and embeddings, loop by loop."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import special
from tqdm import tqdm

from tabloop_jax.config import MAX_CLASSES
from tabloop_jax.errors import TabLoopError
from tabloop_jax.inference import sizes
from tabloop_jax.inference.context import Choice, Network, RowEncoder, Rows, Views
from tabloop_jax.inference.members import Member, class_tree, label_digits
from tabloop_jax.inference.normalise import Matrix, Normaliser
from tabloop_jax.model.encoders import NO_LABEL
from tabloop_jax.tables import largest_divisor

# `n_loops="auto"` stops once a loop moves the predictions by less than this KL divergence.
SETTLED = 1e-3
_PROBE_ROWS = 256


class Team(NamedTuple):
    """Members that run as one batch, with the context encoded. The root's choice is first."""

    encoder: RowEncoder
    choices: list[Choice]


class Ensemble:
    def __init__(
        self,
        network: Network,
        z: Matrix,
        y: Int[np.ndarray, " rows"],
        members: Sequence[Member],
        temperature: float,
    ) -> None:
        """`z` is standardised, and `y` holds every class from zero up."""
        self.network, self.y, self.members, self.temperature = network, y, members, temperature
        self.classes = int(y.max()) + 1
        self.tree = list(class_tree(np.arange(self.classes)))
        self.normalisers = {power: Normaliser.fit(z, power) for power in {m.power for m in members}}
        self.views = self._views(z)
        self.cached: list[Team] = []

    def fill_cache(self, loops: int) -> None:
        counts, model = np.bincount(self.y), self.network.model
        rows = sum(sizes.padded_rows(int(counts[np.concatenate(n)].sum())) for n in self.tree)
        keys_values = 2 * loops * model.config.icl_blocks * rows * model.config.icl_width
        sizes.check_cache_fits(
            len(self.members) * (keys_values + self._summary_size()), model.compute.dtype
        )
        self.cached = list(self._teams())
        for team in self.cached:
            for choice in team.choices:
                choice.fill_cache(loops)

    def probabilities(
        self, z: Matrix, loops: Sequence[int], progress: bool = False
    ) -> Float[np.ndarray, "loops rows C"]:
        """The softmax of the members' mean logits, after each of these increasing loop counts."""
        total = np.zeros((len(loops), len(z), self.classes))
        for team, span, queries in self._encoded(z, progress):
            logits = self._logits(team, queries, loops)
            for member, shifted in zip(team.encoder.members, logits.swapaxes(0, 1), strict=True):
                total[:, span] += np.roll(shifted, member.shift, axis=-1)
        if not np.isfinite(total).all():
            raise TabLoopError("the model's output is not finite: use fewer loops, or float32")
        return special.softmax(total / len(self.members), axis=-1)

    def embeddings(
        self, z: Matrix, loops: int, progress: bool = False
    ) -> Float[np.ndarray, "rows D"]:
        """The members' mean state after `loops` loops. Zero loops give the row encoder's output."""
        total = np.zeros((len(z), self.network.model.config.icl_width), np.float32)
        for team, span, queries in self._encoded(z, progress):
            for states in team.choices[0].states(queries, loops):
                queries = np.concatenate(states, axis=1)[:, : queries.shape[1]]
            total[span] += queries.sum(axis=0)
        return total / len(self.members)

    def settled_loops(self, most: int, rng: np.random.RandomState) -> int:
        """The first loop count that hardly changes the predictions for held-out training rows."""
        shuffled = rng.permutation(len(self.y))
        spare = np.delete(shuffled, np.unique(self.y[shuffled], return_index=True)[1])
        probes = spare[: min(_PROBE_ROWS, len(self.y) // 5)]  # Every class stays in the context.
        if not len(probes):
            return min(most, self.network.model.config.loops)
        views, context = self.views.items(), np.delete(np.arange(len(self.y)), probes)
        team = self._team(self.members[:2], {k: v[context] for k, v in views}, self.y[context])
        queries, root = team.encoder.read_queries({k: v[probes] for k, v in views}), team.choices[0]
        before = None
        for loop, states in enumerate(root.states(queries, most), start=1):
            logits = root.logits(states)[:, : len(probes), : len(self.tree[0])]
            now = special.softmax(logits.astype(np.float64) / self.temperature, axis=-1)
            if before is not None and special.rel_entr(now, before).sum(-1).mean() < SETTLED:
                return loop
            before = now
        return most

    def _summary_size(self) -> int:
        """The elements in one member's keys and values for all columns."""
        config, columns = (
            self.network.model.config,
            sizes.padded_columns(len(self.members[0].order)),
        )
        per_column = 2 * config.column_blocks * config.inducing_vectors * config.cell_width
        return len(label_digits(self.y[:1], self.classes)) * columns * per_column

    def _views(self, z: Matrix) -> Views:
        return {power: normalise(z) for power, normalise in self.normalisers.items()}

    def _team(self, members: Sequence[Member], views: Views, y: np.ndarray) -> Team:
        labels = (y - np.array([member.shift for member in members])[:, None]) % self.classes
        encoder = RowEncoder(self.network, members, self.classes)
        rows, choices = encoder.read_context(views, labels), []
        for node in self.tree:
            group_of = np.full(self.classes, NO_LABEL)
            for i, group in enumerate(node):
                group_of[group] = i
            choices.append(Choice(self.network, rows, group_of[labels]))
        return Team(encoder, choices)

    def _teams(self) -> Iterator[Team]:
        budget = self.network.budget
        state = sizes.padded_rows(len(self.y)) * self.network.model.config.icl_width
        most = min(budget.chunk // state, budget.held // self._summary_size())
        size = largest_divisor(len(self.members), most)
        for start in range(0, len(self.members), size):
            yield self._team(self.members[start : start + size], self.views, self.y)

    def _encoded(self, z: Matrix, progress: bool) -> Iterator[tuple[Team, slice, Rows]]:
        """Each team with each part of the queries, encoded."""
        if not len(z):
            return
        views, width = self._views(z), self.network.model.config.icl_width
        bar = tqdm(
            total=len(z) * len(self.members),
            desc="predicting",
            unit="row",
            disable=not progress,
            leave=False,
            delay=2,
        )
        with bar:
            for team in self.cached or self._teams():
                batch = len(team.encoder.members)
                size = self.network.budget.held // (2 * batch * width)
                for start in range(0, len(z), size):
                    span = slice(start, start + size)
                    queries = team.encoder.read_queries({k: v[span] for k, v in views.items()})
                    yield team, span, queries
                    bar.update(batch * queries.shape[1])

    def _logits(
        self, team: Team, queries: Rows, loops: Sequence[int]
    ) -> Float[np.ndarray, "loops B rows C"]:
        """Log probabilities of the shifted classes: for each, a sum along its path in the tree."""
        batch, n, _ = queries.shape
        result = np.zeros((len(loops), batch, n, self.classes), np.float32)
        for node, choice in zip(self.tree, team.choices, strict=True):
            for loop, states in enumerate(choice.states(queries, loops[-1]), start=1):
                if loop in loops:
                    logits = choice.logits(states)[:, :n, : len(node)] / self.temperature
                    spread = np.repeat(special.log_softmax(logits, -1), list(map(len, node)), -1)
                    result[loops.index(loop)][..., np.concatenate(node)] += spread
        # Like TabICLv2, a floor keeps one member's tree from ruling a class out.
        return result if self.classes <= MAX_CLASSES else np.logaddexp(result, np.log(1e-6))

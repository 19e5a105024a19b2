"""An ensemble fitted to one numeric table: class probabilities and embeddings, loop by loop."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import special
from tqdm import tqdm

from tabloop_jax.config import MAX_CLASSES
from tabloop_jax.errors import TabLoopError
from tabloop_jax.inference import sizes
from tabloop_jax.inference.context import Choice, RowEncoder, Rows
from tabloop_jax.inference.members import Member, class_tree, label_digits
from tabloop_jax.inference.runner import Runner, in_threads
from tabloop_jax.inference.views import Views, count_rows, take_rows
from tabloop_jax.model.encoders import NO_LABEL
from tabloop_jax.runtime import usable_cores
from tabloop_jax.tables import largest_divisor, spans

# `n_loops="auto"` stops once a loop moves the predictions by less than this KL divergence.
SETTLED = 1e-3
FLOOR = 1e-6  # With over ten classes, this keeps one choice from ruling a class out.
_PROBE_ROWS = 256


class Team(NamedTuple):
    """Members that run as one batch, with the context encoded. The root's choice is first."""

    encoder: RowEncoder
    choices: list[Choice]


class Ensemble:
    def __init__(
        self,
        runner: Runner,
        views: Views,
        y: Int[np.ndarray, " rows"],
        members: Sequence[Member],
        temperature: float,
    ) -> None:
        """`y` holds every class from zero up."""
        self.runner, self.y, self.members, self.temperature = runner, y, members, temperature
        self.classes = int(y.max()) + 1
        self.tree = list(class_tree(np.arange(self.classes)))
        self.views = views
        self.cached: list[Team] = []

    def cache_size(self, loops: int) -> int:
        """The elements that `fill_cache` would keep."""
        counts, config, budget = np.bincount(self.y), self.runner.model.config, self.runner.budget
        rows = sum(budget.padded_rows(int(counts[np.concatenate(n)].sum())) for n in self.tree)
        keys_values = 2 * loops * config.icl_blocks * rows * config.icl_width
        return len(self.members) * (keys_values + self._summary_size())

    def fill_cache(self, loops: int) -> None:
        sizes.check_cache_fits(self.cache_size(loops), self.runner.model.compute.dtype)

        def cached_team(members: Sequence[Member]) -> Team:
            team = self._team(members, self.views, self.y)
            for choice in team.choices:
                choice.fill_cache(loops)
            return team

        # Large teams read the weights once for many members, which is most of a short query's time.
        self.cached = list(in_threads(cached_team, self._line_ups(8), self.threads))

    def probabilities(
        self, views: Views, loops: Sequence[int], progress: bool = False
    ) -> Float[np.ndarray, "loops rows C"]:
        """The softmax of the members' mean logits, after each of these increasing loop counts."""
        total = np.zeros((count_rows(views), len(loops), self.classes))
        self._sum_over_members(functools.partial(self._logits, loops), views, total, progress)
        if not np.isfinite(total).all():
            raise TabLoopError("the model's output is not finite: use fewer loops, or float32")
        return special.softmax(total.swapaxes(0, 1) / len(self.members), axis=-1)

    def embeddings(
        self, views: Views, loops: int, progress: bool = False
    ) -> Float[np.ndarray, "rows D"]:
        """The members' mean state after `loops` loops. Zero loops give the row encoder's output."""

        def state(team: Team, queries: Rows, n: int) -> Float[np.ndarray, "rows D"]:
            (last,) = deque(team.choices[0].states(queries, n, loops), 1) or [[queries]]
            return np.concatenate(last, axis=1)[:, :n].sum(axis=0)

        total = np.zeros((count_rows(views), self.runner.model.config.icl_width), np.float32)
        self._sum_over_members(state, views, total, progress)
        return total / len(self.members)

    def first_inputs(self, views: Views) -> Float[np.ndarray, "rows D"]:
        """The first member's X0: the context's rows, and then these queries'."""
        encoder, (root, *_) = self._team(self.members[:1], self.views, self.y)
        context = np.concatenate(root.x0, axis=1)[0, : len(self.y)]
        return np.concatenate([context, encoder.read_queries(views)[0, : count_rows(views)]])

    def settled_loops(self, most: int, rng: np.random.RandomState) -> int:
        """The first loop count that hardly changes the predictions for held-out training rows."""
        shuffled = rng.permutation(len(self.y))
        spare = np.delete(shuffled, np.unique(self.y[shuffled], return_index=True)[1])
        probes = spare[: min(_PROBE_ROWS, len(self.y) // 5)]  # Every class stays in the context.
        if not len(probes):
            return min(most, self.runner.model.config.loops)
        context = np.delete(np.arange(len(self.y)), probes)
        team = self._team(self.members[:2], take_rows(self.views, context), self.y[context])
        queries, root = team.encoder.read_queries(take_rows(self.views, probes)), team.choices[0]
        before = None
        for loop, states in enumerate(root.states(queries, len(probes), most), start=1):
            logits = root.logits(states)[:, : len(probes), : len(self.tree[0])]
            now = special.softmax(logits.astype(np.float64) / self.temperature, axis=-1)
            if before is not None and special.rel_entr(now, before).sum(-1).mean() < SETTLED:
                return loop
            before = now
        return most

    def _summary_size(self) -> int:
        """The elements in one member's keys and values for all columns."""
        config = self.runner.model.config
        columns = self.runner.budget.padded_columns(len(self.members[0].order))
        per_column = 2 * config.column_blocks * config.inducing_vectors * config.cell_width
        return len(label_digits(self.y[:1], self.classes)) * columns * per_column

    def _state_size(self) -> int:
        return self.runner.budget.padded_rows(len(self.y)) * self.runner.model.config.icl_width

    @property
    def threads(self) -> int:
        """Teams that run at once. Cores do more for a team each than for one team together."""
        if not self.runner.budget.on_host:
            return 1
        team_bytes = 4 * (2 * self.runner.budget.held + 12 * self._state_size())
        return max(1, min(usable_cores(), len(self.members), sizes.free_memory() // team_bytes))

    def _line_ups(self, chunks: int = 2) -> list[Sequence[Member]]:
        """Equal teams, enough of them for the cores, whose states fit this many chunks."""
        budget, count = self.runner.budget, len(self.members)
        most = min(chunks * budget.chunk // self._state_size(), budget.held // self._summary_size())
        size = largest_divisor(count, min(most, count // (usable_cores() if budget.on_host else 1)))
        return [self.members[span] for span in spans(count, size)]

    def _team(self, members: Sequence[Member], views: Views, y: np.ndarray) -> Team:
        labels = np.stack([member.labels[y] for member in members])
        encoder = RowEncoder(self.runner, members, self.classes)
        rows, choices = encoder.read_context(views, labels), []
        for node in self.tree:
            group_of = np.full(self.classes, NO_LABEL)
            for i, group in enumerate(node):
                group_of[group] = i
            choices.append(Choice(self.runner, rows, group_of[labels]))
        return Team(encoder, choices)

    def _sum_over_members(
        self,
        answer: Callable[[Team, Rows, int], np.ndarray],
        views: Views,
        total: np.ndarray,
        progress: bool,
    ) -> None:
        """Adds each team's answer for each row to `total`, always in the same order."""
        if not len(total):
            return
        work = len(total) * len(self.members)
        bar = tqdm(desc="predicting", total=work, leave=False, disable=not progress, delay=2)

        def answers(team: Team | Sequence[Member]) -> list[tuple[slice, np.ndarray]]:
            team = team if isinstance(team, Team) else self._team(team, self.views, self.y)
            batch, parts = len(team.encoder.members), []
            size = self.runner.budget.held // (4 * batch * self.runner.model.config.icl_width)
            for span in spans(len(total), size):
                queries, n = team.encoder.read_queries(take_rows(views, span)), len(total[span])
                parts.append((span, answer(team, queries, n)))
                bar.update(batch * n)
            return parts

        with bar:
            for parts in in_threads(answers, self.cached or self._line_ups(), self.threads):
                for span, part in parts:
                    total[span] += part

    def _logits(
        self, loops: Sequence[int], team: Team, queries: Rows, n: int
    ) -> Float[np.ndarray, "rows loops C"]:
        """The sum of the members' log probabilities, each a sum along a path in the tree."""
        result = np.zeros((len(queries), n, len(loops), self.classes), np.float32)
        for node, choice in zip(self.tree, team.choices, strict=True):
            for loop, states in enumerate(choice.states(queries, n, loops[-1]), start=1):
                if loop in loops:
                    logits = choice.logits(states)[:, :n, : len(node)] / self.temperature
                    spread = np.repeat(special.log_softmax(logits, -1), list(map(len, node)), -1)
                    result[:, :, loops.index(loop)][..., np.concatenate(node)] += spread
        result = result if self.classes <= MAX_CLASSES else np.logaddexp(result, np.log(FLOOR))
        pairs = zip(result, team.encoder.members, strict=True)
        return np.array([shown[..., m.labels] for shown, m in pairs], float).sum(axis=0)

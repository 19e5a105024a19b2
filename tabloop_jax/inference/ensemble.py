"""An ensemble fitted to one numeric table. Each task's subclass reads the members' outputs."""

import abc
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Real
from tqdm import tqdm

from tabloop_jax.errors import TabLoopError
from tabloop_jax.inference import sizes
from tabloop_jax.inference.context import Choice, RowEncoder, Rows
from tabloop_jax.inference.members import Member
from tabloop_jax.inference.runner import Runner, in_threads
from tabloop_jax.inference.views import Views, count_rows, take_rows
from tabloop_jax.runtime import usable_cores
from tabloop_jax.tables import has_label, largest_divisor, spans

# `n_loops="auto"` stops once a loop moves the predictions by less than this KL divergence.
SETTLED = 1e-3
_PROBE_ROWS = 256


class Team(NamedTuple):
    """Members that run as one batch, with the context encoded. The root's choice is first."""

    encoder: RowEncoder
    choices: list[Choice]


class Ensemble(abc.ABC):
    def __init__(
        self,
        runner: Runner,
        views: Views,
        y: Real[np.ndarray, " rows"],
        members: Sequence[Member],
        temperature: float,
    ) -> None:
        self.runner, self.y, self.members, self.temperature = runner, y, members, temperature
        self.views = views
        self.cached: list[Team] = []

    def cache_size(self, loops: int) -> int:
        """The elements that `fill_cache` would keep."""
        run = self.runner
        rows = sum(run.budget.padded_rows(int(has_label(y).sum())) for y in self._choices(self.y))
        keys_values = 2 * run.context_steps(loops) * rows * run.model.config.icl_width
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

    def embeddings(
        self, views: Views, loops: int, progress: bool = False
    ) -> Float[np.ndarray, "rows D"]:
        """The members' mean state after `loops` loops. Zero loops give the row encoder's output."""

        def state(team: Team, queries: Rows, n: int) -> Float[np.ndarray, "rows D"]:
            (last,) = deque(team.choices[0].states(queries, n, loops), 1) or [[queries]]
            return np.concatenate(last, axis=1)[:, :n].sum(axis=0)

        shape = (self.runner.model.config.icl_width,)
        return self._mean_over_members(state, views, shape, progress, np.float32)

    def first_inputs(self, views: Views) -> Float[np.ndarray, "rows D"]:
        """The first member's X0: the context's rows, and then these queries'."""
        encoder, (root, *_) = self._team(self.members[:1], self.views, self.y)
        context = np.concatenate(root.x0, axis=1)[0, : len(self.y)]
        return np.concatenate([context, encoder.read_queries(views)[0, : count_rows(views)]])

    def settled_loops(self, most: int, rng: np.random.RandomState) -> int:
        """The first loop count that hardly changes the predictions for held-out training rows."""
        shuffled = rng.permutation(len(self.y))
        spare = np.delete(shuffled, self._needed_rows(shuffled))
        probes = spare[: min(_PROBE_ROWS, len(self.y) // 5)]
        if not len(probes):
            return min(most, self.runner.model.config.loops)
        context = np.delete(np.arange(len(self.y)), probes)
        team = self._team(self.members[:2], take_rows(self.views, context), self.y[context])
        queries, root = team.encoder.read_queries(take_rows(self.views, probes)), team.choices[0]
        before = None
        for loop, states in enumerate(root.states(queries, len(probes), most), start=1):
            now = root.outputs(states)[:, : len(probes)]
            if before is not None and self._change(before, now) < SETTLED:
                return loop
            before = now
        return most

    @abc.abstractmethod
    def _change(self, before: np.ndarray, now: np.ndarray) -> float:
        """The mean KL divergence between the predictions of two sets of outputs."""

    def _needed_rows(self, shuffled: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " n"]:
        """The places in `shuffled` of the rows that must stay in the context."""
        return np.zeros(0, int)

    def _digits(self, labels: Real[np.ndarray, "*n"]) -> Real[np.ndarray, "digits *n"]:
        """The labels that the column encoder sees, one set at a time."""
        return labels[None]

    def _choices(self, labels: Real[np.ndarray, "*n"]) -> list[Real[np.ndarray, "*n"]]:
        """The labels of each run of the in-context stage."""
        return [labels]

    def _summary_size(self) -> int:
        """The elements in one member's keys and values for all columns."""
        config = self.runner.model.config
        columns = self.runner.budget.padded_columns(len(self.members[0].order))
        per_column = 2 * config.column_blocks * config.inducing_vectors * config.cell_width
        return len(self._digits(self.y[:1])) * columns * per_column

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
        labels = np.stack([member.shown(y) for member in members])
        encoder = RowEncoder(self.runner, members)
        rows = encoder.read_context(views, self._digits(labels))
        return Team(encoder, [Choice(self.runner, rows, y) for y in self._choices(labels)])

    def _mean_over_members(
        self,
        answer: Callable[[Team, Rows, int], np.ndarray],
        views: Views,
        shape: tuple[int, ...],
        progress: bool,
        dtype: type = np.float64,
    ) -> Float[np.ndarray, "rows *shape"]:
        """`answer` gives a team's sum for each row. Teams are always added in the same order."""
        total: np.ndarray = np.zeros((count_rows(views), *shape), dtype)
        if not len(total):
            return total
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
        if not np.isfinite(total).all():
            raise TabLoopError("the model's output is not finite: use fewer loops, or float32")
        return total / len(self.members)

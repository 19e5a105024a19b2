"""Cuts one table into context and query rows, again and again, to fit weights to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Real

from tabloop_jax import compiling
from tabloop_jax.config import MAX_CLASSES, REGRESSION, ComputeConfig, FitConfig, ModelConfig
from tabloop_jax.errors import TabLoopError
from tabloop_jax.inference.members import Member, class_groups
from tabloop_jax.inference.views import Views
from tabloop_jax.model import Params, TabLoop
from tabloop_jax.runtime import usable_cores
from tabloop_jax.tables import HostTable, Rows, Tables, largest_divisor, spans, stack, task_of
from tabloop_jax.train.fitting import Fitted, fit_weights
from tabloop_jax.train.losses import SUPERVISED

_MOST_CELLS = 2**19  # A very wide table gets fewer rows in a step.
_KEPT_ELEMENTS = 2**23  # Beyond this many in one activation, a CPU's backprop recomputes.
_VALIDATED_PARTS = 8


class Episode(NamedTuple):
    tables: Tables
    outputs: Int[np.ndarray, " B"]  # How many logits count: the table's classes.


class Part(NamedTuple):
    """One member's view of all rows, or of a group of its classes if there are more than ten."""

    member: Member
    labels: Real[np.ndarray, " rows"]
    is_used: np.ndarray
    classes: int


@dataclass(frozen=True)
class EpisodeLoss:
    """The task's loss on the query rows, as `fit_weights` takes it."""

    model: TabLoop
    temperature: float = 1.0

    def __call__(self, params: Params, episode: Episode) -> Float[Array, ""]:
        return self.with_outputs(params, episode)[0]

    def with_outputs(self, params: Params, episode: Episode) -> tuple[Array, Array]:
        start, (x, y, n_rows, n_context, n_columns) = self.model.min_context, episode.tables
        queries = Tables(x[:, start:], y[:, start:], n_rows - start, n_context - start, n_columns)
        outputs = self.outputs(params, episode)
        return SUPERVISED[self.model.config.task](outputs, queries).mean(), outputs

    def outputs(self, params: Params, episode: Episode) -> Float[Array, "B rows C"]:
        """The logits or the quantiles of the rows from `model.min_context` on."""
        model, tables = self.model, episode.tables
        state = model.in_context(params, model.encode(params, tables), tables.n_context)
        outputs = model.decode(params, state[:, model.min_context :])
        if model.config.task == REGRESSION:
            return outputs
        is_class = jnp.arange(MAX_CLASSES) < episode.outputs[:, None, None]
        return jnp.where(is_class, outputs / self.temperature, -1e9)


_evaluate = compiling.jit(EpisodeLoss.with_outputs, static_argnums=0)


class Episodes:
    """The rows `train` of a table. `columns` pads it, so that tables can share a compilation."""

    def __init__(
        self,
        views: Views,
        y: Real[np.ndarray, " rows"],
        members: Sequence[Member],
        train: Rows,
        config: FitConfig,
        columns: int = 0,
    ) -> None:
        self.views, self.train, self.config = views, train, config
        self.columns = max(columns, len(members[0].order))
        # The first few validate. Neighbours have like views, so every third member comes first.
        in_turn = [member for start in range(3) for member in members[start::3]]
        self.parts = [part for member in in_turn for part in _parts(member, y)]
        self.most_rows = most = max(64, _MOST_CELLS // self.columns)
        sizes = [min(most, int(part.is_used[train].sum())) for part in self.parts]
        self.queries = min(config.query_rows, max(1, max(sizes) // 5))
        self.context = min(config.context_rows, max(sizes) - self.queries)
        self.least_context = min(self._context_size(size) for size in sizes)

    def loss(self, config: ModelConfig, dtype: str, temperature: float = 1.0) -> EpisodeLoss:
        kept = _KEPT_ELEMENTS * (1 if jax.default_backend() == "cpu" else 16)
        states = self.config.members * (self.context + self.queries) * config.icl_width
        compute = ComputeConfig(
            dtype,
            remat_cells=kept // config.cell_width,
            remat_loops=states * config.icl_blocks * config.loops > 6 * kept,
        )
        return EpisodeLoss(TabLoop(config, compute, self.context, self.least_context), temperature)

    def draw(self, rng: np.random.Generator) -> Episode:
        """A few members' tables. Each splits one shuffle of the rows, so no query is in context."""
        parts = [self.parts[i] for i in rng.choice(len(self.parts), self.config.members)]
        splits = []
        for part in parts:
            rows = rng.permutation(self.train[part.is_used[self.train]])
            context = self._context_size(len(rows))
            splits.append((rows[:context], rows[context : context + self.queries]))
        return self._episode(parts, splits, self.queries)

    def evaluate(
        self, loss: EpisodeLoss, params: Params, held_out: Rows, chunk: int | None = None
    ) -> tuple[float, list[Float[np.ndarray, "rows C"]]]:
        """The mean loss of a few members on other rows, and their outputs. The context is fixed."""
        count = self.config.members if self.parts[0].is_used.all() else _VALIDATED_PARTS
        chunk, total, outputs = min(chunk or len(held_out), self.most_rows), 0.0, []
        for part in self.parts[:count]:
            context, queries = (rows[part.is_used[rows]] for rows in (self.train, held_out))
            context, made = context[: self.context], [np.zeros((0, loss.model.config.outputs))]
            for rows in (queries[span] for span in spans(len(queries), chunk)):
                mean, out = _evaluate(loss, params, self._episode([part], [(context, rows)], chunk))
                total += float(mean) * len(rows)
                made.append(np.asarray(out)[0, len(context) - self.least_context :][: len(rows)])
            outputs.append(np.concatenate(made))
        return total / max(1, sum(map(len, outputs))), outputs

    def fit(
        self, loss: EpisodeLoss, params: Params, held_out: Rows, seed: int, progress: bool = False
    ) -> Fitted:
        def validate(params: Params) -> float:
            return self.evaluate(loss, params, held_out)[0]

        members = self.config.members
        count = largest_divisor(members, usable_cores()) if jax.default_backend() == "cpu" else 1

        def draw_parts(rng: np.random.Generator) -> list[Episode]:
            episode = self.draw(rng)
            return [jax.tree.map(itemgetter(s), episode) for s in spans(members, members // count)]

        return fit_weights(loss, params, draw_parts, validate, self.config, seed, progress)

    def _context_size(self, rows: int) -> int:
        return min(self.context, rows - min(self.queries, max(1, rows // 5)) * (rows > 1))

    def _episode(
        self, parts: Sequence[Part], splits: Sequence[tuple[Rows, Rows]], queries: int
    ) -> Episode:
        tables = []
        for (member, labels, *_), split in zip(parts, splits, strict=True):
            rows = np.concatenate(split)
            x = self.views[member.view][np.ix_(member.order, rows)].T
            tables.append(HostTable(x, labels[rows], len(split[0])))
        classes = np.array([part.classes for part in parts], np.int32)
        return Episode(stack(tables, self.context + queries, self.columns), classes)


def hold_out(y: np.ndarray, count: int, rng: np.random.RandomState) -> tuple[Rows, Rows]:
    """Shuffled training rows, and `count` others that are spread evenly over the sorted labels.

    The first row of each class always trains.
    """
    shuffled = rng.permutation(len(y))
    spare = shuffled[np.argsort(y[shuffled], kind="stable")]
    if task_of(y) != REGRESSION:
        spare = np.delete(spare, np.unique(y[spare], return_index=True)[1])
    if not (count := min(count, len(spare))):
        raise TabLoopError("fine-tuning needs a class with more than one row")
    held_out = spare[((np.arange(count) + 0.5) * len(spare) / count).astype(int)]
    return shuffled[~np.isin(shuffled, held_out)], held_out


def _parts(member: Member, y: Real[np.ndarray, " rows"]) -> list[Part]:
    if task_of(y) == REGRESSION:
        return [Part(member, member.shown(y), np.ones(len(y), bool), 0)]
    groups, parts = class_groups(member.labels), []
    for group in range(groups.max() + 1):
        labels = member.labels - member.labels[groups == group].min()
        parts.append(Part(member, labels[y], groups[y] == group, int(np.sum(groups == group))))
    return parts

"""Runs a few ensemble members on one training table, in chunks that fit memory.

Queries never affect the context, so the context is encoded first, and queries then read what it
left: summaries of its columns, and keys and values for each application of a block.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, Real

from tabloop_jax.inference import programs
from tabloop_jax.inference.members import Member
from tabloop_jax.inference.runner import Runner
from tabloop_jax.inference.views import Views, count_rows
from tabloop_jax.model import feedback
from tabloop_jax.model.attention import Peers
from tabloop_jax.model.block import KeysValues
from tabloop_jax.model.encoders import group_columns
from tabloop_jax.model.loop import State
from tabloop_jax.tables import has_label, largest_divisor, no_label, spans

Rows = Float[np.ndarray | Array, "B rows D"]


class _PicklesFromHost:
    """Device arrays are pickled as NumPy arrays, so that the file loads on any platform."""

    def __getstate__(self) -> dict[str, Any]:
        return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        def restore(x: Any) -> Any:
            return jax.device_put(x) if isinstance(x, KeysValues) else x

        vars(self).update(jax.tree.map(restore, state, is_leaf=lambda x: isinstance(x, KeysValues)))


class RowEncoder(_PicklesFromHost):
    """The column and row encoders of some members, once they have read the training table."""

    def __init__(self, runner: Runner, members: Sequence[Member]) -> None:
        self.runner, self.members = runner, members
        self.n_columns = len(members[0].order)
        self.columns = runner.budget.padded_columns(self.n_columns)
        self.summaries: programs.Summaries = []

    def read_context(self, views: Views, digits: Real[np.ndarray, "digits B rows"]) -> Rows:
        """Summarises the columns, a few at a time, and returns the context's row vectors."""
        run, (_, batch, n) = self.runner, digits.shape
        rows = run.budget.padded_rows(n)
        digits = _pad(digits, 2, rows, no_label(digits)).astype(run.label_dtype)
        per_column = batch * rows * run.model.config.cell_width
        together = largest_divisor(self.columns, run.budget.chunk // (len(digits) * per_column))
        keep = self.columns * per_column <= run.budget.held
        cells, summaries = [], []
        for span in spans(self.columns, together):
            groups = _pad(self._groups(views, slice(None), span), 3, rows)
            part, summary = run(programs.summarise_columns, groups, digits, _full(batch, n), keep)
            summaries.append(summary)
            cells += [run.hold(part)] if keep else []
        self.summaries = jax.tree.map(lambda *x: jax.device_put(run.join(x, 2)), *summaries)
        return self._encode(views, digits[..., :n], cells)

    def read_queries(self, views: Views) -> Rows:
        n = count_rows(views)
        shape = (len(self.summaries[0].keys), len(self.members), n)
        labels: np.ndarray = np.zeros(shape, self.runner.label_dtype)
        return self._encode(views, np.full_like(labels, no_label(labels)), [])

    def _encode(self, views: Views, digits: np.ndarray, kept_cells: list[Any]) -> Rows:
        """Row vectors. Cells that were too many to keep are made again from the summaries."""
        run, (count, batch, n) = self.runner, digits.shape
        per_row = count * batch * self.columns * run.model.config.cell_width
        size, vectors = run.budget.encoder_chunk(n, per_row), []
        for span in spans(n, size):
            if kept_cells:
                cells = _pad(run.join([part[:, :, span] for part in kept_cells], 1), 2, size)
            else:
                groups = _pad(self._groups(views, span, slice(None)), 3, size)
                labels = _pad(digits[..., span], 2, size, no_label(digits))
                cells = run(programs.read_summaries, groups, labels, self.summaries)
            vectors.append(run(programs.encode_rows, cells, _full(batch, self.n_columns)))
        return run.join(vectors, 1)  # Padding stays, so that no shape depends on the exact count.

    def _groups(self, views: Views, rows: slice, columns: slice) -> Float[np.ndarray, "B M 3 T"]:
        read = group_columns(np.arange(self.columns)[columns], self.n_columns)
        return np.stack([views[m.view][m.order[read], rows] for m in self.members])


class Choice(_PicklesFromHost):
    """The in-context stage for one choice among at most ten groups of classes, or for a target."""

    def __init__(self, runner: Runner, rows: Rows, groups: Real[np.ndarray, "B rows"]) -> None:
        """The context is the rows that have a label, which may differ between members."""
        self.runner, (batch, _, width) = runner, rows.shape
        self.n_context = has_label(groups).sum(axis=1, dtype=np.int32)
        chunks = runner.budget.context_chunks(int(self.n_context.max()), batch * width)
        groups = _pad(groups, 1, max(sum(chunks), groups.shape[1]), no_label(groups))
        groups = groups.astype(runner.label_dtype)
        first = np.argsort(~has_label(groups), axis=1, kind="stable")[:, : sum(chunks)]
        member, last = np.arange(batch)[:, None], rows.shape[1] - 1
        self.x0 = [
            runner(programs.add_labels, rows[member, np.minimum(i, last)], groups[member, i])
            for i in np.split(first, len(chunks), axis=1)
        ]
        self.cache: list[KeysValues] = []

    def fill_cache(self, loops: int) -> None:
        self.cache = list(itertools.islice(self._context(), self.runner.context_steps(loops)))

    def _context(self) -> Iterator[KeysValues]:
        """Each application's keys and values. The context moves on only if more are asked for."""
        states = self.x0
        for step in itertools.count():
            inputs = (states, self.x0, self.n_context, step > 0)
            cache = self.runner(programs.keys_values, *inputs, step=step)
            yield cache
            states = self._advance(step, states, self.x0, cache)

    def _advance(
        self, step: int, states: list[State], x0: list[State], cache: KeysValues
    ) -> list[State]:
        return [
            self.runner(programs.advance, state, start, self.n_context, step > 0, cache, step=step)
            for state, start in zip(states, x0, strict=True)
        ]

    def states(self, queries: Rows, n: int, loops: int) -> Iterator[list[State]]:
        """The first `n` queries' states, in chunks, after each loop. A loop runs on demand."""
        (batch, _, width), steps = queries.shape, self.runner.context_steps(loops)
        sizes = self.runner.budget.query_chunks(n, batch * width, self.x0[0].shape[1])
        states = x0 = [
            jax.device_put(_pad(queries[:, end - size : end], 1, size))
            for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)
        ]
        context = self.cache if len(self.cache) >= steps else self._context()
        if self.runner.model.config.feeds_back:
            caches = list(itertools.islice(context, steps))
            passes = zip(*(self._passes(chunk, caches) for chunk in x0), strict=True)
            yield from map(list, itertools.islice(passes, loops))
            return
        for step, cache in zip(range(steps), context, strict=False):
            states = self._advance(step, states, x0, cache)
            if (step + 1) % self.runner.blocks == 0:
                yield jax.block_until_ready(states)  # Otherwise every loop's keys would queue up.

    def _passes(self, x0: State, caches: list[KeysValues]) -> Iterator[State]:
        def blocks(tokens: State, peers: Peers | None = None) -> State:
            for step, cache in enumerate(caches):
                inputs = (tokens, tokens, self.n_context, False, cache, peers)
                tokens = self.runner(programs.advance, *inputs, step=step)
            return tokens

        compress = functools.partial(self.runner, programs.compress)
        return feedback.rounds(blocks, compress, x0, blocks(x0))

    def outputs(self, states: list[State]) -> Float[np.ndarray, "B padded C"]:
        return np.concatenate([self.runner(programs.decode, state) for state in states], axis=1)


def _pad(x: Any, axis: int, size: int, fill: float = 0) -> Any:
    """Pads with the library that holds the array, so that it stays where it is."""
    if x.shape[axis] == size:
        return x
    widths = [(0, size - n if i == axis else 0) for i, n in enumerate(x.shape)]
    return x.__array_namespace__().pad(x, widths, constant_values=fill)


def _full(batch: int, value: int) -> Int[np.ndarray, " B"]:
    return np.full(batch, value, np.int32)

"""Runs a few ensemble members on one training table, in chunks that fit memory.

Queries never affect the context, so the context is encoded first, and queries then read what it
left: summaries of its columns, and keys and values for each application of a block.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from tabloop_jax.inference import programs, sizes
from tabloop_jax.inference.members import Member, label_digits
from tabloop_jax.model import TabLoop
from tabloop_jax.model.block import KeysValues
from tabloop_jax.model.encoders import NO_LABEL, group_columns
from tabloop_jax.model.loop import State
from tabloop_jax.tables import largest_divisor
from tabloop_jax.weights import Weights

# A table without and with the power transform.
Views = dict[bool, Float[np.ndarray, "rows columns"]]
Rows = Float[np.ndarray, "B rows D"]


@dataclass(frozen=True)
class Network:
    model: TabLoop
    weights: Weights

    @property
    def budget(self) -> sizes.Budget:
        return sizes.Budget.for_platform()

    def __call__(self, program: Callable, *inputs: Any) -> Any:
        return program(self.model, self.weights.on_device, *inputs)


def _pad(x: np.ndarray, axis: int, size: int, fill: int = 0) -> np.ndarray:
    if x.shape[axis] == size:
        return x
    widths = [(0, size - n if i == axis else 0) for i, n in enumerate(x.shape)]
    return np.pad(x, widths, constant_values=fill)


def _spans(total: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, total, size)]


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

    def __init__(self, network: Network, members: Sequence[Member], classes: int) -> None:
        self.network, self.members, self.classes = network, members, classes
        self.n_columns = len(members[0].order)
        self.columns = sizes.padded_columns(self.n_columns)
        self.summaries: list[KeysValues] = []

    def read_context(self, views: Views, labels: Int[np.ndarray, "B rows"]) -> Rows:
        """Summarises the columns, a few at a time, and returns the context's row vectors."""
        batch, n = labels.shape
        rows, budget = sizes.padded_rows(n), self.network.budget
        digits = _pad(label_digits(labels, self.classes), 2, rows, NO_LABEL).astype(np.int32)
        per_column = batch * rows * self.network.model.config.cell_width
        together = largest_divisor(self.columns, budget.chunk // (len(digits) * per_column))
        keep_cells = self.columns * per_column <= budget.held
        cells, summaries = [], []
        for span in _spans(self.columns, together):
            groups = _pad(self._groups(views, slice(None), span), 2, rows)
            part, summary = self.network(programs.encode_columns, groups, digits, _full(batch, n))
            summaries.append(jax.device_get(summary))
            cells += [np.asarray(part)] * keep_cells
        self.summaries = jax.tree.map(lambda *x: jax.device_put(np.concatenate(x, 2)), *summaries)
        return self._encode(views, digits[..., :n], cells)

    def read_queries(self, views: Views) -> Rows:
        n = len(next(iter(views.values())))
        shape = (len(self.summaries[0].keys), len(self.members), n)
        return self._encode(views, np.full(shape, NO_LABEL, np.int32), [])

    def _encode(self, views: Views, digits: np.ndarray, kept_cells: list[np.ndarray]) -> Rows:
        """Row vectors. Cells that were too many to keep are made again from the summaries."""
        count, batch, n = digits.shape
        per_row = count * batch * self.columns * self.network.model.config.cell_width
        size, vectors = self.network.budget.row_chunk(n, per_row), []
        for span in _spans(n, size):
            if kept_cells:
                cells = _pad(np.concatenate([part[:, :, span] for part in kept_cells], 1), 2, size)
            else:
                groups = _pad(self._groups(views, span, slice(None)), 2, size)
                labels = _pad(digits[..., span], 2, size, NO_LABEL)
                cells, _ = self.network(programs.encode_columns, groups, labels, self.summaries)
            encoded = self.network(programs.encode_rows, cells, _full(batch, self.n_columns))
            vectors.append(np.asarray(encoded))
        return np.concatenate(vectors, axis=1)[:, :n]

    def _groups(self, views: Views, rows: slice, columns: slice) -> Float[np.ndarray, "B M T 3"]:
        read = group_columns(np.arange(self.columns)[columns], self.n_columns)
        return np.stack([views[m.power][rows][:, m.order[read]] for m in self.members]).swapaxes(
            1, 2
        )


class Choice(_PicklesFromHost):
    """The in-context stage for one choice among at most ten groups of classes."""

    def __init__(self, network: Network, rows: Rows, groups: Int[np.ndarray, "B rows"]) -> None:
        """The context is the rows whose group is not NO_LABEL, which may differ between members."""
        self.network = network
        self.n_context = (groups != NO_LABEL).sum(axis=1, dtype=np.int32)
        size = sizes.padded_rows(int(self.n_context.max()))
        first = np.argsort(groups == NO_LABEL, axis=1, kind="stable")[:, :size]
        rows, groups = (
            np.take_along_axis(rows, first[..., None], 1),
            np.take_along_axis(groups, first, 1),
        )
        labels = _pad(groups, 1, size, NO_LABEL).astype(np.int32)
        self.x0 = network(programs.add_labels, _pad(rows, 1, size), labels)
        self.cache: list[KeysValues] = []

    def fill_cache(self, loops: int) -> None:
        self.cache = list(itertools.islice(self._context_loops(), loops))

    def _context_loops(self) -> Iterator[KeysValues]:
        state = self.x0
        for loop in itertools.count():
            state, made = self.network(
                programs.loop_context, state, self.x0, self.n_context, loop > 0
            )
            yield made

    def states(self, queries: Rows, loops: int) -> Iterator[list[State]]:
        """The queries' states, in chunks, after each loop. A loop runs only on demand."""
        batch, n, width = queries.shape
        size = self.network.budget.row_chunk(n, batch * width)
        states = x0 = [jax.device_put(_pad(queries[:, span], 1, size)) for span in _spans(n, size)]
        context = self.cache if len(self.cache) >= loops else self._context_loops()
        for loop, cache in zip(range(loops), context, strict=False):
            advance = functools.partial(self.network, programs.loop_queries)
            states = [
                advance(state, start, self.n_context, loop > 0, cache)
                for state, start in zip(states, x0, strict=True)
            ]
            yield jax.block_until_ready(states)  # Otherwise every loop's keys would queue up.

    def logits(self, states: list[State]) -> Float[np.ndarray, "B padded 10"]:
        return np.concatenate([self.network(programs.decode, state) for state in states], axis=1)


def _full(batch: int, value: int) -> Int[np.ndarray, " B"]:
    return np.full(batch, value, np.int32)

"""What each instruction reads from a table's memory, computes, and writes back."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tabloop_jax.config import MAX_CLASSES, PriorConfig
from tabloop_jax.prior import activations, converters, functions, matrices
from tabloop_jax.prior.draws import Draws
from tabloop_jax.prior.graph import Columns, Graph, Layout
from tabloop_jax.prior.kernels import materialise
from tabloop_jax.prior.padded import Axis, Signal
from tabloop_jax.prior.program import NONE, Instruction, Memory, Op

Write = tuple[Array, Signal]  # A first channel, and what to store from there on.


class Structure(NamedTuple):
    columns: Columns
    graph: Graph
    layout: Layout


class Frame(NamedTuple):
    """All that one instruction of one table can see."""

    read: Callable[[Array, int], Signal]  # A run of channels: the first, and how many.
    gather: Callable[[Int[Array, " n"]], Float[Array, "n rows"]]
    structure: Structure
    attempt: Draws  # The attempt's source.
    draws: Draws  # This instruction's own.
    instruction: Instruction
    rows: Axis
    inputs: Axis
    outputs: Axis

    @property
    def x(self) -> Signal:
        """The instruction's input, with its padded channels zeroed."""
        parent = self.instruction.parent
        gain = jnp.where(parent == NONE, 1, self.structure.layout.gain[parent])
        return self.inputs.keep_first(gain * self.read(self.instruction.source, self.inputs.padded))

    def store(self, value: Signal) -> list[Write]:
        """Writes to a scratch register, where the padding can do no harm."""
        return [(self.instruction.target, value)]

    def update(self, value: Signal) -> list[Write]:
        """Writes the live channels, and preserves their neighbours."""
        old = self.read(self.instruction.target, self.outputs.padded)
        return self.store(jnp.where(self.outputs.live[:, None], value, old))


class Operation(NamedTuple):
    """An instruction's code at one padded size."""

    op: Op
    inputs: int
    outputs: int
    run: Callable[[Frame], list[Write]]


def _points(f: Frame) -> list[Write]:
    # Both factors of a product load the same points, so the call seeds them.
    draws = f.attempt["points"].fold(f.instruction.argument)
    return f.store(matrices.base_points(draws, f.rows, f.outputs))


def _concatenate(f: Frame) -> list[Write]:
    _, graph, layout = f.structure
    widths = jnp.where(graph.edges[f.instruction.argument], layout.width, 0)
    ends, position = jnp.cumsum(widths), jnp.arange(f.outputs.padded)
    parent = jnp.sum(ends[:-1] <= position[:, None], axis=1)
    channel = layout.start[parent] + position - (ends - widths)[parent]
    return f.store(materialise(f.gather(channel) * layout.gain[parent, None]))


def _merge(f: Frame) -> list[Write]:
    old = f.read(f.instruction.target, f.outputs.padded)
    return f.update(converters.merge(f.instruction.argument, old, f.x))


def _normalise(f: Frame) -> list[Write]:
    columns, _, layout = f.structure
    channel = f.instruction.target + jnp.arange(f.outputs.padded)
    warped = jnp.any(columns.warped & (layout.slice_start == channel[:, None]), axis=1)
    h = converters.normalise(f.draws, f.x, f.rows, f.inputs)
    return f.update(converters.warp(f.draws, h, f.rows, warped))


def _categorise(memory: Memory, f: Frame) -> list[Write]:
    column = f.instruction.argument
    cardinality, _, _, by_softmax, leaves = (field[column] for field in f.structure.columns)
    embedding = f.read(jnp.asarray(memory.embedding), MAX_CLASSES)[:, :MAX_CLASSES]
    categories = Axis(cardinality, MAX_CLASSES)
    index, value = converters.categorise(
        f.draws, f.x, f.rows, f.inputs, categories, by_softmax, leaves, embedding
    )
    return [*f.update(value), (memory.columns + column, index[None].astype(value.dtype))]


def _resizing(function: Callable[..., Signal], **options: int) -> Callable[[Frame], list[Write]]:
    return lambda f: f.store(function(f.draws, f.x, f.rows, f.inputs, f.outputs, **options))


def _preserving(function: Callable[..., Signal], **options: int) -> Callable[[Frame], list[Write]]:
    return lambda f: f.store(function(f.draws, f.x, f.rows, f.inputs, **options))


def operations(config: PriorConfig, tile: int) -> list[Operation]:
    """Every operation at every padded size that it needs, the smaller sizes first."""
    pairs = config.channel_buckets
    any_input = [(w, w) for w in sorted({inputs for inputs, _ in pairs})]
    any_node = [(w, w) for w in sorted({outputs for _, outputs in pairs})]
    one_slice = [(MAX_CLASSES, MAX_CLASSES)]
    table: dict[Op, tuple[Callable[[Frame], list[Write]], Sequence]] = {
        Op.POINTS: (_points, any_node),
        Op.CONCATENATE: (_concatenate, any_input),
        Op.QUADRATIC: (_resizing(functions.quadratic), pairs),
        Op.FOURIER: (_resizing(functions.fourier), pairs),
        Op.TREES: (_resizing(functions.trees, tile=tile), pairs),
        Op.QUANTISE: (_preserving(functions.quantise, tile=tile), any_input),
        Op.MEMBERSHIPS: (_resizing(functions.memberships, tile=tile), pairs),
        Op.LINEAR: (_resizing(functions.linear), pairs),
        Op.ACTIVATE: (_preserving(activations.activate), any_input),
        Op.MERGE: (_merge, any_node),
        Op.NORMALISE: (_normalise, any_node),
        Op.CATEGORISE: (functools.partial(_categorise, Memory.of(config)), one_slice),
    }
    return [Operation(op, a, b, run) for op, (run, sizes) in table.items() for a, b in sizes]

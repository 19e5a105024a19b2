"""Flattens a graph into a list of instructions over one array of channels.

A random graph cannot be traced as nested calls: every call site would compile all eight families,
and a batch would run them all. As a flat program, each operation compiles once for each padded
width, and `machine.py` can run the same operation for many tables together.
"""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from tabloop_jax.config import MAX_CLASSES, PriorConfig
from tabloop_jax.prior.converters import Leaves, Merge
from tabloop_jax.prior.draws import Draws
from tabloop_jax.prior.graph import Columns, Graph, Layout

NONE = -1
Field = Any  # An integer, traced or not, or an array of them.


class Op(enum.IntEnum):
    """The instruction set. `operations.py` has the meaning of each."""

    SKIP = 0
    POINTS = enum.auto()
    CONCATENATE = enum.auto()
    QUADRATIC = enum.auto()
    FOURIER = enum.auto()
    TREES = enum.auto()
    QUANTISE = enum.auto()
    MEMBERSHIPS = enum.auto()
    LINEAR = enum.auto()
    ACTIVATE = enum.auto()
    MERGE = enum.auto()
    NORMALISE = enum.auto()
    CATEGORISE = enum.auto()


class Family(enum.IntEnum):
    """The families of random function. The first five are the cheap ones."""

    LINEAR = 0
    QUADRATIC = 1
    FOURIER = 2
    TREES = 3
    QUANTISER = 4
    MLP = 5
    SOFT_CLUSTERS = 6
    PRODUCT = 7


CHEAP_FAMILIES = 5


@dataclass(frozen=True)
class Memory:
    """The first channel of each region of a table's memory. The nodes start at zero."""

    columns: int  # The emitted categorical columns.
    embedding: int  # The vectors of a softmax converter.
    factor: int  # The first factor of a product.
    work: int  # The function being evaluated.
    end: int

    @classmethod
    def of(cls, config: PriorConfig) -> "Memory":
        inputs, outputs = config.channel_buckets[-1]
        columns = min(1024, 8 * outputs) + max(0, 4 * (config.max_columns - 100))
        embedding = columns + config.max_columns + 1
        factor = embedding + MAX_CLASSES
        return cls(columns, embedding, factor, factor + inputs, factor + 2 * inputs)


class Instruction(NamedTuple):
    """`op` maps `inputs` channels at `source` to `outputs` channels at `target`."""

    op: Field
    source: Field
    inputs: Field
    target: Field
    outputs: Field
    rows: Field
    argument: Field = 0  # A node, a column, a kind of merge, or the seed of base points.
    parent: Field = NONE  # The node whose gain scales the input.


class Call(NamedTuple):
    """One use of a random function, whose output is merged into `target`."""

    active: Array
    load: Array  # POINTS or CONCATENATE makes the input first; with SKIP it lies at `source`.
    argument: Array
    source: Array
    parent: Array
    inputs: Array
    target: Array
    outputs: Array
    rows: Array
    merge: Array
    families: Array  # It picks among this many.


def _family_steps(draws: Draws, family: Array, call: Call, register: int) -> list[Instruction]:
    """The steps of any family but the product. They leave the output in `register`."""
    mlp = family == Family.MLP
    layers = jnp.where(mlp, draws.tagged("layers").log_integer(1, 3), 0)
    hidden = draws.tagged("hidden").log_integer(1, 127)
    clusters = draws.tagged("clusters").log_integer(2, jnp.maximum(16, 2 * call.outputs))
    first_op, first_width, then_linear = jnp.array(
        [
            (Op.SKIP, call.inputs, True),  # Linear
            (Op.QUADRATIC, call.outputs, False),
            (Op.FOURIER, call.outputs, False),
            (Op.TREES, call.outputs, False),
            (Op.QUANTISE, call.inputs, True),
            (_when(draws.coin("before"), Op.ACTIVATE), call.inputs, True),  # MLP
            (Op.MEMBERSHIPS, clusters, True),  # Soft clusters
        ]
    )[family]
    chain = [
        (call.load, call.inputs),
        (first_op, first_width),
        *((_when(layers > n, op), hidden) for n in (1, 2) for op in (Op.LINEAR, Op.ACTIVATE)),
        (_when(then_linear, Op.LINEAR), call.outputs),
        (_when(mlp & draws.coin("after"), Op.ACTIVATE), call.outputs),
    ]
    steps = []
    source, width, parent = call.source, call.inputs, call.parent
    for op, outputs in chain:
        steps.append(
            Instruction(op, source, width, register, outputs, call.rows, call.argument, parent)
        )
        source, width, parent = (
            jnp.where(op == Op.SKIP, old, new)
            for old, new in ((source, register), (width, outputs), (parent, NONE))
        )
    return steps


def function_steps(draws: Draws, call: Call, memory: Memory) -> Int[Array, "steps fields"]:
    """The instructions of one call. A product runs two cheap functions and multiplies them."""
    family = draws.pick("family", call.families)
    product = family == Family.PRODUCT
    first, second = draws.pick("factors", CHEAP_FAMILIES, 2)
    factor = _family_steps(draws["factor"], first, call, memory.factor)
    width = call.outputs
    multiply = Instruction(
        Op.MERGE, memory.factor, width, memory.work, width, call.rows, Merge.PRODUCT
    )
    steps = [
        # A cheap family has no hidden layers and no last activation.
        *(step._replace(op=_when(product, step.op)) for step in (*factor[:2], factor[-2])),
        *_family_steps(draws, jnp.where(product, second, family), call, memory.work),
        multiply._replace(op=_when(product, Op.MERGE)),
        Instruction(Op.MERGE, memory.work, width, call.target, width, call.rows, call.merge),
    ]
    return jnp.array([step._replace(op=_when(call.active, step.op)) for step in steps])


def node_calls(
    draws: Draws, graph: Graph, layout: Layout, rows: Array, limit: int
) -> tuple[Call, Int[Array, " limit"], Bool[Array, ""]]:
    """The calls that fill the nodes, the node of each, and whether `limit` of them sufficed.

    A root has one call on base points. Other nodes have one on all their parents' channels, or one
    for each parent.
    """
    n = len(graph.needed)
    root = ~graph.edges.any(axis=1)
    aggregates = ~root & draws.coin("aggregate", n)
    wanted = graph.needed[:, None] & jnp.where(
        aggregates[:, None], graph.edges, jnp.eye(n, dtype=bool)
    )
    slot = jnp.searchsorted(
        jnp.cumsum(wanted.ravel()), jnp.arange(limit), side="right", method="scan"
    )
    node, parent = jnp.divmod(jnp.minimum(slot, n * n - 1), n)
    first = parent == jnp.argmax(wanted, axis=1)[node]
    joint = jnp.where(root, layout.width, graph.edges @ layout.width)
    call = Call(
        active=slot < n * n,
        load=_when(~aggregates, jnp.where(root, Op.POINTS, Op.CONCATENATE))[node],
        argument=node,
        source=layout.start[parent],
        parent=jnp.where(aggregates[node], parent, NONE),
        inputs=jnp.where(aggregates[node], layout.width[parent], joint[node]),
        target=layout.start[node],
        outputs=layout.width[node],
        rows=jnp.full(limit, rows),
        merge=jnp.where(first, Merge.REPLACE, draws.pick("merge", Merge.REPLACE, n)[node]),
        families=jnp.full(limit, len(Family)),
    )
    return call, node, wanted.sum() <= limit


def converter_calls(columns: Columns, layout: Layout, rows: Array, memory: Memory) -> Call:
    """A call for each converter that needs one.

    A softmax converter's vectors are a function of one base point for each category. A
    nearest-centre converter may pass its slice through a cheap function.
    """
    softmax, n = columns.by_softmax, len(columns.width)
    needs_call = columns.leaves == jnp.where(softmax, Leaves.VECTOR, Leaves.FUNCTION)
    return Call(
        active=(columns.cardinality > 0) & needs_call,
        load=_when(softmax, Op.POINTS),
        argument=len(layout.width) + jnp.arange(n),
        source=layout.slice_start,
        parent=jnp.full(n, NONE),
        inputs=columns.width,
        target=jnp.where(softmax, memory.embedding, layout.slice_start),
        outputs=columns.width,
        rows=jnp.where(softmax, columns.cardinality, rows),
        merge=jnp.full(n, Merge.REPLACE),
        families=jnp.where(softmax, len(Family), CHEAP_FAMILIES),
    )


def write_program(
    draws: Draws, graph: Graph, columns: Columns, layout: Layout, rows: Array, config: PriorConfig
) -> tuple[Int[Array, "length fields"], Bool[Array, ""]]:
    """The instructions in order, ending in SKIPs, and whether the graph fits the static limits."""
    memory = Memory.of(config)
    n_nodes, n_columns = len(graph.needed), len(graph.node)
    limit = min(256, n_nodes * (n_nodes + 1) // 2)
    fills, filled_node, enough_calls = node_calls(draws, graph, layout, rows, limit)
    calls = jax.tree.map(jnp.append, fills, converter_calls(columns, layout, rows, memory))
    steps = jax.vmap(lambda i, call: function_steps(draws.fold(i), call, memory))(
        jnp.arange(limit + n_columns), calls
    )
    node, column = jnp.arange(n_nodes), jnp.arange(n_columns)
    normalise = _in_place(_when(graph.needed, Op.NORMALISE), layout.start, layout.width, rows, node)
    is_categorical = _when(columns.cardinality > 0, Op.CATEGORISE)
    categorise = _in_place(is_categorical, layout.slice_start, columns.width, rows, column)

    # A node is filled, then normalised. Then each converter has three turns, with its own in the
    # middle: a softmax converter's call comes before it, and the other kind's after.
    turns = 3 * (n_columns + 1)
    own_turn = graph.node * turns + 3 * (column + 1) + 1
    call_turn = jnp.append(filled_node * turns, own_turn + jnp.where(columns.by_softmax, -1, 1))
    program, short_enough = _in_order(
        [steps.reshape(-1, steps.shape[-1]), normalise, categorise],
        [jnp.repeat(call_turn, steps.shape[1]), node * turns + 1, own_turn],
        length=4 * (limit + n_columns),
    )
    return program, enough_calls & short_enough & (layout.width.sum() <= memory.columns)


def _when(condition: ArrayLike, op: ArrayLike) -> Array:
    return jnp.where(condition, op, Op.SKIP)


def _in_place(op: Array, start: Array, width: Array, rows: Array, argument: Array) -> Array:
    fields = Instruction(op, start, width, start, width, rows, argument)
    return jnp.stack(jnp.broadcast_arrays(*fields), axis=1)


def _in_order(
    instructions: Sequence[Array], turns: Sequence[Array], length: int
) -> tuple[Int[Array, "length fields"], Bool[Array, ""]]:
    """Sorts instructions stably by turn, with the SKIPs last. Also says whether `length` holds."""
    table, turn = map(functools.partial(jnp.concatenate, axis=0), (instructions, turns))
    runs = table[:, 0] != Op.SKIP
    bits = len(table).bit_length()
    keys = jnp.where(runs, turn, turn.max() + 1) << bits | jnp.arange(len(table))
    return table[jnp.sort(keys, stable=False)[:length] & (2**bits - 1)], runs.sum() < length

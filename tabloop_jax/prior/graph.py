"""The structure of one attempt: column types, the graph, and each node's channels."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tabloop_jax.prior.converters import Leaves
from tabloop_jax.prior.draws import Draws
from tabloop_jax.prior.padded import Axis


class Columns(NamedTuple):
    """Each column's converter. Column 0 is the label."""

    cardinality: Int[Array, " columns"]  # Zero for numeric columns and for padding.
    width: Int[Array, " columns"]  # Of the slice that it owns. Zero for padding.
    warped: Bool[Array, " columns"]
    by_softmax: Bool[Array, " columns"]
    leaves: Int[Array, " columns"]


class Graph(NamedTuple):
    """A DAG in topological order, with every column placed on a node."""

    edges: Bool[Array, "child parent"]
    node: Int[Array, " columns"]
    needed: Bool[Array, " nodes"]  # Ancestors of a column's node, that node included.


class Layout(NamedTuple):
    """Where nodes and slices lie when all needed nodes share one array of channels."""

    width: Int[Array, " nodes"]
    start: Int[Array, " nodes"]
    gain: Float[Array, " nodes"]  # Children read a node times this.
    slice_start: Int[Array, " columns"]


def draw_cardinalities(draws: Draws, features: Axis) -> Int[Array, " features"]:
    """Each feature's number of categories, or zero if it is numeric."""
    share = jnp.clip(draws.untagged("share").linear(-0.5, 1.2), 0, 1)
    count = jnp.round(features.size * share).astype(jnp.int32)
    index = jnp.arange(features.padded)
    independent = index < draws.untagged("independent").edge().integer(0, count)
    limit = draws.tagged("limit").log_integer(2, 9)
    cardinality = jnp.where(
        independent,
        draws.untagged("cardinality", features.padded).log_integer(2, limit),
        draws.tagged("card", features.padded).log_integer(2, limit),
    )
    return jnp.where(index < count, cardinality, 0)


def draw_columns(draws: Draws, features: Axis, classes: Array) -> Columns:
    columns = Axis(features.size + 1, features.padded + 1)
    k = jnp.append(classes, draw_cardinalities(draws, features))
    # Nearest centres can leave any of the four values in the slice, and softmax the first three.
    by_softmax, leaves = jnp.divmod(draws.pick("converter", 7, columns.padded), len(Leaves))
    narrow = draws.untagged("width", columns.padded).log_integer(1, jnp.maximum(k - 1, 1))
    width = jnp.where((by_softmax == 1) | draws.coin("full width", columns.padded), k, narrow)
    warped = (k == 0) & columns.live & draws.coin("warped", columns.padded)
    return Columns(k, columns.keep(jnp.maximum(width, 1)), warped, by_softmax == 1, leaves)


def draw_edges(draws: Draws, nodes: Axis) -> Bool[Array, "child parent"]:
    """Edge i -> j, for i < j, has probability sigmoid(c + a_i + b_j) with Cauchy c, a and b."""
    n = nodes.padded
    cauchy = jnp.tan(jnp.pi * (draws.uniform("cauchy", 3, n) - 0.5))
    chance = jax.nn.sigmoid(cauchy[0, 0] + cauchy[1] + cauchy[2, :, None])
    return jnp.tril(draws.uniform("edges", n, n) < chance, -1) & nodes.live[:, None]


def ancestors(edges: Bool[Array, "child parent"]) -> Bool[Array, "node ancestor"]:
    """The transitive closure, in which a node is its own ancestor."""
    reach = edges | jnp.eye(len(edges), dtype=bool)
    for _ in range((len(edges) - 1).bit_length()):
        reach = jnp.any(reach[:, :, None] & reach, axis=1)
    return reach


def draw_graph(draws: Draws, features: Axis, max_nodes: int) -> Graph:
    """Redraws until the label and some feature have a common ancestor."""

    def candidate(carry: tuple[Array, Array, Graph]) -> tuple[Array, Array, Graph]:
        own = draws.fold(carry[0])
        nodes = Axis(own.tagged("nodes").log_integer(2, max_nodes), max_nodes)
        edges = draw_edges(own, nodes)
        subset = own.tagged("subset").integer(1, nodes.size)
        order = own.permutation("order", nodes.size, max_nodes)
        label, hosts = (
            own.pick("label", nodes.size),
            order[own.pick("host", subset, features.padded)],
        )
        reach = ancestors(edges)
        above_features = jnp.any(reach[hosts] & features.live[:, None], axis=0)
        graph = Graph(edges, jnp.append(label, hosts), above_features | reach[label])
        return carry[0] + 1, jnp.any(above_features & reach[label]), graph

    empty = Graph(
        jnp.zeros((max_nodes, max_nodes), bool),
        jnp.zeros(features.padded + 1, jnp.int32),
        jnp.zeros(max_nodes, bool),
    )
    start = (jnp.asarray(0), jnp.asarray(False), empty)
    return jax.lax.while_loop(lambda carry: ~carry[1], candidate, start)[2]


def draw_layout(draws: Draws, graph: Graph, columns: Columns) -> Layout:
    """A node's channels are its columns' slices, followed by latent channels."""
    n = len(graph.needed)
    slices = (graph.node == jnp.arange(n)[:, None]) @ columns.width
    width = jnp.where(graph.needed, slices + draws.tagged("latent", n).log_integer(1, 31), 0)
    start = jnp.cumsum(width) - width
    earlier = jnp.tril(graph.node == graph.node[:, None], -1) @ columns.width
    return Layout(width, start, draws.tagged("gain", n).log(0.1, 10), start[graph.node] + earlier)

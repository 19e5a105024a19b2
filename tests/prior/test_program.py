"""Runs programs on symbols, and reads back the graph that they compute."""

from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest

from tabloop_jax.config import PriorConfig
from tabloop_jax.prior import graph
from tabloop_jax.prior.converters import Leaves, Merge
from tabloop_jax.prior.padded import Axis
from tabloop_jax.prior.program import NONE, Instruction, Memory, Op, write_program
from tests.prior.common import cases

CONFIG = PriorConfig(max_columns=24)
MEMORY = Memory.of(CONFIG)
CHEAP = {"LINEAR", "QUADRATIC", "FOURIER", "TREES", "QUANTISE LINEAR"}


@pytest.fixture(scope="module")
def plans():
    def plan(d):
        features = Axis(jnp.asarray(20), 24)
        columns = graph.draw_columns(d["columns"], features, 4)
        dag = graph.draw_graph(d["graph"], features, 32)
        layout = graph.draw_layout(d["layout"], dag, columns)
        return columns, dag, layout, *write_program(d["program"], dag, columns, layout, 500, CONFIG)

    return cases(plan, 400)


def calls_of(program):
    """Yields (family, first step, last step) for each function call, and each other instruction."""
    chains = {MEMORY.factor: [], MEMORY.work: []}
    for step in (Instruction(*row) for row in program if row[0] != Op.SKIP):
        factor, work = chains.values()
        if step.op == Op.MERGE and step.source == MEMORY.factor:
            assert step.argument == Merge.PRODUCT and factor[-1].outputs == work[-1].outputs
        elif step.op == Op.MERGE:
            assert step.inputs == work[-1].outputs
            if factor:
                assert {family_of(factor), family_of(work)} <= CHEAP
                assert factor[0][1:3] == work[0][1:3] and factor[0][5:] == work[0][5:]
            yield "PRODUCT" if factor else family_of(work), work[0], step
            chains = {register: [] for register in chains}
        elif step.target in chains:
            if chain := chains[step.target]:
                assert (step.source, step.inputs, step.parent) == (
                    step.target,
                    chain[-1].outputs,
                    NONE,
                )
            chain.append(step)
        else:
            yield Op(step.op).name, step, step


def family_of(chain):
    return " ".join(Op(s.op).name for s in chain if s.op not in (Op.POINTS, Op.CONCATENATE))


def test_graphs_pass_the_filter_and_keep_only_needed_nodes(plans):
    for columns, dag, layout, *_ in plans:
        assert not np.triu(dag.edges).any()
        above = []
        for node, parents in enumerate(dag.edges):
            above.append({node}.union(*(above[p] for p in np.flatnonzero(parents))))
        features = set().union(*(above[node] for node in dag.node[1:21]))
        assert features & above[dag.node[0]]
        assert set(np.flatnonzero(dag.needed)) == features | above[dag.node[0]]
        for node in np.flatnonzero(dag.needed):
            own = np.flatnonzero(dag.node[:21] == node)
            owned = [layout.slice_start[j] + i for j in own for i in range(columns.width[j])]
            assert owned == list(range(layout.start[node], layout.start[node] + len(owned)))
            assert 1 <= layout.width[node] - len(owned) <= 31


def test_column_types(plans):
    k, width, warped, softmax, leaves = (
        np.array(f)[:, 1:21] for f in zip(*(p[0] for p in plans), strict=True)
    )
    assert (k > 0).mean() == pytest.approx(0.7 / 1.7, abs=0.05)
    assert k.max() == 9 and (k[k > 0] == 2).mean() == pytest.approx(0.57, abs=0.06)
    assert (width[k == 0] == 1).all() and warped[k == 0].mean() == pytest.approx(0.5, abs=0.03)
    assert (width == k)[softmax & (k > 0)].all() and not warped[k > 0].any()
    assert (width == k)[~softmax & (k > 0)].mean() == pytest.approx(0.5, abs=0.04)
    cells = Counter(zip(softmax.ravel(), leaves.ravel(), strict=True))
    assert (True, Leaves.FUNCTION) not in cells
    assert list(cells.values()) == pytest.approx([8000 / 7] * 7, rel=0.1)


def test_programs_compute_the_graph_in_order(plans):
    families = Counter()
    assert np.mean([fits for *_, fits in plans]) > 0.98
    for columns, dag, layout, program, _ in (plan for plan in plans if plan[-1]):
        calls = calls_of(program)
        for node in np.flatnonzero(dag.needed):
            parents, fills = np.flatnonzero(dag.edges[node]), []
            while (call := next(calls))[0] != "NORMALISE":
                fills.append(call)
            names, firsts, lasts = zip(*fills, strict=True)
            families.update(names)
            place = (layout.start[node], layout.width[node], 500)
            assert all(step[3:6] == place for step in (*lasts, call[1]))
            assert lasts[0].argument == Merge.REPLACE
            assert len({step.argument for step in lasts[1:]} - {Merge.REPLACE}) == (len(lasts) > 1)
            if not len(parents):
                assert [(s.op, s.outputs) for s in firsts] == [(Op.POINTS, layout.width[node])]
            elif firsts[0].op == Op.CONCATENATE:
                assert [(s.argument, s.outputs) for s in firsts] == [
                    (node, layout.width[parents].sum())
                ]
            else:
                reads = [(p, layout.start[p], layout.width[p]) for p in parents]
                assert [(s.parent, s.source, s.inputs) for s in firsts] == reads
            for j in np.flatnonzero((dag.node == node) & (columns.cardinality > 0)):
                if columns.by_softmax[j] and columns.leaves[j] == Leaves.VECTOR:
                    _, first, last = next(calls)
                    assert first.op == Op.POINTS and last.target == MEMORY.embedding
                    assert first.rows == last.outputs == columns.cardinality[j]
                name, step, _ = next(calls)
                assert (name, step.argument, step.source) == (
                    "CATEGORISE",
                    j,
                    layout.slice_start[j],
                )
                if columns.leaves[j] == Leaves.FUNCTION:
                    name, first, last = next(calls)
                    assert name in CHEAP and first.source == last.target == step.source
        assert next(calls, None) is None

    # One MLP in four with a single layer has no activation, and so looks like a linear map.
    shares = {name: count / families.total() for name, count in families.items()}
    for name in (*(CHEAP - {"LINEAR"}), "MEMBERSHIPS LINEAR", "PRODUCT"):
        assert shares.pop(name) == pytest.approx(1 / 8, abs=0.012)
    assert shares["LINEAR"] == pytest.approx(1 / 8 * (1 + 0.5 / 4), abs=0.015)
    layers = [" ACTIVATE ".join(["LINEAR"] * n) for n in (1, 2, 3)]
    assert set(shares) == {
        a + b + c for a in ("", "ACTIVATE ") for b in layers for c in ("", " ACTIVATE")
    }

"""Imports go one way, and the fork that the docs show works."""

import ast
import graphlib
import re
from collections import defaultdict

import jax
import numpy as np

from tabloop_jax import TabLoop
from tabloop_jax.tables import stack
from tests.helpers import ROOT, TINY, random_params, random_table


def test_the_parts_of_the_package_import_each_other_without_a_cycle():
    package, uses = ROOT / "tabloop_jax", defaultdict(set)
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        part = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            for name in node.names if isinstance(node, ast.ImportFrom) else ():
                top, other, *_ = f"{node.module}.{name.name}".split(".")
                assert top != "experiments"
                uses[part] |= {other} - {part} if top == "tabloop_jax" else set()
    order = list(graphlib.TopologicalSorter(uses).static_order())
    assert order.index("model") < order.index("train") < order.index("inference")
    assert "model" not in uses["prior"]


def test_the_documented_fork():
    text = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    (code,) = re.findall(r"## Where to fork.*?```python\n(.*?)```", text, re.DOTALL)
    exec(code, names := {})
    fork, usual = names["Averaging"](TINY), TabLoop(TINY)
    params, tables = random_params(usual), stack([random_table(0, 12, 7, 3)], 12, 3)
    x0 = state = jax.jit(usual.encode)(params, tables)
    for step in range(TINY.loops * TINY.icl_blocks):
        block = jax.tree.map(lambda x, i=step % TINY.icl_blocks: x[i], params["blocks"])
        state, _ = jax.jit(usual.block.apply)({"params": block}, (state + x0) / 2, tables.n_context)
    np.testing.assert_allclose(
        jax.jit(fork.logits)(params, tables), usual.decode(params, state), atol=1e-5
    )

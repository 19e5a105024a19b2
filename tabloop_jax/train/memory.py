"""Estimates a program's memory from its trace, for a chip that it cannot be compiled for.

An array counts from the operation that makes it to the last one that reads it. XLA fuses and
reorders operations, so its own plan differs.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import partial_eval

_LANES = 128  # A TPU kernel's operands are padded to this in their last axis.


class Memory(NamedTuple):
    """Bytes on one device."""

    inputs: int
    outputs: int
    scratch: int  # The most that is live at once, beyond the inputs.


def estimate(traced: jax.stages.Traced) -> Memory:
    """For a program that is one `shard_map`."""
    (body,) = (e.params["jaxpr"] for e in traced.jaxpr.eqns if e.primitive.name == "shard_map")
    # What no output depends on, such as the keys that a scan keeps for a cache, is never made.
    needed, _ = partial_eval.dce_jaxpr(body, [True] * len(body.outvars))
    return Memory(_bytes(body.invars), _bytes(body.outvars), _scratch(needed))


def _scratch(jaxpr: core.Jaxpr) -> int:
    last_read = {v: i for i, e in enumerate(jaxpr.eqns) for v in _variables(e.invars)}
    last_read |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))
    live = peak = 0
    for i, equation in enumerate(jaxpr.eqns):
        name, made = equation.primitive.name, _bytes(equation.outvars)
        freed = _bytes(v for v in _variables(equation.invars) if last_read[v] == i)
        if name == "pallas_call":
            during = _bytes([*equation.invars, *equation.outvars], _LANES)
        else:
            inner = max(map(_scratch, core.jaxprs_in_params(equation.params)), default=0)
            during = inner + made if name == "scan" else max(inner, made - freed)
        peak = max(peak, live + during)
        live += _bytes(v for v in equation.outvars if v in last_read) - freed
    return peak


def _variables(atoms: Iterable[Any]) -> set[core.Var]:
    return {atom for atom in atoms if isinstance(atom, core.Var)}


def _bytes(atoms: Iterable[Any], lanes: int = 1) -> int:
    def size(*shape: int) -> int:
        return math.prod(shape[:-1]) * lanes * math.ceil(shape[-1] / lanes)

    return sum(size(1, *atom.aval.shape) * atom.aval.dtype.itemsize for atom in atoms)

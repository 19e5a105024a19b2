"""The network, as pure functions of a parameter dictionary. docs/architecture.md is the guide."""

from tabloop_jax.model.network import Params, Readout, TabLoop
from tabloop_jax.model.schedule import Schedule

__all__ = ["Params", "Readout", "Schedule", "TabLoop"]

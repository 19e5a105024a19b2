"""What the study needs of a model, and our checkpoints in that form."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from tabloop_jax.config import CLASSIFICATION, MAX_CLASSES, ComputeConfig
from tabloop_jax.errors import TabLoopError
from tabloop_jax.inference.classifier import TabLoopClassifier
from tabloop_jax.inference.normalise import Matrix
from tabloop_jax.inference.sizes import Budget
from tabloop_jax.model import Params, Schedule, TabLoop
from tabloop_jax.model.loop import State
from tabloop_jax.tables import spans
from tabloop_jax.weights import load_weights

States = Float[np.ndarray, "layers queries D"]  # Layer 0 is the embedding.
Labels = Int[np.ndarray, " rows"]
_DECODED_ROWS = 512


class Head(NamedTuple):
    """A decoder as a JAX function of its parameters, so that a probe can fine-tune a copy."""

    apply: Callable[[Any, Float[Array, "rows D"]], Float[Array, "rows C"]]
    params: Any

    def logits(self, states: Float[np.ndarray, "*rows D"]) -> Float[np.ndarray, "*rows C"]:
        """In blocks of one shape, so that every table shares a compilation."""
        flat = states.reshape(-1, states.shape[-1])
        padded = np.pad(flat, ((0, -len(flat) % _DECODED_ROWS), (0, 0)))
        blocks = [_call(*self, padded[span]) for span in spans(len(flat), _DECODED_ROWS)]
        return np.concatenate(blocks)[: len(flat)].reshape(*states.shape[:-1], -1)


class LayeredModel(Protocol):
    """A frozen model that runs blocks 0 to `blocks - 1` in turn, `loops` times."""

    blocks: int
    loops: int
    head: Head | None  # Without one, the fine-tuned decoder's probe is left out.

    def embed(self, context: Matrix, labels: Labels, queries: Matrix) -> Any:
        """Whatever `apply` needs of this table. Gaps are NaN, and labels count from zero up."""

    def apply(self, table: Any, order: Sequence[int]) -> States:
        """The query rows' embeddings, and then their states after each of these blocks."""

    def decode(self, states: Float[np.ndarray, "queries D"]) -> Float[np.ndarray, "queries C"]:
        """Logits, in the order of the labels. Any beyond the table's classes are ignored."""


class Embedded(NamedTuple):
    network: TabLoop
    queries: slice
    intact: list[Float[np.ndarray, "T D"]]  # X0, and the unchanged model's state after each layer.


class CheckpointModel:
    """Any checkpoint that `load_weights` takes, as one member of the classifier in float32.

    A looped model runs `loops` loops, by default its own depth. X0 is injected before every
    executed block but the first.
    """

    def __init__(
        self, checkpoint: str | os.PathLike | None = None, loops: int | None = None
    ) -> None:
        self.checkpoint, self.weights = checkpoint, load_weights(checkpoint, task=CLASSIFICATION)
        config = self.weights.config
        if config.feedback != "none":
            raise TabLoopError(f"{checkpoint} has feedback tokens, which the layer study lacks")
        if loops is not None and loops < 1:
            raise TabLoopError(f"loops must be at least 1, not {loops}")
        self.blocks, self.loops = config.icl_blocks, 1 if config.untied else loops or config.loops
        self._params = jax.device_put(self.weights.params)
        decoder = Head(TabLoop(config).decode, {"decoder": self._params["decoder"]})
        self.head: Head | None = decoder
        self.decode = decoder.logits

    def embed(self, context: Matrix, labels: Labels, queries: Matrix) -> Embedded:
        if labels.max() >= MAX_CLASSES:
            raise TabLoopError(f"the decoder has {MAX_CLASSES} classes, not {labels.max() + 1}")
        classifier = TabLoopClassifier(self.checkpoint, n_estimators=1, precision="float32")
        x0, config = classifier.fit(context, labels).encode(queries), self.weights.config
        padded = Budget.for_model(config, few_shapes=True).padded_rows
        network = TabLoop(config, ComputeConfig(), max_context=padded(len(context)))
        start = np.pad(x0, ((0, padded(len(x0)) - len(x0)), (0, 0)))
        table = Embedded(network, slice(len(context), len(x0)), [start])
        table.intact.extend(self._advance(table, 0, intact_order(self)))
        return table

    def apply(self, table: Embedded, order: Sequence[int]) -> States:
        """Only the blocks from the first change on are run."""
        agrees = [a == b for a, b in zip(order, intact_order(self), strict=False)]
        shared = [*agrees, False].index(False)
        states = table.intact[: shared + 1] + self._advance(table, shared, order[shared:])
        return np.stack([state[table.queries] for state in states])

    def _advance(self, table: Embedded, start: int, order: Sequence[int]) -> list[np.ndarray]:
        """Goes on from the intact layer `start`, in schedules of one length: one compilation."""
        states, n_context = [table.intact[start]], np.array([table.queries.start], np.int32)
        for span in spans(len(order), self.blocks):
            schedule = Schedule.of_blocks(order[span], self.blocks, resumed=start + span.start > 0)
            inputs = states[-1][None], table.intact[0][None], n_context, schedule
            made = np.asarray(_states(table.network, self._params, *inputs))
            states.extend(made[: len(order[span]), 0])
        return states[1:]


def intact_order(model: LayeredModel) -> list[int]:
    return list(range(model.blocks)) * model.loops


@functools.partial(jax.jit, static_argnums=0)
def _states(
    network: TabLoop, params: Params, state: State, x0: State, n_context: Array, schedule: Schedule
) -> Float[Array, "steps 1 T D"]:
    return network.run(params, state, x0, n_context, schedule, tap=lambda state: state).taps


@functools.partial(jax.jit, static_argnums=0)
def _call(function: Callable[..., Array], *inputs: Any) -> Array:
    return function(*inputs)

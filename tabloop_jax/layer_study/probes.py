"""Classifiers fitted on one layer's query states, and applied unchanged to every layer's."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int
from scipy import special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.utils.class_weight import compute_sample_weight
from threadpoolctl import threadpool_limits

from tabloop_jax.layer_study.models import Head, Labels, States
from tabloop_jax.tables import spans

# The settings of the authors' public code.
NEIGHBOURS, EPOCHS, BATCH = 5, 30, 32
ADAM = optax.adam(1e-3)
Probabilities = Float[np.ndarray, "layers queries classes"]


def probe_predictions(
    fitted_on: States, labels: Labels, applied_to: States, classes: int, head: Head | None
) -> Iterator[tuple[str, int, Probabilities]]:
    """For each probe and the layer that it is fitted on, its probabilities at every layer."""
    for layer, states in enumerate(fitted_on):
        logistic = LogisticRegression(class_weight="balanced", max_iter=1000)
        neighbours = KNeighborsClassifier(min(NEIGHBOURS, len(labels)), weights="distance")
        for name, probe in (("logistic", logistic), ("neighbours", neighbours)):
            yield name, layer, _fit_predict(probe, states, labels, applied_to, classes)
        if head:
            logits = fine_tuned(head, states, labels, classes).logits(applied_to)
            yield "decoder", layer, probabilities(logits, classes)


def probabilities(logits: Float[np.ndarray, "*n C"], classes: int) -> Float[np.ndarray, "*n c"]:
    return special.softmax(np.asarray(logits, float)[..., :classes], axis=-1)


def fine_tuned(head: Head, states: Float[np.ndarray, "n D"], labels: Labels, classes: int) -> Head:
    """A copy of the decoder, trained with each class weighted by its inverse frequency."""
    rng, weights = np.random.default_rng(0), compute_sample_weight("balanced", labels)
    weights, labels = weights.astype(np.float32), labels.astype(np.int32)
    is_class = np.arange(head.logits(states[:1]).shape[-1]) < classes
    state = head.params, ADAM.init(head.params)
    for _ in range(EPOCHS):
        shuffled = rng.permutation(len(labels))
        for span in spans(len(labels), BATCH):
            rows = np.resize(
                shuffled[span], BATCH
            )  # A short batch is filled with rows of weight 0.
            live = np.arange(BATCH) < len(shuffled[span])
            batch = states[rows], labels[rows], weights[rows] * live
            state = _step(head.apply, state, *batch, is_class)
    return head._replace(params=state[0])


@functools.partial(jax.jit, static_argnums=0)
def _step(
    apply: Callable[[Any, Array], Array],
    state: tuple[Any, Any],
    rows: Float[Array, "batch D"],
    labels: Int[Array, " batch"],
    weights: Float[Array, " batch"],
    is_class: Bool[Array, " C"],
) -> tuple[Any, Any]:
    def loss(params: Any) -> Float[Array, ""]:
        logits = jnp.where(is_class, apply(params, rows), -1e9)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return jnp.average(losses, weights=weights)

    updates, moments = ADAM.update(jax.grad(loss)(state[0]), state[1])
    return optax.apply_updates(state[0], updates), moments


def _fit_predict(
    probe: Any, states: Float[np.ndarray, "n D"], labels: Labels, applied_to: States, classes: int
) -> Probabilities:
    # The cap on iterations is part of the method, and threads slow products this small.
    with (
        warnings.catch_warnings(category=ConvergenceWarning, action="ignore"),
        threadpool_limits(1),
    ):
        probe.fit(states.astype(float), labels)
    result = np.zeros((*applied_to.shape[:2], classes))
    for layer, queries in enumerate(applied_to):
        result[layer][:, probe.classes_] = probe.predict_proba(queries.astype(float))
    return result

"""How states compare between layers, and where they go over many loops."""

import itertools

import numpy as np
from jaxtyping import Float
from sklearn.decomposition import PCA

from tabloop_jax.layer_study.models import States

FATES = ("converge", "orbit", "drift")
SETTLED = 0.01  # A step under this share of the state's length is small.
_STILL = 1e-5  # One under this share is rounding.


def unit(x: Float[np.ndarray, "*rows D"]) -> Float[np.ndarray, "*rows D"]:
    return x / _length(x)[..., None]


def direction(states: States) -> States:
    """What a layer norm leaves of a state, and so all that a block or the decoder reads."""
    return unit(states - states.mean(axis=-1, keepdims=True))


def cosine(states: States) -> Float[np.ndarray, "layers layers"]:
    """The mean over rows of |cos| between a row's states at two layers."""
    by_row = unit(states).swapaxes(0, 1)
    return np.abs(by_row @ by_row.mT).mean(axis=0)


def linear_cka(states: States) -> Float[np.ndarray, "layers layers"]:
    """|X'Y|^2 / (|X'X| |Y'Y|), with centred columns and Frobenius norms."""
    centred, products = states - states.mean(axis=1, keepdims=True), np.zeros((len(states),) * 2)
    for i, j in itertools.combinations_with_replacement(range(len(states)), 2):
        products[i, j] = products[j, i] = np.square(centred[i].T @ centred[j], dtype=float).sum()
    scale = np.sqrt(np.maximum(products.diagonal(), np.finfo(float).tiny))
    return products / scale / scale[:, None]


def relative_change(states: States) -> Float[np.ndarray, " steps"]:
    """|S_k - S_(k-1)| / |S_(k-1)|, over all of the rows."""
    flat = states.reshape(len(states), -1)
    return np.linalg.norm(np.diff(flat, axis=0), axis=1) / _length(flat[:-1])


def fates(states: States) -> np.ndarray:
    """One of FATES for each row, from the second half of its path.

    A row converges if its last step is small, and at most half of its first. Otherwise it orbits
    if it ends less than half of the path's length from where it began, and drifts if not.
    """
    path = states[len(states) // 2 :]
    steps = np.linalg.norm(np.diff(path, axis=0), axis=-1)
    last = steps[-1] / _length(path[-1])
    converges = (last < _STILL) | ((last < SETTLED) & (steps[-1] <= steps[0] / 2))
    orbits = np.linalg.norm(path[-1] - path[0], axis=-1) < steps.sum(axis=0) / 2
    return np.select([converges, orbits], FATES[:2], FATES[2])


def in_plane(states: States) -> Float[np.ndarray, "layers queries 2"]:
    """The two principal components of all these states."""
    flat = states.reshape(-1, states.shape[-1])
    return PCA(2, svd_solver="full").fit_transform(flat).reshape(*states.shape[:2], 2)


def _length(x: Float[np.ndarray, "*rows D"]) -> Float[np.ndarray, "*rows"]:
    return np.maximum(np.linalg.norm(x, axis=-1), 1e-30)

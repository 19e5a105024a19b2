"""An outside model in NumPy: each block pulls the queries toward the class centres near them."""

import numpy as np
from scipy.special import softmax


class Centroids:
    blocks, loops, head = 3, 1, None

    def embed(self, context, labels, queries):
        mean, scale = np.nanmean(context, axis=0), np.nanstd(context, axis=0) + 1e-9
        known, asked = (np.nan_to_num((rows - mean) / scale) for rows in (context, queries))
        centres = np.stack([known[labels == c].mean(axis=0) for c in range(labels.max() + 1)])
        return centres @ centres.T, asked @ centres.T

    def apply(self, table, order):
        centres, *states = table
        for block in order:
            states.append(states[-1] + softmax(states[-1], axis=1) @ centres / (block + 2))
        return np.stack(states)

    def decode(self, states):
        return states


def get_model():
    return Centroids()

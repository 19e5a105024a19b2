"""Reads TALENT's layout: a folder for each dataset, with `{N,C,y}_{part}.npy` and `info.json`."""

import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib import format as npy

from tabloop_jax.config import CLASSIFICATION, REGRESSION
from tabloop_jax.errors import TabLoopError


def task(folder: Path) -> str:
    kind = json.loads((folder / "info.json").read_text("utf-8"))["task_type"]
    return REGRESSION if kind == "regression" else CLASSIFICATION


def read_part(folder: Path, part: str) -> tuple[pd.DataFrame, pd.Series]:
    """The features and labels of "train", "val" or "test"."""
    features = [
        pd.DataFrame(_read_array(path)).add_prefix(kind).astype(dtype)
        for kind, dtype in (("N", "float64"), ("C", "category"))
        if (path := folder / f"{kind}_{part}.npy").exists()
    ]
    if not features:
        raise TabLoopError(f"{folder} has neither N_{part}.npy nor C_{part}.npy")
    return pd.concat(features, axis=1), pd.Series(_read_array(folder / f"y_{part}.npy").ravel())


class _ArraysOnly(pickle.Unpickler):
    """TALENT's text arrays are pickled, and a pickle could otherwise run any code."""

    def find_class(self, module: str, name: str) -> Any:
        homes = ("numpy", "numpy.core.multiarray", "numpy._core.multiarray")
        if module not in homes or name not in ("_reconstruct", "ndarray", "dtype", "scalar"):
            raise TabLoopError(f"an array holds {module}.{name}, which is not plain data")
        return super().find_class(module.replace(".core", "._core"), name)


def _read_array(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        return _ArraysOnly(file).load() if header(file)[2].hasobject else np.load(path)

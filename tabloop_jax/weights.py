"""Trained models: loading one from any supported source, and the portable model file.

A model file is safetensors. Its tensors are the parameters by path, in float32 or float16, and its
metadata key "tabloop_jax" holds JSON: `format_version`, the model's `config`, and its `origin`.
"""

import dataclasses
import functools
import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from tabloop_jax import tabicl_import
from tabloop_jax.config import CLASSIFICATION, REGRESSION, ModelConfig, from_dict
from tabloop_jax.errors import TabLoopError, check_version
from tabloop_jax.files import in_bucket, locate, on_disk, replacing
from tabloop_jax.model import Params, TabLoop

FORMAT_VERSION = 1
MODEL_NAMES = {CLASSIFICATION: "classifier", REGRESSION: "regressor"}
BUNDLED = {
    task: Path(__file__).with_name("bundled") / f"{name}.safetensors"
    for task, name in MODEL_NAMES.items()
}
TABICL_V2 = "tabicl-v2"
_METADATA_KEY = "tabloop_jax"
_TORCH_SUFFIXES = (".ckpt", ".pt", ".pth")


@dataclass(frozen=True, eq=False)
class Weights:
    """A model's config and parameters, in host memory."""

    config: ModelConfig
    params: Params = dataclasses.field(repr=False)
    origin: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        expected, found = _flat(TabLoop(self.config).shapes), _flat(self.params)
        for name in sorted(expected.keys() | found.keys()):
            shapes = [tree[name].shape if name in tree else "absent" for tree in (found, expected)]
            if shapes[0] != shapes[1]:
                raise TabLoopError("{} is {}, where the config needs {}".format(name, *shapes))

    @functools.cached_property
    def on_device(self) -> tuple[Params, list[Params]]:
        """The parameters without the in-context blocks, and each block's as a stack of one."""
        rest = jax.device_put({k: v for k, v in self.params.items() if k != "blocks"})
        carry = {k: v for k, v in rest.items() if k == "carry"}
        stacks = (
            jax.tree.map(lambda x, i=i: x[i : i + 1], self.params["blocks"])
            for i in range(self.config.icl_blocks)
        )
        return rest, [{"blocks": jax.device_put(stack), **carry} for stack in stacks]

    @property
    def is_from_tabicl(self) -> bool:
        """Whether these are TabICLv2's weights, fine-tuned or not."""
        origin = self.origin
        while "base" in origin:
            origin = origin["base"]
        return "tabicl" in origin

    def __getstate__(self) -> dict[str, Any]:
        return {"config": self.config, "params": self.params, "origin": self.origin}

    def save(self, path: Path | str, half: bool = False) -> None:
        """Writes a model file. `half` rounds the weights to float16."""
        if (path := locate(path)).suffix.lower() in _TORCH_SUFFIXES:
            raise TabLoopError(f"{path} would be loaded as PyTorch's: end it in .safetensors")
        config = dataclasses.asdict(self.config)
        record = {"format_version": FORMAT_VERSION, "config": config, "origin": self.origin}
        dtype = np.float16 if half else np.float32
        tensors = {k: np.ascontiguousarray(v, dtype) for k, v in _flat(self.params).items()}
        if half and not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise TabLoopError("a weight is too large for float16")
        with replacing(path) as temporary:
            temporary.write_bytes(
                safetensors.numpy.save(tensors, {_METADATA_KEY: json.dumps(record)})
            )


def load_weights(
    source: str | os.PathLike | None = None, rope: str | None = None, task: str | None = None
) -> Weights:
    """Loads a workdir, a model file, a TabICLv2 `.ckpt`, "tabicl-v2", or else the bundled model.

    `task` picks the bundled or released model, by default the classifier, and refuses a source of
    the other task. A local source is read once, and again only after it changes.
    """
    if source == TABICL_V2:
        source = _download_once(MODEL_NAMES[task or CLASSIFICATION])
    weights = _load(locate(BUNDLED[task or CLASSIFICATION] if source is None else source), rope)
    if task not in (None, found := weights.config.task):
        raise TabLoopError(f"{source} is a {MODEL_NAMES[found]}, so it cannot do {task}")
    return weights


def _load(path: Path, rope: str | None) -> Weights:
    path = path if in_bucket(path) else path.absolute()
    if not path.exists():
        raise TabLoopError(f"there is no checkpoint at {path}")
    if in_bucket(path):
        return _read.__wrapped__(path, rope, ())
    watched = [path, *sorted(path.glob("checkpoints/*"))]
    return _read(
        path, rope, tuple((p.name, p.stat().st_mtime_ns, p.stat().st_size) for p in watched)
    )


_download_once = functools.cache(tabicl_import.download)


@functools.lru_cache(maxsize=4)
def _read(path: Path, rope: str | None, _stamp: tuple) -> Weights:
    if path.is_dir():
        from tabloop_jax import checkpoint  # Orbax takes seconds to import.

        saved = checkpoint.load(path)
        if saved.step == 0 and not saved.config.init_from:
            raise TabLoopError(f"{path} holds only untrained weights, from step 0")
        if saved.step < saved.config.steps and checkpoint.saved_steps(path):
            message = f"{path} is unfinished: using step {saved.step} of {saved.config.steps}"
            warnings.warn(message, stacklevel=2)
        # Local paths stay out of a file that is made for sharing.
        recipe = {
            k: v for k, v in dataclasses.asdict(saved.config).items() if not isinstance(v, str)
        }
        origin = {"step": saved.step, "flops": saved.progress["flops"], "recipe": recipe}
        return Weights(saved.config.model, saved.params, origin)
    with on_disk(path) as file:
        if path.suffix.lower() in _TORCH_SUFFIXES:
            return Weights(*tabicl_import.read_checkpoint(file, rope), {"tabicl": path.name})
        return _read_model_file(file)


def _read_model_file(path: Path) -> Weights:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            record = json.loads(file.metadata()[_METADATA_KEY])
            check_version(path, record["format_version"], FORMAT_VERSION)
            tensors = {k: np.asarray(v, np.float32) for k, v in file.get_tensors().items()}
        params = traverse_util.unflatten_dict(tensors, sep="/")
        return Weights(from_dict(ModelConfig, record["config"]), params, record["origin"])
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise TabLoopError(f"{path} is not a whole Tab-Loop model file ({error})") from error


def _flat(params: Params) -> dict[str, Any]:
    return traverse_util.flatten_dict(params, sep="/")

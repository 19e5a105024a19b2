"""Reads a TabICLv2 classifier or regressor into this package's config and parameters."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tabloop_jax.config import CLASSIFICATION, QUANTILES, REGRESSION, ModelConfig
from tabloop_jax.errors import TabLoopError
from tabloop_jax.model import Params

HUB_REPOSITORY = "jingang/TabICL"
HUB_FILE = "tabicl-{}-v2-20260212.ckpt"
_INSTALL = 'install the extra for TabICLv2 checkpoints: pip install ".[torch]"'

SIZES = {
    "embed_dim": "cell_width",
    "col_num_blocks": "column_blocks",
    "col_nhead": "column_heads",
    "col_num_inds": "inducing_vectors",
    "row_num_blocks": "row_blocks",
    "row_nhead": "row_heads",
    "row_num_cls": "cls_tokens",
    "icl_num_blocks": "icl_blocks",
    "icl_nhead": "icl_heads",
    "ff_factor": "ffn_factor",
}
# The settings that make a checkpoint version 2. A missing one has the first value listed.
_FIXED: dict[str, tuple] = {
    "max_classes": (10, 0),
    "num_quantiles": (QUANTILES,),
    "activation": ("gelu",),
    "norm_first": (True,),
    "col_affine": (False,),
    "col_feature_group": ("same", True),
    "col_feature_group_size": (3,),
    "col_target_aware": (True,),
    "col_ssmax": ("qassmax-mlp-elementwise", True),
    "icl_ssmax": ("qassmax-mlp-elementwise", True),
    "row_rope_base": (100_000,),
}


def download(kind: str) -> Path:
    """The released "classifier" or "regressor", from Hugging Face or from its client's cache."""
    name = HUB_FILE.format(kind)
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise TabLoopError(f"to download TabICLv2, {_INSTALL}") from None
    try:
        return Path(hf_hub_download(HUB_REPOSITORY, name))
    except Exception as error:  # The client passes on whatever its HTTP library raises.
        raise TabLoopError(
            f"could not get {name} from huggingface.co/{HUB_REPOSITORY} or its cache "
            f"({type(error).__name__}). Download it elsewhere, and pass its path as the checkpoint"
        ) from error


def read_checkpoint(path: Path, rope: str | None = None) -> tuple[ModelConfig, Params]:
    """Reads the file weights-only. `rope` gives the RoPE layout if the file does not."""
    try:
        import torch
    except ImportError:
        raise TabLoopError(f"to read {path}, {_INSTALL}") from None
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        settings = dict(saved["config"])
        weights = {name: tensor.float().numpy() for name, tensor in saved["state_dict"].items()}
    except Exception as error:  # PyTorch has no one type for a file that it cannot read.
        raise TabLoopError(
            f"{path} is not a TabICLv2 checkpoint of plain weights ({type(error).__name__})"
        ) from error
    for name, allowed in _FIXED.items():
        if settings.get(name, allowed[0]) not in allowed:
            raise TabLoopError(
                f"{path} is not a TabICLv2 model: its {name} is {settings[name]!r}, "
                f"not {allowed[0]!r}"
            )
    if "row_rope_interleaved" not in settings and rope is None:
        raise TabLoopError(
            f"{path} does not record row_rope_interleaved, whose default has changed. Convert it "
            "with `tabloop export --rope=half-split` (tabicl up to 2.1.1) or `--rope=interleaved`"
        )
    sizes = {ours: settings[theirs] for theirs, ours in SIZES.items() if theirs in settings}
    task = REGRESSION if settings.get("max_classes") == 0 else CLASSIFICATION
    config = ModelConfig(**{"icl_blocks": 12, **sizes}, injection="none", loops=1, task=task)
    try:
        params = convert_weights(weights, config)
    except KeyError as error:
        raise TabLoopError(f"{path} lacks the TabICLv2 weight {error}") from None
    if settings.get("row_rope_interleaved", rope == "interleaved"):
        for i in range(config.row_blocks):
            _split_rope_pairs(params["encoder"][f"row_{i}"], config)
    return config, params


def _split_rope_pairs(block: Params, config: ModelConfig) -> None:
    """Reorders each head's Q and K channels alike, so that adjacent pairs become split halves."""
    width = config.cell_width
    rotated = np.arange(2 * width).reshape(2 * config.row_heads, -1, 2).swapaxes(1, 2).ravel()
    order = np.concatenate([rotated, np.arange(2 * width, 3 * width)])
    for name in ("qkv_kernel", "qkv_bias"):
        block[name] = block[name][..., order]


def convert_weights(state_dict: Mapping[str, Any], config: ModelConfig) -> Params:
    """Takes `tabicl`'s state dictionary, with values that NumPy can read."""

    def array(name: str) -> np.ndarray:
        return np.asarray(state_dict[name], np.float32)

    def linear(name: str) -> Params:
        return {"kernel": array(f"{name}.weight").T, "bias": array(f"{name}.bias")}

    def norm(name: str) -> Params:
        scale, bias = array(f"{name}.weight"), f"{name}.bias"  # The regressor's norms have none.
        return {"scale": scale, "bias": array(bias) if bias in state_dict else 0 * scale}

    def mlp(name: str) -> Params:
        return {"hidden": linear(f"{name}.0"), "output": linear(f"{name}.2")}

    def block(name: str, qassmax: bool) -> Params:
        params = {
            "attention_norm": norm(f"{name}.norm1"),
            "qkv_kernel": array(f"{name}.attn.in_proj_weight").T,
            "qkv_bias": array(f"{name}.attn.in_proj_bias"),
            "attention_output": linear(f"{name}.attn.out_proj"),
            "ffn_norm": norm(f"{name}.norm2"),
            "ffn": {"hidden": linear(f"{name}.linear1"), "output": linear(f"{name}.linear2")},
        }
        if qassmax:
            layer = f"{name}.attn.ssmax_layer"
            params["qassmax"] = {part: mlp(f"{layer}.{part}_mlp") for part in ("base", "query")}
        return params

    encoder = {
        "cell_embedding": linear("col_embedder.in_linear"),
        "cell_labels": {"linear": linear("col_embedder.y_encoder")},
        "cls": array("row_interactor.cls_tokens"),
        "row_norm": norm("row_interactor.out_ln"),
        "row_labels": {"linear": linear("icl_predictor.y_encoder")},
    }
    for i in range(config.column_blocks):
        name = f"col_embedder.tf_col.blocks.{i}"
        encoder[f"inducing_{i}"] = array(f"{name}.ind_vectors")
        encoder[f"summarise_{i}"] = block(f"{name}.multihead_attn1", qassmax=True)
        encoder[f"distribute_{i}"] = block(f"{name}.multihead_attn2", qassmax=False)
    for i in range(config.row_blocks):
        encoder[f"row_{i}"] = block(f"row_interactor.tf_row.blocks.{i}", qassmax=False)
    blocks = [block(f"icl_predictor.tf_icl.blocks.{i}", True) for i in range(config.icl_blocks)]
    return {
        "encoder": encoder,
        "blocks": jax.tree.map(lambda *leaves: np.stack(leaves), *blocks),
        "decoder": {"norm": norm("icl_predictor.ln"), **mlp("icl_predictor.decoder")},
    }

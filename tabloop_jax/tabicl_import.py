"""Renames and reshapes a TabICLv2 classifier's weights into this package's parameters."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from tabloop_jax.config import ModelConfig
from tabloop_jax.model import Params


def convert_weights(state_dict: Mapping[str, Any], config: ModelConfig) -> Params:
    """Takes `tabicl`'s state dictionary, with values that NumPy can read."""

    def array(name: str) -> np.ndarray:
        return np.asarray(state_dict[name], np.float32)

    def linear(name: str) -> Params:
        return {"kernel": array(f"{name}.weight").T, "bias": array(f"{name}.bias")}

    def norm(name: str) -> Params:
        return {"scale": array(f"{name}.weight"), "bias": array(f"{name}.bias")}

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

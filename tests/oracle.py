"""Runs `tabicl` with random weights. `python -m tests.oracle` rewrites the stored case."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from tests.helpers import DATA

SMALL = {
    "embed_dim": 8,
    "col_num_blocks": 2,
    "col_nhead": 2,
    "col_num_inds": 5,
    "row_num_blocks": 2,
    "row_nhead": 2,
    "row_num_cls": 2,
    "icl_num_blocks": 3,
    "icl_nhead": 4,
    "ff_factor": 3,
}
WIDTHS = (1, 2, 3, 4, 7)
CONTEXT = 13


def write_checkpoint(path, noise, **settings):
    import torch
    from tabicl._model.tabicl import TabICL

    torch.manual_seed(0)
    settings = {"row_rope_interleaved": False, "zero_init": False, **settings}
    model = TabICL(**settings)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += noise * torch.randn_like(weight)
    torch.save({"config": settings, "state_dict": model.state_dict()}, path)
    return model


def numeric_table(columns):
    rng = np.random.default_rng(columns)
    return rng.normal(size=(20, columns)).astype(np.float32), np.arange(20) * 7 % 10


def logits(model, x, y):
    import torch

    with torch.no_grad():
        context = torch.tensor(y[None, :CONTEXT], dtype=torch.float32)
        return model.train()(torch.tensor(x[None]), context)[0].numpy()


def mixed_table(classes):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(
        {
            "heavy": rng.standard_cauchy(120),
            "colour": rng.choice(["red", "Green", "blue"], 120),
            "gaps": np.where(rng.random(120) < 0.2, np.nan, rng.normal(size=120)),
            "constant": 3.0,
            "rare": (np.arange(120) % 50 == 0) * 10,
        }
    )
    return x[:100], np.arange(100) % classes, x[100:]


def probabilities(path, classes):
    from tabicl import TabICLClassifier

    x, y, test = mixed_table(classes)
    peer = TabICLClassifier(
        n_estimators=1, model_path=path, allow_auto_download=False, device="cpu"
    )
    return peer.fit(x, y).predict_proba(test)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "small.ckpt"
        model = write_checkpoint(path, 0.15, **SMALL)
        np.savez_compressed(
            DATA / "tabicl_reference.npz",
            **{name: tensor.numpy() for name, tensor in model.state_dict().items()},
            **{f"logits_{m}": logits(model, *numeric_table(m)) for m in WIDTHS},
            **{f"probabilities_{classes}": probabilities(path, classes) for classes in (3, 25)},
        )

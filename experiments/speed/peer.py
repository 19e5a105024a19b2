"""`tabicl`'s side of each comparison. It runs in a process that does not use JAX."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from experiments.speed.timing import Timing, between_steps, first_and_warm, peak_gb, seconds
from experiments.speed.workloads import TUNING_STEPS, Job
from tabloop_jax.config import MAX_CLASSES, ModelConfig, TrainConfig
from tabloop_jax.tabicl_import import SIZES

Step = Sequence[tuple[int, int, int, int]]  # Each micro-batch's tables, rows, context and columns.


def _settings(config: ModelConfig) -> dict[str, Any]:
    """An untied model that applies as many blocks as this one does by default."""
    sizes = {theirs: getattr(config, ours) for theirs, ours in SIZES.items()}
    sizes["icl_num_blocks"] *= config.loops
    return {**sizes, "row_rope_interleaved": False, "zero_init": False}


def write_checkpoint(config: ModelConfig, path: Path) -> None:
    """Random weights, which both sides then load."""
    import torch
    from tabicl._model.tabicl import TabICL

    torch.manual_seed(0)
    settings = _settings(config)
    torch.save({"config": settings, "state_dict": TabICL(**settings).state_dict()}, path)


def predict(job: Job, checkpoint: Path) -> Timing:
    from tabicl import TabICLClassifier

    return first_and_warm(
        job.work(TabICLClassifier(model_path=checkpoint, allow_auto_download=False))
    )


def finetune(job: Job, checkpoint: Path) -> Timing:
    """An epoch is one step. Its validation is left out, as on our side."""
    from tabicl import FinetunedTabICLClassifier as Peer
    from tabicl._finetune.base import ValidationMetrics

    peer = Peer(
        epochs=TUNING_STEPS, early_stopping=False, model_path=checkpoint, allow_auto_download=False
    )
    with mock.patch.object(Peer, "_validate_current_model", return_value=ValidationMetrics(0.5)):
        return between_steps(job.work(peer), Peer, "_compute_batch_loss")


def train(config: TrainConfig, steps: Sequence[Step], compiled: bool) -> Timing:
    """Gradients and Muon, on unpadded tables that are already on the device."""
    import torch
    from tabicl._model.tabicl import TabICL
    from tabicl.train._muon import Muon

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_float32_matmul_precision("high")
    network = TabICL(**_settings(config.model)).to(device).train()
    model: Callable = torch.compile(network, dynamic=True) if compiled else network
    optimizer = Muon([{"params": list(network.parameters()), "use_muon": True}], lr=1e-4)
    half = config.compute.dtype == "bfloat16"

    def tables(count: int, rows: int, context: int, columns: int) -> tuple:
        y = torch.randint(MAX_CLASSES, (count, rows), device=device)
        return torch.randn(count, rows, columns, device=device), y[:, :context], y[:, context:]

    def run(data: Sequence[list[tuple]]) -> None:
        for step in data:
            for x, shown, hidden in step:
                with torch.autocast(device, torch.bfloat16) if half else contextlib.nullcontext():
                    logits = model(x, shown.float()).flatten(0, 1)
                    loss = torch.nn.functional.cross_entropy(logits, hidden.flatten())
                (loss * len(x) / config.batch_size).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), config.optim.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # Waits for the device.

    data = [list(itertools.starmap(tables, step)) for step in steps]
    first = seconds(lambda: run(data[:1]))
    if compiled or device == "cuda":
        run(data)  # New shapes may compile again.
    return Timing(first, seconds(lambda: run(data)) / len(data), peak_gb())


def prior_seconds(config: TrainConfig, steps: int) -> float:
    """The time that one core takes to make a step's tables."""
    import numpy as np
    import torch
    from tabicl.prior import PriorDataset
    from tabicl.prior.graph_lib._config import PriorConfig

    torch.set_num_threads(1)
    torch.manual_seed(0)
    np.random.seed(0)
    prior = config.prior
    tables = PriorDataset(
        batch_size=config.batch_size,
        batch_size_per_gp=config.group_size,
        min_features=prior.min_columns,
        max_features=prior.max_columns,
        max_seq_len=prior.max_rows,
        min_train_size=prior.min_context,
        max_train_size=prior.max_context,
        prior_type="graph_scm",
        config=PriorConfig(
            filter_unpredictable_datasets=True,
            filter_unpredictable_graphs=True,
            max_n_nodes=prior.max_nodes,
        ),
        n_jobs=1,
    )
    tables.get_batch()
    return seconds(lambda: [tables.get_batch() for _ in range(steps)]) / steps

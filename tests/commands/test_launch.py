"""`python -m experiments...`, as real processes."""

import signal

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

from tabloop_jax import load_weights
from tabloop_jax.checkpoint import load as load_checkpoint
from tabloop_jax.data.saved_tables import save_tables
from tabloop_jax.train.metrics import read_metrics
from tests.commands.processes import SMOKE, finish, job, start, wait_until
from tests.helpers import assert_trees_close, random_table


def test_an_interrupted_run_ends_like_an_unbroken_one(tmp_path):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    settings = (SMOKE, "--config.steps=30")
    output = finish(start("launch", *settings, f"--workdir={unbroken}"))
    sweep = pd.read_csv(unbroken / "depth_sweep.csv")
    assert list(sweep["loops"]) == [1, 2, 3, 4] and f"{sweep['roc_auc'][3]:.4f}" in output
    assert all(imread(unbroken / name).std() > 0.05 for name in ("depth_sweep.png", "training.png"))

    with job(*settings, f"--workdir={broken}", processes=1, devices=1) as (process,):
        wait_until(process, lambda: len(read_metrics(broken)) >= 6)
        process.send_signal(signal.SIGINT)
        assert "saved at step" in finish(process)
    assert load_checkpoint(broken).step == read_metrics(broken)[-1]["step"] < 30
    assert "resuming" in finish(
        start("launch", *settings, f"--workdir={broken}", "--config.sweep=")
    )

    expected, actual = (
        [{**line, "tables_per_second": 0} for line in read_metrics(p)] for p in (unbroken, broken)
    )
    assert actual == expected
    assert [line["step"] for line in actual if "loss" in line] == list(range(1, 31))
    assert [line["step"] for line in actual if "heldout_log_loss" in line] == list(
        range(10, 31, 10)
    )


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--config.stepz=3", "stepz"),
        ("--config.log_every=0", "log_every"),
        ("--config.sweep=nowhere", "nowhere"),
        ("--coordinator=127.0.0.1:1", "--num_processes"),
    ],
)
def test_bad_flags_fail_by_name_before_anything_is_written(tmp_path, flag, named):
    assert named in finish(start("launch", SMOKE, flag, f"--workdir={tmp_path / 'run'}"), status=1)
    assert not (tmp_path / "run").exists()


def test_sampling_the_prior_and_evaluating_on_it(tmp_path):
    finish(
        start("sample_prior", SMOKE, "--tables=9", f"--output={tmp_path / 'tables.npz'}", "--plot")
    )
    with np.load(tmp_path / "tables.npz") as saved:
        assert saved["x"].shape[:2] == saved["y"].shape == (9, 64)
        assert len(set(saved["n_context"])) > 4 and saved["n_features"].min() >= 1
    assert imread(tmp_path / "tables.png").std() > 0.05

    # In the same test, so that the prior is compiled once.
    flags = ("--suite=heldout", SMOKE, "--config.heldout_tables=4", "--n_estimators=1")
    output = finish(start("evaluate", *flags, "--max_loops=2", f"--workdir={tmp_path}"))
    summary = pd.read_csv(tmp_path / "summary.csv", index_col="method")
    assert list(summary.index) == ["bundled k=1", "bundled k=2", "logistic", "forest", "boosting"]
    assert summary["splits"].eq(4).all() and f"{summary['log_loss'].iloc[1]:.4f}" in output
    assert imread(tmp_path / "summary.png").std() > 0.05


def test_a_curriculum_pauses_moves_resumes_and_exports(tmp_path):
    (recipe := tmp_path / "recipe.py").write_text(
        "from experiments.configs import smoke\n"
        "STAGES = (1, 2)\n"
        "def get_config(variant=''):\n"
        "    config = smoke.get_config()\n"
        "    config.stage = int(variant[-1:] or 1)\n"
        "    return config\n"
    )
    settings = [f"--config={recipe}", "--curriculum", "--config.steps=3", "--config.sweep="]
    save_tables(tmp_path / "tables.npz", [random_table(i, 64, 40, 4) for i in range(8)])
    settings += [f"--config.saved_tables={tmp_path / 'tables.npz'}", "--config.heldout_tables=0"]
    settings += [f"--export={tmp_path / 'model.safetensors'}"]
    first, moved = tmp_path / "first", tmp_path / "moved"
    output = finish(start("launch", *settings, f"--workdir={first}", "--stop_after_minutes=0"))
    assert "step 1 of 3" in output and not (tmp_path / "model.safetensors").exists()
    first.rename(moved)
    assert "resuming from step 1" in finish(start("launch", *settings, f"--workdir={moved}"))
    for stage in ("stage1", "stage2"):
        steps = [line["step"] for line in read_metrics(moved / stage) if "loss" in line]
        assert steps == [1, 2, 3]
    exported, trained = (load_weights(p) for p in (tmp_path / "model.safetensors", moved / stage))
    assert_trees_close(exported.params, trained.params, 0)
    assert exported.origin["recipe"]["stage"] == 2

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


def test_sampling_the_prior_and_evaluating_and_training_on_it(tmp_path):
    """With numeric targets. The tests of the prior itself make classes."""
    output, recipe = f"--output={tmp_path / 'tables.npz'}", f"{SMOKE}:regression"
    finish(start("sample_prior", recipe, "--tables=9", output, "--plot"))
    with np.load(tmp_path / "tables.npz") as saved:
        assert saved["x"].shape[:2] == saved["y"].shape == (9, 64)
        assert len(set(saved["n_context"])) > 4 and saved["n_features"].min() >= 1
        assert np.median(saved["y"].std(axis=1, ddof=1)) == pytest.approx(1, abs=1e-4)
        assert np.median([len(set(y)) for y in saved["y"]]) > 10
    assert imread(tmp_path / "tables.png").std() > 0.05

    # In the same test, so that the prior is compiled once.
    flags = ("--suite=heldout", recipe, "--config.heldout_tables=4", "--n_estimators=1")
    output = finish(start("evaluate", *flags, "--max_loops=2", f"--workdir={tmp_path}"))
    summary = pd.read_csv(tmp_path / "summary.csv", index_col="method")
    assert list(summary.index) == ["bundled k=1", "bundled k=2", "ridge", "forest", "boosting"]
    assert summary["splits"].eq(4).all() and f"{summary['r2'].iloc[1]:.4f}" in output
    assert imread(tmp_path / "summary.png").std() > 0.05

    small = ("--config.steps=2", "--config.model.icl_blocks=1", "--config.eval_loops=3")
    output = finish(start("launch", recipe, *small, f"--workdir={tmp_path / 'run'}"))
    # An untrained head is a standard normal, whose loss on one is 1 / (2 sqrt(pi)).
    assert read_metrics(tmp_path / "run")[-1]["heldout_pinball"]["3"] == pytest.approx(
        0.28, abs=0.03
    )
    assert "diabetes" in output and imread(tmp_path / "run" / "depth_sweep.png").std() > 0.05


def test_a_curriculum_pauses_moves_is_interrupted_and_exports(tmp_path):
    (recipe := tmp_path / "recipe.py").write_text(
        "from experiments.configs import smoke\n"
        "STAGES = (1, 2)\n"
        "def get_config(variant=''):\n"
        "    config = smoke.get_config()\n"
        "    config.stage = int(variant[-1:] or 1)\n"
        "    return config\n"
    )
    settings = [f"--config={recipe}", "--curriculum", "--config.steps=30", "--config.sweep="]
    settings += ["--config.model.icl_blocks=1", "--config.depth.max_loops=2"]
    save_tables(tmp_path / "tables.npz", [random_table(i, 64, 40, 4) for i in range(8)])
    settings += [f"--config.saved_tables={tmp_path / 'tables.npz'}", "--config.heldout_tables=0"]
    settings += [f"--export={tmp_path / 'model.safetensors'}"]
    first, moved = tmp_path / "first", tmp_path / "moved"
    output = finish(start("launch", *settings, f"--workdir={first}", "--stop_after_minutes=0"))
    assert "step 1 of 30" in output and not (tmp_path / "model.safetensors").exists()
    first.rename(moved)
    with job(*settings, f"--workdir={moved}", processes=1, devices=4) as (process,):
        wait_until(process, lambda: len(read_metrics(moved / "stage1")) >= 3)
        process.send_signal(signal.SIGINT)
        output = finish(process)
    stopped = read_metrics(moved / "stage1")[-1]["step"]
    assert "resuming from step 1\n" in output and f"saved at step {stopped} of 30" in output
    assert load_checkpoint(moved / "stage1").step == stopped
    finish(start("launch", *settings, f"--workdir={moved}"))
    for stage in ("stage1", "stage2"):
        steps = [line["step"] for line in read_metrics(moved / stage) if "loss" in line]
        assert steps == list(range(1, 31))
    exported, trained = (load_weights(p) for p in (tmp_path / "model.safetensors", moved / stage))
    assert_trees_close(exported.params, trained.params, 0)
    assert exported.origin["recipe"]["stage"] == 2

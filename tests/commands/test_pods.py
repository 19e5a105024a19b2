"""Several processes, signals, kills and a full disk, each against a run that met none of them."""

import re
import signal
import sys
from dataclasses import replace

import jax
import pandas as pd
import psutil
import pytest
from matplotlib.image import imread

from experiments.configs import smoke
from tabloop_jax import TabLoopError, checkpoint, cluster
from tabloop_jax.data.saved_tables import save_tables
from tabloop_jax.train import sources
from tabloop_jax.train.mesh import data_mesh
from tabloop_jax.train.metrics import read_metrics
from tabloop_jax.train.trainer import Paused, train
from tests.commands.processes import SMOKE, finish, job, wait_until
from tests.helpers import assert_trees_close, noise_tables, random_table

RECIPE = replace(smoke.SMOKE, model=replace(smoke.SMOKE.model, icl_blocks=1))


def as_flags(settings, recipe=SMOKE):
    settings = {"model.icl_blocks": 1, **settings}
    return recipe, *(f"--config.{name}={value}" for name, value in settings.items())


def logged(path, name):
    return [line[name] for line in read_metrics(path) if name in line]


def test_devices_processes_micro_batches_and_a_pause_change_only_rounding(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "draw_tables", noise_tables)
    (recipe := tmp_path / "recipe.py").write_text(
        "from experiments.configs.smoke import get_config\n"
        "from tabloop_jax.train import sources\n"
        "from tests.helpers import noise_tables\n"
        "sources.draw_tables = noise_tables\n"
    )
    settings = {"steps": 4, "group_size": 2, "heldout_tables": 7}  # Fewer in a group than devices.
    config = replace(RECIPE, **settings)
    one, four, two = (tmp_path / name for name in ("one", "four", "two"))
    with job(
        *as_flags(settings, f"--config={recipe}"),
        f"--workdir={two}",
        "--platform=cpu",
        "--devices=4",
    ) as pair:
        train(replace(config, micro_batch_rows=1), one, data_mesh(jax.devices()[:1]))
        with pytest.raises(Paused):
            train(config, four, None, lambda: True)
        train(config, four)
        leader, follower = map(finish, pair)
    assert "training" in leader and "training" not in follower
    sweep = pd.read_csv(two / "depth_sweep.csv")
    assert list(sweep["loops"]) == [1, 2, 3, 4] and f"{sweep['roc_auc'][3]:.4f}" in leader
    assert all(imread(two / name).std() > 0.05 for name in ("depth_sweep.png", "training.png"))
    assert [logged(path, "devices") for path in (one, four, two)] == [[1] * 4, [4] * 4, [4] * 4]
    assert len(list((two / "tensorboard").iterdir())) == 1
    for path in (four, two):
        for name in ("loss", "grad_norm", "flops"):
            assert logged(path, name) == pytest.approx(logged(one, name), rel=1e-4)
        (heldout,) = logged(path, "heldout_log_loss")
        assert heldout == pytest.approx(logged(one, "heldout_log_loss")[0], rel=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file size")
def test_a_run_survives_every_kind_of_stop(tmp_path):
    save_tables(tmp_path / "tables.npz", [random_table(i, 24, 16, 4) for i in range(40)])
    settings = {"saved_tables": str(tmp_path / "tables.npz"), "steps": 9999, "heldout_tables": 0}
    settings |= {"checkpoint_every": 9999, "sweep": ""}
    path = tmp_path / "broken"
    flags = *as_flags(settings), f"--workdir={path}", "--paused_status=75"
    always_saving = "--config.checkpoint_minutes=0"

    def newest():
        return int(checkpoint.saved_steps(path)[0].name)

    def after_steps(process, count=3):
        first = len(read_metrics(path))
        wait_until(process, lambda: len(read_metrics(path)) >= first + count)

    def freeze_in_a_save(process):
        process.send_signal(signal.SIGSTOP)
        wait_until(
            process, lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED, 0
        )
        is_saving = any(path.glob("checkpoints/*-tmp/*"))
        process.send_signal(signal.SIGKILL if is_saving else signal.SIGCONT)
        return is_saving

    with job(*flags) as (leader, follower):  # SIGTERM reaches the one that writes nothing.
        after_steps(leader)
        follower.terminate()
        finish(follower, 75)
        assert f"saved at step {len(read_metrics(path))} of 9999" in finish(leader, 75)
    assert newest() == len(read_metrics(path))

    paused_at = newest()
    with job(*flags) as (leader, follower):  # One dies mid-step, and the other does not hang.
        after_steps(leader)
        follower.kill()
        assert leader.wait(timeout=200) not in (0, 75)
    assert newest() == paused_at < len(read_metrics(path))

    with job(*flags, always_saving) as (leader, follower):  # The writer dies mid-save.
        wait_until(leader, lambda: newest() > paused_at)
        wait_until(leader, lambda: freeze_in_a_save(leader), 0.01)
        assert follower.wait(timeout=200) not in (0, 75)
    assert checkpoint.read_latest(path).step == newest() > paused_at

    with job(*flags, processes=1, devices=4) as (alone,):  # The disk fills up before Ctrl-C's save.
        after_steps(alone)
        logs = [path / "metrics.jsonl", *(path / "tensorboard").iterdir()]
        room = max(log.stat().st_size for log in logs) + 30_000
        psutil.Process(alone.pid).rlimit(psutil.RLIMIT_FSIZE, (room, room))
        before = newest()
        alone.send_signal(signal.SIGINT)
        output = alone.communicate(timeout=200)[0]
    assert alone.returncode == 1 and re.search("error: cannot write.*too large.*intact", output)
    assert checkpoint.read_latest(path).step == before

    unbroken, end = tmp_path / "unbroken", before + 5
    for folder in (path, unbroken):
        with pytest.raises(Paused):
            config = replace(RECIPE, **settings)
            train(config, folder, None, lambda folder=folder: len(read_metrics(folder)) == end)
    assert_trees_close(checkpoint.load(path).params, checkpoint.load(unbroken).params, atol=1e-5)
    assert logged(path, "step") == list(range(1, end + 1))
    assert logged(path, "loss") == pytest.approx(logged(unbroken, "loss"), abs=1e-5)
    assert all(folder.name.isdecimal() for folder in (path / "checkpoints").iterdir())


def test_less_than_was_asked_for_is_refused_with_the_remedy():
    cluster.require_devices("cpu", 4)
    with pytest.raises(TabLoopError, match=r"asked for tpu, but JAX runs on cpu.*\[tpu\]"):
        cluster.require_devices("tpu", None)
    with pytest.raises(TabLoopError, match=r"8 devices, but found 4.*--distributed"):
        cluster.require_devices(None, 8)


def test_a_cluster_is_detected_only_without_a_coordinator(monkeypatch):
    calls = []
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda *a, **k: calls.append((*a, *k.values()))
    )
    for values in ((), ("127.0.0.1:1234", 2, 1), ("node1:1234", 2, 1)):
        with cluster.joined(*values):
            pass
    assert calls == [
        (None, None, None, None, None),
        ("127.0.0.1:1234", 2, 1, "deactivate", "127.0.0.1:1234"),
        ("node1:1234", 2, 1, "deactivate", None),
    ]

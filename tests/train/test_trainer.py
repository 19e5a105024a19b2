"""The trainer, in this process. Most runs replay saved tables, which compiles less."""

import dataclasses
import itertools
import json
import shutil
import threading
from dataclasses import replace

import fsspec
import jax
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from scipy import stats

from experiments.configs.smoke import SMOKE
from tabloop_jax import ComputeConfig, TabLoop, TabLoopError, checkpoint, load_weights
from tabloop_jax.config import DepthConfig
from tabloop_jax.data.saved_tables import load_tables, save_tables, table_stream
from tabloop_jax.files import locate
from tabloop_jax.tables import stack
from tabloop_jax.train import step as step_module
from tabloop_jax.train import workdir
from tabloop_jax.train.mesh import data_mesh
from tabloop_jax.train.metrics import read_metrics
from tabloop_jax.train.optimizer import import_state
from tabloop_jax.train.sources import SavedSource
from tabloop_jax.train.trainer import inherited_weights, train
from tabloop_jax.weights import Weights
from tests.helpers import DATA, TINY, assert_trees_close, random_table


def run(config, path, devices=1):
    return train(config, path, data_mesh(jax.devices()[:devices]))


def losses(path):
    return {line["step"]: line["loss"] for line in read_metrics(path) if "loss" in line}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "tables.npz"
    save_tables(path, [random_table(i, 20 + i, 12, 1 + i % 6) for i in range(20)])
    model = replace(TINY, icl_blocks=1)
    return replace(
        SMOKE, model=model, saved_tables=str(path), steps=12, checkpoint_every=4, heldout_tables=0
    )


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    path = tmp_path_factory.mktemp("finished")
    run(config, path)
    return path


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_the_first_loss_is_the_mean_over_tables_and_training_lowers_it(config, finished):
    model, source = TabLoop(config.model), SavedSource(config, data_mesh())
    slots = source.slots(0)
    tables = [source.tables[slot.number] for slot in slots]
    readout = jax.jit(TabLoop(replace(config.model, loops=4)).readout)(
        model.init(0), stack(tables, 64, 6)
    )
    log_p = np.asarray(jax.nn.log_softmax(readout.logits))
    expected = [
        -log_p[slot.loops - 1, i, np.arange(n, len(y)), y[n:]].mean()
        for i, (slot, (_, y, n)) in enumerate(zip(slots, tables, strict=True))
    ]
    logged = losses(finished)
    assert logged[1] == pytest.approx(np.mean(expected), abs=1e-5)
    assert list(logged) == list(range(1, 13)) and logged[12] < logged[1] - 0.05
    assert list((finished / "tensorboard").glob("events.*"))
    assert [path.name for path in checkpoint.saved_steps(finished)] == ["12", "8", "4"]


@pytest.mark.parametrize("damage", ["empty", "truncated", "altered"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(copy, damage):
    last = copy / "checkpoints" / "12"
    if damage == "empty":
        shutil.rmtree(last)
        last.mkdir()
    files = [path for path in (last / "arrays").rglob("d/*") if path.is_file()]
    for path in files:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 0xFF
        path.write_bytes(data if damage == "altered" else data[:10])
    assert checkpoint.read_latest(copy).step == 8


def test_resuming_repeats_the_unbroken_run_exactly(config, finished, copy):
    (copy / "checkpoints" / "12" / "record" / "metadata").write_text("{")
    with (copy / "metrics.jsonl").open("a") as log:
        log.write('{"step": 13, "lo')
    assert_trees_close(run(config, copy), checkpoint.load(finished).params, atol=0)
    untimed = [
        [{**line, "tables_per_second": 0} for line in read_metrics(p)] for p in (copy, finished)
    ]
    assert untimed[0] == untimed[1] and (copy / "damaged" / "12-0").is_dir()


def test_a_checkpoint_resumes_on_another_device_count(config, finished, copy):
    shutil.rmtree(copy / "checkpoints" / "12")
    run(replace(config, micro_batch_rows=64), copy, devices=2)
    assert losses(copy) == pytest.approx(losses(finished), rel=1e-4)


def test_milestones_outlive_pruning_and_a_slow_save_holds_up_no_step(config, tmp_path, monkeypatch):
    write, steps, released = checkpoint.write, itertools.count(1), threading.Event()

    def slow_write(path, saved):
        assert released.wait(timeout=300)  # Step 0's save ends only once step 2 has.
        write(path, saved)

    def release_at_step_two():
        if next(steps) == 2:
            released.set()
        return False

    monkeypatch.setattr(checkpoint, "write", slow_write)
    config = replace(config, milestone_every=5, keep_checkpoints=2)
    train(config, tmp_path, data_mesh(jax.devices()[:1]), release_at_step_two)
    assert [path.name for path in checkpoint.saved_steps(tmp_path)] == ["12", "10", "5"]


class Bucket(MemoryFileSystem):
    """Stands in for Cloud Storage: whole objects, no folders, and writes that may be refused."""

    protocol, root_marker, refused = ("gs", "gcs"), "", None

    @classmethod
    def _strip_protocol(cls, path):
        return str(path).removeprefix("gs://").strip("/")

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb")
        if mode == "wb" and self.refused and self.refused in path:
            raise OSError("Forbidden")
        return super()._open(path, mode, **options)

    def mkdir(self, *_, **__):
        raise AssertionError("a bucket has no folders")


def test_a_workdir_in_a_bucket(config, finished, monkeypatch):
    fsspec.register_implementation("gs", Bucket, clobber=True)
    url, mesh = "gs://bucket/my run", data_mesh(jax.devices()[:1])
    path = locate(url)
    monkeypatch.setattr(Bucket, "refused", "checkpoints/8/record")
    with pytest.raises(TabLoopError, match=r"cannot write gs://bucket/my run/checkpoints/8 .*Forb"):
        run(config, url)
    monkeypatch.setattr(Bucket, "refused", None)
    assert (path / "checkpoints/8/arrays").exists() and checkpoint.load(path).step == 4

    def start_another_run():
        with workdir.claim(path, config):
            return True

    with pytest.raises(TabLoopError, match="taken over"):
        train(config, url, mesh, start_another_run)
    assert [folder.name for folder in (path / "checkpoints").iterdir()] == ["0", "4"]

    assert_trees_close(run(config, url), checkpoint.load(finished).params, atol=0)
    assert losses(path) == losses(finished) and any((path / "tensorboard").iterdir())
    assert [folder.name for folder in checkpoint.saved_steps(path)] == ["12", "8", "4"]
    load_weights(url).save("gs://bucket/model.safetensors")
    exported = load_weights("gs://bucket/model.safetensors").params
    inherited = inherited_weights(replace(config, stage=2, init_from=url))
    assert_trees_close(exported, inherited, atol=0)

    (path / "checkpoints/12/record/metadata").write_text("{")
    assert_trees_close(run(config, url), exported, atol=0)
    assert (path / "damaged/12-0/record/metadata").read_text() == "{"


def test_unusable_workdirs_are_refused_and_left_alone(config, copy):
    before = (copy / "metrics.jsonl").read_text()
    with pytest.raises(TabLoopError, match=r"optim\.muon_lr is 0\.003 there and 0\.5 here"):
        run(replace(config, optim=replace(config.optim, muon_lr=0.5)), copy)
    with workdir.claim(copy, config), pytest.raises(TabLoopError, match="in use"):
        run(config, copy)
    record = copy / "checkpoints" / "12" / "record" / "metadata"
    record.write_text(json.dumps({**json.loads(record.read_text()), "format_version": 2}))
    with pytest.raises(TabLoopError, match="format version 2"):
        run(config, copy)
    for folder in checkpoint.saved_steps(copy):
        shutil.rmtree(folder / "record")
    with pytest.raises(TabLoopError, match="no usable checkpoint"):
        run(config, copy)
    assert (copy / "metrics.jsonl").read_text() == before and len(checkpoint.saved_steps(copy)) == 3


def poison(monkeypatch, steps):
    load = SavedSource.load

    def poisoned(self, batches):
        for batch, tables in load(self, batches):
            yield batch, tables._replace(x=tables.x * np.nan) if batch.step + 1 in steps else tables

    monkeypatch.setattr(SavedSource, "load", poisoned)


def test_non_finite_steps_are_skipped_counted_and_never_saved(config, tmp_path, monkeypatch):
    poison(monkeypatch, {2, 5, 6, 7})
    with pytest.raises(TabLoopError, match="3 steps up to step 7 were not finite"):
        run(replace(config, checkpoint_every=1, max_skipped_in_a_row=3), tmp_path)
    assert list(losses(tmp_path)) == [1, 3, 4]
    assert [line["skipped"] for line in read_metrics(tmp_path)] == [0, 1, 1, 1, 2, 3, 4]
    saved = checkpoint.load(tmp_path)
    assert saved.step == 4 and saved.optimizer["count"] == 3
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((saved.params, saved.optimizer)))


def test_bfloat16_tracks_float32_and_redoes_a_failed_step(config, finished, tmp_path, monkeypatch):
    accumulate = step_module.accumulate

    def fails_at_depth_four(config, params, totals, tables, k):
        totals = accumulate(config, params, totals, tables, k)
        fails = (k[0] == 4) & (not config.compute.float32_columns)
        return jax.tree.map(lambda x: jax.numpy.where(fails, np.nan, x), totals)

    monkeypatch.setattr(step_module, "accumulate", fails_at_depth_four)
    params = run(replace(config, compute=ComputeConfig(dtype="bfloat16")), tmp_path)
    assert losses(tmp_path) == pytest.approx(losses(finished), abs=0.02)
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype("float32")}


def test_a_stage_starts_from_the_weights_before_it(config, finished, copy, tmp_path):
    depth = DepthConfig("poisson", max_loops=10, consistency_weight=1.0)
    second = replace(config, stage=2, init_from=str(finished), steps=1, depth=depth)
    run(second, tmp_path / "second")
    start = checkpoint.load(tmp_path / "second" / "checkpoints" / "0")
    assert_trees_close(start.params, checkpoint.load(finished).params, atol=0)
    assert not any(x.any() for x in jax.tree.leaves(start.optimizer))
    (line,) = read_metrics(tmp_path / "second")
    assert line["consistency"] > 0 and line["loss"] == pytest.approx(
        line["cross_entropy"] + line["consistency"]
    )

    load_weights(finished).save(file := tmp_path / "first.safetensors")
    assert_trees_close(inherited_weights(replace(second, init_from=str(file))), start.params, 0)

    shutil.rmtree(copy / "checkpoints" / "12")
    for change, message in (
        ({"init_from": str(copy)}, "step 8 of 12"),
        ({"init_from": str(tmp_path / "absent")}, "no folder or model file"),
        ({"model": TINY}, "icl_blocks is 1"),
    ):
        with pytest.raises(TabLoopError, match=message):
            run(dataclasses.replace(second, **change), tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_unfinished_weights_are_never_used_in_silence(copy, tmp_path):
    shutil.rmtree(copy / "checkpoints" / "12")
    with pytest.warns(UserWarning, match="step 8 of 12"):
        load_weights(copy)
    checkpoint.write(tmp_path / "fresh", checkpoint.load(copy)._replace(step=0))
    with pytest.raises(TabLoopError, match="overflowed"):
        checkpoint.write(copy, checkpoint.load(copy)._replace(params={"w": np.full(2, np.inf)}))
    with pytest.raises(TabLoopError, match="untrained"):
        load_weights(tmp_path / "fresh")


def test_a_version_1_checkpoint_still_opens():
    saved = checkpoint.load(DATA / "checkpoint_v1")
    assert jax.tree.map(np.shape, saved.params) == jax.tree.map(
        np.shape, TabLoop(saved.config.model).shapes
    )
    state = import_state(saved.config.optim, saved.params, saved.optimizer)
    assert saved.step == 2 and all(isinstance(x, np.ndarray) for x in jax.tree.leaves(state))


def test_saved_tables_are_shuffled_each_epoch_and_checked(tmp_path):
    tables = [random_table(i, 10 + i, 5, 2) for i in range(9)]
    save_tables(tmp_path / "a.npz", tables[:4])
    save_tables(tmp_path / "b.npz", tables[4:])
    stream, size = table_stream(tmp_path, 1, "classification")
    order = [len(stream[i].x) - 10 for i in range(18)]
    assert sorted(order[:9]) == sorted(order[9:]) == list(range(9)) and order[:9] != order[9:]
    assert size == (18, 2) and np.array_equal(stream[0].x, tables[order[0]].x)
    save_tables(tmp_path / "c.npz", [tables[0]._replace(y=tables[0].y + 10)])
    with pytest.raises(TabLoopError, match="table 0: labels"):
        load_tables(tmp_path / "c.npz")


def test_a_regressor_with_feedback_starts_from_a_classifier_and_learns(config, tmp_path):
    model = replace(config.model, injection="none", loops=2, feedback="mlp")
    Weights(model, before := TabLoop(model).init(7)).save(tmp_path / "classifier.safetensors")
    tables = [random_table(i, 24, 12, 1) for i in range(8)]
    save_tables(tmp_path / "tables.npz", [t._replace(y=t.x[:, 0] / 4) for t in tables])
    config = replace(
        config,
        model=replace(model, task="regression"),
        depth=DepthConfig(min_loops=2, max_loops=2),
        init_from=str(tmp_path / "classifier.safetensors"),
        saved_tables=str(tmp_path / "tables.npz"),
    )
    assert_trees_close(inherited_weights(config)["blocks"], before["blocks"], 0)
    run(config, tmp_path / "run")
    levels = np.arange(1, 1000) / 1000
    error = np.stack([t.x[12:] / 4 for t in tables]) - stats.norm.ppf(levels)
    logged = losses(tmp_path / "run")
    assert logged[1] == pytest.approx(np.maximum(levels * error, (levels - 1) * error).mean(), 1e-4)
    assert logged[12] < logged[1] - 0.002

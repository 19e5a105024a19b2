"""The depth studies: their budgets, one real run, and reports of results with known answers."""

import json
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from scipy import stats

from experiments.configs import paper, with_arm
from experiments.configs.depth import INJECTION_ARMS, MAIN_ARMS, STUDIES
from experiments.configs.smoke import SMOKE
from experiments.depth import runs, scan
from experiments.depth.arms import Arm, Study
from experiments.depth.results import Point, Results
from experiments.depth_scaling import report
from tabloop_jax import TabLoopError
from tabloop_jax.tables import stack
from tabloop_jax.train import sources
from tabloop_jax.train.batching import draw_slots
from tabloop_jax.train.flops import training_flops
from tabloop_jax.train.metrics import read_metrics
from tabloop_jax.train.trainer import Paused
from tests.helpers import TINY, noise_tables, random_table


def test_the_paper_size_is_the_papers_recipe():
    study = STUDIES["paper"]["main"]
    steps = {name: study.first_stage(name, 0).steps for name in study.arms}
    assert steps["baseline"] == steps["tabloop"] == 500_000
    assert steps["control"] == pytest.approx(paper.CONTROL_STEPS, rel=0.03)
    for name in ("baseline", "tabloop"):
        ours, theirs = study.second_stage(name, 0, "."), with_arm(paper.STAGE_2, name)
        assert ours.model == theirs.model and ours.depth.max_loops == theirs.depth.max_loops


def test_every_arm_spends_the_same_flops_on_the_same_tables():
    study = replace(STUDIES["cpu"]["main"], arms={**MAIN_ARMS, "2x6": Arm(blocks=2, loops=6)})
    spent, shapes = [], []
    for name in study.arms:
        config = study.first_stage(name, seed=1)
        slots = [slot for step in range(config.steps) for slot in draw_slots(config, step)[:1]]
        spent.append(sum(training_flops(config.model, config.depth, *slot[1:]) for slot in slots))
        shapes.append([slot[:2] for slot in slots[:500]])
        assert round(config.steps * config.optim.warmup_fraction) == 48
    assert max(spent) < 1.02 * min(spent) and all(other == shapes[0] for other in shapes)


def test_the_state_change_is_over_query_rows():
    states = np.random.default_rng(0).normal(size=(3, 1, 12, 4))
    change = runs.state_change(states, stack([random_table(0, 10, 6, 2)], 12, 2))[0]
    queries = states[:, 0, 6:10]
    expected = [np.linalg.norm(queries[k] - queries[k - 1]) for k in (1, 2)]
    np.testing.assert_allclose(
        change[1:], expected / np.linalg.norm(queries[:2], axis=(1, 2)), 1e-5
    )


def test_a_run_resumes_and_its_scores_are_the_trainers(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "draw_tables", noise_tables)
    recipe = replace(SMOKE, model=replace(TINY, icl_blocks=1), steps=5, heldout_tables=7)
    study = Study(recipe, {"a": Arm(1, 3, 1)}, None, 5, 7, loops=(1, 2, 4), members=0)
    folder = tmp_path / "a" / "seed3"
    with pytest.raises(Paused):
        runs.run_arm(study, "a", 3, folder, [], lambda: True)
    with pytest.raises(TabLoopError, match="no seed"):
        Results.load(study, tmp_path)
    runs.run_arm(study, "a", 3, folder, [], lambda: False)
    results, last = Results.load(study, tmp_path), read_metrics(folder / "stage1")[-1]
    assert list(results.means["heldout_log_loss"]) == pytest.approx(
        list(last["heldout_log_loss"].values())
    )
    assert results.curves["flops"].max() == results.models()["flops"].item()


def write_results(study, folder, seeds):
    """A score is its table's, plus 1 / applications, plus a hundredth of the seed for the carry."""
    tables = np.random.default_rng(0).uniform(size=6)
    for (name, arm), seed in ((item, seed) for item in study.arms.items() for seed in seeds):
        stages = (
            [*runs.EARLY] * bool(study.members) + [runs.FINAL] + [runs.CONTINUED] * arm.continued
        )
        loops = study.loops if arm.is_looped else [1]
        table = pd.MultiIndex.from_product(
            [stages, range(6), loops], names=["checkpoint", "dataset", "loops"]
        ).to_frame(index=False)
        loss = tables[table["dataset"]] * (1 + 1 / (arm.blocks * table["loops"]))
        table = table.assign(log_loss=loss + 0.01 * seed * (name == "carry"), state_change=loss)
        (path := folder / name / f"seed{seed}").mkdir(parents=True)
        table.to_csv(path / "heldout.csv", index=False)
        real = table.assign(split=0, classes=3, roc_auc=1 - loss / 2, accuracy=1 - loss / 2)
        real.to_csv(path / "real.csv", index=False)
        table.assign(step=table["dataset"], flops=table["dataset"]).to_csv(path / "curve.csv")
        summary = {"format_version": 1, "parameters": 9, "steps": 5, "flops": 50}
        (path / runs.SUMMARY).write_text(json.dumps(summary))
    return tables


def test_the_main_report_pairs_tables_and_seeds(tmp_path):
    study = replace(STUDIES["cpu"]["main"], loops=(1, 3, 12))
    tables = write_results(study, tmp_path, seeds=(0, 1))
    write_results(replace(study, arms={"control": Arm(4)}), tmp_path, seeds=(2,))
    report(study, "main", tmp_path)
    found = pd.read_csv(tmp_path / "differences.csv").set_index(["first", "second", "measure"])
    lead = found.loc["tabloop k=3", "control k=1", "heldout_log_loss"]
    expected = stats.ttest_rel(tables * (1 + 1 / 12), tables * (1 + 1 / 4)).confidence_interval()
    assert (lead["low"], lead["high"]) == pytest.approx(tuple(expected))
    elo = pd.read_csv(tmp_path / "means.csv").set_index(["arm", "checkpoint", "loops"])["elo"]
    assert elo["tabloop", "stage 1", 3] == pytest.approx(elo["baseline", "stage 1", 1], abs=1)
    assert elo["baseline", "stage 1", 1] == pytest.approx(1000)
    assert elo["control", "stage 1", 1] < 900
    costs = pd.read_csv(tmp_path / "table5.csv")
    assert list(costs["percent_of_first_arm"]) == [100, 33, 100, 400, 33]
    assert all(imread(tmp_path / f"figure{n}.png").std() > 0.05 for n in (1, 3, 4, 5, 7))


def test_the_injection_report_compares_each_arm_with_its_twin(tmp_path):
    study = replace(STUDIES["cpu"]["injection"], loops=(1, 2, 3, 12))
    write_results(study, tmp_path, seeds=(0, 2))
    report(study, "injection", tmp_path)
    found = pd.read_csv(tmp_path / "differences.csv", index_col="first")
    assert len(found) == sum(arm.injection != "add" for arm in INJECTION_ARMS.values())
    assert found.loc["none 1x12 k=12", "second"] == "add 1x12 k=12"
    carry = found.loc[str(Point("carry", runs.FINAL, 3))]
    assert list(carry[["least_seed", "difference", "greatest_seed"]]) == pytest.approx(
        [0, 0.01, 0.02]
    )
    assert imread(tmp_path / "figure6.png").std() > 0.05


def test_the_scan_study_measures_each_distinct_variant_once(tmp_path, monkeypatch):
    measured = []

    def measure(config):
        measured.append(config)
        return {"backprop": config.depth.backprop_loops, "device": jax.default_backend()}

    monkeypatch.setattr(scan, "measure", measure)
    table = scan.study(SMOKE, tmp_path, measuring=True)
    assert scan.study(SMOKE, tmp_path, measuring=True).equals(table) and len(measured) == 16
    assert list(table.query("truncated and unrolled")["backprop"]) == [1, 2, 4, 8, 8, 8]
    assert list(table.query("not truncated and unrolled")["backprop"]) == list(scan.LOOPS)

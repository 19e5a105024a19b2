from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

from experiments.configs.latent import STUDIES
from experiments.latent import problems, results, runs
from experiments.latent.arms import ABLATIONS, BASELINE, LATENT
from tests.commands.processes import finish, start
from tests.helpers import TINY
from tests.inference.common import table

STUDY = STUDIES["cpu"]


def made_up_runs():
    """On validation latent CoT looks best at R = 1, though R = 2 scores better on the test rows."""
    test = {(LATENT, 1): 0.9, (LATENT, 2): 0.5, ("deeper", 1): 1.2}
    return pd.DataFrame(
        {
            "setting": "series",
            "dataset": f"d{i}",
            "metric": "mse",
            "arm": name,
            "rounds": r,
            "score": (i + 1) * (test.get((name, r), 1) + seed / 10),
            "validation": r,
        }
        for name, r, _ in STUDY.arms
        for i in range(6)
        for seed in (-1, 0, 1)
    )


def test_arms_of_one_r_apply_equally_many_blocks():
    assert all(m.icl_blocks * m.loops == 2 * (r + 1) for _, r, m in STUDY.arms)
    assert len({model for *_, model in STUDY.arms}) == 1 + 4 * 3 + len(ABLATIONS)


def test_r_is_chosen_on_validation_and_wins_are_counted():
    table = results.by_rounds(made_up_runs())
    assert table["gain_sd"].to_numpy() == pytest.approx(10)
    wins = results.wins(table, 2).set_index(["arm", "against"])
    assert list(wins.loc[(LATENT, BASELINE), ["wins", "mean_gain", "p"]]) == pytest.approx(
        [6, 10, 2 / 64]
    )
    assert list(wins.loc[("deeper", BASELINE), ["losses", "mean_gain"]]) == pytest.approx([6, -20])
    assert wins.loc[(LATENT, "identity"), "mean_gain"] == pytest.approx(50)
    assert list(results.holm(np.array([0.04, 0.01, 0.03, 0.9]))) == pytest.approx(
        [0.09, 0.04, 0.09, 0.9]
    )


def test_runs_learn_and_resume_and_are_reported(tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()
    x, y = table(200)
    x.assign(target=y).to_csv(data / "table.csv", index=False)
    pd.DataFrame({"v": np.sin(np.arange(300))}).to_parquet(data / "wave.parquet")
    fit = replace(STUDY.tables, steps=150, learning_rate=0.01, query_rows=16)
    model = replace(TINY, icl_blocks=1)
    study = replace(STUDY, model=model, tables=fit, series=fit, short_window=(24, 8))
    loaded = {path.stem: problems.load(path, study) for path in sorted(data.iterdir())}
    parts = loaded["table"].train, loaded["table"].validation, loaded["table"].test
    assert list(map(len, parts)) == [140, 20, 40] and len(set(np.concatenate(parts))) == 200

    first = runs.run_all(study.arms[:1], loaded, [0, 1], tmp_path / "cache")
    assert (first.query("dataset == 'table'")["score"] > 0.9).all()
    assert (first.query("dataset == 'wave'")["score"] < 0.3).all() and first["score"].is_unique
    for kind in (problems.TableProblem, problems.SeriesProblem):
        monkeypatch.setattr(kind, "run", None)
    pd.testing.assert_frame_equal(
        runs.run_all(study.arms[:1], loaded, [0, 1], tmp_path / "cache"), first
    )


def test_the_command_reports_and_leaves_out_what_it_cannot_use(tmp_path):
    (data := tmp_path / "data" / "deep").mkdir(parents=True)
    pd.DataFrame({"v": np.sin(np.arange(900))}).to_parquet(data / "wave.parquet")
    (data / "notes.csv").write_text("name,credit\na,b\n")
    (config := tmp_path / "config.py").write_text(
        "from experiments.configs.latent import STUDIES\n"
        "from experiments.latent.problems import SeriesProblem\n"
        "SeriesProblem.run = lambda _, m, seed: [{'mse': m.loops + seed, 'validation': 1}]\n"
    )
    out = tmp_path / "out"
    finish(start("latent_cot", f"--data={data.parent}", f"--workdir={out}", f"--config={config}"))
    assert list(pd.read_csv(out / "failures.csv")["dataset"]) == ["notes"]
    gains = pd.read_csv(out / "gain_by_rounds.csv").query("arm == @LATENT")
    assert list(gains["mean_gain"]) == [-50, -100, -200]
    assert all(
        imread(out / f"{name}.png").std() > 0.05
        for name in ("per_dataset", "wins", "gain_by_rounds")
    )

import json
import os
from types import SimpleNamespace

import numpy as np
import openml
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss, mean_pinball_loss, roc_auc_score

from experiments.report import compare
from tabloop_jax import TabLoopError, TabLoopRegressor
from tabloop_jax.evaluation import suites, sweep

X, Y = load_wine(return_X_y=True, as_frame=True)


def write_task(cache, number, kind):
    """A task with 4 repeats of 3 folds over 12 rows, as the OpenML client caches it."""
    task, data = (cache / part / str(number) for part in ("tasks", "datasets"))
    task.mkdir(parents=True), data.mkdir(parents=True)
    oml = 'xmlns:oml="http://openml.org/openml"'
    (task / "task.xml").write_text(f"""<oml:task {oml}><oml:task_id>{number}</oml:task_id>
        <oml:task_type_id>{kind}</oml:task_type_id><oml:task_type>any</oml:task_type>
        <oml:input name="source_data"><oml:data_set><oml:data_set_id>{number}</oml:data_set_id>
        <oml:target_feature>y</oml:target_feature></oml:data_set></oml:input>
        <oml:input name="estimation_procedure"><oml:estimation_procedure>
        <oml:type>crossvalidation</oml:type><oml:data_splits_url>http://127.0.0.1:9/s
        </oml:data_splits_url><oml:parameter name="number_repeats">4</oml:parameter>
        <oml:parameter name="number_folds">3</oml:parameter>
        </oml:estimation_procedure></oml:input></oml:task>""")
    lines = ["@relation s", "@attribute type {TRAIN,TEST}"]
    lines += [f"@attribute {name} numeric" for name in ("rowid", "repeat", "fold")] + ["@data"]
    for repeat, fold, row in np.ndindex(4, 3, 12):
        lines.append(f"{'TEST' if (row + repeat) % 3 == fold else 'TRAIN'},{row},{repeat},{fold}")
    (task / "datasplits.arff").write_text("\n".join(lines))
    (data / "description.xml").write_text(f"""<oml:data_set_description {oml}>
        <oml:id>{number}</oml:id><oml:name>toy</oml:name><oml:version>1</oml:version>
        <oml:description>d</oml:description><oml:format>ARFF</oml:format>
        <oml:url>http://127.0.0.1:9/d</oml:url><oml:upload_date>2025-01-01</oml:upload_date>
        <oml:parquet_url>http://127.0.0.1:9/b/dataset_{number}.pq</oml:parquet_url>
        </oml:data_set_description>""")
    features = "".join(
        f"""<oml:feature><oml:index>{i}</oml:index><oml:name>{name}</oml:name>
        <oml:data_type>nominal</oml:data_type><oml:nominal_value>a</oml:nominal_value>
        <oml:nominal_value>b</oml:nominal_value></oml:feature>"""
        for i, name in enumerate("xy")
    )
    (data / "features.xml").write_text(f"<oml:data_features {oml}>{features}</oml:data_features>")
    table = pd.DataFrame({"x": list("aabb" * 3), "y": list("ab" * 6)}, dtype="category")
    table.to_parquet(data / f"dataset_{number}.pq")


def test_tabarena_reads_the_clients_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(openml.config, "server", "http://127.0.0.1:9/api/v1/xml")
    monkeypatch.setattr(openml.config, "_root_cache_directory", tmp_path)
    monkeypatch.setattr(openml._api_calls, "_send_request", None)  # Any request is an error.
    for number, kind in ((1, 1), (2, 2)):
        write_task(tmp_path / openml.config.get_cache_directory(), number, kind)
    with pytest.raises(TabLoopError, match="by their ids"):
        suites.tabarena([], lite=True)
    monkeypatch.setattr(openml.study, "get_suite", {457: SimpleNamespace(tasks=[1, 2])}.get)
    problem, regression = (entry.load() for entry in suites.tabarena([], lite=False))
    assert regression is None and problem.name == "toy" and list(problem.x) == ["x"]
    assert len(problem.splits) == 12 and list(problem.labels) == [0, 1] * 6
    assert list(problem.splits[3 * 1 + 2][1]) == [1, 4, 7, 10]
    ((train, test),) = suites.tabarena([1], lite=True)[0].load().splits
    assert list(test) == [0, 3, 6, 9] and len(train) == 8
    monkeypatch.setattr(suites, "_TABARENA_SMALL", 12)
    assert len(suites.tabarena([1], lite=False)[0].load().splits) == 9


def test_talent_reads_text_arrays_but_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for name, kind, level in (
        ("a", "binclass", "red"),
        ("b", "regression", "red"),
        ("c", "multiclass", MakesAFolder()),
    ):
        (folder := tmp_path / name).mkdir()
        (folder / "info.json").write_text(json.dumps({"task_type": kind}))
        for part, n in (("train", 6), ("val", 3), ("test", 2)):
            np.save(folder / f"N_{part}.npy", np.full((n, 2), n))
            np.save(folder / f"C_{part}.npy", np.array([[level]] * (n - 1) + [[part]], object))
            np.save(folder / f"y_{part}.npy", np.arange(n) % 2 + 5)
    good, regression, unsafe = suites.talent_folder(tmp_path)
    _, x, labels, ((train, test),) = good.load()
    assert x.iloc[test].to_numpy().tolist() == [[2, 2, "red"], [2, 2, "test"]]
    assert list(labels[train]) == [0, 1] * 3 and regression.load() is None
    with pytest.raises(TabLoopError, match="not plain data"):
        unsafe.load()
    assert not (tmp_path / "made").exists()


def test_a_rerun_does_only_what_is_missing_or_changed(tmp_path):
    (data := tmp_path / "data").mkdir()
    X.assign(target=Y).to_parquet(data / "wine.parquet")
    X[:100].assign(target=Y[:100]).to_csv(data / "wine.csv", index=False)
    X.to_csv(data / "unlabelled.csv", index=False)
    forest, calls = sweep.baseline("forest"), []

    def flaky(*split):
        calls.append(1)
        if len(calls) == 2:
            raise MemoryError
        return forest.run(*split)

    def run():
        entries = suites.folder(str(data), 2, 60, 30)
        return sweep.evaluate(entries, [forest._replace(run=flaky)], tmp_path / "cache")

    assert list(run().failures["dataset"]) == ["unlabelled", "wine.csv"] and len(calls) == 4
    scores, failures = run()
    assert len(calls) == 5 and len(scores) == 4 and "target" in failures["error"].item()

    train, test = suites.folder(str(data), 2, 60, 30)[2].load().splits[1]
    model = RandomForestClassifier(random_state=0)
    values = np.column_stack([X, np.zeros(len(X))])
    proba = model.fit(values[train], Y[train]).predict_proba(values[test])
    assert (len(train), len(test)) == (60, 30) and not set(train) & set(test)
    assert list(scores.iloc[3][["roc_auc", "log_loss"]]) == pytest.approx(
        [roc_auc_score(Y[test], proba, multi_class="ovr"), log_loss(Y[test], proba)]
    )

    X.assign(target=Y, ash=0.0).to_parquet(data / "wine.parquet")
    assert len(run().scores) == 4 and len(calls) == 7


def test_regression_is_scored_and_compared(tmp_path):
    (data := tmp_path / "data").mkdir()
    X.rename(columns={"proline": "target"}).to_csv(data / "wine.csv", index=False)
    assert suites.usual_task(str(data)) == "regression"
    with pytest.raises(TabLoopError, match="looks continuous"):
        suites.folder(str(data), 1, 100, 30)[0].load()
    entries, model = suites.folder(str(data), 1, 100, 30, "regression"), TabLoopRegressor(n_loops=1)
    methods = [sweep.checkpoint("ours", model, 1), *map(sweep.baseline, ("ridge", "forest"))]
    scores, failures = sweep.evaluate(entries, methods, tmp_path / "cache")
    _, x, y, ((train, test),) = entries[0].load()
    model.fit(x.iloc[train], y[train])
    levels = np.arange(1, 10) / 10
    deciles = model.predict_quantiles(x.iloc[test], levels).T
    pinball = np.mean(
        [mean_pinball_loss(y[test], q, alpha=a) for q, a in zip(deciles, levels, strict=True)]
    )
    expected = [model.score(x.iloc[test], y[test]), pinball / y[test].std()]
    assert failures.empty and list(scores.loc[0, ["r2", "pinball"]]) == pytest.approx(expected)
    compare(scores, None, tmp_path)
    summary = pd.read_csv(tmp_path / "summary.csv")
    assert summary["elo"].argmax() == summary["r2"].argmax()
    assert set(pd.read_csv(tmp_path / "pairs.csv")["metric"]) == {"r2"}

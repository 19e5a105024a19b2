import numpy as np
import pandas as pd
import pytest

from tabloop_jax import TabLoopClassifier, TabLoopRegressor, cli, load_weights, weights
from tabloop_jax.data.table_files import read_features, read_labelled
from tabloop_jax.data.targets import guess_task
from tests.helpers import DATA

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "amount": np.round(RNG.normal(1500, 900, 120), 2),
        "note": RNG.choice(["plain", "a, b; c", 'two\nlines "quoted"', "é"], 120),
        "day": pd.date_range("2024-01-01", periods=120),
        "count": RNG.integers(9, size=120),
    }
)
TABLE["y"] = np.where(TABLE["amount"] > 1500, "007", "NA")
TABLE.loc[[3, 104], "amount"] = np.nan


def plain(table, **options):
    return table.to_csv(index=False, **options)


def grouped(table):
    return plain(table.assign(amount=table["amount"].map("${:,.2f}".format, na_action="ignore")))


STYLES = {
    "plain": plain,
    "european": lambda t: plain(t, sep=";", decimal=",", date_format="%d.%m.%Y"),
    "windows": lambda t: "\ufeff" + plain(t, lineterminator="\r\n", date_format="%m/%d/%Y"),
    "tabs and markers": lambda t: plain(t, sep="\t", na_rep="N/A"),
    "title": lambda t: "Customers in 2024\n\n" + plain(t),
    "padded title and empty rows": lambda t: "Customers,,,,\n,,,,\n" + plain(t) + ",,,,\n\n",
    "upper-case, reordered header": lambda t: plain(
        t.rename(columns=str.upper)[["COUNT", "Y", "DAY", "NOTE", "AMOUNT"]]
    ),
    "saved index": lambda t: t.to_csv(),
    "currency": grouped,
}


def predict(folder, train, test, *extra):
    (folder / "train.csv").write_bytes(train.encode() if isinstance(train, str) else train)
    (folder / "test.csv").write_bytes(test.encode())
    paths = [f"--{name}={folder / name}.csv" for name in ("train", "test", "output")]
    return cli.main(["predict", *paths, "--target=y", *extra])


@pytest.fixture(scope="module")
def expected():
    x = TABLE.drop(columns="y")
    return TabLoopClassifier().fit(x[:100], TABLE["y"][:100]).predict_proba(x[100:])


def check(output, expected):
    assert list(output) == ["y", "proba_007", "proba_NA"]
    np.testing.assert_allclose(output.iloc[:, 1:], expected, atol=1e-5)
    assert list(output["y"]) == [["007", "NA"][i] for i in expected.argmax(axis=1)]


@pytest.mark.parametrize("style", STYLES)
def test_files_as_people_save_them(tmp_path, expected, style):
    write = STYLES[style]
    train = plain if style.startswith("upper") else write
    assert predict(tmp_path, train(TABLE[:100]), write(TABLE[100:])) == 0
    check(pd.read_csv(tmp_path / "output.csv", dtype={"y": str}, keep_default_na=False), expected)


def test_the_training_file_settles_what_a_short_test_file_leaves_open(tmp_path):
    (tmp_path / "train.csv").write_text(
        ";n;day;kind;y\n0;1.234 kg;31/01/2021;y;p\n1;2,5 kg;01/02/2021;10%;q\n"
    )
    (tmp_path / "test.csv").write_text("n;day;kind\n1.234 kg;03/04/2021;10%\n")
    training = read_labelled(tmp_path / "train.csv", "y")
    assert list(training.x["n"]) == ["1234", "2.5"] and list(training.y) == ["p", "q"]
    (row,) = read_features(tmp_path / "test.csv", training).itertuples(index=False)
    assert tuple(row) == ("1234", pd.Timestamp("2021-04-03", tz="UTC"), "10%")


def test_parquet_beside_csv(tmp_path, expected):
    TABLE[:100].to_parquet(train := tmp_path / "train [1].parquet")
    (test := tmp_path / "test [1].csv").write_text(plain(TABLE[100:].drop(columns="y")), "utf-8")
    output = tmp_path / "new" / "out.parquet"
    assert not cli.main(
        ["predict", f"--train={train}", f"--test={test}", "--target=y", f"--output={output}"]
    )
    check(pd.read_parquet(output), expected)


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ("a,b\n1,2\n", "a\n1\n", "no column 'y'; it has 'a', 'b'"),
        ("a,b,y\n1,2,p\n", "a\n1\n", "no column 'b'"),
        ("a,y\n1,p\n2,\n", "a\n1\n", "'y' is empty in data row 2"),
        ("a,a,y\n1,2,p\n", "a\n1\n", "more than one column named 'a'"),
        ("a;y\n1,234;p\n2,500;q\n", "a\n1\n", "'1,234' could be decimal"),
        ("a,y\n01/02/2024,p\n03/04/2024,q\n", "a\n1\n", "day first or month first"),
        ("a,y\n", "a\n1\n", "has no rows"),
        ("", "a\n1\n", "train.csv"),
        ("a,y\né,p\n".encode("utf-16"), "a\n1\n", "UTF-8"),
        ("a,y\n1,p\n2,q,extra\n3,p\n", "a\n1\n", "row 2 has a value in a column with no"),
        ("a;y\n999;p\n1.200;q\n", "a\n1\n", "'1.200' could be decimal"),
        (plain(TABLE.assign(y=TABLE["amount"]), na_rep="NA"), plain(TABLE), "'NA' in data row 4"),
    ],
    ids=range(12),
)
def test_errors_are_one_line_and_lose_nothing(tmp_path, capsys, train, test, message):
    (tmp_path / "output.csv").write_text("earlier")
    assert predict(tmp_path, train, test) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and (tmp_path / "output.csv").read_text() == "earlier"


def test_an_input_is_never_overwritten(tmp_path, capsys):
    (tmp_path / "output.csv").symlink_to(tmp_path / "test.csv")
    assert predict(tmp_path, plain(TABLE), "kept") == 1
    assert (
        "also an input" in capsys.readouterr().err and (tmp_path / "test.csv").read_text() == "kept"
    )


def test_a_tilde_is_the_same_folder_for_saving_loading_and_guarding(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    load_weights().save("~/m.safetensors")
    before = (path := tmp_path / "m.safetensors").read_bytes()
    words = ["export", "--half", "--checkpoint=~/m.safetensors"]
    assert cli.main([*words, f"--output={path}"])
    assert "also an input" in capsys.readouterr().err and path.read_bytes() == before
    assert cli.main([*words, f"--output={path}/below.safetensors"])
    assert "not a folder" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"end it in \.safetensors"):
        load_weights().save("~/m.pt")


def test_a_few_fractions_in_parquet_are_classes(tmp_path):
    pd.DataFrame({"x": 1, "y": [0.5, 1, 1, 1.5] * 5}).to_parquet(data := tmp_path / "t.parquet")
    words = [f"--train={data}", f"--test={data}", "--target=y", f"--output={tmp_path / 'o.csv'}"]
    assert not cli.main(["predict", *words])
    assert list(pd.read_csv(tmp_path / "o.csv").iloc[0]) == [1, 0.25, 0.5, 0.25]


def test_evaluate(tmp_path, capsys):
    (tmp_path / "table.csv").write_text(plain(TABLE), "utf-8")
    assert not cli.main(
        ["evaluate", f"--data={tmp_path / 'table.csv'}", "--target=y", "--max-loops=4"]
    )
    lines = capsys.readouterr().out.splitlines()[3:-1]
    assert [line[:11] for line in lines] == [
        *(f"Tab-Loop, {k}" for k in range(1, 5)),
        "gradient bo",
    ]
    assert all(float(line.split()[-4]) > 0.9 for line in lines)


def test_export(tmp_path):
    output = tmp_path / "model.safetensors"
    assert not cli.main(["export", f"--checkpoint={DATA / 'checkpoint_v1'}", f"--output={output}"])
    exported, original = load_weights(output), load_weights(DATA / "checkpoint_v1")
    assert exported.config == original.config and exported.origin["step"] == 2
    np.testing.assert_array_equal(
        exported.params["encoder"]["cls"], original.params["encoder"]["cls"]
    )
    assert not cli.main(
        ["export", f"--checkpoint={output}", f"--output={tmp_path / 'h.safetensors'}", "--half"]
    )
    half = load_weights(tmp_path / "h.safetensors").params["encoder"]["cls"]
    assert (
        half.dtype == np.float32 and (half == original.params["encoder"]["cls"].astype("f2")).all()
    )


@pytest.mark.parametrize("style", ["plain", "european", "currency"])
def test_a_numeric_target(tmp_path, capsys, style):
    table = TABLE.drop(columns="y").fillna(0)
    x, y = table.drop(columns="amount"), table["amount"]
    model = TabLoopRegressor().fit(x[:100], y[:100])
    files = map(STYLES[style], (table[:100], table[100:]))
    assert not predict(tmp_path, *files, "--target=amount", "--quantiles=0.1,0.9")
    output = pd.read_csv(tmp_path / "output.csv")
    assert "task: regression" in capsys.readouterr().out
    assert list(output) == ["amount", "amount_q0.1", "amount_q0.9"]
    np.testing.assert_allclose(output, model.predict_with_quantiles(x[100:], [0.1, 0.9]), atol=0.1)


@pytest.mark.parametrize(
    ("values", "task"),
    [
        ([0.5, 1.5] * 9, "classification"),
        ([3, 5, 9] * 9, "classification"),
        ([0, 1, 2], "classification"),
        (list(range(1, 41)) * 3, "classification"),
        ([f"{i:03}" for i in range(0, 200, 3)], "classification"),
        ([f"{i / 7:06.2f}" for i in range(99)], "regression"),
        ([120, 340, 95, 410], "regression"),
        (list(range(18, 80)) * 9, "regression"),
        ([i / 2 for i in range(12)] * 9, "regression"),
        (["NA", "unknown", *range(5, 90)], "regression"),
        ([*(f"<{i}" for i in range(20)), *range(20, 90)], "regression"),
    ],
)
def test_the_task_is_judged_from_the_values(values, task):
    assert guess_task(pd.Series(values).astype(str)) == task


def test_the_task_can_be_overruled(tmp_path, capsys):
    (data := tmp_path / "table.csv").write_text(plain(TABLE.assign(y=TABLE["count"] // 3)), "utf-8")
    words = ["evaluate", f"--data={data}", "--max-loops=1", "--folds=2"]
    assert not cli.main([*words, "--target=y", "--task=regression"])
    task, _, header, ours, *_ = capsys.readouterr().out.splitlines()
    assert task == "task: regression" and header.split()[0] == "r2" and float(ours.split()[3]) > 0.9
    data.write_text(plain(TABLE.dropna()), "utf-8")
    assert cli.main(
        [*words, "--target=amount", f"--checkpoint={weights.BUNDLED['classification']}"]
    )
    assert "looks continuous" in capsys.readouterr().err

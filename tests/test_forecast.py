import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread

from tabloop_jax import TabLoopError, TabLoopForecaster, cli
from tabloop_jax.data.series import regular
from tabloop_jax.data.table_files import read_series
from tabloop_jax.files import is_our_figure
from tabloop_jax.forecast import baselines
from tabloop_jax.forecast.forecaster import BLOCKS
from tabloop_jax.forecast.network import PatchNetwork
from tabloop_jax.forecast.windows import Series, errors

DAYS = pd.date_range("2021-01-01", periods=207)
WAVE = 5000 + 900 * np.sin(2 * np.pi * np.arange(207) / 7)
TABLE = pd.DataFrame({"day": DAYS, "sales": WAVE.round(2)})[:200]


@pytest.mark.filterwarnings("ignore:.*missing times")
@given(
    st.sampled_from(["15min", "h", "D", "B", "W", "MS", "ME", "QE", "YS", "BME"]),
    st.sampled_from([None, "Europe/Paris"]),
    st.integers(0, 999),
)
def test_shuffled_repeated_and_missing_times_return_to_their_grid(step, zone, seed):
    rng, times = (
        np.random.default_rng(seed),
        pd.date_range("2001-03-01", periods=63, freq=step, tz=zone),
    )
    kept = np.array([0, 59, *rng.permutation(60)[:55]])
    grid = regular(pd.DataFrame({"t": times[kept], "v": kept}), None, ahead=3)
    assert list(grid.index) == list(times)
    np.testing.assert_array_equal(grid["v"], [i if i in kept else np.nan for i in range(63)])


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([*DAYS[:9], DAYS[4]], "2021-01-05 00:00:00 has rows that differ"),
        ([*DAYS[:9], pd.NaT], "empty in data row 10"),
        ([*DAYS[:9].astype(str), "Total"], "'Total', not a date"),
        ([*DAYS[:9], DAYS[9] + pd.Timedelta("3h")], "03:00:00 is off the steps"),
        ([*DAYS[:9], pd.Timestamp("2121-01-01")], "most times are missing"),
        ([f"01-Jan-{year}" for year in range(63, 73)], "years with four digits"),
        ([f"Jan-{year}" for year in range(10, 20)], "'Jan-10', not a date"),
    ],
)
def test_bad_times_are_named(times, message):
    with pytest.raises(TabLoopError, match=message):
        regular(pd.DataFrame({"t": times, "v": range(10)}), "t")


@pytest.mark.filterwarnings("ignore:.*have no values")
@pytest.mark.parametrize(
    "text",
    [
        TABLE[::-1].to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y"),
        "Sales by day\n\n" + TABLE.to_csv(index=False, date_format="%m/%d/%Y") + ",\n",
        TABLE.set_index("day").rename_axis(None).to_csv(),
        TABLE.to_csv(),
        TABLE.to_csv(index=False) + "2021-07-20,\n2021-07-21,\n",
        TABLE.rename(columns={"day": "Date"}).to_csv(index=False, date_format="%Y%m%d"),
    ],
    ids=range(6),
)
def test_files_as_people_save_them(tmp_path, text):
    (path := tmp_path / "series.csv").write_text(text)
    grid = regular(*read_series(path))
    assert list(grid.index) == list(TABLE["day"]) and list(grid) == ["sales"]
    np.testing.assert_allclose(grid["sales"], TABLE["sales"])


def test_nothing_after_the_training_part_reaches_a_training_window_or_the_scale():
    values = np.column_stack([WAVE, np.where(np.arange(207) % 10 == 9, np.nan, WAVE)])
    later = np.where(np.arange(207)[:, None] < 100, values, 1e9)
    a, b = (Series(v, 100, 16, 8).draw(np.random.default_rng(0), 2000) for v in (values, later))
    np.testing.assert_array_equal(np.hstack(a), np.hstack(b))
    past, future = Series(np.arange(207.0)[:, None], 100, 16, 8).between(100, 150)
    times = np.hstack([past, future]) * np.arange(100).std() + 49.5
    np.testing.assert_allclose(times, np.arange(84, 127)[:, None] + np.arange(24), atol=1e-3)


@pytest.mark.parametrize("name", baselines.MODELS)
def test_the_simple_forecasters_continue_a_wave(name):
    series = Series(WAVE[:, None], 150, 20, 10)
    assert errors(baselines.MODELS[name](series), series.between(150, 207))["mse"] < 1e-4


def test_the_command_continues_a_series_with_gaps(tmp_path, capsys):
    TABLE.drop([50, 51, 190]).to_csv(data := tmp_path / "sales.csv", index=False)
    words = [f"--data={data}", f"--output={tmp_path / 'out.csv'}", "--horizon=7", "--rounds=1"]
    assert not cli.main(["forecast", *words, "--steps=100", "--lookback=24"])
    assert "3 missing times" in capsys.readouterr().err
    future = pd.read_csv(tmp_path / "out.csv")
    assert list(future["day"]) == list(DAYS[200:].astype(str))
    assert (
        np.abs(future["sales"] - WAVE[200:]).max() < 250
        and imread(tmp_path / "out.png").std() > 0.02
    )
    assert is_our_figure(tmp_path / "out.png")


def test_refusals():
    with pytest.raises(TabLoopError, match="bring a longer series"):
        TabLoopForecaster(horizon=100).fit(WAVE)
    with pytest.raises(TabLoopError, match="horizon must be a whole number"):
        TabLoopForecaster(horizon=0).fit(WAVE)


@pytest.mark.parametrize(
    ("times", "following"),
    [
        ([2003, 2002, 2002, 2001, 2000], 2004),
        ([202310, 202311, 202312, 202401], pd.Timestamp("2024-02-01")),
        (["2023-12-30", "2024-01-30", "2024-02-29", "2024-03-30"], pd.Timestamp("2024-04-30")),
        (pd.date_range("2024-03-29", periods=5, tz="CET").astype(str), pd.Timestamp("2024-04-03")),
        (["Mar 2020", "Feb 2020", "Jan 2020"], pd.Timestamp("2020-04-01")),
        (["11/2019", "12/2019", "01/2020", "02/2020"], pd.Timestamp("2020-03-01")),
        ([f"2024-01-0{day}T00:00+05:30" for day in "123"], pd.Timestamp("2024-01-04")),
        (pd.date_range("1700", "2019", freq="YS", unit="ns"), pd.Timestamp("2020")),
    ],
)
def test_other_calendars(times, following):
    grid = regular(pd.DataFrame({"Year": times, "v": 1.5}), None, ahead=1)
    assert grid.index[-1] == following and grid["v"].isna().sum() == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('v\n1\n2\n""\n4\n\n', "after data row 2"),
        (TABLE.to_csv(index=False, header=False), "add a row of column names"),
        ("5.5\n6\n7\n8\n", "add a row of column names"),
        ("Date,v\nQ3 20,1\nQ2 20,2\nQ1 20,3\n", "'Q3 20', not a date"),
    ],
    ids=range(4),
)
def test_an_ambiguous_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "series.csv").write_text(text)
    with pytest.raises(TabLoopError, match=message):
        regular(*read_series(path))


@pytest.mark.parametrize("index", [pd.Index([2003, 2002, 2001], name="year"), DAYS[2::-1].date])
def test_an_index_of_times_orders_a_frame_and_its_parquet_file(tmp_path, index):
    (table := pd.DataFrame({"v": [3.0, 2.0, 1.0]}, index)).to_parquet(path := tmp_path / "v.pq")
    assert list(regular(*read_series(path))["v"]) == list(regular(table, None)["v"]) == [1, 2, 3]


def test_old_row_numbers_do_not_undo_a_sort():
    with pytest.raises(TabLoopError, match="reset_index"):
        regular(TABLE.sort_values("sales")[["sales"]], None)


def test_a_flat_past_gives_a_flat_forecast():
    network = PatchNetwork(BLOCKS, 16, 4)
    assert not jax.jit(network.forecast)(network.init(0), np.zeros((1, 16))).any()


def test_a_picture_that_was_not_named_is_not_replaced(tmp_path, capsys):
    (picture := tmp_path / "sales.png").write_text("mine")
    assert cli.main(["forecast", "--data=unread.csv", f"--output={tmp_path / 'sales.csv'}"])
    assert "--plot" in capsys.readouterr().err and picture.read_text() == "mine"


def test_a_channel_that_starts_late_is_not_scored():
    late = np.where(np.arange(207) < 160, np.nan, 1e6 * WAVE)
    past, future = Series(np.column_stack([WAVE, late]), 150, 16, 8).between(150, 207)
    assert np.nanmax(np.abs(future)) < 2 and np.isfinite(past[-1]).all()

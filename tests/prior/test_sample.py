import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.configs.smoke import SMOKE
from tabloop_jax.config import PriorConfig
from tabloop_jax.prior import Lanes, Request, draw_shape, machine, sample_tables
from tabloop_jax.tables import unstack

RNG = np.random.default_rng(0)
ROWS = RNG.integers(48, 65, 48, np.int32)
REQUEST = Request(np.arange(48, dtype=np.int32), ROWS, ROWS // 2, RNG.integers(1, 7, 48, np.int32))


def sample(request=REQUEST, seed=0, **options):
    return jax.device_get(
        sample_tables(jax.random.key(seed), request, SMOKE.prior, **{"rows": 64, **options})
    )


def test_delivered_tables_keep_the_guarantees():
    tables = sample()
    assert np.isfinite(tables.x).all() and np.abs(tables.x).max() <= 100
    assert (tables.n_columns >= 1).all() and (tables.n_columns <= REQUEST.columns).all()
    deviations = []
    for padded, (x, y, context) in zip(tables.x, unstack(tables), strict=True):
        assert np.count_nonzero(padded) == np.count_nonzero(x) and np.ptp(x, axis=0).all()
        assert set(y[:context]) == set(y[context:]) <= set(range(10)) and len(set(y)) >= 2
        deviations.extend(x.std(axis=0, ddof=1))
    assert np.median(deviations) == pytest.approx(1, abs=1e-4) and max(deviations) < 1.01
    assert len({x.tobytes() for x in tables.x}) == 48


def test_a_table_depends_on_its_key_and_index_alone():
    order = RNG.permutation(48)
    request = Request(*(field[order] for field in REQUEST))
    request.rows[40:] = 0
    shuffled, tables = sample(request), sample()
    np.testing.assert_array_equal(shuffled.x[:40], tables.x[order[:40]])
    np.testing.assert_array_equal(shuffled.y[:40], tables.y[order[:40]])
    assert not shuffled.x[40:].any()
    assert (sample(seed=1).x != tables.x).any(axis=(1, 2)).all()


def test_batched_lanes_and_more_padding_make_the_same_tables():
    # The skipped entries leave lanes idle, with nothing valid to work on.
    request = Request(*(np.pad(field, (0, 9)) for field in REQUEST))
    batched, tables = sample(request, rows=72, lanes=Lanes(count=7, batch=5, tile=8)), sample()
    assert not batched.x[48:].any()
    # Rounding differs, and a threshold now and then turns that into another value.
    agreement = np.isclose(batched.x[:48, :64], tables.x, atol=0.01).mean(axis=(1, 2))
    assert (agreement > 0.98).mean() >= 0.85 and (batched.y[:48, :64] == tables.y).mean() > 0.9


def test_the_prior_needs_no_host_and_keeps_float32_products():
    lowered = sample_tables.lower(jax.random.key(0), REQUEST, SMOKE.prior, rows=64).as_text()
    assert "callback" not in lowered and "f64" not in lowered
    products = [line for line in lowered.splitlines() if "dot_general" in line and "xf32>" in line]
    assert len(products) >= 8 and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(("lanes", "batch"), [(1, 1), (9, 1), (9, 4)])
def test_the_machine_runs_each_lanes_own_program(lanes, batch):
    programs = np.column_stack([RNG.integers(0, 2, (lanes, 9)), np.full(lanes, 2)])

    def task(change):
        def run(state, chosen):
            new = machine.each(lambda i: (state[0][i] + 1, change(state[1][i])), chosen)
            return tuple(
                machine.put(old, chosen, part) for old, part in zip(state, new, strict=True)
            )

        return machine.Task(run, batch)

    changes = [lambda v: 3 * v, lambda v: v + 1]
    start = (jnp.zeros(lanes, int), jnp.ones(lanes, int))
    _, values = machine.run_tasks(
        [*map(task, changes)], lambda s: jnp.asarray(programs)[jnp.arange(lanes), s[0]], start
    )
    for program, value in zip(programs, values, strict=True):
        expected = 1
        for index in program[:-1]:
            expected = changes[index](expected)
        assert value == expected


def test_shapes_follow_their_laws():
    rng, long = np.random.default_rng(0), PriorConfig(400, 60_000, 0.8, 0.8)
    rows, context, columns = np.array([draw_shape(rng, PriorConfig()) for _ in range(5000)]).T
    assert set(rows) == {1024} and (context.min(), context.max()) == (307, 921)
    assert set(columns) == set(range(2, 101)) and columns.mean() == pytest.approx(51, abs=1)
    rows, context, columns = np.array([draw_shape(rng, long) for _ in range(20_000)]).T
    assert np.median(rows) == pytest.approx((400 * 60_000) ** 0.5, rel=0.05)
    np.testing.assert_array_equal(context, (0.8 * rows).astype(int))
    bands = np.digitize(rows, [10_240, 20_000, 30_000, 40_000, 50_000], right=True)
    assert [columns[bands == i].max() for i in range(6)] == [100, 80, 60, 40, 30, 20]

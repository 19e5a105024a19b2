"""Samples tables: plan an attempt, run its program, filter the result, and retry if rejected."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from tabloop_jax import compiling
from tabloop_jax.config import CLASSIFICATION, REGRESSION, PriorConfig
from tabloop_jax.prior import graph, postprocess
from tabloop_jax.prior.draws import Draws
from tabloop_jax.prior.kernels import take
from tabloop_jax.prior.machine import UNUSED, Lanes, Task, each, put, run_tasks
from tabloop_jax.prior.operations import Frame, Operation, Structure, operations
from tabloop_jax.prior.padded import Axis
from tabloop_jax.prior.program import Instruction, Memory, Op, write_program
from tabloop_jax.tables import LABEL_DTYPES, Tables


class Shape(NamedTuple):
    """What the tables of a group share."""

    rows: int
    context: int
    columns: int


class Request(NamedTuple):
    """The tables to make. With the key, an entry determines its table."""

    number: Int[Array, " B"]
    rows: Int[Array, " B"]
    context: Int[Array, " B"]
    columns: Int[Array, " B"]


def draw_shape(rng: np.random.Generator, config: PriorConfig) -> Shape:
    """Draws a group's sizes. This runs on the host, which picks the compiled shape from them."""
    rows = int(config.min_rows * (config.max_rows / config.min_rows) ** rng.random())
    context = int(rows * rng.uniform(config.min_context, config.max_context))
    return Shape(rows, context, round(rng.uniform(config.min_columns, config.column_cap(rows))))


def draw_tables(
    key: Array,
    request: Request,
    config: PriorConfig,
    rows: int,
    lanes: Lanes | None = None,
    task: str = CLASSIFICATION,
) -> Tables:
    """Makes the requested tables, padded to `rows` rows and `config.max_columns` columns.

    A table has fewer columns than requested where some came out constant. Entries with zero rows
    must come last; they cost nothing and give empty tables. `sample_tables` jits this.
    """
    lanes = lanes or Lanes.for_platform(jax.default_backend(), rows)
    request = jax.tree.map(jnp.asarray, request)
    return _Sampler(Draws.from_key(key), request, config, rows, lanes, task).run()


sample_tables = compiling.jit(draw_tables, static_argnames=("config", "rows", "lanes", "task"))


class _Plan(NamedTuple):
    state: UInt32[Array, " 2"]
    pools: Float[Array, "tags pool"]
    structure: Structure
    program: Int[Array, "length fields"]
    tasks: Int[Array, " length"]  # The task that runs each instruction.


class _State(NamedTuple):
    """All fields but the last two have a leading axis of lanes."""

    task: Int[Array, " lanes"]
    table: Int[Array, " lanes"]
    attempt: Int[Array, " lanes"]
    counter: Int[Array, " lanes"]
    plan: _Plan
    memory: Float[Array, "lanes channels rows"]
    next_table: Int[Array, ""]
    result: Tables


@dataclass(frozen=True)
class _Sampler:
    """The machine's tasks: one for each operation, then `finish`, then `plan`."""

    draws: Draws
    request: Request
    config: PriorConfig
    rows: int
    lanes: Lanes
    label_kind: str  # Classification or regression.

    @functools.cached_property
    def operations(self) -> list[Operation]:
        return operations(self.config, self.lanes.tile)

    @property
    def finish_task(self) -> int:
        return len(self.operations)

    @property
    def plan_task(self) -> int:
        return self.finish_task + 1

    def run(self) -> Tables:
        n, count = len(self.request.number), self.lanes.count
        table, zeros = jnp.arange(count), jnp.zeros(count, jnp.int32)
        plan = jax.eval_shape(self._draw_plan, 0, 0)[0]
        state = _State(
            task=self._first_task(table),
            table=table,
            attempt=zeros,
            counter=zeros,
            plan=jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape), leaf.dtype), plan),
            memory=jnp.zeros((count, Memory.of(self.config).end, self.rows), jnp.float32),
            next_table=jnp.asarray(count),
            result=Tables(
                x=jnp.zeros((n, self.rows, self.config.max_columns), jnp.float32),
                y=jnp.zeros((n, self.rows), LABEL_DTYPES[self.label_kind]),
                n_rows=self.request.rows,
                n_context=self.request.context,
                n_columns=jnp.zeros(n, jnp.int32),
            ),
        )
        batch = self.lanes.batch
        tasks = [
            # Wide operations are rare and large, so fewer lanes fill their batch.
            Task(
                functools.partial(self._execute, op), min(batch, math.ceil(batch * 32 / op.inputs))
            )
            for op in self.operations
        ]
        tasks += [Task(self._finish, math.ceil(batch / 4)), Task(self._plan, batch)]
        return run_tasks(tasks, lambda state: state.task, state).result

    def _first_task(self, table: Array) -> Array:
        return jnp.where(
            table < jnp.count_nonzero(self.request.rows), self.plan_task, self.plan_task + 1
        )

    def _features(self, table: Array) -> Axis:
        return Axis(self.request.columns[table], self.config.max_columns)

    def _gather(self, state: _State, lane: Array, channels: Array) -> Array:
        return take(state.memory.reshape(-1, self.rows), lane * state.memory.shape[1] + channels)

    def _table_draws(self, table: Array) -> Draws:
        return self.draws.fold(self.request.number[table])

    def _classes(self, table: Array) -> Array:
        """The class count, which a retry keeps. With none, the label is a numeric column."""
        if self.label_kind == REGRESSION:
            return jnp.asarray(0)
        return self._table_draws(table).untagged("classes").integer(2, self.config.max_classes)

    def _draw_plan(self, table: Array, attempt: Array) -> tuple[_Plan, Array]:
        """One attempt's plan, and whether it fits the static limits."""
        draws = self._table_draws(table).fold(attempt).with_tags()
        features = self._features(table)
        columns = graph.draw_columns(draws["columns"], features, self._classes(table))
        dag = graph.draw_graph(draws["graph"], features, self.config.max_nodes)
        layout = graph.draw_layout(draws["layout"], dag, columns)
        rows = self.request.rows[table]
        program, fits = write_program(draws["program"], dag, columns, layout, rows, self.config)

        step = Instruction(*program.T[..., None])
        op, inputs, outputs = np.array([operation[:3] for operation in self.operations]).T
        suits = (step.op == op) & (step.inputs <= inputs) & (step.outputs <= outputs)
        suits = jnp.concatenate([suits, step.op == Op.SKIP], axis=1)  # A SKIP leads to `finish`.
        state, structure = jnp.stack([draws.low, draws.high]), Structure(columns, dag, layout)
        assert draws.pools is not None
        plan = _Plan(state, draws.pools, structure, program, jnp.argmax(suits, axis=1))
        return plan, fits & jnp.all(suits.any(axis=1))

    @jax.named_scope("task_plan")
    def _plan(self, state: _State, lanes: Array) -> _State:
        plan, fits = each(lambda i: self._draw_plan(state.table[i], state.attempt[i]), lanes)
        return state._replace(
            task=put(state.task, lanes, jnp.where(fits, plan.tasks[:, 0], self.plan_task)),
            attempt=put(state.attempt, lanes, state.attempt[lanes] + 1),
            counter=put(state.counter, lanes, jnp.zeros_like(lanes)),
            plan=jax.tree.map(lambda old, new: put(old, lanes, new), state.plan, plan),
        )

    def _execute(self, operation: Operation, state: _State, lanes: Array) -> _State:
        def run_lane(lane: Array) -> list:
            plan, counter = state.plan, state.counter[lane]
            instruction = Instruction(*plan.program[lane, counter])
            draws = Draws(plan.state[lane, 0], plan.state[lane, 1], plan.pools[lane])
            frame = Frame(
                read=lambda start, count: jax.lax.dynamic_slice(
                    state.memory, (lane, start, 0), (1, count, self.rows)
                )[0],
                gather=functools.partial(self._gather, state, lane),
                structure=jax.tree.map(lambda leaf: leaf[lane], plan.structure),
                attempt=draws,
                draws=draws["instruction"].fold(counter),
                instruction=instruction,
                rows=Axis(instruction.rows, self.rows),
                inputs=Axis(instruction.inputs, operation.inputs),
                outputs=Axis(instruction.outputs, operation.outputs),
            )
            with jax.named_scope(f"task_{operation.op.name.lower()}_{operation.inputs}"):
                return operation.run(frame)

        memory = state.memory
        for start, values in each(run_lane, lanes):
            memory = put(memory, lanes, values, start)
        counter = state.counter[lanes] + 1
        return state._replace(
            task=put(state.task, lanes, state.plan.tasks[lanes, counter]),
            counter=put(state.counter, lanes, counter),
            memory=memory,
        )

    @jax.named_scope("task_finish")
    def _finish(self, state: _State, lanes: Array) -> _State:
        def finish_lane(lane: Array) -> postprocess.Finished:
            plan, table = jax.tree.map(lambda leaf: leaf[lane], state.plan), state.table[lane]
            columns, _, layout = plan.structure
            emitted = Memory.of(self.config).columns + jnp.arange(len(columns.width))
            raw = self._gather(
                state, lane, jnp.where(columns.cardinality > 0, emitted, layout.slice_start)
            )
            return postprocess.finish(
                Draws(*plan.state)["finish"],
                x=raw[1:],
                y=raw[0].astype(state.result.y.dtype),
                rows=Axis(self.request.rows[table], self.rows),
                features=self._features(table),
                n_context=self.request.context[table],
                classes=self._classes(table),
            )

        x, y, n_columns, accepted = each(finish_lane, lanes)
        in_use = lanes < UNUSED
        accepted &= in_use
        # A rejected table is written too, and then overwritten by its retry.
        slot = jnp.where(in_use, state.table[lanes], lanes)
        table = jnp.where(accepted, state.next_table + jnp.cumsum(accepted) - 1, state.table[lanes])
        result = state.result
        return state._replace(
            task=put(state.task, lanes, self._first_task(table)),
            table=put(state.table, lanes, table),
            attempt=put(state.attempt, lanes, jnp.where(accepted, 0, state.attempt[lanes])),
            next_table=state.next_table + accepted.sum(),
            result=result._replace(
                x=put(result.x, slot, x),
                y=put(result.y, slot, y),
                n_columns=put(result.n_columns, slot, n_columns),
            ),
        )

"""The training loop: resume, step, log, score, save."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from absl import logging
from jax.sharding import Mesh
from tqdm import tqdm

from tabloop_jax import checkpoint, cluster, interrupts
from tabloop_jax.config import TrainConfig, differences
from tabloop_jax.errors import TabLoopError
from tabloop_jax.files import locate
from tabloop_jax.model import Params, TabLoop
from tabloop_jax.train import balance, batching, workdir
from tabloop_jax.train.batching import MicroBatch
from tabloop_jax.train.flops import training_flops
from tabloop_jax.train.heldout import METRICS, Heldout
from tabloop_jax.train.losses import SUPERVISED
from tabloop_jax.train.mesh import WHOLE, Compiler, data_mesh, place
from tabloop_jax.train.optimizer import export_state, import_state
from tabloop_jax.train.recorder import Recorder
from tabloop_jax.train.sources import PriorSource, SavedSource, Source, stream_key
from tabloop_jax.train.step import StepMetrics, Stepper, TrainState, initial_state
from tabloop_jax.weights import Weights, load_weights

_STEPS_COMPILED_AHEAD = 100


class Paused(Exception):
    """Training stopped on request, with a checkpoint from which the same call resumes."""


@dataclass
class Progress:
    """The counters that a checkpoint keeps beside the arrays."""

    flops: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    smoothed_loss: float | None = None

    def record(self, metrics: StepMetrics, flops: int) -> None:
        self.flops += flops
        self.skipped += not metrics.finite
        self.skipped_in_a_row = 0 if metrics.finite else self.skipped_in_a_row + 1
        if metrics.finite:
            loss, before = float(metrics.losses.loss), self.smoothed_loss
            self.smoothed_loss = loss if before is None else 0.98 * before + 0.02 * loss


def train(
    config: TrainConfig,
    path: Path | str,
    mesh: Mesh | None = None,
    should_pause: Callable[[], bool] = lambda: False,
) -> Params:
    """Trains in the workdir `path`, resuming if it holds this run. Returns the final weights.

    `should_pause` is asked after each step. If it agrees in any process, or `interrupts` has
    received a signal there, the run is saved and `Paused` is raised in all of them.
    """
    path, mesh = locate(path), mesh or data_mesh()
    _check_job(config, mesh)
    with contextlib.ExitStack() as stack:
        compiler = stack.enter_context(contextlib.closing(Compiler()))
        # The inputs are read first, so that a mistyped path claims no workdir.
        source: Source = (
            SavedSource(config, mesh)
            if config.saved_tables
            else PriorSource(config, mesh, compiler, stream_key(config.seed, config.stage))
        )
        recorder = None

        def open_workdir() -> tuple[checkpoint.Checkpoint | None, Params | None]:
            nonlocal recorder
            inherits = config.init_from and not checkpoint.saved_steps(path)
            inherited = inherited_weights(config) if inherits else None
            check_claim = stack.enter_context(workdir.claim(path, config))
            saved = checkpoint.read_latest(path) if checkpoint.saved_steps(path) else None
            start = saved.step if saved else 0
            if start == config.steps:
                tqdm.write(f"{path} has finished its {config.steps} steps")
            else:
                recorder = Recorder(path, config, start, check_claim)
                stack.callback(recorder.close)
                if saved:
                    tqdm.write(f"resuming from step {start}")
            return saved, inherited

        saved, inherited = cluster.from_leader(open_workdir)
        if saved and saved.step == config.steps:
            return saved.params
        run = _Run(config, mesh, source, compiler, recorder, saved.step if saved else 0)
        return run.train(saved, inherited, should_pause)


def _check_job(config: TrainConfig, mesh: Mesh) -> None:
    for name, there, here in differences(cluster.from_leader(lambda: config), config):
        raise TabLoopError(f"{name} is {there!r} in the first process and {here!r} in this one")
    batching.check_mesh(config, mesh.size)
    if mesh.size > config.group_size and cluster.is_leader():
        logging.warning("%s", balance.describe(config, mesh.size))


def inherited_weights(config: TrainConfig) -> Params:
    """The weights that `config.init_from` hands on. A new task gets new labels and a new head."""
    path = locate(config.init_from)
    if not path.exists():
        raise TabLoopError(f"init_from: there is no folder or model file {path}")
    before = _finished(path) if path.is_dir() else load_weights(path)
    for name, old, new in differences(before.config, config.model, "model"):
        if name not in ("model.loops", "model.zero_init", "model.task"):
            raise TabLoopError(f"init_from: {name} is {old!r} in {path} and {new!r} here")
    if before.config.task == config.model.task:
        return before.params

    def choose(path: tuple, old: Any, fresh: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return fresh if "_labels/" in name or name.startswith("decoder/output/") else old

    return jax.tree.map_with_path(choose, before.params, TabLoop(config.model).init(config.seed))


def _finished(path: Path) -> Weights:
    saved = checkpoint.load(path)
    if checkpoint.saved_steps(path) and saved.step < saved.config.steps:
        raise TabLoopError(
            f"init_from: {path} is at step {saved.step} of {saved.config.steps}. Finish it, "
            f"or name {path / checkpoint.FOLDER / str(saved.step)} to start from there"
        )
    return Weights(saved.config.model, saved.params)


class _Run:
    """The steps from `start` to the end of a stage. Only the leader has a recorder."""

    def __init__(
        self,
        config: TrainConfig,
        mesh: Mesh,
        source: Source,
        compiler: Compiler,
        recorder: Recorder | None,
        start: int,
    ) -> None:
        self.config, self.mesh, self.source, self.start = config, mesh, source, start
        self.recorder, self.progress = recorder, Progress()
        self.stepper = Stepper(config, mesh, compiler)
        self.heldout = Heldout(config, mesh, compiler)

    def train(
        self,
        saved: checkpoint.Checkpoint | None,
        inherited: Params | None,
        should_pause: Callable[[], bool],
    ) -> Params:
        config = self.config
        compiling = self._compile_ahead()
        state = self._resume(saved) if saved else self._begin(inherited)
        self._await(compiling)
        loaded = self.source.load(self._batches(config.steps))
        logged_step, logged_time = self.start, time.perf_counter()
        with self._bar("training", config.steps, initial=self.start, smoothing=0.02) as bar:
            for index, group in itertools.groupby(loaded, lambda pair: pair[0].step):
                batches, step = list(group), index + 1
                state, metrics = self.stepper.step(state, index, batches)
                self.progress.record(metrics, self._flops([batch for batch, _ in batches]))
                bar.set_postfix(loss=self.progress.smoothed_loss, refresh=False)
                bar.update()
                if not metrics.finite:
                    self._note_skip(step)
                elif self._is_due(step, config.log_every):
                    rate = (step - logged_step) / (time.perf_counter() - logged_time)
                    self._log(step, self._line(metrics, rate * config.batch_size))
                    logged_step, logged_time = step, time.perf_counter()
                if config.heldout_tables and self._is_due(step, config.heldout_every):
                    self._log(step, {METRICS[config.model.task]: self.heldout.mean(state.params)})
                ends = step == config.steps or any(
                    cluster.anyone(should_pause(), interrupts.received())
                )
                if ends or (metrics.finite and self.recorder and self.recorder.is_due(step)):
                    self._save(step, state)
                if ends and step < config.steps:
                    raise Paused(f"saved at step {step} of {config.steps}")
        return jax.device_get(state.params)

    def _batches(self, end: int) -> Iterator[MicroBatch]:
        for step in range(self.start, min(end, self.config.steps)):
            slots = self.source.slots(step)
            yield from batching.micro_batches(self.config, self.mesh.size, step, slots)

    def _compile_ahead(self) -> list[Future]:
        """Starts compiling what the first steps and the held-out scores need."""
        batches = list(self._batches(self.start + _STEPS_COMPILED_AHEAD))
        programs = [self.source.prepare(batch) for batch in batches]
        programs += [self.stepper.prepare(batch) for batch in batches]
        programs.append(self.stepper.prepare_update())
        for batch in self.heldout.batches:
            self.heldout.prepare(batch)
        return [program for program in dict.fromkeys(programs) if program]

    def _await(self, programs: list[Future]) -> None:
        """Waits until every process has compiled. A signal meanwhile needs no new checkpoint."""
        with self._bar("compiling", len(programs), unit="program", leave=False, delay=1) as bar:
            is_busy = True
            while is_busy:
                done, pending = wait(programs, timeout=1)
                bar.update(len([program.result() for program in done]) - bar.n)
                is_busy, is_stopped = cluster.anyone(bool(pending), interrupts.received())
                if is_stopped:
                    raise Paused(f"saved at step {self.start} of {self.config.steps}")

    def _bar(self, name: str, total: int, **options: Any) -> tqdm:
        return tqdm(desc=name, total=total, disable=not self.recorder, **options)

    def _begin(self, inherited: Params | None) -> TrainState:
        params = inherited or TabLoop(self.config.model).init(self.config.seed)
        state = place(initial_state(self.config, params), self.mesh, WHOLE)
        self._save(0, state)  # So that even the first real checkpoint has one to fall back to.
        return state

    def _resume(self, saved: checkpoint.Checkpoint) -> TrainState:
        self.progress = Progress(**saved.progress)
        optimizer = import_state(self.config.optim, saved.params, saved.optimizer)
        return place(TrainState(saved.params, optimizer), self.mesh, WHOLE)

    def _save(self, step: int, state: TrainState) -> None:
        if self.recorder:
            arrays = state.params, export_state(state.optimizer)
            progress = dataclasses.asdict(self.progress)
            self.recorder.save(checkpoint.Checkpoint(step, self.config, *arrays, progress))

    def _log(self, step: int, values: dict[str, Any]) -> None:
        if self.recorder:
            self.recorder.log(step, values)

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.config.steps

    def _flops(self, batches: Sequence[MicroBatch]) -> int:
        model, depth = self.config.model, self.config.depth
        slots = (slot for batch in batches for slot in batch.slots)
        return sum(training_flops(model, depth, slot.shape, slot.loops) for slot in slots)

    def _note_skip(self, step: int) -> None:
        self._log(step, {"skipped": self.progress.skipped})
        if self.recorder:
            logging.warning("step %d was not finite, and was skipped", step)
        if self.progress.skipped_in_a_row >= self.config.max_skipped_in_a_row:
            raise TabLoopError(
                f"the {self.progress.skipped_in_a_row} steps up to step {step} were not finite. "
                "The checkpoints are from before them; start a new run at a lower learning rate"
            )

    def _line(self, metrics: StepMetrics, tables_per_second: float) -> dict[str, Any]:
        names = (SUPERVISED[self.config.model.task].__name__, "consistency")
        terms = dict(zip(names, metrics.losses[1:], strict=True))
        terms = terms if self.config.depth.extra_loops else {}
        return {
            "devices": self.mesh.size,
            "loss": float(metrics.losses.loss),
            **{name: float(value) for name, value in terms.items()},
            "smoothed_loss": self.progress.smoothed_loss,
            "grad_norm": float(metrics.grad_norm),
            "rate_multiplier": float(metrics.rate_multiplier),
            "qassmax": float(metrics.qassmax),
            "tables_per_second": tables_per_second,
            "flops": self.progress.flops,
            "skipped": self.progress.skipped,
        }

"""Frozen, validated settings. The defaults are the paper's Tab-Loop in stage 1."""

import dataclasses
import itertools
import math
import numbers
import typing
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tabloop_jax.errors import TabLoopError

CLASSIFICATION, REGRESSION = TASKS = ("classification", "regression")
MAX_CLASSES = 10
QUANTILES = 999  # A regressor's output i is the quantile at level (i + 1) / 1000.
FEEDBACKS = ("none", "mlp", "identity", "frozen", "constant", "random", "head")
MIN_SPLIT_ROWS = 8  # With fewer context or query rows, the prior's filters may never accept.


class _Validated:
    """Checks whose errors start with the field's name."""

    def _require(self, name: str, holds: object, rule: str) -> None:
        if not holds:
            raise TabLoopError(f"{name} must be {rule}, not {getattr(self, name)!r}")

    def _at_least(self, lowest: float, *names: str) -> None:
        for name in names:
            self._require(name, lowest <= getattr(self, name) < math.inf, f"at least {lowest}")

    def _between(self, name: str, lowest: float, highest: float) -> None:
        self._require(name, lowest <= getattr(self, name) <= highest, f"{lowest} to {highest}")

    def _one_of(self, name: str, *options: str) -> None:
        self._require(name, getattr(self, name) in options, f"one of {', '.join(options)}")


@dataclass(frozen=True)
class ModelConfig(_Validated):
    """The network. An untied model is one with `injection="none"` and `loops=1`."""

    cell_width: int = 128
    column_blocks: int = 3
    column_heads: int = 8
    inducing_vectors: int = 128
    row_blocks: int = 3
    row_heads: int = 8
    cls_tokens: int = 4  # The in-context stage is cell_width * cls_tokens wide.
    icl_blocks: int = 4
    icl_heads: int = 8
    ffn_factor: int = 2
    injection: str = "add"  # How X0 re-enters: "add", "none" or the learned "linear" carry.
    loops: int = 3  # The depth at which the model predicts by default.
    zero_init: bool = True  # Start every residual branch at zero.
    task: str = CLASSIFICATION  # It sets the label embeddings, the head and the loss.
    # "mlp" is latent chain-of-thought, with loops - 1 rounds. The others but "none" ablate it.
    feedback: str = "none"

    def __post_init__(self) -> None:
        self._at_least(1, *(f.name for f in dataclasses.fields(self) if f.type is int))
        self._one_of("injection", "add", "none", "linear")
        self._one_of("task", *TASKS)
        self._one_of("feedback", *FEEDBACKS)
        plain = self.injection == "none"
        self._require("injection", plain or not self.feeds_back, "'none' in a model with feedback")
        cell, icl = self.cell_width, self.icl_width
        self._require("column_heads", cell % self.column_heads == 0, f"a divisor of {cell}")
        self._require("icl_heads", icl % self.icl_heads == 0, f"a divisor of {icl}")
        even = cell % (2 * self.row_heads) == 0
        self._require("row_heads", even, f"a divisor of {cell} that leaves an even head size")

    @property
    def icl_width(self) -> int:
        return self.cell_width * self.cls_tokens

    @property
    def outputs(self) -> int:
        return QUANTILES if self.task == REGRESSION else MAX_CLASSES

    @property
    def scored_loops(self) -> int:
        """How many loops an evaluation follows by default."""
        return 1 if self.untied else 2 * self.loops

    @property
    def feeds_back(self) -> bool:
        return self.feedback not in ("none", "head")

    @property
    def untied(self) -> bool:
        return self.injection == "none" and self.loops == 1 and not self.feeds_back


@dataclass(frozen=True)
class ComputeConfig(_Validated):
    """How the network is evaluated. These settings change results by rounding only."""

    dtype: str = "float32"  # Of matrix products. Weights, norms and QASSMax stay float32.
    float32_columns: bool = False  # Keep the column encoder in float32 whatever `dtype` is.
    attention: str = "auto"  # The platform's fast kernel, or "cudnn", "pallas" or "chunked".
    remat_rows: int = 20_000  # Above this many rows, backprop recomputes every part.
    remat_cells: int = 1_000_000  # Above this many in a micro-batch, it recomputes the encoders.
    remat_loops: bool = False  # Recompute the in-context blocks at any number of rows.
    unroll: bool = False  # Unroll the scan over loops: a faster step, a slower compile.

    def __post_init__(self) -> None:
        self._one_of("dtype", "float32", "bfloat16")
        self._one_of("attention", "auto", "cudnn", "pallas", "chunked")
        self._at_least(0, "remat_rows", "remat_cells")


@dataclass(frozen=True)
class PriorConfig(_Validated):
    """The sizes of synthetic tables, and the padded shapes that hold them."""

    min_rows: int = 1024  # Rows are log-uniform.
    max_rows: int = 1024
    min_context: float = 0.3  # The context's share of the rows is uniform.
    max_context: float = 0.9
    min_columns: int = 2  # Columns are uniform, up to `column_cap`.
    max_columns: int = 100
    max_classes: int = MAX_CLASSES
    max_nodes: int = 32
    # Tables are padded up to the next of these sizes, or else to the maximum. Each pair compiles.
    row_buckets: tuple[int, ...] = ()
    column_buckets: tuple[int, ...] = (12, 28, 44, 60, 76, 92)
    # Padded (input, output) channels of a node's functions. Wider graphs are redrawn.
    channel_buckets: tuple[tuple[int, ...], ...] = ((16, 16), (32, 32), (128, 128), (768, 384))

    def __post_init__(self) -> None:
        self._at_least(2 * MIN_SPLIT_ROWS, "min_rows")
        self._between("max_rows", self.min_rows, 60_000)
        self._between("min_context", 0, 1)
        self._between("max_context", self.min_context, 1)
        context = int(self.min_context * self.min_rows)
        queries = self.min_rows - int(self.max_context * self.min_rows)
        rule = f"a share that leaves {MIN_SPLIT_ROWS} of min_rows={self.min_rows} rows for the"
        self._require("min_context", context >= MIN_SPLIT_ROWS, f"{rule} context")
        self._require("max_context", queries >= MIN_SPLIT_ROWS, f"{rule} queries")
        self._between("max_columns", 1, 256)
        self._between("min_columns", 1, self.column_cap(self.max_rows))
        self._between("max_classes", 2, MAX_CLASSES)
        self._between("max_nodes", 2, 32)
        for name in ("row_buckets", "column_buckets"):
            self._require(name, all(size > 0 for size in getattr(self, name)), "positive sizes")
        pairs = self.channel_buckets
        valid = pairs and all(len(p) == 2 and 16 <= p[1] <= p[0] <= 1024 for p in pairs)
        self._require("channel_buckets", valid, "pairs with 16 <= output <= input <= 1024")
        least = max(32, self.max_columns)
        widest = all(a <= pairs[-1][0] and b <= pairs[-1][1] for a, b in pairs)
        rule = f"a list that ends with its widest pair, of {least} or more channels"
        self._require("channel_buckets", widest and pairs[-1][1] >= least, rule)

    def column_cap(self, rows: int) -> int:
        """The most columns that a table of this length has: long tables are narrower."""
        caps = ((10_240, self.max_columns), (20_000, 80), (30_000, 60), (40_000, 40), (50_000, 30))
        return min(self.max_columns, next((cap for most, cap in caps if rows <= most), 20))

    @property
    def padded_rows(self) -> tuple[int, ...]:
        return _buckets_between(self.row_buckets, self.min_rows, self.max_rows)

    @property
    def padded_columns(self) -> tuple[int, ...]:
        return _buckets_between(self.column_buckets, self.min_columns, self.max_columns)


def _buckets_between(buckets: Collection[int], lowest: int, highest: int) -> tuple[int, ...]:
    return (*sorted({size for size in buckets if lowest <= size < highest}), highest)


@dataclass(frozen=True)
class DepthConfig(_Validated):
    """The loop count k of a group of training tables, and what backprop sees of it."""

    sampler: str = "uniform"  # U{min_loops..max_loops}, or "poisson": min(min_loops + z, max_loops)
    min_loops: int = 2
    max_loops: int = 4
    poisson_mean: float = 10.0
    backprop_loops: int = 8
    consistency_weight: float = 0.0  # Lambda of Eq. 6. Above zero, one more loop runs.

    def __post_init__(self) -> None:
        self._one_of("sampler", "uniform", "poisson")
        self._at_least(1, "min_loops")
        self._at_least(self.min_loops, "max_loops")
        self._at_least(0, "poisson_mean", "consistency_weight")
        self._at_least(1 + self.extra_loops, "backprop_loops")

    @property
    def extra_loops(self) -> int:
        return int(self.consistency_weight > 0)


@dataclass(frozen=True)
class OptimConfig(_Validated):
    """Muon and AdamW, which share the schedule, the decay and the clip."""

    muon_lr: float = 8e-4
    adam_lr: float = 1e-4
    muon_momentum: float = 0.95
    adam_b1: float = 0.95
    adam_b2: float = 0.95
    weight_decay: float = 0.1
    clip_norm: float = 10.0
    warmup_fraction: float = 0.02

    def __post_init__(self) -> None:
        self._at_least(0, "muon_lr", "adam_lr", "weight_decay")
        self._require("clip_norm", self.clip_norm > 0, "above 0")
        for name in ("muon_momentum", "adam_b1", "adam_b2", "warmup_fraction"):
            self._require(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")


@dataclass(frozen=True)
class TrainConfig(_Validated):
    """One stage of pretraining."""

    model: ModelConfig = ModelConfig()
    prior: PriorConfig = PriorConfig()
    depth: DepthConfig = DepthConfig()
    optim: OptimConfig = OptimConfig()
    compute: ComputeConfig = ComputeConfig(dtype="bfloat16", unroll=True)
    seed: int = 0
    stage: int = 1  # Stages draw different tables, and each after the first needs `init_from`.
    init_from: str = ""  # A finished workdir, checkpoint or model file, whose weights start this.
    saved_tables: str = ""  # An .npz file, or a folder of them, to train on in place of the prior.
    steps: int = 500_000
    batch_size: int = 64
    group_size: int = 8  # A group's tables share their rows, columns, context size and k.
    micro_batch_rows: int = 26_000  # The most padded rows on one device at a time.
    tune_for_cpu: bool = False  # The launcher then makes each CPU core a device.
    log_every: int = 100
    checkpoint_every: int = 5_000
    checkpoint_minutes: float = 10.0  # A checkpoint is also taken this long after the last one.
    keep_checkpoints: int = 3
    milestone_every: int = 50_000  # These steps are saved, and never pruned. Zero: none.
    heldout_every: int = 5_000
    heldout_tables: int = 1024  # Zero turns the held-out scores off.
    eval_loops: int = 6  # A looped model is scored after each loop up to this one.
    # The real tables that the launcher scores at the end: scikit-learn's by name, or a folder.
    sweep: str = "iris,wine,breast_cancer,digits"
    max_skipped_in_a_row: int = 10  # This many non-finite steps in a row stop the run.

    def __post_init__(self) -> None:
        self._between("seed", 0, 2**31 - 1)
        self._between("stage", 1, 1000)
        self._at_least(1, "steps", "batch_size", "group_size", "micro_batch_rows", "eval_loops")
        self._at_least(1, "log_every", "checkpoint_every", "heldout_every", "max_skipped_in_a_row")
        self._at_least(2, "keep_checkpoints")
        self._at_least(0, "heldout_tables", "checkpoint_minutes", "milestone_every")
        self._between("steps", 1, (2**31 - 1) // self.batch_size)
        whole = self.batch_size % self.group_size == 0
        self._require("batch_size", whole, f"a multiple of group_size={self.group_size}")
        rule = f"the workdir of stage {self.stage - 1}, whose weights stage {self.stage} continues"
        self._require("init_from", self.stage == 1 or self.init_from, rule)
        depths = {self.model.loops, self.depth.min_loops, self.depth.max_loops}
        if self.model.feeds_back and (len(depths) > 1 or self.depth.extra_loops):
            raise TabLoopError(
                "model.feedback trains at one depth: make depth.min_loops and depth.max_loops "
                "equal model.loops, and depth.consistency_weight 0"
            )

    def is_milestone(self, step: int) -> bool:
        return 0 < self.milestone_every <= step and step % self.milestone_every == 0

    @property
    def scored_loops(self) -> int:
        """How many loop counts are scored: an untied model has only one."""
        return 1 if self.model.untied else max(self.eval_loops, self.model.loops)


@dataclass(frozen=True)
class FitConfig(_Validated):
    """Fitting weights to one dataset with AdamW. The defaults fine-tune a pretrained model."""

    steps: int = 200  # At most.
    learning_rate: float = 1e-4  # The peak.
    weight_decay: float = 0.01
    validate_every: int = 10
    patience: int = 4  # This many validations in a row without a gain end the fit.
    held_out: float = 0.15  # The share of the rows that validates, and is never trained on.
    members: int = 2  # The tables in a step: each is one ensemble member's view.
    context_rows: int = 2048  # The most in each of them. A fifth of the rows are queries,
    query_rows: int = 512  # up to this many.

    def __post_init__(self) -> None:
        for name in (f.name for f in dataclasses.fields(self) if f.type is int):
            self._require(name, isinstance(getattr(self, name), numbers.Integral), "an integer")
            self._at_least(1, name)
        self._at_least(0, "learning_rate", "weight_decay")
        self._between("held_out", 0.01, 0.5)


FROM_SCRATCH = FitConfig(steps=1000, learning_rate=1e-3, validate_every=25, patience=8)


def from_dict[Config](cls: type[Config], values: Mapping[str, Any], prefix: str = "") -> Config:
    """Builds a config from nested dictionaries. Errors give the key's dotted name."""
    types = typing.get_type_hints(cls)
    if unknown := sorted(values.keys() - types.keys()):
        raise TabLoopError(f"unknown config key {prefix}{unknown[0]}")
    fields = {key: _convert(types[key], value, prefix + key) for key, value in values.items()}
    try:
        return cls(**fields)
    except TabLoopError as error:
        raise TabLoopError(f"{prefix}{error}") from None


def _convert(kind: Any, value: Any, name: str) -> Any:
    if dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        return from_dict(typing.cast(type, kind), value, f"{name}.")
    if typing.get_origin(kind) is tuple and isinstance(value, tuple | list):
        return tuple(_convert(typing.get_args(kind)[0], item, name) for item in value)
    if type(value) is kind or (kind is float and type(value) is int):
        return kind(value)
    raise TabLoopError(f"{name} must be of type {kind.__name__}, not {value!r}")


def differences(old: Any, new: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields the dotted name and both values of each setting in which two configs differ."""
    if dataclasses.is_dataclass(old):
        yield from itertools.chain.from_iterable(
            differences(getattr(old, f.name), getattr(new, f.name), f"{name}.{f.name}".lstrip("."))
            for f in dataclasses.fields(old)
        )
    elif old != new:
        yield name, old, new

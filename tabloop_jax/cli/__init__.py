"""The `tabloop` command: its arguments, and errors as one line."""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tabloop_jax import runtime
from tabloop_jax.cli import commands
from tabloop_jax.config import FROM_SCRATCH, TASKS, FitConfig
from tabloop_jax.files import local_path


def _loops(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _levels(text: str) -> list[float]:
    levels = list(dict.fromkeys(map(float, text.split(","))))
    if not all(0 < level < 1 for level in levels):
        raise argparse.ArgumentTypeError("levels lie above 0 and below 1, as in 0.1,0.9")
    return levels


def _parser() -> argparse.ArgumentParser:
    sources = 'a workdir, a model file, a TabICLv2 .ckpt, or "tabicl-v2"'
    labelled = "labelled rows: CSV or Parquet"
    reading, table, tunable = (argparse.ArgumentParser(add_help=False) for _ in range(3))
    reading.add_argument("--seed", type=int, default=42, help="default: 42")
    reading.add_argument(
        "--decimal",
        choices=(".", ","),
        metavar="MARK",
        help='"." or ",", for numbers such as 1,234 that read both ways',
    )
    add: Callable = table.add_argument
    add("--target", required=True, help="the column to predict")
    add("--task", choices=TASKS, help="default: judged from the target's values")
    add("--checkpoint", help=f"{sources} (default: the bundled model)")
    add("--n-estimators", type=int, default=8, help="ensemble members (default: 8)")
    add("--precision", choices=("auto", "float32", "bfloat16"), default="auto")
    add("--steps", type=int, help=f"of fine-tuning, at most (default: {FitConfig.steps})")
    add("--learning-rate", type=float, help=f"of fine-tuning (default: {FitConfig.learning_rate})")
    tunable.add_argument("--finetune", action="store_true", help="first train on the table")

    parser = argparse.ArgumentParser(prog="tabloop", description="Predict with Tab-Loop.")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable, text: str, *parents: Any, **fixed: Any) -> Callable:
        subparser = choices.add_parser(run.__name__, parents=parents, help=text)
        subparser.set_defaults(run=run, **fixed)
        return subparser.add_argument

    add = command(commands.predict, "predict for the rows of a file", table, tunable, reading)
    add("--train", type=local_path, required=True, help=labelled)
    add("--test", type=local_path, required=True, help="rows to predict for: CSV or Parquet")
    add("--output", type=local_path, required=True, help="a .csv or .parquet to write")
    add("--n-loops", type=_loops, help='a count, or "auto" (default: as trained)')
    add("--quantiles", type=_levels, default=[], help="of a numeric target, such as 0.1,0.9")

    add = command(commands.evaluate, "cross-validate", table, tunable, reading, n_loops=None)
    add("--data", type=local_path, required=True, help=labelled)
    add("--folds", type=int, default=5, help="default: 5")
    add("--max-loops", type=int, help="default: twice the checkpoint's depth")

    add = command(commands.finetune, "train a model on a file", table, reading, finetune=True)
    add("--train", type=local_path, required=True, help=labelled)
    add("--output", type=local_path, required=True, help="the .safetensors to write")
    add("--n-loops", type=int, help="default: as trained")

    add = command(commands.export, "write a checkpoint as one model file")
    add("--checkpoint", required=True, help=sources)
    add("--output", type=local_path, required=True, help="the .safetensors to write")
    add("--task", choices=TASKS, help='picks the regressor or classifier of "tabicl-v2"')
    add("--half", action="store_true", help="round the weights to float16, for half the size")
    add("--rope", choices=("half-split", "interleaved"), help="for a .ckpt that does not record it")

    add = command(commands.forecast, "train on a time series, and continue it", reading)
    add("--data", type=local_path, required=True, help="a row for each time: CSV or Parquet")
    add("--output", type=local_path, required=True, help="a .csv or .parquet to write")
    add("--plot", type=local_path, help="the .png to draw (default: beside the output)")
    add("--time", help="the column of times (default: the one of dates)")
    add("--target", action="append", default=[], help="may repeat (default: all numeric columns)")
    add("--horizon", type=int, default=24, help="steps to forecast (default: 24)")
    add("--lookback", type=int, help="steps that a forecast reads (default: up to 336)")
    add("--rounds", type=int, default=2, help="of feedback (default: 2)")
    add("--steps", type=int, default=FROM_SCRATCH.steps, help="of training, at most")
    return parser


def _is_the_program() -> bool:
    return Path(sys.argv[0]).name == "tabloop" or sys.orig_argv[1:3] == ["-m", "tabloop_jax"]


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    # Never restart a program that only calls the command.
    if argv is None and _is_the_program() and getattr(args, "finetune", False):
        runtime.restart_with_huge_pages()
    runtime.collect_garbage_rarely()
    shown: set[str] = set()

    def show_once(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            print(f"tabloop: warning: {message}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_once
            args.run(args)
    except (ValueError, OSError, MemoryError, RuntimeError) as error:  # JAX's are RuntimeErrors.
        print(f"tabloop: error: {' '.join(str(error).split()) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0

"""The `tabloop` command: predict, evaluate and export. Heavy imports wait until they are needed."""

import argparse
import gc
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tabloop_jax.errors import TabLoopError

if TYPE_CHECKING:
    from tabloop_jax.data.table_files import Labelled
    from tabloop_jax.inference.classifier import TabLoopClassifier

_MANY_CLASSES = 20


def predict(args: argparse.Namespace) -> None:
    import pandas as pd

    from tabloop_jax.data.table_files import read_features, write_table

    _check_output(args.output, args.train, args.test, args.checkpoint)
    x, y, _ = training = _read_training(args.train, args)
    test = read_features(args.test, training, args.decimal)
    classifier = _classifier(args, args.n_loops).fit(x, y)
    proba, classes = classifier.predict_proba(test), classifier.classes_
    prefix = "proba_" if all(f"proba_{label}" != y.name for label in classes) else "probability_"
    table = pd.DataFrame(proba, columns=[f"{prefix}{label}" for label in classes])
    table.insert(0, y.name, classes[proba.argmax(axis=1)])
    write_table(args.output, table)
    print(f"wrote {len(table)} predictions to {args.output} (loops: {classifier.n_loops_used_})")


def evaluate(args: argparse.Namespace) -> None:
    from tabloop_jax.evaluation.cross_validation import cross_validate
    from tabloop_jax.weights import load_weights

    if args.folds < 2:
        raise TabLoopError(f"--folds must be at least 2, not {args.folds}")
    x, y, _ = _read_training(args.data, args)
    config = load_weights(args.checkpoint).config
    usual = 1 if config.untied else 2 * config.loops
    loops = usual if args.max_loops is None else args.max_loops
    table = cross_validate(_classifier(args, None), x, y, args.folds, loops)
    print(
        f"{len(x)} rows, {x.shape[1]} columns, {y.nunique()} classes; means of {args.folds} folds"
    )
    print(table.rename_axis(None).to_string(float_format="{:.4f}".format))
    print("* the checkpoint's default depth")


def export(args: argparse.Namespace) -> None:
    from tabloop_jax.weights import load_weights

    _check_output(args.output, args.checkpoint)
    if args.output.suffix != ".safetensors":
        raise TabLoopError(f"--output must end in .safetensors, unlike {args.output}")
    load_weights(args.checkpoint, args.rope).save(args.output)
    print(f"wrote {args.output} ({args.output.stat().st_size / 1e6:.1f} MB)")


def _read_training(path: Path, args: argparse.Namespace) -> "Labelled":
    import pandas as pd

    from tabloop_jax.data.table_files import read_labelled
    from tabloop_jax.inference.columns import warn_of_lookalikes

    _, y, _ = training = read_labelled(path, args.target, args.decimal)
    warn_of_lookalikes(y.drop_duplicates().astype("string"))
    # Labels are read as text, so a measurement would otherwise pass for very many classes.
    numbers = pd.to_numeric(y.drop_duplicates().astype(str).str.replace(",", "."), errors="coerce")
    is_fine_grained = (numbers % 1 != 0).any() or len(numbers) > len(y) / 2
    if numbers.notna().all() and len(numbers) > _MANY_CLASSES and is_fine_grained:
        raise TabLoopError(
            f"{y.name!r} looks continuous, with {len(numbers)} different numbers in {len(y)} rows; "
            "tabloop predicts classes"
        )
    return training


def _classifier(args: argparse.Namespace, n_loops: int | str | None) -> "TabLoopClassifier":
    from tabloop_jax.inference.classifier import TabLoopClassifier
    from tabloop_jax.runtime import use_compile_cache

    use_compile_cache()
    return TabLoopClassifier(
        args.checkpoint,
        n_loops,
        args.n_estimators,
        precision=args.precision,
        progress=sys.stderr.isatty(),
        random_state=args.seed,
    )


def _check_output(output: Path, *inputs: Path | str | None) -> None:
    if output.exists() and not output.is_file():
        raise TabLoopError(f"--output {output} is a folder or a device; name a file")
    for source in (Path(path) for path in inputs if path):
        if output.exists() and source.exists() and output.samefile(source):
            raise TabLoopError(f"--output {output} is also an input; choose another name")


def _loops(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _parser() -> argparse.ArgumentParser:
    sources = 'a workdir, a model file, a TabICLv2 .ckpt, or "tabicl-v2"'
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--target", required=True, help="the column to predict")
    shared.add_argument("--checkpoint", help=f"{sources} (default: the bundled model)")
    shared.add_argument("--n-estimators", type=int, default=8, help="ensemble members (default: 8)")
    shared.add_argument("--precision", choices=("auto", "float32", "bfloat16"), default="auto")
    shared.add_argument("--seed", type=int, default=42, help="of the ensemble (default: 42)")
    shared.add_argument(
        "--decimal",
        choices=(".", ","),
        metavar="MARK",
        help='"." or ",", for numbers such as 1,234 that read both ways',
    )

    parser = argparse.ArgumentParser(prog="tabloop", description="Classify tables with Tab-Loop.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("predict", parents=[shared], help="label the rows of a file")
    command.add_argument("--train", type=Path, required=True, help="labelled rows: CSV or Parquet")
    command.add_argument("--test", type=Path, required=True, help="rows to label: CSV or Parquet")
    command.add_argument("--output", type=Path, required=True, help="a .csv or .parquet to write")
    command.add_argument("--n-loops", type=_loops, help='a count, or "auto" (default: as trained)')
    command.set_defaults(run=predict)

    command = commands.add_parser("evaluate", parents=[shared], help="cross-validate on a file")
    command.add_argument("--data", type=Path, required=True, help="labelled rows: CSV or Parquet")
    command.add_argument("--folds", type=int, default=5, help="default: 5")
    command.add_argument("--max-loops", type=int, help="default: twice the checkpoint's depth")
    command.set_defaults(run=evaluate)

    command = commands.add_parser("export", help="write a checkpoint as one model file")
    command.add_argument("--checkpoint", required=True, help=sources)
    command.add_argument("--output", type=Path, required=True, help="the .safetensors to write")
    command.add_argument(
        "--rope",
        choices=("half-split", "interleaved"),
        help="the RoPE layout of a .ckpt that does not record it",
    )
    command.set_defaults(run=export)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    gc.set_threshold(200_000)  # Searching the imported modules for garbage takes half a second.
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

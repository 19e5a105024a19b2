"""What each subcommand does. Heavy imports wait until the arguments are known to be usable."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tabloop_jax.config import REGRESSION, FitConfig
from tabloop_jax.errors import TabLoopError
from tabloop_jax.files import is_our_figure, local_path

if TYPE_CHECKING:
    import pandas as pd

    from tabloop_jax.data.table_files import Labelled


def predict(args: Namespace) -> None:
    from tabloop_jax.data.table_files import read_features, write_table

    _check_output(args.output, args.train, args.test, args.checkpoint)
    training = _read_training(args.train, args)
    if args.quantiles and training.task != REGRESSION:
        raise TabLoopError("--quantiles needs a numeric target: pass --task=regression")
    test = read_features(args.test, training, args.decimal)
    model = _fitted(args, training)
    if training.task == REGRESSION:
        table = _numbers(model, test, training.y.name, args.quantiles)
    else:
        table = _labels(model, test, training.y.name)
    write_table(args.output, table)
    print(f"wrote {len(table)} predictions to {args.output} (loops: {model.n_loops_used_})")


def evaluate(args: Namespace) -> None:
    from tabloop_jax.evaluation.cross_validation import cross_validate
    from tabloop_jax.weights import load_weights

    if args.folds < 2:
        raise TabLoopError(f"--folds must be at least 2, not {args.folds}")
    x, y, _, task = _read_training(args.data, args)
    usual = load_weights(args.checkpoint, task=task).config.scored_loops
    loops = usual if args.max_loops is None else args.max_loops
    table = cross_validate(_estimator(args, task), x, y, args.folds, loops)
    classes = f", {y.nunique()} classes" * (task != REGRESSION)
    print(f"{len(x)} rows, {x.shape[1]} columns{classes}; means of {args.folds} folds")
    print(table.rename_axis(None).to_string(float_format="{:.4f}".format, na_rep=""))
    print("* the checkpoint's default depth")


def finetune(args: Namespace) -> None:
    _check_model_output(args.output, args.train, args.checkpoint)
    _fitted(args, _read_training(args.train, args)).save(args.output)
    print(f"wrote {args.output}")


def export(args: Namespace) -> None:
    from tabloop_jax.weights import load_weights

    _check_model_output(args.output, args.checkpoint)
    load_weights(args.checkpoint, args.rope, args.task).save(args.output, args.half)
    print(f"wrote {args.output} ({args.output.stat().st_size / 1e6:.1f} MB)")


def forecast(args: Namespace) -> None:
    from tabloop_jax.data.table_files import read_series, write_table
    from tabloop_jax.forecast.forecaster import TabLoopForecaster
    from tabloop_jax.runtime import use_compile_cache

    plot = args.plot or args.output.with_suffix(".png")
    if plot.suffix.lower() != ".png" or plot.resolve() == args.output.resolve():
        raise TabLoopError(f"--plot must be a .png other than --output, unlike {plot}")
    for path in (args.output, plot):
        _check_output(path, args.data)
    if not args.plot and plot.exists() and not is_our_figure(plot):
        raise TabLoopError(f"the plot would replace {plot}: name it, or another file, with --plot")
    table, time = read_series(args.data, args.time, args.target, args.decimal)
    print(f"time: {time!r}" if time else "no column of dates, so the rows are taken in order")
    use_compile_cache()
    settings = args.horizon, args.lookback, args.rounds, args.steps
    model = TabLoopForecaster(*settings, progress=sys.stderr.isatty(), random_state=args.seed)
    future = model.fit(table, time).predict()
    errors = ", ".join(f"{name} {error:.4f}" for name, error in model.scores_.items())
    print(f"held-out mean squared error, standardised: {errors}")
    write_table(args.output, future.reset_index(allow_duplicates=True))
    model.plot(plot)
    print(f"wrote {len(future)} steps to {args.output}, and drew {plot}")


def _labels(model: Any, test: "pd.DataFrame", name: Any) -> "pd.DataFrame":
    import pandas as pd

    proba, classes = model.predict_proba(test), model.classes_
    prefix = "proba_" if all(f"proba_{label}" != name for label in classes) else "probability_"
    table = pd.DataFrame(proba, columns=[f"{prefix}{label}" for label in classes])
    table.insert(0, name, classes[proba.argmax(axis=1)])
    return table


def _numbers(model: Any, test: "pd.DataFrame", name: Any, levels: list[float]) -> "pd.DataFrame":
    import pandas as pd

    names = [name, *(f"{name}_q{level}" for level in levels)]
    return pd.DataFrame(model.predict_with_quantiles(test, levels), columns=names)


def _read_training(path: Path, args: Namespace) -> "Labelled":
    from tabloop_jax.data.columns import warn_of_lookalikes
    from tabloop_jax.data.table_files import read_labelled
    from tabloop_jax.weights import TABICL_V2, load_weights

    has_task = args.checkpoint not in (None, TABICL_V2)
    own = load_weights(args.checkpoint, task=args.task).config.task if has_task else None
    # A regressor takes any numbers. A classifier must not take a measurement for many classes.
    wanted = args.task or (own if own == REGRESSION else None)
    _, y, _, task = training = read_labelled(path, args.target, args.decimal, wanted)
    if own not in (None, task):
        raise TabLoopError(
            f"{y.name!r} looks continuous, but {args.checkpoint} is a classifier: "
            "use a regressor, or pass --task=classification"
        )
    if task != REGRESSION:
        warn_of_lookalikes(y.drop_duplicates().astype("string"))
    reason = f" ({y.name!r} has {y.nunique()} different values; --task overrules this)"
    print(f"task: {task}{reason * (not wanted)}")
    return training


def _estimator(args: Namespace, task: str) -> Any:
    from tabloop_jax.inference.tasks import ESTIMATORS
    from tabloop_jax.runtime import use_compile_cache

    use_compile_cache()
    tuning = {k: v for k in ("steps", "learning_rate") if (v := getattr(args, k)) is not None}
    if tuning and not args.finetune:
        raise TabLoopError("--steps and --learning-rate need --finetune")
    return ESTIMATORS[task](
        args.checkpoint,
        args.n_loops,
        args.n_estimators,
        precision=args.precision,
        progress=sys.stderr.isatty(),
        random_state=args.seed,
        finetune=args.finetune and FitConfig(**tuning),
    )


def _fitted(args: Namespace, training: "Labelled") -> Any:
    model = _estimator(args, training.task).fit(training.x, training.y)
    if args.finetune:
        print(f"fine-tuning: {model.finetuning_ or 'the table has nothing to learn from'}")
    return model


def _check_model_output(output: Path, *inputs: Path | str | None) -> None:
    _check_output(output, *inputs)
    if output.suffix != ".safetensors":
        raise TabLoopError(f"--output must end in .safetensors, unlike {output}")


def _check_output(output: Path, *inputs: Path | str | None) -> None:
    if output.exists() and not output.is_file():
        raise TabLoopError(f"the output {output} is a folder or a device; name a file")
    folder = next(parent for parent in output.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise TabLoopError(f"cannot write {output}: {folder} is not a folder that you may write in")
    for source in (local_path(path) for path in inputs if path and "://" not in str(path)):
        if output.exists() and source.exists() and output.samefile(source):
            raise TabLoopError(f"the output {output} is also an input; choose another name")

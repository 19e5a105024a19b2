"""What the commands share: config flags, and errors as one line."""

import math
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from absl import app, flags, logging
from ml_collections import config_flags

from experiments.configs import stages_of
from tabloop_jax import runtime
from tabloop_jax.config import TrainConfig, from_dict
from tabloop_jax.errors import TabLoopError
from tabloop_jax.files import local_path


def define_config(default: str) -> Callable[[], TrainConfig]:
    """Defines `--config` and its overrides. Returns the function that reads and validates them."""
    text = "A recipe, as file.py[:variant]. Override a setting with --config.<key>=<value>."
    flag = config_flags.DEFINE_config_file("config", default, text)
    return lambda: from_dict(TrainConfig, flag.value.to_dict())


def read_curriculum(folder: Path) -> list[tuple[TrainConfig, Path]]:
    """Every stage of the `--config` recipe, with its overrides, and the workdir of each."""
    flag = flags.FLAGS["config"]
    file, _, variant = config_flags.get_config_filename(flag).partition(":")
    recipe, stages = runpy.run_path(file), []
    if "STAGES" not in recipe or "stage" in variant:
        raise TabLoopError("--curriculum needs a recipe with STAGES, and a variant with no stage")
    count = len(stages_of(variant, recipe["STAGES"], recipe.get("REGRESSION_STAGES", ())))
    for n in range(1, count + 1):
        config = recipe["get_config"](f"{variant}_stage{n}")
        config.update_from_flattened_dict(config_flags.get_override_values(flag))
        config.init_from = str(folder / f"stage{n - 1}") if n > 1 else config.init_from
        stages.append((from_dict(TrainConfig, config.to_dict()), folder / f"stage{n}"))
    return stages


def local_folder(workdir: str | None) -> Path:
    if not workdir or "://" in workdir:
        raise TabLoopError(f"--workdir must be a local folder, not {workdir!r}")
    return local_path(workdir)


def seeds(words: Sequence[str] | None) -> list[int]:
    if not words or not all(word.isdecimal() for word in words):
        raise TabLoopError(f"--seeds takes whole numbers, as in 0,1, not {words}")
    return list(dict.fromkeys(map(int, words)))


def tune_process(configs: Sequence[TrainConfig], module: str) -> None:
    """Sets up the command `module` for these recipes, before JAX has looked for devices."""
    runtime.use_compile_cache()
    if configs[0].tune_for_cpu:
        if module in sys.orig_argv:  # Never restart a program that only calls the command.
            runtime.restart_with_huge_pages()
        runtime.tune_for_cpu(math.gcd(*(config.group_size for config in configs)))


def run(main: Callable[[], None]) -> None:
    def parse(argv: list[str]) -> list[str]:
        try:
            rest = flags.FLAGS(argv)
        except Exception as error:  # ml_collections has five types for a bad key, value or file.
            sys.exit(f"error: {' '.join(str(error).split())}")
        if len(rest) > 1:
            sys.exit(f"error: unexpected argument {rest[1]!r}; flags look like --name=value")
        return rest

    def guarded(_: list[str]) -> None:
        if not flags.FLAGS["verbosity"].present:
            logging.set_verbosity(logging.WARNING)  # Orbax logs dozens of lines for each save.
        try:
            main()
        except (TabLoopError, OSError) as error:
            sys.exit(f"error: {error}")
        except KeyboardInterrupt:
            sys.exit(130)

    app.run(guarded, flags_parser=parse)

"""What the commands share: config flags, and errors as one line."""

import sys
from collections.abc import Callable

from absl import app, flags, logging
from ml_collections import config_flags

from tabloop_jax.config import TrainConfig, from_dict
from tabloop_jax.errors import TabLoopError


def define_config(default: str) -> Callable[[], TrainConfig]:
    """Defines `--config` and its overrides. Returns the function that reads and validates them."""
    text = "A recipe, as file.py[:variant]. Override a setting with --config.<key>=<value>."
    flag = config_flags.DEFINE_config_file("config", default, text)
    return lambda: from_dict(TrainConfig, flag.value.to_dict())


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

"""The error that commands print as one line, without a traceback."""


class TabLoopError(ValueError):
    """A config, workdir or file cannot be used. The message names the cause."""


def check_version(path: object, found: int, supported: int) -> None:
    """Refuses a stored format that this release does not know."""
    if found != supported:
        raise TabLoopError(
            f"{path} has format version {found}, and this release reads version {supported}: "
            "upgrade tabloop_jax"
        )

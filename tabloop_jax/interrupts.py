"""SIGTERM and Ctrl-C as requests to save and stop, which the trainer checks after every step."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_received = threading.Event()


def received() -> bool:
    return _received.is_set()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Within this block the signals only set `received`. A second Ctrl-C ends the process."""

    def note(number: int, _: FrameType | None) -> None:
        _received.set()
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            with contextlib.suppress(OSError):  # The same key press may have ended a pipe's reader.
                os.write(2, b"\nSaving and stopping. Press Ctrl-C again to quit at once\n")

    before = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        _received.clear()
        for number, handler in before.items():
            signal.signal(number, handler)

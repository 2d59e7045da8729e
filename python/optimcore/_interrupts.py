"""Holding back Ctrl-C during changes that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred_interrupts() -> Iterator[None]:
    """A Ctrl-C inside takes effect on leaving."""
    # Python runs signal handlers in the main thread alone.
    is_main = threading.current_thread() is threading.main_thread()
    if not callable(handler := signal.getsignal(signal.SIGINT) if is_main else None):
        yield
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])

"""Seeing who has called us, where another library gives no other sign."""

import sys
import traceback
from collections.abc import Iterator
from types import FrameType


def callers() -> Iterator[FrameType]:
    """From the function that calls this, outwards."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))

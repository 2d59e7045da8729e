"""Counting the calls that we take and those that we leave, and reporting both at exit."""

import atexit
import os
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

#: More reasons than this, for one name, would mostly repeat each other.
_MOST_REASONS = 4


@dataclass
class Settings:
    is_on: bool = False
    strict: bool = False
    quiet: bool = False
    #: Noted while the program runs, as its process group may be gone at exit.
    rank: int = 0


settings = Settings()


class FallbackError(RuntimeError):
    """Under `strict`, a call would have run the stock code."""


class Declined(Exception):
    """We leave a call to the stock code, and have changed nothing.

    Args:
        reason: For the report.
        is_routine: Whether even `strict` accepts it.
    """

    def __init__(self, reason: str, is_routine: bool = False) -> None:
        self.reason, self.is_routine = reason, is_routine


class Record(NamedTuple):
    """What became of the calls of one class's `step`, or of one function."""

    name: str
    accelerated: int
    stock: int
    #: Why not all were accelerated, or None.
    reason: str | None


@dataclass
class Tally:
    name: str
    accelerated: int = 0
    stock: int = 0
    reasons: dict[str, None] = field(default_factory=dict)
    #: Whether the program has made such an optimizer.
    is_built: bool = False
    #: Compiled code runs no Python of ours, so this is all that can be known of its calls.
    is_compiled: bool = False
    #: What to report if it is never called, though the process has used other things of ours.
    if_unused: str | None = None

    def leave(self, reason: str, is_routine: bool = False) -> None:
        if settings.strict and not is_routine:
            problem = f"optimcore.accel cannot take {self.name}: {reason}"
            raise FallbackError(problem) from None
        self.stock += 1
        if len(self.reasons) < _MOST_REASONS:
            self.reasons[reason] = None

    def record(self) -> Record | None:
        reasons = [*self.reasons, *["torch.compile has traced it"] * self.is_compiled]
        if self.is_built and not (reasons or self.accelerated):
            reasons = ["its step was not called, or the program has replaced that on the object"]
        if not (reasons or self.accelerated):
            return None
        return Record(self.name, self.accelerated, self.stock, "; ".join(reasons) or None)


_tallies: dict[str, Tally] = {}


def tally_of(name: str) -> Tally:
    """It stays the same object, so a replacement can hold it."""
    return _tallies.setdefault(name, Tally(name))


def report() -> list[Record]:
    """A record for each optimizer class and function that this process has used."""
    records = list(filter(None, (tally.record() for tally in _tallies.values())))
    unused = [own for own in _tallies.values() if records and own.if_unused and not own.record()]
    return records + [Record(own.name, 0, 0, own.if_unused) for own in unused]


def start_report() -> None:
    for tally in _tallies.values():
        vars(tally).update(vars(Tally(tally.name)))
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", ""))
    settings.rank = int(rank) if rank.isdigit() else 0
    atexit.unregister(_print_report)
    atexit.register(_print_report, os.getpid())


def _print_report(process: int) -> None:
    if settings.quiet or settings.rank > 0 or process != os.getpid():
        return
    for name, accelerated, stock, reason in report():
        counts = f"{accelerated} of {accelerated + stock} calls accelerated"
        why = f". The stock code ran because {reason}" if reason else ""
        print(f"optimcore.accel: {name}: {counts}{why}", file=sys.stderr)

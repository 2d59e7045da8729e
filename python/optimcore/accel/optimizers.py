"""Replacing the `step` of each optimizer class that the program uses."""

import functools
import inspect
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from _optimcore_accel import hide_our_frames

from . import trial
from .driver import Driver, device_of
from .libraries import LIBRARIES
from .library import Library, Optimizer, Row
from .patches import Function, home_of, inside, replace, stock_of, undo_later
from .records import Declined, Tally, settings, tally_of

HIDDEN_FROM_TRACEBACKS = True
#: torch calls it for each new or unpickled optimizer, to wrap its class's `step` in the hooks.
_ON_NEW_OPTIMIZER = torch.optim.Optimizer, "_patch_step_function"
#: After this many declined steps in a row, only every `_RETRY_EVERY`-th step is looked at again.
_PATIENCE, _RETRY_EVERY = 16, 64


@dataclass
class _Known:
    """About one optimizer."""

    #: Or else why a trial step has ruled it out.
    driver: Driver | str | None = None
    declined_in_a_row: int = 0
    last_reason: str = ""


#: By its `id`, as a subclass may not be hashable.
_known: dict[int, _Known] = {}
_tallies: dict[type, Tally] = {}


def patch() -> None:
    replace(_ON_NEW_OPTIMIZER, _covering)
    for cls in _classes(torch.optim.Optimizer):
        if getattr(vars(cls).get("step"), "hooked", False):  # It may have instances already.
            _cover(cls)
    undo_later(lambda: [_ON_NEW_OPTIMIZER, *_steps_in(_classes(torch.optim.Optimizer))])


def _classes(base: type) -> Iterator[type]:
    subclasses: list[type] = base.__subclasses__()
    for cls in subclasses:
        yield cls
        yield from _classes(cls)


def _steps_in(classes: Any) -> list[tuple[Any, str]]:
    """The place of each one's own `step`, inside torch's hooks if it has those."""
    steps = [(cls, vars(cls).get("step")) for cls in classes if cls is not torch.optim.Optimizer]
    return [
        (getattr(step, "hooked", False) and inside(step)) or (cls, "step")
        for cls, step in steps
        if inspect.isfunction(step)
    ]


def _covering(stock: Function) -> Function:
    def cover(self: Optimizer) -> None:
        stock(self)
        if _cover(type(self)):
            _tally_for(type(self)).is_built = True

    return cover


def _name_of(step: Function) -> str:
    return f"{step.__module__}.{getattr(step, '__qualname__', '')}"


def _cover(cls: type) -> bool:
    """False for optimcore's own classes."""
    if any(base.__module__.startswith("optimcore.") for base in cls.__mro__):
        return False
    places = _steps_in(cls.__mro__)
    known = [place for place in places if _name_of(getattr(*place)) in LIBRARIES]
    for place in known or places[:1]:
        replace(place, _replacement if known else _counted)
    return True


def _tally_for(cls: type) -> Tally:
    """It is named by the shortest path that leads to the class."""
    if cls in _tallies:
        return _tallies[cls]
    parts = cls.__module__.split(".")
    paths = (".".join(parts[:end]) for end in range(1, len(parts)))
    home = next((p for p in paths if getattr(sys.modules.get(p), cls.__name__, None) is cls), None)
    return _tallies.setdefault(cls, tally_of(f"{home or cls.__module__}.{cls.__qualname__}"))


def _counted(stock: Function) -> Function:
    def step(self: Optimizer, *args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return stock(self, *args, **keywords)
        try:
            if settings.is_on:
                _tally_for(type(self)).leave("we do not cover this class", is_routine=True)
            return stock(self, *args, **keywords)
        except BaseException as error:
            hide_our_frames(error)
            raise

    return step


class _Stepped(BaseException):
    """Leaves the stock `step` after its closure, with the loss, once we have done the rest."""


def _replacement(stock: Function) -> Function:
    library = LIBRARIES[name := _name_of(stock)]
    take = functools.partial(_take, stock, library, library.rows[name])

    def step(self: Optimizer, *args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            if type(self) in _tallies:
                _tallies[type(self)].is_compiled = True
            return stock(self, *args, **keywords)
        try:
            closure = args[0] if args else keywords.get("closure")
            has_other_arguments = len(args) > 1 or keywords.keys() - (() if args else ["closure"])
            if has_other_arguments or not settings.is_on:
                return stock(self, *args, **keywords)
            if closure is None:
                return None if take(self) else stock(self, *args, **keywords)

            # The stock calls the closure, so that it runs in the same mode and the same frames.
            def then_step() -> Any:
                loss = closure()
                if take(self):
                    raise _Stepped(loss)
                return loss

            return stock(self, then_step)
        except _Stepped as stepped:
            return stepped.args[0]
        except BaseException as error:
            hide_our_frames(error)
            raise

    return step


def _is_original(function: Any, library: Library) -> bool:
    """Whether only the library and torch's decorators have code in it."""
    while function is not None:
        if not (home_of(function).startswith(library.homes) or function in stock_of):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def _take(stock: Function, library: Library, row: Row, self: Optimizer) -> bool:
    """Whether we have taken the step."""
    tally = _tally_for(type(self))
    if (known := _known.get(id(self))) is None:
        known = _known[id(self)] = _Known()
        weakref.finalize(self, _known.pop, id(self))
    if known.declined_in_a_row >= _PATIENCE and known.declined_in_a_row % _RETRY_EVERY:
        known.declined_in_a_row += 1
        tally.leave(known.last_reason)
        return False
    try:
        row = library.row_for(self, row)
        _require_stock(self, stock, library, row)
        device = device_of(self)
        known.driver = known.driver or _driver_for(self, stock, library, row, device)
        if isinstance(known.driver, str):
            raise Declined(known.driver)
        known.driver.step(self, device)
    except Declined as declined:
        tally.leave(declined.reason, declined.is_routine)
        known.declined_in_a_row = 0 if declined.is_routine else known.declined_in_a_row + 1
        known.last_reason = declined.reason
        return False
    known.declined_in_a_row = 0
    tally.accelerated += 1
    return True


def _require_stock(optimizer: Optimizer, stock: Function, library: Library, row: Row) -> None:
    if not _is_original(stock, library):
        raise Declined("other code has wrapped its step")
    parts = [(optimizer, name) for name in library.parts]
    # In torch and timm, a function that is named as the step's module does the arithmetic.
    module, name = sys.modules[stock.__module__], stock.__module__.rpartition(".")[2].lstrip("_")
    if not isinstance(getattr(module, name, None), type):
        parts.append((module, name))
    for owner, name in parts:
        if not _is_original(getattr(owner, name, None), library):
            raise Declined(f"the program overrides its {name}")
    # An option that is off leaves the rule as we know it. Other keys of groups are the program's.
    for name in optimizer.defaults.keys() - row.known:
        values = (group.get(name) for group in optimizer.param_groups)
        if not all(x is None or (isinstance(x, int | float) and x == 0) for x in values):
            raise Declined(f"we do not know its option {name}")


def _driver_for(
    optimizer: Optimizer, stock: Function, library: Library, row: Row, device: Any
) -> Driver | str:
    if dist.is_available() and dist.is_initialized():
        settings.rank = dist.get_rank()
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise Declined("a CUDA graph is being captured before any other step")
    return trial.disagreement(optimizer, stock, library, row, device) or Driver(library, row)

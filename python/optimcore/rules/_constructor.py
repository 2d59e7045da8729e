"""What each front end needs to turn a rule into an optimizer."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from ._rule import Rule

Parameter = inspect.Parameter


def require_rule(given: Any) -> Rule:
    if not isinstance(given, Rule):
        raise TypeError(f"from_rule takes a function under optimcore.rules.rule, got {given!r}")
    return given


def signature_of(leading: Iterable[str], options: Iterable[Any], rest: str) -> inspect.Signature:
    """The `options` follow in their order, and `**rest` takes the common keywords."""
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in leading]
    by_name_only = False
    for own in options:
        # Python allows no required argument after an optional one, unless it is named.
        by_name_only |= own.is_required and any(x.default is not x.empty for x in parameters)
        kind = Parameter.KEYWORD_ONLY if by_name_only else Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(Parameter(own.name, kind, default=own.default))
    return inspect.Signature([*parameters, Parameter(rest, Parameter.VAR_KEYWORD)])


def with_signature(
    name: str, signature: inspect.Signature, body: Callable[[dict[str, Any]], Any]
) -> Callable[..., Any]:
    """A function that hands `body` all its arguments by name, as `locals()` would."""

    def function(*arguments: Any, **keywords: Any) -> Any:
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(f"{name}(): {error}") from None
        bound.apply_defaults()
        return body(dict(bound.arguments))

    vars(function)["__signature__"] = signature
    return function


def constructor(rule: Rule) -> Callable[..., Any]:
    """The `__init__` of a plain or a torch optimizer."""

    def start(self: Any, given: dict[str, Any]) -> None:
        if given["lr"] is None:
            raise TypeError(f"{rule.name}: lr has no default, and must be given")
        self._start(rule.completed(given))

    signature = signature_of(("self", "params"), rule.options, "options")
    return with_signature(rule.name, signature, lambda given: start(given["self"], given))


def importable_by_its_rule(cls: Any, from_rule: Callable[[Rule], Any], rule: Rule) -> Any:
    """A class that `from_rule` has made has no import path, so its pickles name the rule's."""

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not cls:
            return object.__reduce_ex__(self, protocol)
        return blank, (from_rule, rule), self.__getstate__()

    cls.__reduce_ex__ = reduce
    return cls


def blank(from_rule: Callable[[Rule], type], rule: Rule) -> Any:
    """Pickles name this function, so it must stay here."""
    return object.__new__(from_rule(rule))

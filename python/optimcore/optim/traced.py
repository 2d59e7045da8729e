"""Optimizers from rules that are written in Python."""

import functools
from typing import Any

from .._interrupts import deferred_interrupts
from .._types import Number, Tree
from ..rules import Rule
from ..rules._constructor import constructor, importable_by_its_rule, require_rule
from ..rules.shipped import SHIPPED
from .base import Optimizer, StepInfo
from .options import DEFAULTS, with_keywords

__all__ = [
    "CAME",
    "AdaBelief",
    "Adadelta",
    "Adamax",
    "Adan",
    "Adopt",
    "CautiousAdamW",
    "StableAdamW",
    "from_rule",
]


class _Traced(Optimizer):
    __module__ = "optimcore"  # It is no rule's own class.

    def step(
        self, grads: Tree, *, grad_scale: Number | None = None, grad_norm: Number | None = None
    ) -> StepInfo:
        with deferred_interrupts():  # Python code runs in the middle of `orthogonalize` on a CPU.
            return super().step(grads, grad_scale=grad_scale, grad_norm=grad_norm)


def _class_for(rule: Rule) -> Any:
    init = with_keywords(constructor(rule), DEFAULTS)
    members = {"__init__": init, "__doc__": rule.function.__doc__, "__module__": "optimcore"}
    return type(rule.name, (_Traced,), members | {"_rule": rule.name, "_key": rule.key})


@functools.cache
def from_rule(rule: Rule) -> Any:
    """The optimizer class for a function under `optimcore.rules.rule`.

    It takes `params`, then the rule's options, and the keywords that all optimizers have.
    """
    return importable_by_its_rule(_class_for(require_rule(rule)), from_rule, rule)


CAME = _class_for(SHIPPED["CAME"])
StableAdamW = _class_for(SHIPPED["StableAdamW"])
CautiousAdamW = _class_for(SHIPPED["CautiousAdamW"])
Adopt = _class_for(SHIPPED["Adopt"])
Adan = _class_for(SHIPPED["Adan"])
AdaBelief = _class_for(SHIPPED["AdaBelief"])
Adamax = _class_for(SHIPPED["Adamax"])
Adadelta = _class_for(SHIPPED["Adadelta"])

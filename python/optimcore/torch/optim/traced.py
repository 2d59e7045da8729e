"""torch optimizers from rules that are written in Python."""

import functools
from typing import Any

from ... import rules
from ..._types import Array
from ...rules._constructor import constructor, importable_by_its_rule, require_rule
from ...rules.shipped import SHIPPED
from .base import Optimizer
from .groups import Group
from .rule import RULE_NAME, Checkpoint, Rule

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


def _class_for(rule: rules.Rule, **more: Any) -> Any:
    def misfit(param: Array, group: Group) -> str | None:
        if param.is_complex() and rule.schema.needs_whole_tensors(group):
            return "is complex, which only a rule that treats each element by itself can step"
        return None

    # A checkpoint may be older than an option that is off by default, or that `lr` gives.
    is_off = {own.name: own.default is None or own.default is False for own in rule.options}
    added = tuple(name for name in is_off if is_off[name] and name != "lr")
    own = Rule(
        rule.name, traced_as=rule.key, added_options=added, misfit=misfit, calls_python=True, **more
    )
    init = constructor(rule)
    members = {"__init__": init, "__doc__": rule.function.__doc__, "__module__": "optimcore.torch"}
    return type(rule.name, (Optimizer,), members | {"_rule": own})


@functools.cache
def from_rule(rule: rules.Rule) -> Any:
    """The `torch.optim.Optimizer` class for a function under `optimcore.rules.rule`.

    It takes `params`, then the rule's options, and the keywords that all our optimizers have.
    """
    return importable_by_its_rule(
        _class_for(rule, constants={RULE_NAME: require_rule(rule).name}), from_rule, rule
    )


def _with_own_counts(saved: Checkpoint, _: list[Group]) -> Checkpoint:
    """timm's Adan and optimi count the steps of a whole group, and we those of each parameter."""
    state, groups = dict(saved["state"]), [dict(group) for group in saved["param_groups"]]
    for group in groups:
        count = group.pop("step", None)
        for key in group["params"] if count is not None else ():
            if state.get(key):
                state[key] = {"step": count} | state[key]
    return saved | {"state": state, "param_groups": groups}


def _from_optimi(saved: Checkpoint, groups: list[Group]) -> Checkpoint:
    saved = _with_own_counts(saved, groups)
    for group in (group for group in saved["param_groups"] if "beta1" in group):
        group["betas"] = group.pop("beta1"), group.pop("beta2")
        group.pop("setup", None)
        group["gradient_release"] = False
    unused = ("kahan_comp", "mean_square", "group")
    states = saved["state"].items()
    kept = {k: own and {x: own[x] for x in own if x not in unused} for k, own in states}
    return saved | {"state": kept}


CAME = _class_for(SHIPPED["CAME"])
StableAdamW = _class_for(SHIPPED["StableAdamW"], translated=_from_optimi)
CautiousAdamW = _class_for(SHIPPED["CautiousAdamW"])
Adopt = _class_for(SHIPPED["Adopt"])
Adan = _class_for(SHIPPED["Adan"], translated=_with_own_counts)
AdaBelief = _class_for(SHIPPED["AdaBelief"])
Adamax = _class_for(SHIPPED["Adamax"])
Adadelta = _class_for(SHIPPED["Adadelta"])

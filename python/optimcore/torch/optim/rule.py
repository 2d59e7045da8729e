"""What sets one torch optimizer apart from the others, beyond its schema in the core."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ... import _core
from ..._types import Array
from ...optim.options import DEFAULTS
from .groups import Group

Checkpoint = dict[str, Any]
KEYWORDS = DEFAULTS | dict.fromkeys(["shard_group", "foreach", "fused"])
KEYWORDS |= {"capturable": False, "differentiable": False}
#: The key in each group that names a user's own rule, whose options and states may look like any
#: other's, and may change as the user works on it.
RULE_NAME = "optimcore_rule"


@dataclass(frozen=True)
class Rule:
    name: str
    #: Names a group's rule in the core, where that depends on the group.
    name_for: Callable[[Group], str] | None = None
    #: The keywords that all optimizers take, with this one's defaults.
    keywords: Mapping[str, Any] = field(default_factory=lambda: KEYWORDS)
    #: What torch has in every group of this optimizer.
    constants: Mapping[str, Any] = field(default_factory=dict)
    #: The hyperparameters that its namesake in another library lacks.
    added_options: tuple[str, ...] = ()
    #: Groups lack these keys while they have these values, because a distributed checkpoint cannot
    #: load into an optimizer that has more keys than were saved.
    omitted: Mapping[str, Any] = field(default_factory=lambda: {"offload": None})
    #: Gives what changes in a group when a sparse gradient is made dense. None refuses those.
    for_sparse: Callable[[Group], Group] | None = None
    #: Says what is wrong with a parameter of a new group, if anything.
    misfit: Callable[[Array, Group], str | None] | None = None
    #: Whether the ranks of `replica_group` leave a parameter's update to one of them.
    is_divided: Callable[[Array, Group], bool] = lambda *_: False
    #: Turns another library's checkpoint for these groups into torch's own terms.
    translated: Callable[[Checkpoint, list[Group]], Checkpoint] = lambda saved, _: saved
    #: Is given the groups before each step, which it may refuse.
    before_step: Callable[[list[Group]], None] | None = None
    #: Whether Python code runs in the middle of its steps, where Ctrl-C must wait.
    calls_python: bool = False
    #: The name in the core of a rule that is written in Python.
    traced_as: str | None = None

    @property
    def key(self) -> str:
        return self.traced_as or self.name

    @property
    def schema(self) -> _core.Schema:
        return _core.schema_named(self.key)

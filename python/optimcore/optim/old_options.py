"""Options that release 0.1 saved, and that are refused now."""

import numbers
from collections.abc import Mapping
from typing import Any

from .. import _core


def upgraded(
    schema: _core.Schema, saved: Mapping[str, Any], first: Mapping[str, Any]
) -> dict[str, Any]:
    """The values that replace such options in `saved`. `first` has the first group's options."""
    # All groups then followed the first, whatever their own values.
    changes = {k: first[k] for k in schema.shared_options if k in saved and k in first}
    if isinstance(limit := saved.get("max_grad_norm"), numbers.Real) and limit == 0:
        changes["max_grad_norm"] = None
    if schema.name == "AdamWScheduleFree" and saved.get("weight_update") == "nearest":
        changes["weight_update"] = "stochastic"
    return changes

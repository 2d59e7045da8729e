"""The rules that `optimcore` and `optimcore.torch` have classes for, under those classes' names."""

from ._rule import Rule
from .adabelief import adabelief
from .adadelta import adadelta
from .adamax import adamax
from .adan import adan
from .adopt import adopt
from .came import came
from .cautious_adamw import cautious_adamw
from .stable_adamw import stable_adamw

_RULES: dict[str, Rule] = {
    "CAME": came,
    "StableAdamW": stable_adamw,
    "CautiousAdamW": cautious_adamw,
    "Adopt": adopt,
    "Adan": adan,
    "AdaBelief": adabelief,
    "Adamax": adamax,
    "Adadelta": adadelta,
}
SHIPPED = {name: rule.renamed(name) for name, rule in _RULES.items()}

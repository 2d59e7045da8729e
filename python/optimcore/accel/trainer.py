"""`--attach`: having every Hugging Face Trainer train with an optimizer of ours."""

import weakref
from types import SimpleNamespace
from typing import Any

from _optimcore_accel import hide_our_frames, when_imported

from .records import tally_of

HIDDEN_FROM_TRACEBACKS = True


def check(name: str, options: dict[str, Any]) -> None:
    """Refuses what `attach` would refuse of any trainer."""
    from ..transformers import trial_of

    options = dict(options)
    in_backward, clip = options.pop("in_backward", False), options.pop("clip", None)
    if not isinstance(in_backward, int):
        raise TypeError(f"in_backward must be True or False, got {in_backward!r}")
    if clip is not None and not (in_backward and clip in ("running", "per_tensor")):
        raise ValueError("clip must be running or per_tensor, and is for in_backward=True")
    usual = SimpleNamespace(learning_rate=1.0, adam_beta1=0.9, adam_beta2=0.999, adam_epsilon=1e-8)
    trial_of(name, usual, options)


def attach_to_every_trainer(name: str, options: dict[str, Any]) -> None:
    attached: weakref.WeakSet[Any] = weakref.WeakSet()
    tally = tally_of(f"transformers.Trainer.train with {name}")
    tally.if_unused = "--attach applies only to a Hugging Face Trainer, and none has trained"

    def attaching(stock: Any) -> Any:
        def train(self: Any, *args: Any, **keywords: Any) -> Any:
            from ..transformers import attach

            try:
                if self not in attached:
                    attached.add(attach(self, name, **options))
                    tally.accelerated += 1
                return stock(self, *args, **keywords)
            except BaseException as error:
                hide_our_frames(error)
                raise

        return train

    def patch() -> None:
        from transformers.trainer import Trainer

        from .patches import replace, undo_later

        replace((Trainer, "train"), attaching)
        undo_later(lambda: [(Trainer, "train")])

    when_imported("transformers.trainer", patch)

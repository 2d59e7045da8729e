"""A tiny language model, for the tests of what happens during backward."""

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import optimcore.torch as ot
from optimcore.torch.optim.adafactor import TransformersAdafactor
from reference import SCHEMAS

EXACT = {"rtol": 0, "atol": 0, "check_device": False, "equal_nan": True}
_OPTIONS = {
    "CAME": {"lr": 1e-4},
    "StableAdamW": {"lr": 1e-3},
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.9},
    "transformers.Adafactor": {"beta1": 0.9},
}
#: Each rule's class, and options that give it state.
RULES = {
    name: (getattr(ot, name, TransformersAdafactor), _OPTIONS.get(name, {})) for name in SCHEMAS
}


class Model(nn.Module):
    """Its head is tied to its embedding, and one layer is used only in even steps."""

    def __init__(self, width=24, words=50, reentrant=None):
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.Tanh()) for _ in range(3)
        )
        self.sometimes = nn.Linear(width, width)
        self.reentrant = reentrant

    def forward(self, step):
        weight = self.embedding.weight
        generator = torch.Generator().manual_seed(step)
        # No word comes twice, as a GPU would add up such gradients in any order.
        tokens = torch.randperm(len(weight), generator=generator)[:17].to(weight.device)
        x = self.embedding(tokens[:-1])
        for block in self.blocks:
            plain = self.reentrant is None
            x = x + (block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant))
        if step % 2 == 0:
            x = self.sometimes(x)
        return nn.functional.cross_entropy((x @ weight.T).float(), tokens[1:])


def make(rule="AdamW", device="cpu", dtype=torch.float32, shape=None, **options):
    torch.manual_seed(0)
    model = Model(**shape or {}).to(device, dtype)
    cls, own = RULES[rule]
    if rule == "Adafactor":
        options.pop("state_dtype", None)  # It has no moment to compress.
    matrices, vectors = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return model, cls(groups, **own | options)


def train(model, opt, steps, passes=1, scheduler=None):
    """Gives each step's norm, if any."""
    norms = []
    for step in steps:
        with opt.accumulating():
            for extra in range(1, passes):
                model(step + 100 * extra + 1).backward()
        model(step).backward()
        opt.step()
        model.zero_grad()
        if scheduler:
            scheduler.step()
        norms.append(opt.last_step.grad_norm)
    return norms


def assert_same_run(run, expected):
    """Each is a model and its optimizer."""
    found, wanted = ((list(model.parameters()), opt.state_dict()) for model, opt in (run, expected))
    assert_close((found[0], found[1]["state"]), (wanted[0], wanted[1]["state"]), **EXACT)
    assert found[1]["param_groups"] == wanted[1]["param_groups"]

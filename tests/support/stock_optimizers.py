"""Other libraries' optimizers, and running them with and without optimcore.accel."""

import contextlib
import copy
import functools
import importlib
import importlib.machinery
import importlib.util
import runpy
import sys
from pathlib import Path

import torch
from torch.testing import assert_close

from optimcore import accel

#: bitsandbytes keeps the first two in 8 bits. The second ends in a part of a block.
SHAPES = [(64, 80), (67, 63), (7,), (3, 2, 3, 3), ()]


@functools.cache
def _timm_modules():
    """timm's package imports torchvision, which its optimizers do not need. So `make test` puts it
    beside the environment's packages, and this loads only those modules."""
    folder = Path(sys.prefix, "timm/timm")
    for name, path in (("timm", folder), ("timm.optim", folder / "optim")):
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations.append(str(path))
        sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.modules["timm"].__version__ = runpy.run_path(str(folder / "version.py"))["__version__"]
    for name in ("adabelief", "adamw", "adan", "adopt", "lamb", "lars", "lion"):
        vars(sys.modules["timm.optim"]).update(
            (key, value)
            for key, value in vars(importlib.import_module(f"timm.optim.{name}")).items()
            if isinstance(value, type)
        )
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("timm")}


def class_at(path, monkeypatch=None):
    module, _, name = path.rpartition(".")
    if module == "timm.optim" and importlib.util.find_spec("timm") is None:
        for key, value in _timm_modules().items():
            monkeypatch.setitem(sys.modules, key, value)
    return getattr(importlib.import_module(module), name)


@contextlib.contextmanager
def accelerated(strict=True):
    accel.install(strict=strict, quiet=True)
    try:
        yield
    finally:
        accel.uninstall()


def counts():
    """The calls that the last `accelerated` block took and left."""
    records = accel.report()
    return sum(own.accelerated for own in records), sum(own.stock for own in records)


def reasons():
    return "; ".join(record.reason for record in accel.report() if record.reason)


def weights(shapes=SHAPES, device="cpu", dtype=torch.float32):
    """The last starts as zeros, as half of a LoRA does."""
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) for shape in shapes]
    values[-1].zero_()
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def build(cls, params, **options):
    """In two groups."""
    opt = cls([{"params": params[:1]}, {"params": params[1:]}], **options)
    getattr(opt, "train", lambda: None)()
    return opt


def params_of(opt):
    return [param for group in opt.param_groups for param in group["params"]]


def give_gradients(opt, step):
    """They point the same way at each step, so that Prodigy's estimate grows."""
    steady, noise = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2 + step)
    for param in params_of(opt):
        parts = (torch.randn(param.shape, generator=own) for own in (steady, noise))
        param.grad = torch.empty_like(param).copy_(sum(parts))


def train(opt, steps):
    for step in steps:
        give_gradients(opt, step)
        opt.step()


def copy_run(source, target):
    """Through a checkpoint. Both load it, as that casts and moves some state."""
    with torch.no_grad():
        for old, new in zip(params_of(source), params_of(target), strict=True):
            new.copy_(old)
    for opt in (target, source):
        opt.load_state_dict(copy.deepcopy(source.state_dict()))


def form_of(value):
    """All about state or groups but their numbers."""
    if isinstance(value, dict):
        return {key: form_of(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return type(value), list(map(form_of, value))
    if torch.is_tensor(value):
        return type(value), value.dtype, value.device, value.shape, value.stride()
    return type(value)


def assert_near(found, expected, tolerance, floor=0.0):
    """Element by element, relative to the largest."""
    found, expected = (torch.as_tensor(x).detach().cpu().double() for x in (found, expected))
    scale = float(expected.abs().max()) if expected.numel() else 0
    assert_close(found, expected, rtol=0, atol=tolerance * scale + floor)

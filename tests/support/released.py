"""The runs behind the saved checkpoints in `fixtures` folders, and what writes those.

Each fixture holds a checkpoint after three steps, and the weights that the same release reached two
steps later. Run this file under a release that changes a format, with the new version's number.
"""

import lzma
import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import optimcore as oc
import optimcore.torch as ot

TESTS = Path(__file__).parents[1]
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
BEFORE, AFTER = range(3), range(3, 5)
STOCHASTIC = {"weight_update": "stochastic", "seed": 5, "ema_decay": 0.9}

#: Every rule of the first release, and every way in which it stores state.
RUNS = {
    "Adam": ("Adam", {"amsgrad": True}),
    "AdamW": ("AdamW", {"max_grad_norm": 1.0, "skip_nonfinite": True}),
    "SGD": ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    "LAMB": ("LAMB", {}),
    "LARS": ("LARS", {"variant": "optax"}),
    "Lion": ("Lion", {"weight_update": "nearest"}),
    "RMSprop": ("RMSprop", {"momentum": 0.5, "centered": True}),
    "Adagrad": ("Adagrad", {"initial_accumulator_value": 0.1}),
    "bfloat16": ("AdamW", {"state_dtype": "bfloat16", **STOCHASTIC}),
    "int8": ("AdamW", {"state_dtype": "int8", **STOCHASTIC}),
    "int8_master": ("RMSprop", {"state_dtype": "int8", "momentum": 0.5}),
    "centered_bfloat16": ("RMSprop", {"state_dtype": "bfloat16", "centered": True}),
}
#: The rules that joined format 1 later.
LATER_RUNS = {
    "NAdam": ("NAdam", {}),
    "Muon": ("Muon", {"normuon_beta": 0.9, "ns_steps": 0}),  # Products depend on the BLAS.
    "Adafactor": ("Adafactor", {}),
    "Prodigy": ("Prodigy", {"d0": 1.0, "d_coef": 1e4, "growth_rate": 1.5}),
    "Prodigy_sliced": ("Prodigy", {"d0": 1.0, "slice_p": 3}),
    "AdamWScheduleFree": ("AdamWScheduleFree", {"warmup_steps": 4}),
    "AdEMAMix": ("AdEMAMix", {"t_alpha": 4}),
}
#: Options of afd84a4 that are now refused, or that now store their state otherwise.
CHANGED_RUNS = {
    "AdEMAMix_int8": ("AdEMAMix", {"state_dtype": "int8"}),
    "amsgrad_int8": ("Adam", {"amsgrad": True, "state_dtype": "int8"}),
    "no_limit": ("AdamW", {"max_grad_norm": 0}),
    "nearest": ("AdamWScheduleFree", {"weight_update": "nearest"}),
}
#: The one rule of `optimcore.transformers`.
TRANSFORMERS_RUNS = {"its_Adafactor": ("Adafactor", {"relative_step": False, "beta1": 0.5})}
JAX_RUNS = {"adamw": {}, "sgd": {"momentum": 0.9}, "lamb": {}, "lars": {}, "lion": {}}
LATER_JAX_RUNS = {
    "nadam": {"weight_update": "master", "mu_dtype": "bfloat16"},
    "radam": {"state_dtype": "int8", **STOCHASTIC},
    "rmsprop": {"centered": True, "momentum": 0.5},
    "adagrad": {},
    "adafactor": {"min_dim_size_to_factor": 2, "momentum": 0.5},
    "muon": {"ns_steps": 0},
}


def values(seed):
    """Multiples of 1/16, which every dtype holds exactly."""
    return ((np.arange(40) * (2 * seed + 7) + seed) % 31 - 15.0).reshape(5, 8) / 16


def start(module, name, **changes):
    """One weight of each dtype, the last one column-major, and their optimizer."""
    params = [torch.tensor(values(9), dtype=dtype) for dtype in DTYPES]
    rule, options = (RUNS | LATER_RUNS | CHANGED_RUNS | TRANSFORMERS_RUNS)[name]
    if name == "AdEMAMix_int8" and module is ot:
        options = options | {"min_8bit_size": 0}
    if "slice_p" not in options:
        params[-1] = params[-1].t().contiguous().t()
    return params, getattr(module, rule)(params, lr=0.01, **options | changes)


def train(params, opt, steps):
    for step in steps:
        for param in params:
            param.grad = torch.tensor(values(step)).to(param)
        opt.step() if isinstance(opt, torch.optim.Optimizer) else opt.step([p.grad for p in params])
    return [param.clone() for param in params]


def group_norm_model():
    model = torch.nn.Sequential(ot.GroupNorm(2, 8, activation="silu"), torch.nn.GroupNorm(4, 8))
    return ot.replace_group_norm(model), torch.tensor(values(0), dtype=torch.float32)


def regrouped_model():
    """afd84a4's `muon_groups` orthogonalised its bare matrix."""
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2)))
    model[0].gate = torch.nn.Parameter(torch.zeros(8, 8))
    for seed, param in enumerate(model.parameters()):
        param.data = torch.tensor(np.resize(values(seed), param.shape), dtype=torch.float32)
    return model


def train_model(model, opt, steps):
    for step in steps:
        model(torch.tensor(values(step), dtype=torch.float32)).square().mean().backward()
        model[0].gate.grad = model[0].weight.grad.clone()
        opt.step()
        opt.zero_grad()


def start_regrouped():
    model = regrouped_model()
    opt = ot.Muon(ot.muon_groups(model, adamw_lr=0.003), 0.01)
    return model, opt, torch.optim.lr_scheduler.LambdaLR(opt, lambda _: 0.5)


def write_changed():
    """Under afd84a4. Beside each state is the same in float32, as that release decodes it."""
    for module, folder in ((oc, "optim"), (ot, "torch")):
        saved = runs_of(module, CHANGED_RUNS)
        for name, run in saved.items():
            decoded = start(module, name, state_dtype=None)[1]
            decoded.load_state_dict(run["state"], convert=True)
            run["decoded"] = decoded.state_dict()
        save(folder, "format1_changed", saved)
    model, opt, _ = parts = start_regrouped()
    train_model(model, opt, BEFORE)
    saved = pickle.dumps([part.state_dict() for part in parts])
    train_model(model, opt, AFTER)
    save("torch", "format1_muon_groups", (pickle.loads(saved), model.state_dict()))
    save("torch", "format1_private_classes", pickle.dumps(with_private_classes()))


def with_private_classes():
    """Objects whose pickles name classes that are not public."""
    from diffusers.models.resnet import ResnetBlock2D

    torch.manual_seed(0)
    layers = [torch.nn.GroupNorm(2, 4), torch.nn.SiLU()]
    models = [
        torch.nn.Sequential(*layers),
        ResnetBlock2D(in_channels=4, groups=2, temb_channels=None),
    ]
    params, opt = start(ot, "AdamW", offload="state")
    train(params, opt, BEFORE)
    fused = [ot.replace_group_norm(model, fuse_activation=True) for model in models]
    return fused[0], fused[1].nonlinearity, params, opt, opt.last_step


def start_jax(name):
    import optimcore.jax

    options = {"weight_update": "nearest"} | (JAX_RUNS | LATER_JAX_RUNS)[name]
    tx = getattr(optimcore.jax, name)(0.01, max_grad_norm=1.0, **options)
    params = {"w": values(9).astype(np.float32), "h": values(8).astype(np.float16)}
    return tx, params, tx.init(params)


def train_jax(tx, params, state, steps):
    import jax

    for step in steps:
        grads = {key: values(step).astype(p.dtype) for key, p in params.items()}
        params, state = tx.step(params, state, grads)
    return jax.tree.map(np.asarray, (params, state))


def opened(module, name, saved, form, **changes):
    """The weights and the optimizer of a saved run, from its "state" or its "pickle"."""
    if form == "pickle":
        return pickle.loads(saved["pickle"])
    params, opt = start(module, name, **changes)
    torch._foreach_copy_(params, saved["weights"])
    opt.load_state_dict(saved["state"])
    return params, opt


def runs_of(module, names):
    saved = {}
    for name in names:
        params, opt = start(module, name)
        weights = train(params, opt, BEFORE)
        state = pickle.loads(pickle.dumps(opt.state_dict()))
        saved[name] = {"weights": weights, "state": state}
        saved[name]["pickle"] = pickle.dumps((params, opt))
        saved[name]["later"] = train(params, opt, AFTER)
    return saved


def write(version):
    import optimcore.transformers

    file = f"format{version}_runs"
    save("optim", file, runs_of(oc, RUNS | LATER_RUNS))
    save("torch", file, runs_of(ot, RUNS | LATER_RUNS))
    save("trainers", file, runs_of(optimcore.transformers, TRANSFORMERS_RUNS))
    model, x = group_norm_model()
    save("torch", f"format{version}_group_norm", (model, model(x).detach()))
    write_jax_runs(file, JAX_RUNS | LATER_JAX_RUNS)


def write_jax_runs(file, names):
    saved = {}
    for name in names:
        tx, *checkpoint = start_jax(name)
        checkpoint = train_jax(tx, *checkpoint, BEFORE)
        saved[name] = checkpoint, train_jax(tx, *checkpoint, AFTER)[0]
    save("jax", file, saved)


def _path(folder, name):
    return TESTS / folder / "fixtures" / f"{name}.pickle.xz"


def save(folder, name, value):
    _path(folder, name).parent.mkdir(exist_ok=True)
    _path(folder, name).write_bytes(lzma.compress(pickle.dumps(value)))


def load(folder, name):
    return pickle.loads(lzma.decompress(_path(folder, name).read_bytes()))


def assert_continued(found, expected):
    """The fixtures come from a CPU with fused multiply-adds, and any such CPU gives their bits.

    float64 also shows the order in which a norm was added up, which depends on the vector width.
    """
    exact = oc._core.cpu_isa() != "baseline"
    for a, b in zip(map(torch.as_tensor, found), map(torch.as_tensor, expected), strict=True):
        tolerance = 1e-14 * (a.dtype == torch.float64) if exact else 1e-2
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance)


if __name__ == "__main__":
    write(int(sys.argv[1]))

"""Every rule, with three groups that differ in every option, through every front end."""

import inspect
import os
import subprocess
from collections import defaultdict

import jax
import numpy as np
import optax
import pytest
import torch

import optimcore as oc
import optimcore.jax as oj
from jax_models import in_optax
from language_model import RULES as TORCH_RULES
from libraries import F64, NUMPY, TORCH_CUDA, random_arrays, wide
from listwise_reference import LISTWISE
from processes import ROOT
from reference import RULES, norm, transformers_adafactor

CPP_TESTS = os.environ.get("OPTIMCORE_CPP_TESTS", ROOT / "build/dev/tests/optimcore_tests")
SHAPES = [(6, 12), (12,), (12, 6), (2, 6, 6), (6,), (6, 6, 2), (5,)]
MEMBERSHIP = [0, 0, 1, 1, 1, 2, 2]
STEPS, LIMIT = 7, 15.0

#: Each option's value in the three groups.
VALUES = {
    "lr": (0.3, 0.02, 0.001),
    "maximize": (False, True, False),
    "ema_decay": (0.5, None, 0.9),
    "weight_decay": (0.1, 0.0, 0.5),
    "betas": ((0.9, 0.8), (0.5, 0.6), (0.731, 0.3)),
    "eps": (1e-2, 1e-8, 0.3),
    "momentum": (0.9, 0.5, 0.3),
    "dampening": (0.5, 0.0, 0.2),
    "nesterov": (False, True, False),
    "amsgrad": (True, False, True),
    "decoupled_weight_decay": (True, False, False),
    "momentum_decay": (4e-3, 0.5, 2.0),
    "alpha": (0.9, 0.5, 0.7),
    "centered": (True, False, True),
    "lr_decay": (0.0, 0.1, 0.5),
    "initial_accumulator_value": (0.0, 0.1, 2.0),
    "max_trust_ratio": (10.0, 0.5, None),
    "adapt": ("always", "decayed", "never"),
    "use_adam": (True, False, True),
    "trust_coefficient": (0.01, 0.1, 0.5),
    "trust_clip": (True, False, False),
    "variant": ("timm", "optax", "timm"),
    "t_alpha": (None, 3, 9),
    "t_beta3": (9, None, 3),
    "warmup_steps": (0, 3, 9),
    "r": (0.0, 1.5, 0.5),
    "weight_lr_power": (2.0, 0.5, 1.0),
    "safeguard_warmup": (True, False, True),
    "slice_p": (1, 3, 2),
    "beta2_decay": (-0.8, -0.3, -0.5),
    "d": (1.0, 1.2, 2.0),
    "clip_threshold": (1.0, 0.5, 2.0),
    "decay_rate": (-0.8, -0.3, -0.5),
    "beta1": (None, 0.5, 0.9),
    "scale_parameter": (True, False, True),
    "relative_step": (False, True, True),
    "warmup_init": (False, False, True),
    "ns_coefficients": ((3.4445, -4.775, 2.0315), "polar_express", (2.0, -1.5, 0.5)),
    "ns_steps": (3, 5, 7),
    "adjust_lr_fn": (None, "match_rms_adamw", "spectral_unclamped"),
    "use_muon": (None, None, None),  # Each group has a vector, which takes AdamW.
    "adamw_betas": ((0.9, 0.95), (0.5, 0.6), (0.7, 0.3)),
    "adamw_eps": (1e-8, 1e-2, 0.3),
    "batch_axes": (None, 1, 0),
    "split": (1, 2, (2, 4)),
    "normuon_beta": (None, 0.9, 0.5),
    "cautious_decay": (True, False, False),
    "transposed": (False, False, True),
}
#: What is otherwise for one rule. Prodigy's groups must agree in what its estimate depends on.
OWN_VALUES = {
    "AdEMAMix": {"betas": ((0.9, 0.8, 0.99), (0.5, 0.6, 0.9), (0.7, 0.3, 0.8))},
    "AdamWScheduleFree": {"ema_decay": (None,) * 3},
    "Adafactor": {"eps": ((1e-9, 1e-3), (0.05, 2.0), (1e-4, 0.0))},
    "transformers.Adafactor": {"eps": ((1e-30, 1e-3), (0.05, 2.0), (1e-4, 0.0))},
    "Prodigy": {"lr": (0.5,) * 3, "d0": (0.01,) * 3, "betas": ((0.5, 0.8),) * 3},
}
#: These do nothing to float64 weights on one device. test_groups.py has groups that differ there.
STORAGE = ("weight_update", "state_dtype", "offload")


def groups_of(rule):
    schema = oc._core.schemas[rule]
    values = VALUES | {name: (schema.defaults()[name],) * 3 for name in schema.shared_options}
    values |= OWN_VALUES.get(rule, {})
    names = [name for name in schema.defaults() if name not in STORAGE]
    return [{name: values[name][g] for name in names} for g in range(3)]


def weights_and_gradients():
    return [random_arrays(seed, SHAPES, F64) for seed in range(1 + STEPS)]


def reference(rule, groups):
    """Each weight's state, with the weight itself as "weight"."""
    weights, *steps = weights_and_gradients()
    states = [{"ema": weight} for weight in weights]
    shared = defaultdict(dict)
    for t, grads in enumerate(steps, 1):
        factor = min(1, LIMIT / norm(*grads))
        options = [dict(groups[g]) for g in MEMBERSHIP]
        decays = [own.pop("ema_decay") for own in options]
        signs = [-1 if own.pop("maximize") else 1 for own in options]
        grads = {i: sign * factor * grads[i] for i, sign in enumerate(signs)}
        if rule == "Prodigy":
            LISTWISE[rule](weights, grads, states, shared[0], **options[0], each=options)
        for g in range(3) if rule == "AdamWScheduleFree" else ():
            own = {i: grad for i, grad in grads.items() if MEMBERSHIP[i] == g}
            LISTWISE[rule](weights, own, states, shared[g], **options[min(own)])
        for i, (state, own, decay) in enumerate(zip(states, options, decays, strict=True)):
            if rule not in LISTWISE:
                own |= {"batch_axes": own["batch_axes"] or 0} if rule == "Muon" else {}
                step = RULES.get(rule, transformers_adafactor)
                weights[i] = step(weights[i], grads[i], state, t, **own)
            state["ema"] = decay and decay * state["ema"] + (1 - decay) * weights[i]
    return [state | {"weight": weight} for state, weight in zip(states, weights, strict=True)]


def members(values, g):
    return [value for value, own in zip(values, MEMBERSHIP, strict=True) if own == g]


def through_plain(rule, groups, device):
    xp = NUMPY if device == "cpu" else TORCH_CUDA
    weights, *steps = map(xp.arrays, weights_and_gradients())
    tree = [oc.Group(members(weights, g), **group) for g, group in enumerate(groups)]
    opt = getattr(oc, rule)(tree, max_grad_norm=LIMIT)
    for grads in steps:
        opt.step([members(grads, g) for g in range(3)])
    states, saved = [{"weight": weight} for weight in weights], opt.state_dict()
    for i, g in enumerate(MEMBERSHIP):
        path = f"params[{g}][{i - MEMBERSHIP.index(g)}]."
        states[i] |= {k.removeprefix(path): x for k, x in saved.items() if k.startswith(path)}
    return states


def through_torch(rule, groups, device):
    weights, *steps = ([torch.tensor(x).to(device) for x in xs] for xs in weights_and_gradients())
    param_groups = [group | {"params": members(weights, g)} for g, group in enumerate(groups)]
    opt = TORCH_RULES[rule][0](param_groups, max_grad_norm=LIMIT)
    for grads in steps:
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad
        opt.step()
    return [opt.state[weight] | {"weight": weight} for weight in weights]


def through_cpp(rule, groups, device):
    def listed(values):
        return " ".join(map(str, [len(values), *values]))

    def tensors(arrays):
        return [listed(part) for x in arrays for part in (x.shape, x.ravel().tolist())]

    weights, *steps = weights_and_gradients()
    lines = [rule, listed([group["lr"] for group in groups])]
    lines += [listed(oc._core.schemas[rule].pack(group)[0]) for group in groups]
    lines += [listed(MEMBERSHIP), *tensors(weights), listed([LIMIT] * STEPS)]
    lines += [line for grads in steps for line in tensors(grads)]
    command = [CPP_TESTS, device, "--no-skip", "--test-case=step from input"]
    done = subprocess.run(command, input="\n".join([*lines, ""]), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    states = [{} for _ in weights]
    for line in done.stdout.splitlines():
        if line.startswith("result "):
            _, i, name, *values = line.split()
            states[int(i)][name] = np.array(values, F64)
    return states


FRONT_ENDS = {"plain": through_plain, "torch": through_torch, "C++": through_cpp}
CASES = [(r, f) for r in oc._core.schemas for f in FRONT_ENDS if f != "plain" or hasattr(oc, r)]


@pytest.mark.parametrize(("rule", "front_end"), CASES)
def test_each_group_follows_its_own_options(device, rule, front_end):
    groups = groups_of(rule)
    found = FRONT_ENDS[front_end](rule, groups, device)
    for i, (own, expected) in enumerate(zip(found, reference(rule, groups), strict=True)):
        for name, value in expected.items():
            if value is None:
                assert name not in own
                continue
            floor = 1e-11 * np.abs(value).max()
            actual = wide(own[name]).reshape(np.shape(value))
            np.testing.assert_allclose(actual, value, 1e-10, floor, err_msg=f"[{i}].{name}")


#: The same under optax's names, where the reference is optax in float64.
OPTAX_VALUES = {
    "learning_rate": VALUES["lr"],
    "b1": (0.9, 0.5, 0.731),
    "b2": (0.8, 0.6, 0.3),
    "eps_root": (0.0, 1e-2, 0.3),
    "threshold": (5.0, 4.2, 4.6),
    "decay": (0.9, 0.5, 0.7),
    "initial_scale": (0.0, 0.1, 1.0),
    "eps_in_sqrt": (True, False, True),
    "bias_correction": (False, True, False),
    "min_dim_size_to_factor": (2, 128, 6),
    "decay_rate": (0.8, 0.3, 0.5),
    "multiply_by_parameter_scale": (True, False, True),
    "clipping_threshold": (1.0, None, 0.5),
    "weight_decay_rate": (None, 0.1, 0.01),
    "factored": (True, True, False),
    "beta": (0.95, 0.5, 0.7),
    "adam_b1": (0.9, 0.5, 0.7),
    "adam_b2": (0.8, 0.6, 0.3),
    "adam_eps_root": (0.0, 1e-2, 0.3),
    "adam_weight_decay": (0.0, 0.1, 0.5),
    "adam_learning_rate": (None, 0.1, 0.01),
    "consistent_rms": (None, 0.2, 0.5),
}
JAX_RULES = [
    name
    for name in oj.__all__
    if "learning_rate" in inspect.signature(getattr(oj, name)).parameters
]


@pytest.mark.parametrize("rule", JAX_RULES)
def test_each_group_follows_its_own_options_in_jax(rule):
    values = VALUES | OPTAX_VALUES
    names = values.keys() & inspect.signature(in_optax(rule)).parameters.keys()

    def trained(make):
        groups = {g: make(**{name: values[name][g] for name in names}) for g in range(3)}
        tx = optax.chain(
            optax.clip_by_global_norm(LIMIT), optax.multi_transform(groups, MEMBERSHIP)
        )
        weights, *steps = weights_and_gradients()
        state, update = tx.init(weights), jax.jit(tx.update)
        for grads in steps:
            updates, state = update(grads, state, weights)
            weights = optax.apply_updates(weights, updates)
        return weights

    with jax.enable_x64():
        # optax takes some of these rules' constants in float32.
        tolerance = 1e-5 if rule in ("adafactor", "muon") else 1e-9
        for found, expected in zip(*map(trained, (getattr(oj, rule), in_optax(rule))), strict=True):
            np.testing.assert_allclose(found, expected, tolerance, tolerance)

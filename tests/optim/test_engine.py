"""That a step takes the short cuts it should: the cached plan, and CUDA's fast kernels."""

import numpy as np
import pytest
import torch

import optimcore as oc
import optimcore.torch as ot
from compressed_state import check_steps
from libraries import BF16, F16, F32, TORCH_CUDA, assert_same_bits, needs_gpu, random_arrays
from optimcore.torch.optim.stepper import Call
from reference import SCHEMAS, STATEFUL, config_id, with_average
from torch_models import backward, network, same, train

#: Each element-wise rule, with the moments that its fast kernels are made for.
USUAL = [
    (rule, {k: v for k, v in options.items() if k in ("lr", "betas") or rule == "SGD"})
    for rule, options in STATEFUL
    if not SCHEMAS[rule].needs_whole_tensors(options)
]
MIXES = [
    (dtype, weight_update, state_dtype)
    for dtype, weight_update in [(F32, "master")]
    + [(half, how) for half in (BF16, F16) for how in ("master", "stochastic", "nearest")]
    for state_dtype in (None, "bfloat16", "int8")
    if state_dtype or weight_update != "master"
]


@needs_gpu
@pytest.mark.parametrize(
    ("rule", "options", "dtype", "weight_update", "state_dtype"),
    [
        (*usual, *mix)
        for usual in USUAL
        for mix in MIXES
        if (usual[0], mix[1]) != ("AdamWScheduleFree", "nearest")  # That is refused.
    ],
    ids=lambda value: config_id(value) if isinstance(value, dict) else str(value),
)
def test_every_mix_has_a_fast_kernel_with_the_general_ones_bits(
    rule, options, dtype, weight_update, state_dtype
):
    def draw(seed, offset=0):
        (values,) = random_arrays(seed, [20_008], dtype)
        return TORCH_CUDA.array(np.concatenate([values[:offset], values])[offset:])

    storage = {"weight_update": weight_update, "state_dtype": state_dtype}
    storage = with_average(rule, storage)
    aligned, misaligned = draw(0), draw(0, 1)
    fast = check_steps(rule, options, storage, aligned, draw)
    general = check_steps(rule, options, storage, misaligned, draw)
    kernels = [opt._table.engine.statistics() for opt in (fast, general)]
    assert SCHEMAS[rule].is_traced or kernels[0]["fast_path"] == kernels[1]["compressed"] == 1
    assert_same_bits(aligned, misaligned)
    assert_same_bits(fast.state_dict(), general.state_dict())


@pytest.mark.parametrize(("rule", "options"), STATEFUL, ids=config_id)
def test_new_gradients_and_rates_reuse_the_plan(backend, rule, options):
    params = backend.arrays(random_arrays(0, [64, (8, 8)]))
    opt = getattr(oc, rule)(params, max_grad_norm=1.0, **with_average(rule, options))
    steps = [backend.arrays(random_arrays(seed, [64, (8, 8)])) for seed in range(4)]
    for grads in steps:
        opt.lr *= 0.9
        opt.step(grads)
    assert opt._table.engine.statistics() == {
        "plans": 1,
        "full_precision": 2,
        "compressed": 0,
        "fast_path": 0,
    }
    opt.step([steps[0][0], None])
    assert opt._table.engine.statistics()["plans"] == 2


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_the_torch_adapter_reuses_the_plan_and_fits_state_once(device, monkeypatch, state_dtype):
    model = network(device, torch.bfloat16)
    opt = ot.AdamW(model.parameters(), max_grad_norm=1.0, state_dtype=state_dtype)
    train(model, opt, [0])
    monkeypatch.delattr(ot.optim.stepper.Stepper, "_prepare_and_run")
    train(model, opt, range(1, 5))
    statistics = opt._stepper.engine.statistics()
    assert statistics["plans"] == 1
    # The last bias has three elements, which is too few for a fast kernel.
    assert statistics["fast_path"] == (3 if state_dtype and device == "cuda" else 0)


@pytest.mark.parametrize(
    ("rule", "options"),
    [case for case in STATEFUL if not SCHEMAS[case[0]].has_group_state],
    ids=config_id,
)
def test_parameters_stepped_one_at_a_time_get_the_same_bits(device, rule, options):
    models = [network(device, torch.bfloat16) for _ in range(3)]
    state_dtype = None if rule == "Adafactor" else "bfloat16"
    options = options | {"weight_update": "stochastic", "state_dtype": state_dtype}
    whole, singly = (
        getattr(ot, rule)([{"params": model.parameters(), "min_8bit_size": 0}], **options)
        for model in models[:2]
    )
    plain = getattr(oc, rule)(models[2].parameters(), **options)
    for step in range(3):
        train(models[0], whole, [step])
        backward(models[1], step), backward(models[2], step)
        for member in reversed(singly._stepper.members()):
            singly._stepper.run(
                None, singly.param_groups, [member._replace(grad=member.param.grad)], Call()
            )
        for param in models[2].parameters():
            plain.step([p.grad if p is param else None for p in models[2].parameters()])
    same(models[0], models[1])
    same(models[0], models[2])


def test_groups_that_follow_different_rules_share_one_clip_and_one_skip(device):
    params = [torch.ones(1, device=device) for _ in range(2)]
    groups = [{"params": p, "decoupled_weight_decay": p is params[0]} for p in params]
    opt = ot.Adam(groups, lr=0.5, eps=1, weight_decay=0.2, max_grad_norm=1, skip_nonfinite=True)
    for values in ((3, torch.nan), (3, 4)):
        for param, value in zip(params, values, strict=True):
            param.grad = torch.full_like(param, value)
        opt.step()
    assert opt.last_step.grad_norm == 5
    assert [p.item() for p in params] == pytest.approx([0.9 - 0.5 * 0.6 / 1.6, 1 - 0.5 * 1 / 2])

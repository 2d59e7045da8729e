"""A step skips work when its tensors are as in the step before. No change may slip past that."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import optimcore as oc
import optimcore.torch as ot

SHAPE = (4, 4)
DECAYS = [0.0, 0.5]
MEMORY = {
    "moved": lambda t: t.clone(),
    "misaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "column-major": lambda t: t.t().contiguous().t(),
    "transposed": lambda t: t.t(),  # Other values at the same address.
}
GRADIENTS = MEMORY | {"none": lambda _: None, "negated": torch._neg_view}
CHANGES = [
    *(("grad", how) for how in GRADIENTS),
    *((what, how) for what in ("param", "exp_avg_sq") for how in MEMORY),
    *((what, None) for what in ("nothing", "count", "entry", "group", "refusal", "amsgrad")),
]


def change(opt, params, what, how, i):
    param, state = params[i], opt.state[params[i]]
    if what == "param":
        param.data = MEMORY[how](param.data)
    elif what == "exp_avg_sq":
        state[what].data = MEMORY[how](state[what])
    elif what == "count":
        state["step"].data = state["step"] + 3
    elif what == "entry":
        state["exp_avg"] = -state["exp_avg"]
    elif what == "group":
        for group, members in zip(opt.param_groups, (params[:i], params[i:]), strict=True):
            group["params"] = members
    elif what == "amsgrad":
        opt.param_groups[1]["amsgrad"] ^= True
        for state in opt.state.values():
            state.setdefault("max_exp_avg_sq", torch.zeros_like(state["exp_avg"]))


@given(st.lists(st.tuples(st.sampled_from(CHANGES), st.integers(0, 2)), max_size=8))
def test_the_adapter_follows_any_change(device, changes):
    source = torch.Generator().manual_seed(0)
    first = torch.randn(3, *SHAPE, generator=source)
    runs = []
    for rule, place in [(ot.AdamW, (device, torch.float32)), (torch.optim.AdamW, (torch.float64,))]:
        params = [p.to(*place, copy=True) for p in first]
        groups = zip((params[:1], params[1:]), DECAYS, strict=True)
        runs.append((rule([{"params": p, "weight_decay": d} for p, d in groups], lr=0.1), params))

    for (what, how), i in [(("nothing", None), 0)] * 3 + changes:
        grads = torch.randn(3, *SHAPE, generator=source)
        for opt, params in runs:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.to(param, copy=True)
            change(opt, params, what, how, i)
            if what == "grad":
                params[i].grad = GRADIENTS[how](params[i].grad)
            if what == "refusal" and isinstance(opt, ot.AdamW):
                params[i].data = params[i].data.clone()
                opt.param_groups[0]["eps"] = -1
                with pytest.raises(ValueError, match="eps"):
                    opt.step()
                opt.param_groups[0]["eps"] = 1e-8
            opt.step()
            opt.step()
        found, right = ([p.cpu().double() for p in params] for _, params in runs)
        torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("spoil", "error", "text"),
    [
        (lambda p, m: setattr(m, "data", m[:2]), ValueError, "shape"),
        (lambda p, m: m.untyped_storage().resize_(0), ValueError, "no memory"),
        (lambda p, m: p.grad.untyped_storage().resize_(0), ValueError, "no memory"),
        (lambda p, m: setattr(p, "grad", m), ValueError, "share memory"),
    ],
)
def test_a_tensor_that_goes_bad_is_refused(device, spoil, error, text):
    p = torch.zeros(8, device=device)
    p.grad = torch.ones(12, device=device)[4:]
    opt = ot.SGD([p], lr=1, momentum=0.5)
    for _ in range(3):
        opt.step()
    spoil(p, opt.state[p]["momentum_buffer"])
    with pytest.raises(error, match=text):
        opt.step()
    assert p.tolist() == [-4.25] * 8


def test_a_weight_that_becomes_lazily_negated_is_refused(device):
    p = torch.ones(2, device=device)
    opt = oc.SGD([p], lr=1)
    for _ in range(3):
        opt.step([torch.zeros_like(p)])
    p.data = torch._neg_view(p.data)
    with pytest.raises(ValueError, match="lazily negated"):
        opt.step([torch.ones(2, device=device)])


@pytest.mark.parametrize("call", [oc.SGD.reset, lambda opt: opt.add_group(oc.Group([]))])
def test_memory_that_is_swapped_only_between_steps(device, call):
    p, g = torch.zeros(2, device=device), torch.ones(2, device=device)
    own, other = p.data, torch.zeros(2, device=device)
    opt = oc.SGD([p], lr=1, ema_decay=0.5)
    opt.step([g])
    p.data = other
    for _ in range(2):
        call(opt)
    p.data = own
    opt.step([g, *[[]] * (len(opt.groups) - 1)])
    assert (own.tolist(), other.tolist()) == ([-2, -2], [0, 0])


def grown(opt, rows, start):
    """Adds rows to the one parameter, as Gaussian splatting does, and `start(key)` to its state."""
    (old,) = opt.param_groups[0]["params"]
    new = opt.param_groups[0]["params"][0] = torch.cat([old, rows])
    opt.state[new] = {
        key: torch.cat([value, start(key).to(value)]) if value.shape == old.shape else value
        for key, value in opt.state.pop(old).items()
    }
    new.grad = torch.ones_like(new)
    return new


def test_new_rows_of_the_average_start_as_their_weights(device):
    p, rows = torch.zeros(1, 2, device=device), torch.full((1, 2), 8.0, device=device)
    p.grad, opt = torch.ones_like(p), ot.SGD([p], lr=1, momentum=0.5, ema_decay=0.5)
    opt.step()
    grown(opt, rows, lambda key: rows if key == "ema" else 0 * rows)
    opt.step()
    assert opt.ema[0].tolist() == [[-1.5] * 2, [7.5] * 2]


def test_int8_state_with_new_rows_is_refused(device):
    p, rows = torch.zeros(4, 16, device=device), torch.zeros(4, 16, device=device)
    p.grad, opt = torch.ones_like(p), ot.SGD([p], lr=1, momentum=0.5, state_dtype="int8")
    opt.step()
    new = grown(opt, rows, lambda _: rows)
    with pytest.raises(ValueError, match="scales0 must have shape"):
        opt.step()
    assert new[:, 0].tolist() == [-1] * 4 + [0] * 4

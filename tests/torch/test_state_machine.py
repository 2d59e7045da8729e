"""Whatever a user changes between steps, optimcore.torch goes on as torch.optim does."""

import copy

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import optimcore.torch as ot
from torch_models import SHARED_RULES, through_a_file

SHAPES = st.sampled_from([(), (5,), (3, 4), (2, 0), (2, 3, 7)])
INDICES = st.integers(0, 99)
SEEDS = st.integers(0, 2**16)


def values(seed, shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def params_of(opt):
    return [param for group in opt.param_groups for param in group["params"]]


def pick(items, index):
    return items[index % len(items)]


class TwoRuns(RuleBasedStateMachine):
    """`opts` is our optimizer, on `device`, and torch's, on the CPU."""

    def __init__(self, name, device):
        super().__init__()
        self.devices, self.limit = [device, "cpu"], None
        options = {"lr": 0.05} | ({"momentum": 0.8} if name in ("SGD", "RMSprop") else {})
        self.opts = [
            getattr(module, name)([values(0, (3, 4)).to(place).requires_grad_()], **options)
            for module, place in zip((ot, torch.optim), self.devices, strict=True)
        ]

    def each_param(self, index):
        return [(opt, pick(params_of(opt), index)) for opt in self.opts]

    @rule(seed=SEEDS, idle=st.none() | INDICES, in_backward=st.booleans(), keep=st.booleans())
    def step(self, seed, idle, in_backward, keep):
        ours, peer = self.opts
        handle = ours.step_in_backward() if in_backward and self.limit is None else None
        for opt in self.opts:
            opt.zero_grad(set_to_none=not keep or handle is not None)
            params = params_of(opt)
            used = [p for k, p in enumerate(params) if idle is None or k != idle % 7]
            if used:
                sum((p * values(seed, p.shape).to(p)).sum() for p in used).backward()
        for param in params_of(peer) if isinstance(peer, torch.optim.Adagrad) else ():
            # Older releases of torch make its state only in the constructor.
            peer.state.setdefault(param, {"step": torch.zeros(()), "sum": torch.zeros_like(param)})
        grads = [p.grad for p in params_of(peer) if p.grad is not None]
        norm = sum(grad.square().sum() for grad in grads) ** 0.5
        for grad in grads if self.limit and norm > self.limit else ():
            grad *= self.limit / norm
        for opt in self.opts:
            opt.step()
        if handle:
            handle.remove()
            peer.zero_grad()

    @rule(shape=SHAPES, seed=SEEDS, group=st.none() | INDICES)
    def add_parameter(self, shape, seed, group):
        for opt, place in zip(self.opts, self.devices, strict=True):
            param = values(seed, shape).to(place).requires_grad_()
            if group is None:
                opt.add_param_group({"params": [param], "lr": 0.01})
            else:
                pick(opt.param_groups, group)["params"].insert(0, param)

    @rule(index=INDICES)
    def remove_parameter(self, index):
        for opt, param in self.each_param(index) if len(params_of(self.opts[0])) > 1 else ():
            opt.state.pop(param, None)
            for group in opt.param_groups:
                group["params"] = [p for p in group["params"] if p is not param]

    @rule(source=INDICES, to=INDICES)
    def move_parameter(self, source, to):
        for opt in self.opts:
            if params := pick(opt.param_groups, source)["params"]:
                pick(opt.param_groups, to)["params"].append(params.pop(0))

    @rule(index=INDICES, transposed=st.booleans())
    def replace_memory(self, index, transposed):
        for _, param in self.each_param(index):
            data = param.data.clone()
            param.data = data.mT.contiguous().mT if transposed and data.ndim > 1 else data

    @rule(index=INDICES, seed=SEEDS)
    def overwrite_weight(self, index, seed):
        for _, param in self.each_param(index):
            param.data.copy_(values(seed, param.shape))

    @rule(
        group=INDICES,
        change=st.sampled_from(
            [{"lr": 0.0}, {"lr": 0.1}, {"weight_decay": 0.2}, {"maximize": True}]
        ),
    )
    def change_group(self, group, change):
        for opt in self.opts:
            pick(opt.param_groups, group).update(change)

    @rule(limit=st.sampled_from([None, 0.5, 100.0]))
    def change_limit(self, limit):
        self.limit = self.opts[0].max_grad_norm = limit

    @rule(index=INDICES, in_place=st.booleans())
    def halve_moments(self, index, in_place):
        for opt, param in self.each_param(index):
            state = opt.state.get(param, {})
            for key in state.keys() - {"step", "mu_product"}:
                state[key] = state[key].mul_(0.5) if in_place else state[key] / 2

    @rule(index=INDICES)
    def forget_state(self, index):
        for opt, param in self.each_param(index):
            opt.state.pop(param, None)

    @rule()
    def save_and_load(self):
        self.opts[0].load_state_dict(through_a_file(self.opts[0].state_dict()))

    @rule()
    def go_on_with_a_copy(self):
        self.opts = copy.deepcopy(self.opts)

    @invariant()
    def weights_and_moments_agree(self):
        def compare(found, right):
            torch.testing.assert_close(found, right, rtol=1e-8, atol=1e-10, check_device=False)

        ours, peer = self.opts
        for own, other in zip(params_of(ours), params_of(peer), strict=True):
            compare(own, other)
            state, right = ours.state.get(own, {}), peer.state.get(other, {})
            for key in (state.keys() & right.keys()) - {"step"}:
                compare(state[key], right[key])


@pytest.mark.usefixtures("float64_by_default")
@pytest.mark.parametrize("name", SHARED_RULES)
def test_any_sequence_of_changes(device, name):
    options = settings(max_examples=20, stateful_step_count=40)
    run_state_machine_as_test(lambda: TwoRuns(name, device), settings=options)

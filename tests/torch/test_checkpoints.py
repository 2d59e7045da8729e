"""Checkpoints and copies of optimcore.torch's optimizers."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import language_model
import optimcore.torch as ot
from language_model import RULES, make
from libraries import needs_gpu
from torch_models import (
    SHARED_RULES,
    backward,
    near,
    network,
    same,
    stateful,
    through_a_file,
    train,
)

#: Their formulas use no count for each parameter, and other libraries' checkpoints may have none.
COUNTLESS = ("SGD", "AdamWScheduleFree", "LARS", "Lion", "Muon", "RMSprop")


def test_a_subclass_may_have_keys_that_some_rule_has_too():
    model = network()
    opt = ot.AdamW([{"params": model.parameters(), "warmup_steps": 5}])
    train(model, opt, [0])
    opt.state[model[0].weight]["slow"] = torch.ones(1)
    resumed = ot.AdamW(model.parameters())
    resumed.load_state_dict(opt.state_dict())
    assert resumed.state[model[0].weight]["slow"] == 1


@pytest.mark.usefixtures("float64_by_default")
@pytest.mark.parametrize("rule", SHARED_RULES)
def test_checkpoints_go_to_torch_and_back(device, rule):
    model, expected = network(device), network(device)
    train(expected, stateful(torch.optim, rule, expected), range(8))
    opt = stateful(torch.optim, rule, model)
    train(model, opt, range(2))
    for i, (module, options) in enumerate(
        [(ot, {"max_grad_norm": 1e9}), (torch.optim, {}), (ot, {})], 1
    ):
        saved, opt = through_a_file(opt.state_dict()), stateful(module, rule, model, **options)
        opt.load_state_dict(saved)
        train(model, opt, range(2 * i, 2 * i + 2))
    assert opt.max_grad_norm == 1e9
    near(model, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_a_checkpoint_keeps_dtypes_and_bits_and_shares_nothing(device, dtype, state_dtype):
    a = network(device, dtype)
    first = ot.AdamW(a.parameters(), state_dtype=state_dtype, ema_decay=0.9)
    train(a, first, range(3))
    before = through_a_file(first.state_dict())
    b = copy.deepcopy(a)
    second = ot.AdamW(b.parameters())
    second.load_state_dict(first.state_dict())
    train(b, second, range(3, 5))
    assert_close(first.state_dict()["state"], before["state"], rtol=0, atol=0)
    train(a, first, range(3, 5))
    assert_close(second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)
    same(a, b)


def test_a_refused_checkpoint_leaves_all_intact():
    model = network()
    opt = ot.AdamW(model.parameters())
    train(model, opt, [0])
    before = through_a_file(opt.state_dict())
    for change, text in [
        ({"exp_avg": torch.zeros(1)}, "must have shape"),
        ({"exp_avg_sq": None}, "missing"),
        ({"step": -1}, "count"),
        ({"exp_avg": torch.zeros(3, device="meta")}, "has values"),
        ({"mine": (x for x in ())}, "generator"),
    ]:
        damaged = through_a_file(before)
        damaged["state"][0]["exp_avg"] += 1
        damaged["state"][3].update(change)
        damaged["param_groups"][0]["lr"] = 5
        with pytest.raises((ValueError, TypeError), match=text):
            opt.load_state_dict(damaged)
    with pytest.raises(ValueError, match="another optimizer"):
        opt.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())
    assert_close(opt.state_dict()["state"], before["state"])
    assert opt.state_dict()["param_groups"] == before["param_groups"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent_and_still_clips(device, clone):
    model = network(device)
    opt = ot.LAMB(model.parameters(), max_grad_norm=0.1)
    train(model, opt, [0])
    other_model, other = clone((model, opt))
    train(other_model, other, [1])
    train(model, opt, [1])
    same(model, other_model)
    assert other.last_step.grad_norm > 0.1


def test_loading_leaves_earlier_state_dicts_alone():
    model = network()
    opt = ot.Adam(model.parameters())
    train(model, opt, [0])
    early = through_a_file(opt.state_dict())
    train(model, opt, [1])
    late = opt.state_dict()
    expected = through_a_file(late)
    opt.load_state_dict(early)
    assert_close(late["state"], expected["state"])


def test_groups_that_share_a_tensor_lr_load_their_own_rates():
    def make(*rates):
        return ot.AdamW([{"params": torch.zeros(1), "lr": rate} for rate in rates])

    shared = torch.tensor(1.0)
    opt = make(shared, shared)
    opt.load_state_dict(make(0.5, 0.25).state_dict())
    assert [shared, *(group["lr"] for group in opt.param_groups)] == [0.5, 0.5, 0.25]


def test_adamw_stays_decoupled_in_torchs_adam_and_is_not_taken_for_lion():
    model = network()
    opt, peer = ot.AdamW(model.parameters()), torch.optim.Adam(model.parameters())
    train(model, opt, [0])
    peer.load_state_dict(opt.state_dict())
    assert peer.param_groups[0]["decoupled_weight_decay"]
    with pytest.raises(ValueError, match="another optimizer"):
        ot.Lion(model.parameters()).load_state_dict(opt.state_dict())


@needs_gpu
def test_a_captured_graph_steps_state_that_is_loaded_later():
    p = torch.zeros(1, device="cuda")
    p.grad, opt, graph = torch.ones_like(p), ot.SGD([p], lr=1, momentum=0.5), torch.cuda.CUDAGraph()
    opt.step()
    saved = through_a_file(opt.state_dict())
    with torch.cuda.graph(graph):
        opt.step()
    graph.replay()
    opt.load_state_dict(saved)
    graph.replay()
    assert (p, opt.state[p]["momentum_buffer"]) == (-4, 1.5)


def without_counts(saved):
    for state in saved["state"].values():
        del state["step"]


def with_string_keys(saved):
    saved["state"] = {str(key): state for key, state in saved["state"].items()}


@pytest.mark.parametrize(
    ("theirs", "ours", "damage", "text"),
    [
        ("AdamW", "AdamW", without_counts, "step is missing"),
        ("Adagrad", "Adagrad", without_counts, "step is missing"),
        ("AdamW", "AdamW", with_string_keys, "back into integers"),
        ("Adamax", "Lion", id, "keeps no exp_inf"),
        ("NAdam", "Lion", id, "another optimizer"),
        ("Adamax", "AdamW", id, "another optimizer"),
    ],
)
def test_a_checkpoint_that_would_resume_wrongly_is_refused(theirs, ours, damage, text):
    model = network()
    peer, opt = (getattr(m, r)(model.parameters()) for m, r in ((torch.optim, theirs), (ot, ours)))
    train(model, peer, [0])
    saved = through_a_file(peer.state_dict())
    damage(saved)
    with pytest.raises(ValueError, match=text):
        opt.load_state_dict(saved)
    assert not opt.state


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_options_switched_while_a_parameter_rests_survive_a_checkpoint(device, state_dtype):
    models = []
    for reloads in (False, True):
        model = network(device, torch.float32)
        opt = ot.AdamW(model.parameters(), state_dtype=state_dtype)
        train(model, opt, [0])
        for step, switch in enumerate((True, False, True), 1):
            opt.param_groups[0].update(amsgrad=switch, ema_decay=0.5 if switch else None)
            backward(model, step)
            model[2].bias.grad = None
            opt.step()
            if reloads:
                opt.load_state_dict(through_a_file(opt.state_dict()))
        train(model, opt, [4])
        models.append((list(model.parameters()), opt.state_dict()["state"]))
    assert_close(*models, rtol=0, atol=0)


@pytest.mark.parametrize("steps_in_float32", [0, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_spell_in_float32_ends_alike_with_or_without_a_load(device, dtype, steps_in_float32):
    models = [network(device, dtype), network(device, dtype)]
    for model in models:
        opt = ot.AdamW(model.parameters())
        train(model, opt, range(3))
        train(model.float(), opt, range(steps_in_float32))
        if model is models[1]:
            opt.load_state_dict(through_a_file(opt.state_dict()))
        train(model.to(dtype), opt, range(5))
    same(*models)


@pytest.mark.filterwarnings("error")
def test_a_checkpoint_that_replaces_a_chosen_option_warns():
    def make(**options):
        return ot.SGD([torch.zeros(1)], **options)

    saved, opt = make(seed=3).state_dict(), make(max_grad_norm=1, state_dtype="float32")
    with pytest.raises(UserWarning, match=r"replaces max_grad_norm=1 by None\. To keep"):
        opt.load_state_dict(saved)
    opt.load_state_dict(saved, convert=True)
    opt.load_state_dict(torch.optim.SGD([torch.zeros(1)]).state_dict())
    assert (opt.max_grad_norm, opt.seed) == (1, 0)
    make().load_state_dict(saved)
    with pytest.warns(UserWarning, match="max_grad_norm"):
        opt.load_state_dict(saved)
    assert (opt.max_grad_norm, opt.seed) == (None, 3)


def test_int8_state_of_another_rule_is_refused():
    model = network(dtype=torch.float32)
    opt = ot.AdamW(model.parameters(), state_dtype="int8")
    train(model, opt, [0])
    with pytest.raises(ValueError, match="keeps no exp_avg_sq"):
        ot.Lion(model.parameters()).load_state_dict(opt.state_dict())


@pytest.mark.parametrize("label_is_live", [False, True])
def test_extra_keys_do_not_make_a_checkpoint_foreign(label_is_live):
    model = network()
    opt, other = (ot.SGD(model.parameters(), momentum=0.9) for _ in range(2))
    train(model, opt, [0])
    opt.param_groups[0].update(eps=0.5, momentum=0)
    if label_is_live:
        other.param_groups[0]["eps"] = 0.1
        opt.state[model[0].bias].update(slow=torch.ones(1), master=torch.ones(1))
    train(model, opt, [1])
    other.load_state_dict(opt.state_dict())
    assert_close(other.state_dict()["state"], opt.state_dict()["state"])
    assert ("master" in other.state[model[0].bias]) == label_is_live


@pytest.mark.parametrize(("before", "after"), [(None, "int8"), ("int8", None)])
def test_a_checkpoint_from_just_after_a_change_of_state_dtype_loads(before, after):
    models = [network(dtype=torch.float32) for _ in range(2)]
    for model in models:
        opt = ot.AdamW([{"params": model.parameters()}])
        opt.param_groups[0]["state_dtype"] = before
        train(model, opt, [0])
        opt.param_groups[0]["state_dtype"] = after
        if model is models[0]:
            opt.load_state_dict(through_a_file(opt.state_dict()))
        train(model, opt, [1])
    same(*models)


def test_an_optimizers_own_state_dict_is_a_snapshot_once_it_is_loaded():
    model = network()
    opt = ot.Adam(model.parameters())
    train(model, opt, [0])
    saved = opt.state_dict()
    expected = through_a_file(saved)
    opt.load_state_dict(saved)
    train(model, opt, [1])
    assert_close(saved["state"], expected["state"])


@pytest.mark.parametrize("damage", [dict.pop, lambda state, key: state.update({key: None})])
@pytest.mark.parametrize("rule", sorted(RULES))
def test_a_checkpoint_that_lacks_any_one_tensor_is_refused(rule, damage):
    average = {} if rule == "AdamWScheduleFree" else {"ema_decay": 0.5}
    model, opt = make(rule, dtype=torch.bfloat16, **average)
    language_model.train(model, opt, [0])
    whole = through_a_file(opt.state_dict())
    for key in whole["state"][1].keys() - ({"step"} if rule in COUNTLESS else set()):
        saved = through_a_file(whole)
        damage(saved["state"][1], key)
        with pytest.raises(ValueError, match=key):
            opt.load_state_dict(saved)
    assert_close(opt.state_dict()["state"], whole["state"], rtol=0, atol=0)

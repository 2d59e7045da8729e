"""Which parameters `muon_groups` orthogonalises, and how."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import optimcore.torch as ot


def kinds_of(model):
    """By name: a matrix's `batch_axes`, or "adamw", or "vector" for that without decay."""
    names = {param: name for name, param in model.named_parameters()}
    groups = ot.muon_groups(model, adamw_lr=0.5)
    assert sorted(names[p] for group in groups for p in group["params"]) == sorted(names.values())
    assert all(("lr" in group) != group["use_muon"] for group in groups)
    ot.Muon([dict(group) for group in groups])
    return {
        names[param]: group.get("batch_axes", "vector" if "weight_decay" in group else "adamw")
        for group in groups
        for param in group["params"]
    }


def orthogonalised(model):
    return {name for name, kind in kinds_of(model).items() if kind in (0, 1)}


@pytest.mark.parametrize("tied", [False, True])
def test_a_mixture_of_experts(tied):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(tie_word_embeddings=tied, **sizes, **heads)
    kinds = kinds_of(transformers.MixtralForCausalLM(config))
    by_word = dict.fromkeys(["embed", "lm_head", "gate.weight"], "adamw")
    by_word |= {"norm": "vector", "experts": 1, "": 0}
    for name, kind in kinds.items():
        assert kind == next(value for word, value in by_word.items() if word in name), name
    assert set(kinds.values()) == {0, 1, "adamw", "vector"}


def test_a_model_that_declares_no_head():
    model = nn.ModuleDict({"head": nn.Linear(4, 3)})
    model["blocks"] = nn.ModuleList([nn.Sequential(nn.Conv1d(4, 4, 3), nn.Conv2d(4, 4, 3))])
    model["norm"] = nn.LayerNorm((4, 4))
    model.pos_embed = nn.Parameter(torch.ones(1, 5, 4))
    model.gain = nn.Parameter(torch.ones(4, 1, 1))
    kinds = {name: kind for name, kind in kinds_of(model).items() if kind != "vector"}
    convolutions = {"blocks.0.0.weight": 0, "blocks.0.1.weight": 0}
    assert kinds == convolutions | {"head.weight": "adamw", "pos_embed": "adamw"}
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        ot.muon_groups(model.parameters())


def test_mamba_has_only_its_projections_orthogonalised():
    config = transformers.MambaConfig(vocab_size=9, hidden_size=32, num_hidden_layers=1)
    found = orthogonalised(transformers.MambaForCausalLM(config))
    assert found == {f"backbone.layers.0.mixer.{x}_proj.weight" for x in ("in", "x", "dt", "out")}


@pytest.mark.parametrize("name", ["lm_head", "fc", "out"])
def test_a_head_that_is_not_declared_last(name):
    model = nn.ModuleDict({"words": nn.Embedding(50, 8), name: nn.Linear(8, 50)})
    model.update({"up": nn.Linear(8, 32), "down": nn.Linear(32, 8)})
    assert orthogonalised(model) == {"up.weight", "down.weight"}


def test_attention_and_convolutions_that_mix_channels():
    block = nn.ModuleDict({"attention": nn.MultiheadAttention(8, 2)})
    block.update(
        {"depthwise": nn.Conv2d(8, 8, 3, groups=8), "grouped": nn.Conv2d(8, 8, 3, groups=2)}
    )
    model = nn.ModuleDict({"blocks": nn.ModuleList([block]), "head": nn.Linear(8, 3)})
    expected = ["attention.in_proj_weight", "attention.out_proj.weight", "grouped.weight"]
    assert orthogonalised(model) == {f"blocks.0.{name}" for name in expected}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
    ],
    ids=["old weight_norm", "old spectral_norm", "weight_norm", "spectral_norm"],
)
def test_a_layer_is_what_it_is_whatever_it_is_called_or_wrapped_in(wrap):
    layers = {"lookup": nn.Embedding(9, 4), "token_mixer": nn.Linear(4, 4), "head": nn.Linear(4, 9)}
    model = nn.ModuleDict({name: wrap(layer) for name, layer in layers.items()})
    (name,) = orthogonalised(model)
    assert name.startswith("token_mixer.")
    assert model.get_parameter(name).shape == (4, 4)


@pytest.mark.parametrize("options", [{}, {"split": 2, "normuon_beta": 0.9}], ids=str)
def test_a_map_moves_alike_whichever_way_it_is_stored(device, options):
    torch.manual_seed(0)
    layers = nn.Linear(16, 64).double(), Conv1D(64, 16).double()
    layers[1].load_state_dict({"weight": layers[0].weight.T, "bias": layers[0].bias})
    x, moved = torch.randn(100, 16, dtype=torch.float64).to(device), []
    for layer in layers:
        model = nn.Sequential(layer, nn.Linear(64, 3).double()).to(device)
        opt = ot.Muon(model, lr=0.1, **options)
        for _ in range(2):
            layer(x).sin().sum().backward()
            opt.step()
        moved.append(layer.weight)
    assert_close(moved[1].T, moved[0], rtol=0, atol=1e-9)


@pytest.mark.parametrize("has_shape", [False, True])
def test_the_empty_stand_ins_of_zero_3_are_refused(has_shape):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    for param in model.parameters():
        vars(param).update({"ds_shape": param.shape} if has_shape else {})
        param.data = torch.empty(0)
    with pytest.raises(ValueError, match=r"taken its matrices apart\. Use FSDP2"):
        ot.muon_groups(model)


def test_a_model_stands_for_its_groups():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    by_model, by_groups = ot.Muon(model), ot.Muon(ot.muon_groups(model))
    assert by_model.state_dict() == by_groups.state_dict()
    assert by_model.param_groups[0]["params"] == [model[1].weight]

"""diffusers' UNets and VAE with our group norm and AdamW, beside the stock ones."""

import copy

import diffusers
import pytest
import torch
from diffusers.models.resnet import ResnetBlock2D
from torch.testing import assert_close

import optimcore.torch as ot
from torch_models import through_a_file

WIDTHS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}


def unet(**options):
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
    blocks["up_block_types"] = ("AttnUpBlock2D", "UpBlock2D")
    return diffusers.UNet2DModel(**WIDTHS, **blocks, **options), (3,)


def conditioned():
    blocks = {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D")}
    blocks["up_block_types"] = ("CrossAttnUpBlock2D", "UpBlock2D")
    sizes = {"in_channels": 3, "cross_attention_dim": 8, "attention_head_dim": 2}
    return diffusers.UNet2DConditionModel(**WIDTHS, **blocks, **sizes), (3, torch.randn(2, 5, 8))


def vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(**WIDTHS, **blocks, up_block_types=("UpDecoderBlock2D",) * 2), ()


#: Each model, and whether the norms of its residual blocks can be fused.
MODELS = {
    "unet": (unet, True),
    "resampling": (lambda: unet(downsample_type="resnet", upsample_type="resnet"), True),
    "scale_shift": (lambda: unet(resnet_time_scale_shift="scale_shift"), False),
    "mish": (lambda: unet(act_fn="mish"), False),
    "conditioned": (conditioned, True),
    "vae": (vae, True),
}


@pytest.mark.parametrize("name", MODELS)
def test_training_with_a_resume_and_the_way_back(device, name, monkeypatch):
    monkeypatch.setattr(ot.nn.layers, "_LEAST_TO_TRAIN", 0)
    torch.manual_seed(0)
    make, fuses = MODELS[name]
    stock, extras = make()
    torch.nn.Module.to(stock, device, torch.float64)
    extras = [x.to(device, torch.float64) if torch.is_tensor(x) else x for x in extras]
    x = torch.randn(2, 3, 8, 8, device=device, dtype=torch.float64)

    def train(model, opt):
        opt.zero_grad()
        model(x, *extras).sample.sin().mean().backward()
        opt.step()

    model = ot.replace_group_norm(copy.deepcopy(stock), fuse_activation=True)
    norms = [m.norm2 for m in model.modules() if type(m).__name__ == "ResnetBlock2D"]
    assert {norm.activation for norm in norms} == {"silu" if fuses else None}
    opt, peer = (
        ot.AdamW(model.parameters(), eps=1e-3),
        torch.optim.AdamW(stock.parameters(), eps=1e-3),
    )
    train(model, opt), train(stock, peer)

    weights, saved = through_a_file((model.state_dict(), opt.state_dict()))
    model = ot.replace_group_norm(copy.deepcopy(stock), fuse_activation=True)
    opt = ot.AdamW(model.parameters())
    model.load_state_dict(weights), opt.load_state_dict(saved)
    train(model, opt), train(stock, peer)
    assert_close(model.state_dict(), stock.state_dict())

    with torch.no_grad():
        assert_close(model(x, *extras).sample, stock(x, *extras).sample)
        ot.restore_group_norm(model)
        assert list(map(type, model.modules())) == list(map(type, stock.modules()))
        assert_close(model(x, *extras).sample, stock(x, *extras).sample)


def test_the_way_back_reaches_norms_that_were_wrapped_since():
    block, x = (
        ResnetBlock2D(in_channels=4, groups=2),
        torch.randn(1, 4, 3, 3),
    )
    expected = block(x, torch.ones(1, 512))
    ot.replace_group_norm(block, fuse_activation=True)
    for name in ("norm1", "nonlinearity"):
        setattr(block, name, torch.nn.Sequential(getattr(block, name)))
    assert_close(ot.restore_group_norm(block)(x, torch.ones(1, 512)), expected)


@pytest.mark.parametrize("name", ["norm1", "norm2", "nonlinearity"])
def test_a_hook_that_is_added_later_sees_what_it_would_in_the_stock_block(name):
    stock, x = ResnetBlock2D(in_channels=4, groups=2), torch.randn(1, 4, 3, 3)
    fused, results = ot.replace_group_norm(copy.deepcopy(stock), fuse_activation=True), []
    for block in (fused, stock):
        getattr(block, name).register_forward_hook(lambda _, __, output: 2 * output + 1)
        results.append(block(x, torch.ones(1, 512)))
    assert_close(*results)

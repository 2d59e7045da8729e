"""diffusers' UNets and VAE in bfloat16: with its own group norm, with ours, and with ours fused.

It needs a GPU. Training is the forward and backward passes.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import diffusers
import torch

import optimcore.torch

from .operation import Contender, Tensor
from .timing import median_seconds

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def vae_decoder() -> Any:
    """Stable Diffusion's."""
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4}
    blocks["up_block_types"] = ("UpDecoderBlock2D",) * 4
    widths = (128, 256, 512, 512)
    return diffusers.AutoencoderKL(**blocks, block_out_channels=widths, layers_per_block=2).decoder


#: Each model with its inputs. The UNets have diffusers' default sizes.
MODELS: dict[str, Callable[[], tuple[Any, ...]]] = {
    "unet": lambda: (diffusers.UNet2DModel(), torch.randn(2, 3, 64, 64), torch.ones(2)),
    "unet_conditioned": lambda: (
        diffusers.UNet2DConditionModel(),
        torch.randn(2, 4, 64, 64),
        torch.ones(2),
        torch.randn(2, 77, 1280),
    ),
    "vae_1024": lambda: (vae_decoder(), torch.randn(1, 4, 128, 128)),
}


def run(model: Any, inputs: list[Tensor], trains: bool) -> list[Tensor]:
    with torch.set_grad_enabled(trains):
        output = model(*inputs)
        output = getattr(output, "sample", output)
        if trains:
            output.square().mean().backward()
            model.zero_grad()
    return [output.detach()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.diffusion", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="the median of these is reported")
    rounds = parser.parse_args().rounds
    print(f"{'ms':33}{'stock':>8}{'ours':>8}{'fused':>8}")
    for name, make in MODELS.items():
        with torch.device("cuda"):
            stock, *inputs = (part.bfloat16() for part in make())
        replace = optimcore.torch.replace_group_norm
        models = [stock, *(replace(copy.deepcopy(stock), fuse) for fuse in (False, True))]
        for layout, trains in product(LAYOUTS, (False, True)):
            calls = [
                partial(run, model.to(memory_format=LAYOUTS[layout]).train(trains), inputs, trains)
                for model in models
            ]
            expected, *found = (call()[0].float() for call in calls)
            if not all((x - expected).norm() < 0.05 * expected.norm() for x in found):
                sys.exit(f"{name}: the outputs differ")
            contenders = {str(i): Contender(call) for i, call in enumerate(calls)}
            times = median_seconds(contenders, "cuda", rounds).values()
            label = f"{name} {layout} {'training' if trains else 'inference'}"
            print(
                f"{label:33}", *(f"{1e3 * seconds:8.1f}" for seconds in times), sep="", flush=True
            )


if __name__ == "__main__":
    main()

"""Networks for the benchmarks that train. Each maps a batch to its loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .operation import Tensor


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.attend, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attend(self.norms[0](x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norms[1](x))))


class Transformer(nn.Module):
    """GPT-2's architecture. The defaults are its small size."""

    def __init__(
        self, words: int = 50257, length: int = 1024, width: int = 768, depth: int = 12
    ) -> None:
        super().__init__()
        self.token_embedding = nn.Parameter(0.02 * torch.randn(words, width))
        self.position_embedding = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)), nn.LayerNorm(width))

    def forward(self, tokens: Tensor) -> Tensor:
        x = nn.functional.embedding(tokens[:, :-1], self.token_embedding)
        logits = self.blocks(x + self.position_embedding[: x.shape[1]]) @ self.token_embedding.T
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


class Adapted(nn.Module):
    """A frozen linear layer with a LoRA adapter of rank 8."""

    def __init__(self, frozen: Any) -> None:
        super().__init__()
        self.frozen = frozen
        self.adapter = nn.Sequential(
            nn.Linear(frozen.in_features, 8, bias=False),
            nn.Linear(8, frozen.out_features, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.adapter(x)


def with_lora(model: Transformer) -> Transformer:
    model.requires_grad_(False)
    for block in model.blocks[:-1]:
        for name in ("attend", "merge", "up", "down"):
            setattr(block, name, Adapted(getattr(block, name)))
    return model


def _convolve(inputs: int, outputs: int) -> Any:
    return nn.Sequential(
        nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
    )


class UNet(nn.Module):
    """Three levels of two layers down and two up. It learns to reproduce its input."""

    def __init__(self) -> None:
        super().__init__()
        steps = [(128, 128), (128, 256), (256, 512)]
        self.first, self.last = nn.Conv2d(4, 128, 3, padding=1), _convolve(128, 4)
        self.down = nn.ModuleList(nn.Sequential(_convolve(a, b), _convolve(b, b)) for a, b in steps)
        self.up = nn.ModuleList(
            nn.Sequential(_convolve(2 * b, b), _convolve(b, a)) for a, b in steps[::-1]
        )

    def forward(self, images: Tensor) -> Tensor:
        x, skipped = self.first(images), []
        for layers in self.down:
            skipped.append(layers(x))
            x = nn.functional.avg_pool2d(skipped[-1], 2)
        for layers in self.up:
            x = layers(torch.cat([nn.functional.interpolate(x, scale_factor=2), skipped.pop()], 1))
        return nn.functional.mse_loss(self.last(x).float(), images)


def on_parameters(make: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """A maker of an optimizer for a model, from one for a list of parameters."""
    return lambda model, lr: make(list(model.parameters()), lr=lr, **options)

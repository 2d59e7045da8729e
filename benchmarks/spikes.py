"""Trains the small transformer of benchmarks.precision through gradient spikes, with each clip.

It needs a GPU. One step in 25 has a spike, and these kinds take turns: the whole loss is 100 times
as large; so is the gradient below the middle block, which backward reaches late; the batch is
random bytes, and counts 30 times.
"""

import argparse
import statistics
from typing import Any

import torch

import optimcore.torch

from .networks import Transformer
from .operation import Tensor
from .precision import BATCH, LENGTH, SEEDS, STEPS, held_out_windows, rate_at, texts, windows

SPIKE_EVERY = 25
#: Each kind's factors on the loss and on the gradient below the middle.
SPIKES = [(100.0, 1.0), (1.0, 100.0), (30.0, 1.0)]
CLIPS = ("exact", "running", "per_tensor", "none")


def train(clip: Any, seed: int, text: Tensor, held_out: Tensor) -> float:
    """The validation loss at the end."""
    torch.manual_seed(seed)
    model = Transformer(256, LENGTH, 256, 4).to("cuda", torch.bfloat16)
    batches = windows(text, torch.randint(len(text) - LENGTH, (STEPS, BATCH)).cuda())
    schedule = torch.ones(STEPS, 2, device="cuda")
    for k, number in enumerate(range(SPIKE_EVERY - 1, STEPS - 1, SPIKE_EVERY)):
        schedule[number] = torch.tensor(SPIKES[k % 3])
        if k % 3 == 2:
            batches[number] = torch.randint_like(batches[number], 256)
    batch, factors, lr = batches[0].clone(), schedule[0].clone(), torch.zeros((), device="cuda")
    spiking = model.blocks[1].register_forward_hook(
        lambda *call: call[-1].register_hook(lambda grad: grad * factors[1]) and None
    )
    limit = None if clip == "none" else 1.0
    opt = optimcore.torch.AdamW(model.parameters(), lr, weight_decay=0.1, max_grad_norm=limit)
    if clip in ("running", "per_tensor"):
        opt.step_in_backward(clip)

    def step() -> None:
        model.zero_grad()
        (model(batch) * factors[0]).backward()
        opt.step()

    step()  # This makes the state. At a learning rate of zero no weight moves.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    for number in range(STEPS):
        batch.copy_(batches[number])
        factors.copy_(schedule[number])
        lr.fill_(rate_at(number + 1))
        graph.replay()
    spiking.remove()
    with torch.no_grad():
        return float(model(held_out_windows(held_out)))


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.spikes", description=__doc__).parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    text, held_out = texts()
    means: dict[str, float] = {}
    for clip in CLIPS:
        losses = [train(clip, seed, text, held_out) for seed in range(SEEDS)]
        means[clip] = statistics.mean(losses)
        seeds = " ".join(f"{loss:.4f}" for loss in losses)
        gap = means[clip] / means["exact"] - 1
        print(f"{clip:10} loss {means[clip]:.4f}, {gap:+.1%} from exact, seeds {seeds}", flush=True)


if __name__ == "__main__":
    main()

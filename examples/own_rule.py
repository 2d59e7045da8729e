"""A Muon variant in a few lines of Python, which trains a small network on real digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import optimcore.rules as r
import optimcore.torch


@r.rule(momentum=r.State(), row_squares=r.State("rows"), squares=r.State(square=True))
def even_muon(
    p: r.Value,
    g: r.Value,
    s: r.States,
    t: r.Value,
    *,
    lr: r.NonNegative = 0.02,
    beta: r.Decay = 0.9,
) -> r.Value:
    """Muon, with each row's steps brought to one size. Vectors take Adam's steps."""
    s.momentum = beta * s.momentum + (1 - beta) * g
    unbiased = 1 - beta**t
    if p.ndim < 2:
        s.squares = beta * s.squares + (1 - beta) * g * g
        direction = s.momentum / unbiased * r.rsqrt(s.squares / unbiased + 1e-16)
    else:
        direction = r.orthogonalize(s.momentum)
        s.row_squares = beta * s.row_squares + (1 - beta) * r.mean(direction**2, -1)
        direction = direction * r.rsqrt(s.row_squares / unbiased + 1e-16)
    step: r.Value = 0.2 * lr * direction
    return step


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if optimcore.cuda_available() and torch.cuda.is_available() else "cpu"
    images, labels = (torch.tensor(x, device=device) for x in load_digits(return_X_y=True))
    images, order = images.float() / 16, torch.randperm(len(images))
    test, train = order[:360], order[360:]
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)

    print(even_muon.explain((128, 64)))
    opt = optimcore.torch.from_rule(even_muon)(model.parameters(), max_grad_norm=1.0)
    for epoch in range(1, 11):
        for batch in train[torch.randperm(len(train))].split(64):
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            opt.step()
            opt.zero_grad()
        accuracy = (model(images[test]).argmax(1) == labels[test]).float().mean()
        print(f"epoch {epoch}: test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()

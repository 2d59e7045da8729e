"""Draws the manual's charts from the JSON that the other benchmarks write. It needs matplotlib."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

#: Each peer, and what its users would change to.
PAIRS = {
    "optimcore.torch over torch's clip + fused AdamW": ("torch-fused", "optimcore.torch"),
    "optimcore.jax over jitted optax": ("optax", "optimcore.jax"),
}


def speed(results: dict[str, Any], axes: Any) -> None:
    rows = [row for row in results["results"] if row["operation"] == "clip_adamw"]
    models = list(dict.fromkeys(row["model"] for row in rows))
    ms = {(row["model"], row["contender"]): row["ms"] for row in rows}
    for k, (label, (peer, ours)) in enumerate(PAIRS.items()):
        timed = [model for model in models if (model, peer) in ms and (model, ours) in ms]
        places = [models.index(model) + 0.4 * k - 0.2 for model in timed]
        gains = [ms[model, peer] / ms[model, ours] for model in timed]
        axes.bar_label(axes.bar(places, gains, 0.4, label=label), fmt="%.1f")
    axes.set_xticks(range(len(models)), models)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(ylabel="times as fast", title=f"clip + AdamW on an {results['machine']['gpu']}")


def precision(curves: dict[str, list[list[float]]], axes: Any) -> None:
    for name, seeds in curves.items():
        mean = np.mean(seeds, 0)
        axes.plot(100 * np.arange(1, len(mean) + 1)[3:], mean[3:], label=name, linewidth=1)
    axes.set(xlabel="step", ylabel="validation loss, mean of the seeds")


def main() -> None:
    charts: dict[str, Any] = {"speed": speed, "precision": precision}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.charts", description=__doc__)
    parser.add_argument("chart", choices=charts)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    charts[args.chart](json.loads(args.json.read_text()), axes)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()

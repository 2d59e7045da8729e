"""Draws the manual's charts from the JSON that the other benchmarks write. It needs matplotlib."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

#: From benchmarks.llama: what people use today, and then what they would change to.
BARS = {
    "torch-fused": "torch AdamW, fused",
    "bitsandbytes": "bitsandbytes AdamW8bit",
    "optimcore": "optimcore AdamW8bit",
    "optimcore-state-in-backward": "… in backward, state on the host",
    "torch-muon": "torch Muon",
    "optimcore-muon": "optimcore Muon",
    "transformers-adafactor": "transformers Adafactor",
    "optimcore-adafactor": "optimcore Adafactor",
}
#: Each panel's batch, field and title.
PANELS = [
    (0, "ms", "ms a step, 512 tokens"),
    (1, "ms", "ms a step, 8,192 tokens"),
    (0, "peak_gib", "peak GiB, 512 tokens"),
    (1, "peak_gib", "peak GiB, 8,192 tokens"),
]


def steps(results: dict[str, Any]) -> Any:
    figure, panels = plt.subplots(1, len(PANELS), figsize=(10.5, 3.8), sharey=True)
    runs = results["1b"]
    places = np.cumsum([1.5 if name.startswith(("torch", "trans")) else 1 for name in BARS])
    colours = ["tab:blue" if name.startswith("optimcore") else "darkgrey" for name in BARS]
    for axes, (batch, field, title) in zip(panels, PANELS, strict=True):
        bars = axes.barh(-places, [runs[name][batch][field] for name in BARS], color=colours)
        axes.bar_label(bars, fmt="%.0f" if field == "ms" else "%.1f", padding=2)
        if field == "ms":
            axes.axvline(runs["torch-none"][batch][field], color="black", linestyle=":")
        axes.set(xticks=[], yticks=-places, yticklabels=BARS.values(), xmargin=0.2)
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    what = f"Whole training steps of a 1B Llama in bfloat16, on an {results['gpu']}"
    figure.suptitle(f"{what}. Dotted: forward and backward alone.", fontsize=11)
    return figure


def precision(curves: dict[str, list[list[float]]]) -> Any:
    figure, axes = plt.subplots(figsize=(7, 3.2))
    for name, seeds in curves.items():
        mean = np.mean(seeds, 0)
        axes.plot(100 * np.arange(1, len(mean) + 1)[3:], mean[3:], label=name, linewidth=1)
    axes.set(xlabel="step", ylabel="validation loss, mean of the seeds")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def main() -> None:
    charts: dict[str, Any] = {"steps": steps, "precision": precision}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.charts", description=__doc__)
    parser.add_argument("chart", choices=charts)
    parser.add_argument("json", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    figure = charts[args.chart](json.loads(args.json.read_text()))
    figure.tight_layout()
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()

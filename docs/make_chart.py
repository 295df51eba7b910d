"""Draws speed.svg from speed.jsonl, lines that `mpk bench --json` printed. Needs matplotlib."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

FOLDER = Path(__file__).parent
COLOURS = {"mpk": "#0072b2", "PyTorch": "#b8bec6"}
BAR = 0.4


def fastest(report: dict[str, Any], name: str) -> float:
    """PyTorch is timed in two forms."""
    return min(float(row["ms_per_token"]) for label, row in report["results"].items() if label.startswith(name))


def draw_model(axes: Axes, reports: list[dict[str, Any]]) -> None:
    places = np.arange(len(reports))
    for shift, (name, colour) in zip((-BAR / 2, BAR / 2), COLOURS.items(), strict=True):
        times = [fastest(report, name) for report in reports]
        axes.bar_label(
            axes.bar(places + shift, times, BAR, color=colour, label=name), fmt="%.3g", fontsize=7, padding=1
        )
    floors = [report["floor_ms"] for report in reports]
    axes.hlines(floors, places - BAR, places + BAR, "black", linewidth=1, label="Floor: reading the weights and cache")
    axes.set(title=Path(reports[0]["model"]).name, xlabel="batch", xticks=places, yticks=[])
    axes.set_xticklabels(report["batch"] for report in reports)
    axes.spines[["left", "top", "right"]].set_visible(False)


def main() -> None:
    reports = [json.loads(line) for line in (FOLDER / "speed.jsonl").read_text().splitlines()]
    models = [list(own) for _, own in groupby(reports, lambda report: report["model"])]
    # Text stays text, and the same figures give the same file.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mpk", "font.size": 9})
    figure, panels = plt.subplots(
        1, len(models), figsize=(9, 3.2), width_ratios=list(map(len, models)), layout="constrained", squeeze=False
    )
    for axes, own in zip(panels[0], models, strict=True):
        draw_model(axes, own)
    figure.suptitle(f"Milliseconds a token on an {reports[0]['card']} (lower is better; each model has its own scale)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(FOLDER / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

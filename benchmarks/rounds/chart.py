"""The README's chart."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

_COLOURS = {"sedna_like": "#1769aa", "Flower": "#8a8f98", "raw TCP": "#cfd3d9"}


def draw(cases: Mapping[str, Mapping[str, float]], path: Path) -> None:
    figure = Figure(figsize=(9.6, 2.1), layout="constrained")
    figure.suptitle("Seconds a round, without training (model size x workers). Shorter is better.")
    for axes, (title, seconds) in zip(figure.subplots(1, len(cases)), cases.items(), strict=True):
        bars = axes.barh(
            list(seconds), list(seconds.values()), color=[_COLOURS[s] for s in seconds]
        )
        axes.bar_label(bars, fmt="%.2g", padding=3)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1.25 * max(seconds.values())))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)

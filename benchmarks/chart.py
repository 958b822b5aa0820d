"""The chart of docs/performance.md."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_PEER_COLOR, _OUR_COLOR = "#9aa3ad", "#1f6feb"


def draw_chart(rates: dict[str, dict[str, float]], path: Path) -> None:
    """Draws a panel for each kind of work, and in it a bar for each entry."""
    names, works = list(rates), next(iter(rates.values()))
    colors = [_OUR_COLOR if name.startswith("halfbyte") else _PEER_COLOR for name in names]
    figure = Figure(figsize=(10, 2.3), layout="constrained")
    for axes, work in zip(figure.subplots(1, len(works), sharey=True), works, strict=True):
        values = [rates[name][work] for name in names]
        axes.bar_label(axes.barh(names, values, color=colors), fmt="%.3g", padding=3)
        axes.set(title=f"{work}, tokens/s", xticks=[], xlim=(0, 1.2 * max(values)))
        axes.yaxis.set_inverted(True)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})

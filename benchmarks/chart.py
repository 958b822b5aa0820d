"""The chart of docs/performance.md."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_PEER_COLOR, _OUR_COLOR = "#9aa3ad", "#1f6feb"


def draw_chart(rates: dict[str, dict[str, float]], path: Path) -> None:
    """A panel for each kind of work, and in it a bar for each entry; the first is the peer."""
    names, peer = list(rates), next(iter(rates.values()))
    figure = Figure(figsize=(10, 2.3), layout="constrained")
    for axes, work in zip(figure.subplots(1, len(peer), sharey=True), peer, strict=True):
        values = [rates[name][work] for name in names]
        bars = axes.barh(names, values, color=[_PEER_COLOR] + [_OUR_COLOR] * (len(names) - 1))
        ratios = [""] + [f" ({value / values[0]:.2f}x)" for value in values[1:]]
        axes.bar_label(
            bars, [f"{v:.3g}{r}" for v, r in zip(values, ratios, strict=True)], padding=3
        )
        axes.set(title=f"{work}, tokens/s", xticks=[], xlim=(0, 1.55 * max(values)))
        axes.yaxis.set_inverted(True)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})

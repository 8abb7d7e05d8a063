"""The README's chart: stall, time until durable and load, for each Lightning plugin."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders import CLOUDCKPT, CLOUDCKPT_BLOCKING
from benchmarks.report import STORE_LABELS, Report, Row

_PANELS = {"stall": "Training stalls for", "durable": "Durable after", "load": "Load takes"}
_STORES = ("s3", "gcs")
_OURS, _PEERS, _INK = "#1f6feb", "#afb8c1", "#24292f"
_STYLE: dict[Any, Any] = {
    "font.family": "sans-serif",
    "font.size": 9,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.08,
    "text.color": _INK,
    "svg.fonttype": "none",
    "svg.hashsalt": "cloudckpt",  # Equal figures then give an equal file.
}


def rows(report: Report) -> list[Row]:
    left_out = ("copy", CLOUDCKPT_BLOCKING.name)
    return [row for row in report.rows if row.store in _STORES and row.name not in left_out]


def draw(report: Report, caption: str, path: Path) -> None:
    """Write the chart in the format that the path's suffix names."""
    shown = rows(report)
    stores = list(dict.fromkeys(row.store for row in shown))
    places = [index + 1.3 * stores.index(row.store) for index, row in enumerate(shown)]
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(8.6, 1.1 + 0.23 * places[-1]), layout="constrained")
        panels = figure.subplots(1, len(_PANELS), sharey=True)
        for axes, (name, title) in zip(panels, _PANELS.items(), strict=True):
            axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
            _draw_bars(axes, shown, places, name)
        _label_rows(panels[0], shown, places)
        figure.supxlabel(caption, fontsize=8, color="#57606a")
        path.parent.mkdir(parents=True, exist_ok=True)
        metadata = {"Date": None, "Creator": None} if path.suffix == ".svg" else None
        figure.savefig(path, dpi=150, metadata=metadata)


def _draw_bars(axes: Axes, shown: list[Row], places: list[float], figure: str) -> None:
    values = [row.median(figure) or 0 for row in shown]
    colors = [_OURS if row.name == CLOUDCKPT.name else _PEERS for row in shown]
    bars = axes.barh(places, values, height=0.72, color=colors)
    labels = [f"{value:.{2 if value < 1 else 1}f} s" if value else "" for value in values]
    axes.bar_label(bars, labels, padding=3)
    axes.set_xlim(0, 1.3 * max(values) or 1)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _label_rows(axes: Axes, shown: list[Row], places: list[float]) -> None:
    labels = {place: row.label for place, row in zip(places, shown, strict=True)}
    headings: dict[str, float] = {}
    for place, row in zip(places, shown, strict=True):
        headings.setdefault(STORE_LABELS[row.store], place - 0.95)
    labels |= {place: heading for heading, place in headings.items()}
    axes.set_yticks(list(labels), list(labels.values()), color=_INK)
    for label in axes.get_yticklabels()[len(shown) :]:
        label.set_fontweight("bold")
    axes.set_ylim(places[-1] + 0.6, -1.3)

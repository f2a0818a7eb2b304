"""The report's charts, as inline SVG. No class or file name goes into one."""

import io
import re
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bicrcl.history.records import TaskRecord

BLUE, ORANGE, GREY = "#1f5fa8", "#c75b12", "#8a8f98"
LEGEND_LIMIT = 8  # tasks; more are told apart by shade alone


def accuracy(tasks: Sequence[TaskRecord]) -> Markup:
    axes, numbers = _axes("after task", "% of test images"), np.arange(1, len(tasks) + 1)
    for figure, style, colour in (("accuracy", "o-", BLUE), ("balanced_accuracy", "x--", ORANGE)):
        values = np.array([getattr(task, figure) for task in tasks], float)
        axes.plot(numbers, values, style, color=colour, ms=4, label=figure.replace("_", " "))
    low = min(axes.get_ylim()[0], 90)
    axes.set(xlim=(0.5, len(tasks) + 0.5), ylim=(max(low, 0), 100 + (100 - low) / 25))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(frameon=False)
    return _svg(axes, "accuracy")


def aurocs(findings: Sequence[Sequence[float | None]]) -> Markup:
    axes = _axes("after task", "AUROC")
    for index, areas in enumerate(findings):
        numbers = np.arange(1, len(areas) + 1)
        axes.plot(numbers, np.array(areas, float), "o-", color=colour(index), ms=4, lw=1.3)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _svg(axes, "AUROC")


def losses(tasks: Sequence[TaskRecord]) -> Markup:
    axes = _axes("epoch", "loss")
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(tasks)))
    for number, (task, shade) in enumerate(zip(tasks, shades, strict=True), 1):
        if task.losses:
            epochs = range(1, len(task.losses) + 1)
            axes.plot(epochs, task.losses, "o-", color=shade, ms=3, label=f"task {number}")
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if len(tasks) <= LEGEND_LIMIT:
        axes.legend(frameon=False, ncols=2)
    return _svg(axes, "losses")


def reliability(bins: Sequence[dict[str, float]], findings: bool) -> Markup:
    axes = _axes(
        *(
            ("probability", "share that has it")
            if findings
            else ("confidence", "share that is right")
        )
    )
    x, y, sizes = (np.array([b[key] for b in bins]) for key in ("confidence", "accuracy", "images"))
    axes.plot([0, 1], [0, 1], "--", color=GREY, lw=1)
    axes.scatter(x, y, 8 + 250 * sizes / sizes.sum(), BLUE, alpha=0.8, lw=0, clip_on=False)
    axes.set(xlim=(0, 1.03), ylim=(0, 1.05))
    return _svg(axes, "reliability")


def colour(index: int) -> str:
    """Of the class at this place in the report's order."""
    return to_hex(matplotlib.colormaps["tab20"](2 * index % 20 + index // 10 % 2))


def ranking(curves: Sequence[Sequence[Sequence[int]] | None], precision: bool) -> Markup:
    """ROC or precision-recall curves, from each class's true and false positives."""
    axes = _axes(*(("recall", "precision") if precision else ("1 - specificity", "sensitivity")))
    for index, curve in enumerate(curves):
        if curve:
            true, false = np.array(curve).T
            if precision:
                x, y = np.r_[0, true / true[-1]], (true / (true + false))[[0, *range(len(true))]]
            else:
                x, y = np.r_[0, false / false[-1]], np.r_[0, true / true[-1]]
            axes.plot(x, y, color=colour(index), lw=1.3, clip_on=False)
    axes.set(xlim=(-0.01, 1.01), ylim=(0, 1.02))
    return _svg(axes, "precision and recall" if precision else "ROC")


def learning(curves: Sequence[Sequence[Sequence[float]]]) -> Markup:
    axes = _axes("images of the class", "recall on unseen images, %")
    for index, curve in enumerate(curves):
        axes.plot(*np.array(curve).T, "o-", color=colour(index), ms=3, lw=1.3, clip_on=False)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_ylim(top=100)
    return _svg(axes, "learning curves")


def robustness(found: dict[str, Any]) -> Markup:
    """Each change's score, against a line for the images as they are."""
    figure, words, most = "balanced_accuracy", "balanced accuracy, %", 100
    if figure not in found["clean"]:
        figure, words, most = "mean_auroc", "mean AUROC", 1
    axes, changes = _axes(words, ""), found["changes"]
    axes.set_position((0.36, 0.16, 0.61, 0.82))
    axes.barh(list(changes), [row[figure] for row in changes.values()], color=BLUE)
    axes.axvline(found["clean"][figure], color=ORANGE, clip_on=False)
    axes.set(xlim=(0, most), ylim=(len(changes) - 0.4, -0.6))
    return _svg(axes, "robustness")


def _axes(x: str, y: str) -> Axes:
    figure = Figure(figsize=(5, 3))
    axes = figure.add_axes((0.14, 0.16, 0.83, 0.77), xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes, name: str) -> Markup:
    """The same bytes for the same figures, and no address in them."""
    figure, file = axes.get_figure(), io.StringIO()
    assert isinstance(figure, Figure)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(file, format="svg")
    drawing = file.getvalue().partition("<svg")[2]
    outside = r'(?s)<metadata>.*?</metadata>| xmlns(:xlink)?="[^"]*"|(?<=<g) id="[^"]*"'
    return Markup(f'<svg role="img" aria-label="{name}"{re.sub(outside, "", drawing)}')

"""A study's results as JSON, a Markdown table and a plot."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bicrcl.utils.storage import write_json
from bicrcl_bench.accuracy.study import FIGURES

TITLES = ["Method", "Acc_Avg", "Acc_Last", "Balanced", "Forgetting", "Paper, quoted: Avg / Last"]


def write_report(folder: Path, report: dict[str, Any]) -> None:
    write_json(folder / "results.json", report)
    text = f"{markdown(report)}\n\n![Accuracy after each task](accuracy.png)\n"
    (folder / "results.md").write_text(text, "utf-8")
    plot(report).savefig(folder / "accuracy.png", dpi=120)


def quoted_figures(protocol: str) -> list[dict[str, str]]:
    """The paper's own figures for one of its data sets, all on ViT-B/16."""
    with Path(__file__).with_name("quoted.csv").open() as file:
        return [
            row | {"figures": f"{row[f'{protocol}_avg'] or '-'} / {row[f'{protocol}_last']}"}
            for row in csv.DictReader(file)
            if row.get(f"{protocol}_last")
        ]


def markdown(report: dict[str, Any]) -> str:
    quoted = quoted_figures(report["protocol"]) if report["protocol"] else []
    by_method = {row["method"]: f"{row['figures']} (Table {row['table']})" for row in quoted}
    lines = [TITLES, ["---"] + ["---:"] * 5]
    for row in report["rows"]:
        figures = [_figure(row[name]) for name in FIGURES]
        lines.append([_label(row, report), *figures, by_method.get(row["method"], "")])
    if any(row["method"] == "bi-crcl" for row in report["rows"]):
        lines += [
            [f"{row['name']}, quoted only", *[""] * 4, f"{row['figures']} (Table II)"]
            for row in quoted
            if not row["method"]
        ]
    table = "\n".join(f"| {' | '.join(line if quoted else line[:-1])} |" for line in lines)
    seeds = report["seeds"]
    notes = "{train_images:,} training and {scored_images:,} {scored_on} images".format(**report)
    notes += f"; seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"
    if len(seeds) > 1:
        notes += "; mean ± standard deviation"
    if quoted:
        notes += ". Quoted figures are the paper's, on its own split with the whole ViT-B/16"
    return f"{table}\n\n{notes}."


def plot(report: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    for index, row in enumerate(report["rows"]):
        seen = np.cumsum([len(task) for task in row["seeds"][0]["tasks"]])
        scores = np.array([seed["accuracies"] for seed in row["seeds"]], float)
        spread = scores.std(0, ddof=1) if len(scores) > 1 else None
        style = "o-" if index < 10 else "s--"  # the colours repeat after ten
        label = _label(row, report).replace("$", r"\$")
        axes.errorbar(seen, scores.mean(0), spread, fmt=style, capsize=3, label=label)
    axes.set(xlabel="Classes learnt", ylabel="Accuracy on all classes so far (%)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", fontsize="small")
    return figure


def _label(row: dict[str, Any], report: dict[str, Any]) -> str:
    several = len({other["backbone"] for other in report["rows"]}) > 1
    return f"{row['name']}, {Path(row['backbone']).name}" if several else row["name"]


def _figure(figure: dict[str, float | None] | None) -> str:
    if figure is None:
        return "-"
    return f"{figure['mean']:.2f}" + ("" if figure["std"] is None else f" ± {figure['std']:.2f}")

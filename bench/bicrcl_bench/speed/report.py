"""The reports on speed, as text, JSON and a plot."""

from pathlib import Path
from typing import Any

from bicrcl.utils.formatting import number, table
from bicrcl.utils.storage import write_json
from bicrcl_bench.speed.steps import STEPS

FIGURES = ("p50_ms", "p95_ms", "p99_ms", "images_per_second", "speedup")


def as_text(report: dict[str, Any]) -> str:
    speeds = [
        [
            row["engine"],
            row["batch_size"],
            *(number(row[key]) for key in FIGURES),
            f"{row['share_of_peak']:.0%}",
            f"{row['radical_share']:.0%}",
        ]
        for row in report["results"]
    ]
    engines = [
        [
            row["engine"],
            number(row["start_seconds"]),
            *(_megabytes(row[key]) for key in ("peak_memory_bytes", "gpu_memory_bytes")),
            *(number(row[key]) for key in ("accuracy", "balanced_accuracy")),
            row["images"] or "-",
        ]
        for row in report["engines"]
    ]
    steps = [
        [row["engine"], *map(number, row["step_ms"].values())]
        for row in report["engines"]
        if row["step_ms"]
    ]
    titles = ["p50 ms", "p95 ms", "p99 ms", "images/s", "× eager", "of peak", "radical"]
    peaks = report["peak_operations_per_second"]
    return "\n".join(
        [
            table([["engine", "batch", *titles], *speeds]),
            "",
            table(
                [
                    ["engine", "start s", "peak MB", "GPU MB", "accuracy", "balanced", "images"],
                    *engines,
                ]
            ),
            "",
            *([table([["ms for one image", *STEPS], *steps]), ""] if steps else []),
            *_verdicts(report),
            f"Timed from {report['timed']}, on {report['hardware']}",
            "Matrix-product peak, in billions of operations a second: "
            + ", ".join(f"{kind} {peak / 1e9:.0f}" for kind, peak in peaks.items()),
            ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        ]
    )


def training_as_text(report: dict[str, Any]) -> str:
    rows = [
        [
            row["method"],
            *(number(row[key]) for key in ("seconds", "speedup", "accuracy")),
            *(_megabytes(row[key]) for key in ("peak_memory_bytes", "bytes")),
        ]
        for row in report["results"]
    ]
    titles = ["method", "seconds", "× recipe", "accuracy", "peak MB", "run MB"]
    return f"{table([titles, *rows])}\n\nTimed from a new process, on {report['hardware']}"


def _verdicts(report: dict[str, Any]) -> list[str]:
    if "checks" in report:
        return [f"{c['result']:8}{c['path']}: {c['detail']}" for c in report["checks"]] + [""]
    return [f"Skipped {name}: {reason}" for name, reason in report["skipped"].items()]


def write_report(folder: Path, report: dict[str, Any]) -> None:
    write_json(folder / "latency.json", report)
    (folder / "latency.txt").write_text(as_text(report) + "\n", "utf-8")
    _plot(report, folder / "latency.png")


def _plot(report: dict[str, Any], path: Path) -> None:
    """Accuracy against the best throughput. An engine with no accuracy is a vertical line."""
    from matplotlib.figure import Figure

    figure = Figure((9, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, row in enumerate(report["engines"]):
        speed = max(
            r["images_per_second"] for r in report["results"] if r["engine"] == row["engine"]
        )
        style: dict[str, Any] = {"color": f"C{index}", "label": row["engine"].replace("$", r"\$")}
        if row["accuracy"] is None:
            axes.axvline(speed, linestyle=":", **style)
        else:
            axes.scatter(speed, row["accuracy"], marker="os^"[index // 10 % 3], **style)
    axes.set(
        xlabel="images per second, at the best batch size", ylabel="accuracy, %", xlim=(0, None)
    )
    if all(row["accuracy"] is None for row in report["engines"]):
        axes.set(ylabel="accuracy was not measured", yticks=[])
    axes.set_title(report["hardware"], fontsize="small")
    figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(path, dpi=120)


def _megabytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 1e6:.0f}"

"""Each benchmark's report, as the tables that its command prints."""

import json
import string
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from bicrcl.utils.formatting import ranged, table

Report = Mapping[str, Any]
PERCENTILES = {f"p{p} ms": f"{{p{p}_ms:.2f}}" for p in (50, 95, 99)}


def show(report: Any, as_text: Callable[[Any], str], as_json: bool) -> None:
    print(json.dumps(report) if as_json else as_text(report))


class _Figures(string.Formatter):
    """As `str.format`, with a dash for what was not measured, and the format MB for bytes."""

    def get_value(self, key: int | str, args: Any, kwargs: Report) -> Any:
        return kwargs.get(str(key))

    def format_field(self, value: Any, format_spec: str) -> str:
        if value is None:
            return "-"
        return f"{value / 1e6:.0f}" if format_spec == "MB" else format(value, format_spec)


def filled(form: str, figures: Report) -> str:
    return _Figures().vformat(form, (), figures)


def columns(rows: Iterable[Report], forms: Mapping[str, str]) -> str:
    """`forms` has each column's title, and the format of its cells."""
    return table([[*forms], *([filled(form, row) for form in forms.values()] for row in rows)])


def _skipped(report: Report) -> list[str]:
    return [f"Skipped {name}: {reason}" for name, reason in report["skipped"].items()]


def decoding(report: Report) -> str:
    ways = ("python", "whole", "peer", "command", "archive", "server")
    forms = {"file": "{file}"} | {f"{way} ms": f"{{{way}_ms:.1f}}" for way in ways}
    forms |= {"× whole": "{gain:.1f}", "same labels %": "{same_labels:.1f}"}
    return f"{report['cpu']}\n{columns(report['files'], forms)}"


def latency(report: Report) -> str:
    speed = {"engine": "{engine}", "batch": "{batch_size}", **PERCENTILES}
    speed |= {"images/s": "{images_per_second:.2f}", "× eager": "{speedup:.2f}"}
    speed |= {"of peak": "{share_of_peak:.0%}", "radical": "{radical_share:.0%}"}
    cost = {"engine": "{engine}", "start s": "{start_seconds:.2f}"}
    cost |= {"peak MB": "{peak_memory_bytes:MB}", "GPU MB": "{gpu_memory_bytes:MB}"}
    cost |= {"accuracy": "{accuracy:.2f}", "balanced": "{balanced_accuracy:.2f}"}
    cost |= {"images": "{images}"}
    tables = [columns(report["results"], speed), columns(report["engines"], cost)]
    if bundles := [row for row in report["engines"] if row["step_ms"]]:
        steps = {step: f"{{step_ms[{step}]:.2f}}" for step in bundles[0]["step_ms"]}
        tables.append(columns(bundles, {"ms for one image": "{engine}", **steps}))
    checks = [filled("{result:8}{path}: {detail}", check) for check in report.get("checks", ())]
    peaks = (f"{kind} {n / 1e9:.0f}" for kind, n in report["peak_operations_per_second"].items())
    notes = [
        *(checks or _skipped(report)),
        f"Timed from {report['timed']}, on {report['hardware']}",
        f"Matrix-product peak, in billions of operations a second: {', '.join(peaks)}",
        ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
    ]
    return "\n\n".join([*tables, "\n".join(notes)])


def training(report: Report) -> str:
    forms = {"method": "{method}", "seconds": "{seconds:.2f}", "× recipe": "{speedup:.2f}"}
    forms |= {"accuracy": "{accuracy:.2f}", "peak MB": "{peak_memory_bytes:MB}"}
    results = columns(report["results"], forms | {"run MB": "{bytes:MB}"})
    return f"{results}\n\nTimed from a new process, on {report['hardware']}"


def updates(report: Report) -> str:
    forms = {"update": "{update}", "images": "{images}", "seconds": "{seconds:.1f}"}
    forms |= {"CPU s": "{cpu_seconds:.1f}", "peak MB": "{peak_memory_bytes:MB}"}
    forms |= {"disk MB": "{disk_bytes:MB}", "live run and version MB": "{live_bytes:MB}"}
    results = columns(report["results"], forms | {"list s": "{list_seconds:.1f}"})
    return f"{results}\n\nThe disk holds --work and the bundle. Timed on {report['hardware']}"


def load(report: Report) -> str:
    runs = report["results"]
    speed = {name: f"{{{name}}}" for name in ("concurrency", "requests", "errors")}
    speed |= {"images/s": "{images_per_second:.2f}", **PERCENTILES}
    speed |= {f"{end} CPU ms": f"{{{end}_cpu_ms_per_image:.2f}}" for end in ("server", "client")}
    speed |= {"× Python's ms": "{times_python_latency:.2f}"}
    speed |= {"% of Python's rate": "{percent_of_python_rate:.0f}"}
    ends = {n: f"{{{n}}}" for n in ("concurrency", "answered", "refused", "closed", "unanswered")}
    ends |= {"longest wait s": "{longest_wait_seconds:.2f}"}
    spent = {"step": "{step}", "concurrency": "{concurrency}", "queue ms": "{queue_ms:.2f}"}
    spent |= {"compute ms": "{compute_ms:.2f}", "mean batch": "{mean_batch:.2f}"}
    steps = [run | times | {"step": step} for run in runs for step, times in run["steps"].items()]
    lines = [columns(runs, speed), "", columns(runs, ends), "", columns(steps, spent)]
    for run in runs:
        for cause, count in run["causes"].items():
            lines.append(f"At concurrency {run['concurrency']}, {count} times: {cause}")
    rate = f"One core here decodes {report['decoded_per_second_per_core']:.0f} of these images"
    return "\n".join([*lines, f"Triton {report['triton']}. {rate} a second."])


def memory(rows: list[Report]) -> str:
    return columns(rows, {key.replace("_", " "): f"{{{key}}}" for key in rows[0]})


def slides(report: Report) -> str:
    forms = {"": "{engine}", "tiles/s": "{tiles_per_second:.1f}", "mm²/s": "{mm2_per_second:.2f}"}
    slide = "{slide}: {pixels[0]:,} x {pixels[1]:,} px, with {tiles:,} tiles in {mm2:.1f} mm²"
    lines = [
        report["hardware"],
        filled(f"{slide} of tissue", report),
        columns(report["results"], forms | {"our speed, × this": "{our_speed:.2f}"}),
        filled("Peak memory of mapping: {peak_bytes:MB} MB", report),
    ]
    return "\n".join(lines + _skipped(report))


def archive(report: Report) -> str:
    forms = {"job": "{job}", "images": "{images:,}", "s": "{seconds:.1f}"}
    forms |= {"× first job": "{slowdown:.2f}", "% of batch rate": "{percent_of_batch_rate:.0f}"}
    forms |= {"first rows, s": "{first_rows_seconds:.1f}", "MB": "{peak_bytes:MB}"}
    jobs = [job | {"rows": _rows_verdict(job)} for job in report["jobs"]]
    rate = "{hardware}: {batch_rate:.0f} images/s in batches of {batch_size}, as `latency` has them"
    return "\n".join([columns(jobs, forms | {"rows": "{rows}"}), filled(rate, report)])


def _rows_verdict(job: Report) -> str:
    gap = job.get("difference")
    same = "one each" if gap is None else f"within {gap:.0e}" if gap else "identical"
    return same if job["same_rows"] else "WRONG"


def depth(report: Report) -> str:
    usual, best = report["default"], report["recommended"]
    rows = [["depth", "accuracy", "balanced (95% interval)", f"lead over {usual}"]]
    for r in report["depths"]:
        figures = ranged(r, "accuracy", 2), ranged(r, "balanced_accuracy"), ranged(r, "lead")
        rows.append([r["depth"], *figures])
    cause = "no other is clearly ahead" if best == usual else f"it is clearly ahead of {usual}"
    images = f"{report['validation_images']} validation images"
    return f"{table(rows)}\nRecommended: --depth {best}, as {cause} on {images}"


def gate(report: Report) -> str:
    head = "{learnt} learnt and {reference} reference images; {draws} lessons each"
    rows = [["lesson", "refused", "for its labels", "by the reference images"]]
    rows += [[name, *counts.values()] for name, counts in report["lessons"].items()]
    return f"{filled(head, report)}\n{table(rows)}"


def review(report: Report) -> str:
    parts = []
    if speed := report.get("speed"):
        spread = "{median:.0f} ms; slowest {slowest:.0f} ms"
        rows = {
            "from the command to its link": "{start_seconds:.1f} s",
            "from the link to the first case": "{first_case_seconds:.1f} s",
            "the next case, while scoring": filled(spread, speed["next_while_scoring_ms"]),
            "the next case, once all are scored": filled(spread, speed["next_ms"]),
            "scoring them all": "{all_scored_seconds:.1f} s",
            "from Teach to live, for {labels} labels, without the gate": "{teach_seconds:.1f} s",
            "the gate, on {reference} reference images": "{check_seconds:.1f} s",
        }
        parts.append(filled("{hardware}; {precision}; {incoming:,} incoming images", speed))
        parts.append(table([[filled(cell, speed) for cell in row] for row in rows.items()]))
    if found := report.get("search"):
        keys = "images", "random", "unfamiliar", "queue"
        total: Any = {"held_back": "all"} | {key: sum(row[key] for row in found) for key in keys}
        found = [row | {"ratio": row["queue"] / row["random"]} for row in [*found, total]]
        forms = {"held back": "{held_back}"} | {key: f"{{{key}:.0f}}" for key in keys}
        parts.append("Cases seen until ten of the held-back class are found, in three orders")
        parts.append(columns(found, forms | {"queue / random": "{ratio:.2f}"}))
    return "\n\n".join(parts)

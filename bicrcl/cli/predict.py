"""bicrcl-predict"""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import bicrcl
from bicrcl.archive.options import JobOptions
from bicrcl.cli import common
from bicrcl.decisions.csv_rows import COLUMNS, csv_writer, is_unfamiliar
from bicrcl.decisions.options import GroupOptions
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.runtime.options import LoadOptions, ReportOptions
from bicrcl.utils.formatting import for_terminal, natural, number, table, tally
from bicrcl.utils.progress import log

Answer = Mapping[str, Any]
FRAME_COLUMNS = (COLUMNS[0], "frame", *COLUMNS[1:])
GROUP_COLUMNS = ("group", "label", "confidence", "images", "unfamiliar_images", "failed", "drivers")

app = common.new_app()


@app.command(epilog="Example: bicrcl-predict bundle scans/ --csv --gather to_label/")
@common.reporting
def main(
    model: common.ModelArgument,
    paths: Annotated[
        list[str] | None, Argument(metavar="[PATH...]", help="Images, folders, or one table.")
    ] = None,
    list_file: Annotated[
        str | None, Option("--list", metavar="FILE|-", help="More of those, one a line.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Write Parquet here, or go on with the job that is here."),
    ] = None,
    *,
    job: JobOptions,
    as_json: common.JsonOption = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    summary: Annotated[
        bool, Option("--summary", help="Compare them, or each group, with the training images.")
    ] = False,
    groups: GroupOptions,
    asked: ReportOptions,
    loading: LoadOptions,
) -> None:
    """Label images: one line each, in the order given, or with --out a row each."""
    if asked.dicom_sr is not None:
        if summary or out is not None:
            raise BicrclError("--dicom-sr does not go with --summary or --out")
        groups = GroupOptions(**{"group_by": "SeriesInstanceUID"} | groups.given())
    group_by, options = groups.group_by, asked.given()
    if as_json and as_csv:
        raise BicrclError("choose --json or --csv, not both")
    if summary and (as_csv or groups.aggregate):
        raise BicrclError("--summary pools no answers; leave out --csv and --aggregate")
    if summary and group_by is not None and out is not None:
        raise BicrclError("--out keeps one summary; for one of each group, leave it out")
    groups.check_groups()
    if out is None and job.given():
        raise BicrclError(f"--{next(iter(job.given()))} needs --out FOLDER")
    if out is not None and options.keys() & {"gather", "explain", "target"}:
        raise BicrclError(
            "--gather and --explain do not go with --out; pick the images from its rows, and give "
            "those with --list"
        )
    if out is not None and as_csv and group_by is None:
        raise BicrclError("--out writes Parquet and prints a summary; leave out --csv")

    from bicrcl.data.datasets import is_table

    data: Any = paths or ()
    if len(data) == 1 and list_file is None and is_table(data[0]):
        (data,) = data
    answers: Iterable[Any]
    archive = None
    if out is not None:
        options |= job.given() | groups.given() | loading.given()
        try:
            archive = bicrcl.label_archive(model, data, out=out, list_file=list_file, **options)
        except KeyboardInterrupt:
            log.info("Interrupted; the same command goes on where it stopped")
            raise
        predictor: Any = archive.model
        summary = group_by is None
        answers = [archive.summary] if summary else archive.groups()
    else:
        from bicrcl.archive.sources import paths_in
        from bicrcl.data.folders import expand_folder

        files = data
        if not is_table(data):
            # The folders that are named are checked before the first answer. A list is a stream.
            files = paths_in([file for path in data for file in expand_folder(path)], list_file)
        predictor = bicrcl.load(model, **loading.given())
        options["pass_over"] = True
        if summary and group_by is not None:
            answers = predictor.summarise_groups(files, group_by, **options)
        elif summary:
            answers = [predictor.summarise(files, **options)]
        elif group_by is not None:
            answers = predictor.predict_groups(files, group_by, groups.aggregate, **options)
        else:
            answers = predictor.stream(files, **options)

    show: Callable[[Answer], None]
    show = _print_json if as_json else _print_summary if summary else _print_plain
    if as_csv:
        columns: tuple[str, ...]
        columns = GROUP_COLUMNS if group_by else FRAME_COLUMNS if asked.frame == "all" else COLUMNS
        if predictor.multi_label:
            columns = tuple("findings" if x == "label" else x for x in columns if x != "confidence")
        refers = asked.sets_screening(predictor.multi_label) or predictor.screening is not None
        numbered = predictor.number is not None
        show = csv_writer(sys.stdout, columns, predictor.classes, refers, numbered)
    read, failed = _print_all(answers, show)
    if archive:
        read, failed = archive.summary["images"], archive.summary["failed"]
        if not summary:  # stdout is the groups'
            log.info("%s", _summary_text(archive.summary))
            _warn_of_drift(archive.summary)
    problems = [f"{failed} of {read + failed} images could not be read"] * bool(failed)
    if archive and archive.unread_folders:
        problems.append(f"{archive.unread_folders} of the folders could not be read")
    if problems:
        raise CheckFailed("; ".join(problems))


def _print_all(answers: Iterable[Answer], show: Callable[[Answer], None]) -> tuple[int, int]:
    """Returns how many images were read, and how many were not."""
    read, failed, left_out = 0, 0, Counter[str]()
    for answer in answers:
        if "path" in answer and "error" in answer:
            log.warning("%s: %s", for_terminal(_name(answer)), answer["error"])
        show(answer)
        sys.stdout.flush()
        _warn_of_drift(answer)
        read += answer.get("images", "error" not in answer)
        failed += answer.get("failed", "error" in answer)
        left_out += Counter(answer.get("left_out", {}))
    if left_out:
        log.info("Images with no vote in their groups: %s", tally(left_out))
    return read, failed


def _warn_of_drift(answer: Answer) -> None:
    where = f" at {for_terminal(answer['group'])}" if "group" in answer else ""
    for warning in answer.get("warnings") or []:
        log.warning("drift%s: %s", where, warning)


def _name(answer: Answer) -> str | None:
    from bicrcl.decisions.answers import with_frame

    return answer["group"] if "group" in answer else with_frame(answer["path"], answer.get("frame"))


def _print_plain(answer: Answer) -> None:
    """An unreadable image has a line only if it is referred."""
    if "error" in answer and not answer.get("refer"):
        return
    cells = [_name(answer), answer.get("label", "-"), number(answer.get("confidence"), 3)]
    if (findings := answer.get("findings")) is not None:
        figures = (number(answer["probabilities"][name], 3) for name in findings)
        cells[1:] = "|".join(findings) or "no finding", "|".join(figures) or "-"
    if answer.get("refer_reason") in ("unfamiliar", "unreadable"):
        cells.append(answer["refer_reason"])
    elif is_unfamiliar(answer):
        cells.append("unfamiliar")
    cells += ["refer"] * answer.get("refer", False)
    print(*map(for_terminal, [*cells, *answer.get("drivers", [])]), sep="\t")


def _print_json(answer: Answer) -> None:
    print(json.dumps(answer))


def _print_summary(summary: Answer) -> None:
    if "group" in summary:
        print(f"== {for_terminal(summary['group'])} ==")
    print(_summary_text(summary))


def _summary_text(summary: Answer) -> str:
    rows = [
        [name, number(summary["labels"][name], 1), number(summary["training_labels"].get(name), 1)]
        for name in sorted(summary["labels"], key=natural)
    ]
    figures = f"{summary['images']} images"
    if summary["confidence"] is not None:
        figures += f": mean confidence {summary['confidence']:.3f}"
    for key in ("unfamiliar", "referred"):
        figures += "" if summary[key] is None else f", {summary[key]:.1f}% {key}"
    shift = "The features were not compared: that needs ten images, and a model with a profile"
    if summary["shift"] is not None:
        shift = (
            f"Shift of the features: {summary['shift']:.3f} (limit {summary['shift_limit']:.3f})"
        )
    return "\n".join([table([["label", "% here", "% in training"], *rows]), figures, shift])

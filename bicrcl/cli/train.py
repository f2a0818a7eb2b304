"""bicrcl-train"""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import bicrcl
from bicrcl.cli import common
from bicrcl.utils.formatting import number, table

app = common.new_app()


@app.command(epilog="Example: bicrcl-train blood/ --out run --tasks 4")
@common.reporting
@common.reads_data
def main(
    out: Annotated[Path, Option(metavar="RUN", help="The new run's folder.")],
    data: Annotated[Path | None, Argument(metavar="DATA", help=common.DATA)] = None,
    from_run: Annotated[
        Path | None, Option("--from", metavar="RUN", help="Go on from this run, with its settings.")
    ] = None,
    merge: Annotated[
        list[Path] | None,
        Option(metavar="RUN", help="With --from: join a run that went on from the same base."),
    ] = None,
    forget: Annotated[
        Path | None,
        Option(metavar="DATA", help="With --from: take out these images, or receipts."),
    ] = None,
    receipts: common.ReceiptsOption = None,
    rename: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="With --from: rename a class, or combine it with NEW."),
    ] = None,
    retire: Annotated[
        list[str] | None, Option(metavar="NAME", help="With --from: withdraw a class.")
    ] = None,
    tasks: Annotated[int | None, Option(help="Split the classes into this many tasks.")] = None,
    task_sizes: common.TaskSizesOption = None,
    class_order: Annotated[
        str | None, Option(metavar="A,B,...", help="By default the order comes from the seed.")
    ] = None,
    preset: common.PresetOption = None,
    config: common.ConfigOption = None,
    backbone: Annotated[
        str | None, Option(metavar="NAME_OR_FOLDER", help="A Hugging Face hub name or a folder.")
    ] = None,
    depth: common.DepthOption = None,
    image_size: common.ImageSizeOption = None,
    epochs: common.EpochsOption = None,
    seed: Annotated[int | None, Option(help="1993 unless set.")] = None,
    *,
    reading: common.Reading,
    test: common.TestOption = None,
    holdout: Annotated[
        float | None, Option(metavar="0.2", help="With no test images: set this share aside.")
    ] = None,
    group_by: Annotated[
        str | None,
        Option(
            metavar="COLUMN",
            help="Each image's patient, for hold-out and receipts. Or a pattern in its path.",
        ),
    ] = None,
    skip_unreadable: common.SkipUnreadableOption = False,
    resume: Annotated[bool, Option("--resume", help="Go on after an interruption.")] = False,
    device: common.DeviceOption = "auto",
    version: common.VersionOption = False,
) -> None:
    """Learn the classes in DATA, as one task or several, and save a run."""
    options = dict(locals()) | reading  # they have the names of `train`'s own
    del options["reading"], options["version"]
    options["task_sizes"] = common.split_numbers(task_sizes, "--task-sizes")
    options["skip_unreadable"] = skip_unreadable or None  # so that --resume can supply it
    options["class_order"] = common.split_names(class_order)
    model = bicrcl.train(**options)
    if os.environ.get("RANK", "0") == "0":  # under torchrun, one process speaks for all
        if data is not None:
            print(describe(model.metrics))
        print(f"Saved {out}: {len(model.classes)} classes; see {out / 'report.html'}")


def describe(metrics: dict[str, Any]) -> str:
    if metrics["acc_last"] is None:
        return (
            "No test images, so no accuracy; pass --test DATA or --holdout 0.2, or use bicrcl-eval."
        )
    count = len(metrics["tasks"])
    rows = [["after", "accuracy", *(f"on task {t + 1}" for t in range(count))]]
    for t, scores in enumerate(metrics["accuracy_matrix"]):
        accuracy = number(metrics["tasks"][t]["accuracy"])
        rows.append(
            [f"task {t + 1}", accuracy, *map(number, scores), *[""] * (count - len(scores))]
        )
    return (
        f"{table(rows)}\nAcc_Last {number(metrics['acc_last'])}  "
        f"Acc_Avg {number(metrics['acc_avg'])}  forgetting {number(metrics['forgetting'])}"
    )


if __name__ == "__main__":  # for torchrun -m
    app()

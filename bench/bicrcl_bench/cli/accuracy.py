"""The commands of bicrcl-bench that train models of their own, and score them."""

import logging
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from bicrcl.cli.common import DataArgument, JsonOption, new_app, reporting
from bicrcl.errors import CheckFailed
from bicrcl.utils.progress import log
from bicrcl_bench.accuracy import options
from bicrcl_bench.cli import text

app = new_app()
Sets = Annotated[list[Path], Argument(metavar="DATA...", help="Several make one task each.")]


@app.command(epilog="Example: bicrcl-bench accuracy blood/ --study methods --out study")
@reporting
def accuracy(data: Sets, asked: options.StudyOptions, as_json: JsonOption = False) -> None:
    """Run a study, and write its JSON, Markdown table and plot."""
    from bicrcl_bench.accuracy.report import markdown, write_report
    from bicrcl_bench.accuracy.study import Study

    write_report(asked.out, report := Study(data, asked).run())
    text.show(report, markdown, as_json)


@app.command(epilog="Example: bicrcl-bench depth blood/")
@reporting
def depth(data: DataArgument, asked: options.DepthOptions, as_json: JsonOption = False) -> None:
    """Score every depth from one frozen pass, and recommend one. No test image is used."""
    from bicrcl_bench.accuracy.depth import score_depths

    text.show(score_depths(data, asked), text.depth, as_json)


@app.command(epilog="Example: bicrcl-bench gate blood/ --preset fast --site other_hospital/")
@reporting
def gate(data: DataArgument, asked: options.GateOptions, as_json: JsonOption = False) -> None:
    """Teach a model honest lessons and wrong ones, and count those that the gate refuses."""
    import numpy as np

    from bicrcl.data.datasets import read_dataset
    from bicrcl.data.imageset import ImageSet, known_images
    from bicrcl_bench.accuracy.gate import FindingsTrial, Trial

    several, images = bool(asked.multi_label), ImageSet([], [])
    parts = read_dataset(data, multi_label=several, **asked.reading()).parts
    for name in sorted(parts, key=lambda name: name != "test"):  # the reference images come first
        images += parts[name].shuffled(np.random.RandomState(asked.seed))
    sites = {
        f"honest, from {path}": known_images(
            read_dataset(path, multi_label=several).part("train"), images.classes, path
        )
        for path in map(Path, asked.site)
    }
    kind = FindingsTrial if several else Trial
    trial = kind(images, asked.reference, asked.learnt, asked.seed, asked.settings)
    kinds = trial.kinds() | {name: trial.from_a_site(some) for name, some in sites.items()}
    log.setLevel(logging.ERROR)  # every lesson would tell of its training and its labels
    lessons = {}
    for name, draw in kinds.items():
        print(f"Teaching {asked.draws} lessons: {name}", file=sys.stderr)
        lessons[name] = trial.refusals(draw, asked.draws)
    facts = {"learnt": trial.learnt, "reference": len(trial.reference), "draws": asked.draws}
    text.show(facts | {"lessons": lessons}, text.gate, as_json)


@app.command(epilog="Example: bicrcl-bench findings train.csv --test test.csv --group-by patient")
@reporting
def findings(
    data: DataArgument, asked: options.FindingsOptions, as_json: JsonOption = False
) -> None:
    """Score several findings an image: with every label known, task by task, and against peers."""
    from bicrcl.data.datasets import read_dataset
    from bicrcl_bench.accuracy.findings import all_known, linear_probe, task_by_task

    reading: dict[str, Any] = asked.reading() | {"group_by": asked.group_by, "multi_label": True}
    train = read_dataset(data, **reading).part("train")
    test = read_dataset(asked.test, **reading).part("test")
    settings = asked.settings | {"multi_label": True, "image_size": asked.image_size}
    parts = {
        "known": all_known(train, test, settings),
        "tasks": task_by_task(train, test, asked.tasks, settings),
        "probe": linear_probe(train, test, asked.probe),
    }
    rows = [row for name, part in parts.items() if asked.only in (None, name) for row in part]
    forms = {"method": "{method}", "mean AUROC": "{mean:.1f}", "largest fall": "{fall:.1f}"}
    text.show(rows, partial(text.columns, forms=forms), as_json)


@app.command(epilog="Example: bicrcl-bench review blood/ --preset fast --only speed")
@reporting
def review(data: DataArgument, asked: options.ReviewOptions, as_json: JsonOption = False) -> None:
    """Time the review page, and count the cases until its queue has found ten of a new class."""
    from bicrcl_bench.accuracy.review import read_for_review, search

    train, test, names = read_for_review(data, asked)
    report: dict[str, Any] = {}
    if asked.only != "search":
        from bicrcl_bench.speed.review import measure_page

        report["speed"] = measure_page(train, test, names[0], asked.incoming, asked.settings)
    if asked.only != "speed":
        report["search"] = [search(train, test, name, asked.settings) for name in names]
    text.show(report, text.review, as_json)
    if "speed" in report and not report["speed"]["went_live"]:
        raise CheckFailed("the new version did not pass the gate, so its time lacks going live")

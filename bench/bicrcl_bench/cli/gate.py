"""bicrcl-bench gate"""

import json
import logging
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from bicrcl.cli import common
from bicrcl.utils.formatting import table
from bicrcl.utils.progress import log

app = common.new_app()


@app.command(epilog="Example: bicrcl-bench gate blood/ --preset fast --site other_hospital/")
@common.reporting
@common.reads_data
def gate(
    data: common.DataArgument,
    reading: common.Reading,
    site: Annotated[
        list[Path] | None, Option(metavar="DATA", help="Also teach five a class from this site.")
    ] = None,
    reference: Annotated[int, Option(min=1, help="Reference images of each class.")] = 18,
    learnt: Annotated[int, Option(min=10, help="The most of a class to learn first.")] = 100,
    draws: Annotated[int, Option(min=1, help="Lessons of each kind.")] = 20,
    seed: Annotated[int, Option(min=0, help="Of the parts and the lessons.")] = 0,
    preset: common.PresetOption = None,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Teach a model honest lessons and wrong ones, and count those that the gate refuses."""
    import numpy as np

    from bicrcl.data.datasets import read_dataset
    from bicrcl.data.imageset import ImageSet, known_images
    from bicrcl_bench.accuracy.gate import Trial

    parts, images = read_dataset(data, **reading).parts, ImageSet([], [])
    for name in sorted(parts, key=lambda name: name != "test"):  # the reference images come first
        images += parts[name].shuffled(np.random.RandomState(seed))
    sites = {
        f"honest, from {path}": known_images(read_dataset(path).part("train"), images.classes, path)
        for path in site or ()
    }
    settings = {"config": config} | ({"preset": preset} if preset else {})
    trial = Trial(images, reference, learnt, seed, settings)
    kinds = trial.kinds() | {name: trial.from_a_site(some) for name, some in sites.items()}
    log.setLevel(logging.ERROR)  # every lesson would tell of its training and its labels
    lessons = {}
    for name, draw in kinds.items():
        print(f"Teaching {draws} lessons: {name}", file=sys.stderr)
        lessons[name] = trial.refusals(draw, draws)
    facts = {"learnt": trial.learnt, "reference": len(trial.reference), "draws": draws}
    if as_json:
        print(json.dumps(facts | {"lessons": lessons}))
        return
    print("{learnt} learnt and {reference} reference images; {draws} lessons each".format(**facts))
    rows = [[name, *counts.values()] for name, counts in lessons.items()]
    print(table([["lesson", "refused", "for its labels", "by the reference images"], *rows]))

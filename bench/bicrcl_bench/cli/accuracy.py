"""bicrcl-bench accuracy and depth"""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bicrcl.cli import common
from bicrcl.utils.formatting import number, ranged, table

app = common.new_app()


@app.command(
    epilog="Example: bicrcl-bench accuracy blood/ --protocol blood --study methods --out study"
)
@common.reporting
@common.reads_data
def accuracy(
    data: Annotated[
        list[Path], Argument(metavar="DATA...", help="Several are learnt in turn, one task each.")
    ],
    out: Annotated[Path, Option(help="For the results. Run again to go on after an interruption.")],
    study: Annotated[
        str,
        Option(
            metavar="NAME,...",
            help="methods, ablations, adapters, order, tasks, memory, gate, authors, all; "
            "or single rows.",
        ),
    ] = "bi-crcl",
    protocol: Annotated[
        str | None, Option(help="colon, blood, skin8, medmnist-sub, covid or mixed-28.")
    ] = None,
    tasks: Annotated[int | None, Option(help="Without a protocol, 4 unless set.")] = None,
    task_sizes: common.TaskSizesOption = None,
    seeds: Annotated[
        str | None, Option(metavar="1,2,3", help="Each has its own class order.")
    ] = None,
    preset: common.PresetOption = None,
    config: common.ConfigOption = None,
    backbone: Annotated[
        list[str] | None, Option(metavar="NAME_OR_FOLDER", help="Repeat it to compare several.")
    ] = None,
    depth: common.DepthOption = None,
    image_size: common.ImageSizeOption = None,
    epochs: common.EpochsOption = None,
    per_class: Annotated[int | None, Option(min=1, help="Draw so many training images.")] = None,
    test_per_class: Annotated[int | None, Option(min=1, help="Score on so many at most.")] = None,
    validation: Annotated[
        bool, Option("--validation", help="Score on validation images, to choose settings.")
    ] = False,
    last_only: Annotated[bool, Option("--last-only", help="Score only the last task.")] = False,
    *,
    reading: common.Reading,
    test: common.TestOption = None,
    cache: Annotated[Path | None, Option(help="For features; OUT/cache unless set.")] = None,
    cache_gb: Annotated[float, Option(min=0, help="The cache stops growing at this size.")] = 20,
    device: common.DeviceOption = "auto",
    as_json: common.JsonOption = False,
) -> None:
    """Run a study, and write its JSON, Markdown table and plot."""
    from bicrcl.config import new_config
    from bicrcl.data.datasets import read_dataset
    from bicrcl_bench.accuracy.protocols import PROTOCOLS, read_study_data

    chosen = new_config(
        config, {"preset": preset, "depth": depth, "image_size": image_size, "epochs": epochs}
    )
    seed_list = common.split_numbers(seeds, "--seeds", least=0) or [chosen.seed]
    sizes = common.split_numbers(task_sizes, "--task-sizes")
    read = partial(read_dataset, **reading)
    whole, plan = read_study_data(data, protocol, read, test, tasks, sizes)
    whole = whole.for_validation() if validation else whole
    splits = {seed: whole.drawn(seed, per_class, test_per_class) for seed in seed_list}
    plans = {seed: plan(seed) for seed in seed_list}

    from bicrcl.nn.compute import Compute
    from bicrcl_bench.accuracy.cache import Cache
    from bicrcl_bench.accuracy.methods import choose_methods
    from bicrcl_bench.accuracy.report import write_report
    from bicrcl_bench.accuracy.study import Study

    methods = choose_methods(common.split_names(study) or [])
    compute = Compute.choose(device, chosen.precision, training=True)
    replay = PROTOCOLS[protocol or "blood"].replay_images
    features = Cache(cache or out / "cache", cache_gb)
    runner = Study(out, splits, plans, chosen, compute, features, last_only, replay)
    report = {
        "protocol": protocol,
        "scored_on": "validation" if validation else "test",
        **runner.run(methods, backbone or [chosen.backbone]),
    }
    text = write_report(out, report)
    print(json.dumps(report) if as_json else text)


@app.command(epilog="Example: bicrcl-bench depth blood/")
@common.reporting
@common.reads_data
def depth(
    data: common.DataArgument,
    preset: common.PresetOption = None,
    config: common.ConfigOption = None,
    backbone: Annotated[str | None, Option(metavar="NAME_OR_FOLDER")] = None,
    image_size: common.ImageSizeOption = None,
    per_class: Annotated[int, Option(min=1, help="Images to fit, and to score, at most.")] = 200,
    *,
    reading: common.Reading,
    device: common.DeviceOption = "auto",
    as_json: common.JsonOption = False,
) -> None:
    """Score every depth from one frozen pass, and recommend one. No test image is used."""
    from bicrcl.config import new_config
    from bicrcl.data.datasets import read_dataset
    from bicrcl_bench.accuracy.protocols import validation_split

    chosen = new_config(config, {"preset": preset, "backbone": backbone, "image_size": image_size})
    dataset = read_dataset(data, **reading)
    split = validation_split(dataset.part("train"), dataset.parts.get("val"))

    from bicrcl.nn.compute import Compute
    from bicrcl_bench.accuracy.depth import score_depths

    compute = Compute.choose(device, chosen.precision, training=True)
    report = score_depths(split.drawn(chosen.seed, per_class, per_class), chosen, compute)
    if as_json:
        print(json.dumps(report))
        return
    rows = [
        [r["depth"], number(r["accuracy"]), ranged(r, "balanced_accuracy"), ranged(r, "lead")]
        for r in report["depths"]
    ]
    usual, best = report["default"], report["recommended"]
    print(table([["depth", "accuracy", "balanced (95% interval)", f"lead over {usual}"], *rows]))
    cause = "no other is clearly ahead" if best == usual else f"it is clearly ahead of {usual}"
    count = report["validation_images"]
    print(f"Recommended: --depth {best}, as {cause} on {count} validation images")

"""bicrcl-bench review"""

import json
from typing import Annotated, Any, Literal

from typer import Option

from bicrcl.cli import common
from bicrcl.errors import BicrclError, CheckFailed, suggestion
from bicrcl.utils.formatting import table

app = common.new_app()


@app.command(epilog="Example: bicrcl-bench review blood/ --preset fast --only speed")
@common.reporting
@common.reads_data
def review(
    data: common.DataArgument,
    reading: common.Reading,
    test: common.TestOption = None,
    only: Annotated[Literal["speed", "search"] | None, Option(help="Else both.")] = None,
    held_back: Annotated[
        str | None, Option(metavar="A,B", help="The classes to search for; else each in turn.")
    ] = None,
    incoming: Annotated[int, Option(min=100, help="The most images to time it with.")] = 10_000,
    preset: common.PresetOption = None,
    config: common.ConfigOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Time the review page, and count the cases until its queue has found ten of a new class."""
    from bicrcl.data.datasets import read_dataset
    from bicrcl_bench.accuracy.review import WANTED, search

    dataset = read_dataset(data, **reading)
    if test is None and "test" not in dataset.parts:
        raise BicrclError(f"{data}: has no test part; name one with --test DATA")
    train = dataset.part("train")
    tested = (dataset if test is None else read_dataset(test, **reading)).part("test")
    if not all(sample.is_file for sample in (train + tested).samples):
        raise BicrclError(f"{data}: the review page needs each image as a file of its own")
    common_enough = [name for name in train.classes if tested.labels.count(name) >= WANTED]
    if not common_enough or len(train.classes) < 3:
        raise BicrclError(f"{data}: needs three classes, and {WANTED} test images of one of them")
    for name in (names := common.split_names(held_back) or common_enough):
        if name not in common_enough:
            hint = suggestion(name, common_enough)
            raise BicrclError(f"--held-back: {name!r} has no {WANTED} test images; {hint}")

    settings, report = {"config": config} | ({"preset": preset} if preset else {}), dict[str, Any]()
    if only != "search":
        from bicrcl_bench.speed.review import measure_page

        report["speed"] = measure_page(train, tested, names[0], incoming, settings)
    if only != "speed":
        report["search"] = [search(train, tested, name, settings)._asdict() for name in names]
    parts = (AS_TEXT[key](part) for key, part in report.items())
    print(json.dumps(report) if as_json else "\n\n".join(parts))
    if "speed" in report and not report["speed"]["went_live"]:
        raise CheckFailed("the new version did not pass the gate, so its time lacks going live")


def _speed(found: dict[str, Any]) -> str:
    def seconds(key: str) -> str:
        return f"{found[f'{key}_seconds']:.1f} s"

    def milliseconds(key: str) -> str:
        return "{median:.0f} ms; slowest {slowest:.0f} ms".format(**found[f"{key}_ms"])

    head = "{cpu}, {cores} cores; {precision}; {incoming:,} incoming images".format(**found)
    rows = [
        ["from the command to its link", seconds("start")],
        ["from the link to the first case", seconds("first_case")],
        ["the next case, while images are scored", milliseconds("next_while_scoring")],
        ["the next case, once all are scored", milliseconds("next")],
        ["scoring them all", seconds("all_scored")],
        [f"from Teach to live, for {found['labels']} labels, without the gate", seconds("teach")],
        [f"the gate, on {found['reference']} reference images", seconds("check")],
    ]
    return f"{head}\n{table(rows)}"


def _search(found: list[dict[str, Any]]) -> str:
    keys = "images", "random", "unfamiliar", "queue"
    total = {"held_back": "all"} | {key: sum(row[key] for row in found) for key in keys}
    rows = [
        [
            row["held_back"],
            *(round(row[key]) for key in keys),
            f"{row['queue'] / row['random']:.2f}",
        ]
        for row in [*found, total]
    ]
    head = "Cases seen until ten of the held-back class are found, in three orders"
    return f"{head}\n{table([['held back', *keys, 'queue / random'], *rows])}"


AS_TEXT: dict[str, Any] = {"speed": _speed, "search": _search}

"""bicrcl-eval"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import bicrcl
from bicrcl.api import load_pair
from bicrcl.cli import common
from bicrcl.errors import BicrclError, CheckFailed, listing
from bicrcl.evaluation.options import Request
from bicrcl.runtime.options import LoadOptions
from bicrcl.utils.formatting import for_terminal, natural, number, ranged, table
from bicrcl.utils.storage import check_output_file

AT_THRESHOLD = ("sensitivity", "specificity")
SCREENING = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "positive predictive value",
    "npv": "negative predictive value",
    "referred": "referred",
}

app = common.new_app()


@app.command(epilog="Example: bicrcl-eval run2 blood/ --against run --report report.html")
@common.reporting
def main(
    model: common.ModelArgument,
    data: common.DataArgument,
    *,
    as_json: common.JsonOption = False,
    against: Annotated[
        str | None, Option(metavar="OLD", help="Exit 1 if a class that OLD knows got worse.")
    ] = None,
    asked: Request,
    suspects: Annotated[
        Path | None,
        Option(
            metavar="FILE.csv", help="List a run's training images, likeliest mislabelled first."
        ),
    ] = None,
    loading: LoadOptions,
) -> None:
    """Score MODEL on DATA's test part, or on all of DATA if it has no parts."""
    asked.check(against is not None)  # before the models are loaded
    if suspects is not None:
        scoring = {"report", "positive", "group_by"} & {*asked.given()} or asked.robustness
        if as_json or against is not None or scoring:
            raise BicrclError("--suspects scores nothing, so give it a call of its own")
        check_output_file(suspects, ".csv")
        _list_suspects(bicrcl.load(model, **loading.given()), data, asked.reading(), suspects)
        return
    new, old = load_pair(model, against, loading)
    result = new.evaluate(data, against=old, **asked.given())
    comparison = result.get("against")
    print(json.dumps(result) if as_json else _describe(result))
    problems = []
    if failed := [f"{image['path']}: {image['error']}" for image in result["failed"]]:
        figure = "AUROC" if "multi_label" in result else "accuracy"
        problems.append(f"the {figure} leaves out images that cannot be read:{listing(failed)}")
    if comparison and comparison["problems"]:
        problems.append(f"the update does not pass:{listing(comparison['problems'])}")
        problems += [f"next:{listing(comparison['advice'])}"] * bool(comparison["advice"])
    if problems:
        raise CheckFailed("\n".join(problems))


def _list_suspects(model: Any, data: Path, reading: dict[str, Any], file: Path) -> None:
    if not hasattr(model, "suspects"):
        raise BicrclError("--suspects needs a run: only that knows which images it has learnt")
    suspects = model.suspects(data, file, **reading)
    doubted = sum(row["doubt"] > 0 for row in suspects)
    print(f"Saved {file}: {len(suspects)} images; the first {doubted} look more like another class")


def _describe(result: dict[str, Any]) -> str:
    unit = "groups" if "groups" in result else "images"
    lines = (_findings if "multi_label" in result else _classes)(result, unit)
    if "by_image" in result:
        lines = [*_findings(result["by_image"], "images"), "", *lines]
    if result["learnt"]:
        lines.append(f"The model has learnt {result['learnt']} of DATA's images")
        lines[-1] += (
            ", which flatter these scores" if result["kept_learnt"] else ", which are left out"
        )
    if flags := result["unfamiliar"]:
        lines.append(f"Unfamiliar: {number(flags['known_flagged'])}% of these")
        if flags["unknown_flagged"] is not None:
            lines[-1] += (
                f", and {number(flags['unknown_flagged'])}% of the {unit} of other classes "
                f"(AUROC {number(flags['auroc'], 3)})"
            )
    if "screening" in result:
        lines += ["", *_screening(result["screening"], unit, "multi_label" in result)]
    if "robustness" in result:
        lines += ["", *_robustness(result["robustness"])]
    if "against" in result:
        lines += ["", *describe_comparison(result)]
    return "\n".join(lines)


def _in_order(rows: dict[str, Any]) -> list[tuple[str, Any]]:
    return sorted(rows.items(), key=lambda item: natural(item[0]))


def _classes(result: dict[str, Any], unit: str) -> list[str]:
    figures = ("sensitivity", "specificity", "f1")
    rows = [
        [name, c["images"], *(number(c[figure]) for figure in figures), number(c["auroc"], 3)]
        for name, c in _in_order(result["per_class"])
    ]
    return [
        table([["class", unit, "sensitivity", "specificity", "F1", "AUROC"], *rows]),
        f"{result[unit]} {unit}: accuracy {number(result['accuracy'])}, "
        f"balanced accuracy {number(result['balanced_accuracy'])}, "
        f"expected calibration error {number(result['ece'], 3)}",
    ]


def _findings(result: dict[str, Any], unit: str) -> list[str]:
    rows = [["finding", "with", "without", "AUROC", "ECE", "threshold", *AT_THRESHOLD]]
    for name, c in _in_order(result["per_class"]):
        rows.append([name, c["positives"], c["negatives"], ranged(c, "auroc", 3)])
        rows[-1] += [number(c["ece"], 3), f"{c['threshold']:.3g}"]
        rows[-1] += [ranged(c, figure, 0) for figure in AT_THRESHOLD]
    independent = f"{result['patients']} groups" if result["patients"] else unit
    return [
        table(rows),
        f"{result[unit]} {unit}: mean AUROC {ranged(result, 'mean_auroc', 3)}, "
        f"mean calibration error (ECE) {number(result['mean_ece'], 3)}",
        f"Ranges are 95% intervals, which take the {independent} to be independent"
        + "; --group-by names the patients" * (independent == "images"),
    ]


def _robustness(found: dict[str, Any]) -> list[str]:
    named, several = {"none": found["clean"], **found["changes"]}, "mean_auroc" in found["clean"]
    titles = ["mean AUROC"] if several else ["accuracy", "balanced accuracy"]
    rows = [["change", *titles, "loss", "same labels, %"]]
    for name, row in named.items():
        rows.append([name, *(number(row[key], 2 + several) for key in found["clean"])])
        rows[-1] += [number(row.get(key)) for key in ("loss", "same_labels")]
    return [
        table(rows),
        f"Mean loss over the changes: {number(found['mean_loss'])} points of {titles[-1]}",
    ]


def referral_rule(screening: dict[str, Any], several: bool) -> str:
    names, threshold = for_terminal(" or ".join(screening["positive"])), screening["threshold"]
    if several:
        return f"{names} reaches {'its threshold' if threshold is None else threshold}"
    return f"P({names}) is at least {threshold}"


def _screening(found: dict[str, Any], unit: str, several: bool) -> list[str]:
    threshold, aggregate = found["threshold"], found["aggregate"]
    where = f" as a group's {aggregate}" if aggregate else " in any image of a group"
    rows = [[name, ranged(found, key)] for key, name in SCREENING.items()]
    lines = [
        f"Refer where {referral_rule(found, several)}"
        f"{where * (unit == 'groups')}: "
        f"{found['positives']} positive and {found['negatives']} negative {unit}",
        table([["", "% (95% interval)"], *rows]),
        "An unfamiliar image counts as certainly positive, and an unreadable one is referred.",
        "The predictive values hold only for this share of positives.",
    ]
    if found["optimistic"] and several:
        lines.append(
            f"These figures are optimistic, since the same {unit} set the thresholds. "
            "bicrcl-export --sensitivity stores them; score that bundle on others."
        )
    elif found["optimistic"]:
        lines.append(
            f"These figures are optimistic, since the same {unit} set the threshold. "
            f"Check it on others with --threshold {threshold}"
            + f" --aggregate {aggregate}" * bool(aggregate)
            + "."
        )
    return lines


def describe_comparison(result: dict[str, Any]) -> list[str]:
    from bicrcl.evaluation.comparison import in_words

    update, keys = result["against"], ("before", "after", "change")
    unit = "groups" if "groups" in result else "images"
    named, figure = _in_order(update["per_class"]), update["figures"]["per_class"]
    named.append(("all classes", update["overall"]))
    named += [(f"refer: {name}", row) for name, row in update.get("refer", {}).items()]
    rows = [[name, row["images"], *(ranged(row, key) for key in keys)] for name, row in named]
    lines = [table([[f"{figure} (95% interval)", unit, *keys], *rows])]
    for name in update["new_classes"]:
        row = result["per_class"][name]
        count = row.get("positives", row["images"])
        found = f"recall {ranged(row, 'sensitivity')} on {count} {unit}"
        lines.append(f"New class {for_terminal(name)}: {found if count else 'not tested'}")
    if names := update["retired_classes"]:
        lines.append(f"Retired classes:{listing(names)}")
    if (cases := update.get("right_to_wrong")) is not None:
        turned = [f"{i['path']}: {i['label']}, now {i['predicted']}" for i in cases]
        lines.append(f"Right before and wrong now: {len(turned)}{listing(turned)}")
    return [*lines, *map(for_terminal, in_words(update, unit))]

"""bicrcl-export"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bicrcl.cli import common
from bicrcl.cli.evaluate import AT_THRESHOLD, referral_rule
from bicrcl.runtime.backends import builder_of
from bicrcl.utils.formatting import for_terminal, number, table, tally
from bicrcl_export.options import Request

app = common.new_app()
RUNNING = {
    "both": "both learners",
    "cascade": "cascade (the radical learner runs only on unsure images)",
    "conservative": "the conservative learner only",
}


@app.command(epilog="Example: bicrcl-export run --out bundle --check blood/")
@common.reporting
def main(
    run: Annotated[Path, Argument(metavar="RUN", help="A run from bicrcl-train.")],
    out: Annotated[Path, Option(metavar="BUNDLE", help="The bundle's folder.")],
    asked: Request,
) -> None:
    """Turn a run into ONNX graphs and a Triton model repository, checked against PyTorch."""
    from bicrcl.runtime.versions import Version
    from bicrcl_export.api import export
    from bicrcl_export.bundle.releases import size

    made = export(run, out, **asked.given())
    print(_describe_check(made["check"]))
    print(f"Chose {made['precision']} for {made['device']}, with {RUNNING[made['learners']]}")
    if made["engines"]:
        print(describe_engines(made["engines"]))
    for line in describe_threshold(made):
        print(line)
    if asked.single:
        print(f"Saved {out}: {len(made['classes'])} classes, {out.stat().st_size / 1e6:.1f} MB")
        return
    saved = Version(out, made["options"]["name"], made["version"])
    state = "live"
    if asked.stage:
        gate = f"bicrcl-eval {saved} DATA --against {out}"
        state = f"staged; check it with `{gate}`, then run `bicrcl-release {out} promote`"
    print(
        f"Saved {out}: {len(made['classes'])} classes, {size(saved) / 1e6:.1f} MB; "
        f"version {saved.number} is {state}"
    )


def describe_news(version: dict[str, Any]) -> str:
    learnt = version["learnt"]
    what = f"{sum(learnt.values()):,} images"
    what = "findings, with these positives" if version["thresholds"] else what
    did = [f"learnt {what}: {tally(learnt)}"] * bool(learnt)
    did += [f"forgot {version['forgot']:,} images"] * bool(version["forgot"])
    return for_terminal("; ".join(did) or "learnt nothing new")


def describe_threshold(made: dict[str, Any]) -> list[str]:
    if not (screening := made["screening"]):
        return []
    pooled = f"a group's {screening['aggregate']} of " if screening["aggregate"] else ""
    lines = [f"It refers where {pooled}{referral_rule(screening, bool(made.get('thresholds')))}"]
    if basis := made["threshold_basis"]:
        each = " in each finding" * bool(basis["findings"])
        lines.append(
            f"That was set for a sensitivity of {basis['wanted']:g}{each}, "
            f"on {basis['positives']} positive and {basis['negatives']} negative "
            f"{'groups' if basis['group_by'] else 'images'}. On those it gives "
            f"{number(basis['sensitivity'], 1)}, with a specificity of "
            f"{number(basis['specificity'], 1)}; expect less on others"
        )
        rows: list[list[object]] = [["finding", "with", "without", "threshold", *AT_THRESHOLD]]
        for name, row in basis["findings"].items():
            rows.append(
                [name, int(row["positives"]), int(row["negatives"]), f"{row['threshold']:.3g}"]
            )
            rows[-1] += [number(row[figure], 1) for figure in AT_THRESHOLD]
        lines += [table(rows)] * bool(basis["findings"])
    return lines


def describe_engines(built: dict[str, Any]) -> str:
    text = f"Built engines with {built['builder']} {built['version']} for SM{built['sm']}"
    if built["gpu"] is None:
        text += "; they have not run, as no such GPU is here"
    else:
        text += f"; on {built['gpu']} their features are within {built['feature_error']:.2%}"
    if not builder_of(built["builder"]).platform:
        text += ". Triton cannot load this builder's engines, and will run the ONNX graphs"
    return text


def _describe_check(check: dict[str, Any]) -> str:
    lines = [
        f"Checked against PyTorch at batch sizes {', '.join(map(str, check['batch_sizes']))}: "
        f"no NaN; features differ by at most {check['feature_error']:.2%} "
        f"(limit {check['feature_tolerance']:.1%}), "
        f"logits by {check['largest_logit_difference']:.1e}"
    ]
    if (int8 := check["int8"]) and int8["same_labels"] is not None:
        floats = f"{int8['float_share']:.0%} of the layers' work in fp32"
        lines.append(
            f"From what the run measured on real images, int8 should keep "
            f"{int8['same_labels']:.1f}% of its labels, "
            f"with {floats if int8['float_layers'] else 'every layer rounded'}"
        )
    if not (data := check["data"]):
        lines.append("To measure the bundle's accuracy on real images, use --check DATA.")
        return "\n".join(lines)
    if len(check["candidates"]) > 1:
        rows = [
            [
                f"{c['precision']}, {c['learners']}",
                number(c["images_per_second"]),
                "refused" * bool(c["refused"]),
            ]
            for c in check["candidates"]
        ]
        lines.append(table([["candidate", "images/s", ""], *rows]))
    several = "run_auroc" in data
    own, whole, digits = ("auroc", "auroc", 3) if several else ("recall", "accuracy", 2)
    title, sides = "AUROC" if several else own, ("run", "bundle")
    rows = [
        [name, row["images"], *(number(row[f"{side}_{own}"], digits) for side in sides)]
        for name, row in data["per_class"].items()
    ]
    lines.append(table([["class", "images", *(f"{side}'s {title}" for side in sides)], *rows]))
    before, after = (number(data[f"{side}_{whole}"], digits) for side in sides)
    lines.append(
        f"Same {'findings' if several else 'label'} on {data['same_label']} of {data['images']} "
        f"images; {'mean AUROC' if several else whole} {before} for the run, "
        f"{after} for the bundle; "
        f"the radical learner ran on {data['radical_ran']}\n"
        f"Unfamiliar: {data['run_unfamiliar']} for the run, "
        f"{data['bundle_unfamiliar']} for the bundle"
    )
    return "\n".join(lines)

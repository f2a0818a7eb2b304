"""bicrcl-export"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bicrcl.cli import common
from bicrcl.runtime.backends import builder_of
from bicrcl.utils.formatting import for_terminal, number, table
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


def describe_threshold(made: dict[str, Any]) -> list[str]:
    if not (screening := made["screening"]):
        return []
    names = for_terminal(" or ".join(screening["positive"]))
    pooled = f"a group's {screening['aggregate']} of " if screening["aggregate"] else ""
    lines = [f"It refers where {pooled}P({names}) is at least {screening['threshold']}"]
    if basis := made["threshold_basis"]:
        lines.append(
            "That was set for a sensitivity of {wanted:g}, on {positives} positive and {negatives} "
            "negative {unit}. On those it gives {sensitivity:.1f}, with a specificity of "
            "{specificity:.1f}; expect less on others".format(
                **basis, unit="groups" if basis["group_by"] else "images"
            )
        )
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
    rows = [
        [name, row["images"], number(row["run_recall"]), number(row["bundle_recall"])]
        for name, row in data["per_class"].items()
    ]
    lines.append(table([["class", "images", "run's recall", "bundle's recall"], *rows]))
    lines.append(
        f"Same label on {data['same_label']} of {data['images']} images; accuracy "
        f"{data['run_accuracy']:.2f} for the run, {data['bundle_accuracy']:.2f} for the bundle; "
        f"the radical learner ran on {data['radical_ran']}\n"
        f"Unfamiliar: {data['run_unfamiliar']} for the run, "
        f"{data['bundle_unfamiliar']} for the bundle"
    )
    return "\n".join(lines)

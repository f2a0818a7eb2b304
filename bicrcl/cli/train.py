"""bicrcl-train"""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import bicrcl
from bicrcl.cli import common
from bicrcl.run.options import TrainOptions
from bicrcl.utils.formatting import number, table

app = common.new_app()


@app.command(epilog="Example: bicrcl-train blood/ --out run --tasks 4")
@common.reporting
def main(
    out: Annotated[Path, Option(metavar="RUN", help="The new run's folder.")],
    options: TrainOptions,
    data: Annotated[Path | None, Argument(metavar="DATA", help=common.DATA)] = None,
) -> None:
    """Learn the classes in DATA, as one task or several, and save a run."""
    model = bicrcl.train(data, out, **options.given())
    if os.environ.get("RANK", "0") == "0":  # under torchrun, one process speaks for all
        if data is not None:
            print(describe(model.metrics))
        print(f"Saved {out}: {len(model.classes)} classes; see {out / 'report.html'}")


def describe(metrics: dict[str, Any]) -> str:
    if "auroc_matrix" in metrics:
        rows = [["AUROC after", *(f"task {t + 1}" for t in range(len(metrics["tasks"])))]]
        named = [*metrics["auroc_matrix"].items(), ("mean", metrics["auroc_by_task"])]
        rows += [[name, *(number(area, 3) for area in areas)] for name, areas in named]
        return f"{table(rows)}\nforgetting {number(metrics['forgetting'], 3)}"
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

"""What `bicrcl-eval`, or a model's `evaluate`, can be asked."""

from pathlib import Path
from typing import Annotated, Any

from bicrcl.data.options import ReadingOptions
from bicrcl.decisions.options import BatchSizeOption, ThresholdOptions
from bicrcl.errors import BicrclError
from bicrcl.utils.storage import check_output_file
from bicrcl.utils.validation import Flag, Options, Ordinal, PathLike, Percent, Points, option

ReportOption = Annotated[PathLike | None, option("Write a report.", "FILE.html")]


class GateOptions(Options):
    margin: Points | None = option(
        "The recall that a class may lose, else 5; or a finding's AUROC, else 2.", "POINTS"
    )
    allow_missing: Flag = option("Let the gate pass a class that has no image.")
    new_recall: Percent | None = option("The recall that a new class must reach.", "PERCENT")

    def gate(self) -> dict[str, Any]:
        """Those that were given, without the fields of a subclass."""
        return {k: v for k, v in self.given(GateOptions).items() if v or k != "allow_missing"}


class Request(ReadingOptions, ThresholdOptions, GateOptions):
    run: PathLike | None = option("A bundle's or server's run, to tell learnt images by.", "RUN")
    keep_learnt: Flag = option("Also score the images that MODEL has learnt.")
    robustness: Flag = option("Also score the images as JPEG, at half size, in other colours, …")
    report: ReportOption = None
    thumbnails: Ordinal = option("Show the N worst mistakes in it: patient data.", "N", 0)
    batch_size: BatchSizeOption = None

    def check(self, compares: bool) -> None:
        if self.gate() and not compares:
            raise BicrclError("--margin, --allow-missing and --new-recall need --against OLD")
        self.check_level()
        if self.keep_learnt and (compares or self.sensitivity is not None):
            raise BicrclError("--keep-learnt flatters the model: it cannot gate or set a threshold")
        self.check_groups()
        if self.report is not None:
            check_output_file(Path(self.report), ".html")
        elif self.thumbnails:
            raise BicrclError("--thumbnails needs --report FILE.html")

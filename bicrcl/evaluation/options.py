"""What `bicrcl-eval`, or a model's `evaluate`, can be asked."""

import math
from pathlib import Path
from typing import Any

from bicrcl.data.options import ReadingOptions
from bicrcl.errors import BicrclError
from bicrcl.utils.storage import check_output_file
from bicrcl.utils.validation import BatchSize, Flag, Names, Number, Options, Ordinal, PathLike, Text


class GateOptions(Options):
    margin: Number | None = None
    allow_missing: Flag = None
    new_recall: Number | None = None

    def gate(self) -> dict[str, Any]:
        """Those that were given, without the fields of a subclass."""
        if not 0 <= (self.margin or 0) < math.inf:
            raise BicrclError(f"--margin must be a number of points from 0, not {self.margin}")
        if not 0 <= (self.new_recall or 0) <= 100:
            raise BicrclError(f"--new-recall is a percentage, not {self.new_recall}")
        given = {"margin": self.margin, "new_recall": self.new_recall}
        given["allow_missing"] = self.allow_missing or None
        return {name: value for name, value in given.items() if value is not None}


class ThresholdOptions(Options):
    positive: Names | None = None
    sensitivity: Number | None = None
    threshold: Number | None = None
    group_by: Text | None = None
    aggregate: Text | None = None

    def check_level(self) -> None:
        if self.sensitivity is not None and not 1 < self.sensitivity <= 100:
            raise BicrclError(f"--sensitivity is a percentage, such as 95, not {self.sensitivity}")
        if self.sensitivity is not None and self.threshold is not None:
            raise BicrclError("--sensitivity chooses a threshold, so leave out --threshold")


class Request(ReadingOptions, GateOptions, ThresholdOptions):
    run: PathLike | None = None  # that of a bundle or a server, if it does not know where that is
    keep_learnt: Flag = None
    batch_size: BatchSize | None = None
    report: PathLike | None = None
    thumbnails: Ordinal = 0

    def check(self, compares: bool) -> None:
        if self.gate() and not compares:
            raise BicrclError("--margin, --allow-missing and --new-recall need --against OLD")
        self.check_level()
        if self.keep_learnt and (compares or self.sensitivity is not None):
            raise BicrclError("--keep-learnt flatters the model: it cannot gate or set a threshold")
        if self.aggregate is not None and self.group_by is None:
            raise BicrclError("--aggregate needs --group-by")
        if self.report is not None:
            check_output_file(Path(self.report), ".html")
        elif self.thumbnails:
            raise BicrclError("--thumbnails needs --report FILE.html")

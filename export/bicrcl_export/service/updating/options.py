"""What `bicrcl-update` can be asked."""

from bicrcl.data.options import Data, ReadingOptions
from bicrcl.evaluation.options import GateOptions
from bicrcl.utils.validation import Flag, Names, Number, Ordinal, PathLike, Text


class UpdateOptions(ReadingOptions, GateOptions):
    forget: Data = None
    receipts: PathLike | None = None
    group_by: Text | None = None
    skip_unreadable: Flag = None
    positive: Names | None = None
    sensitivity: Number | None = None
    report: PathLike | None = None
    stage: Flag = False
    force: Flag = False
    keep: Ordinal = 1  # versions to roll back to
    device: Text = "auto"
    backbone: PathLike | None = None

"""What `bicrcl-update` can be asked, and what `bicrcl-review` shares of that."""

from pathlib import Path

from bicrcl.data.options import Data, GroupByOption, LessonOptions
from bicrcl.decisions.options import PositiveOption, SensitivityOption
from bicrcl.evaluation.options import GateOptions, ReportOption
from bicrcl.runtime.options import BackboneOption, DeviceOption
from bicrcl.utils.validation import Flag, Options, option
from bicrcl_export.options import ForceOption, KeepOption


class Places(Options):
    """The same three for every update of a bundle."""

    run: Path = option("The run that the bundle was first exported from.", "RUN", ...)
    reference: Path = option("Labelled images on which each new version is gated.", "DATA", ...)
    work: Path = option("Keeps the new runs, and any labels.", "FOLDER", ...)


class TeachingOptions(GateOptions):
    group_by: GroupByOption = None
    device: DeviceOption = "auto"
    backbone: BackboneOption = None


class UpdateOptions(TeachingOptions, LessonOptions):
    forget: Data = option("Take out these receipts, or images, first.", "ROWS")
    positive: PositiveOption = None
    sensitivity: SensitivityOption = None
    report: ReportOption = None
    stage: Flag = option("Stop after the gate, and wait for bicrcl-release promote.")
    restore_withdrawn: Flag = option("Learn images again that an update has forgotten.")
    force: ForceOption = None
    keep: KeepOption = 1

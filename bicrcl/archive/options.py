"""What `bicrcl-predict --out`, or `bicrcl.label_archive`, can be asked."""

from typing import Annotated

from pydantic import Field

from bicrcl.decisions.options import GroupOptions
from bicrcl.runtime.options import AnswerOptions, LoadOptions
from bicrcl.utils.validation import Flag, Options, Text, expected, option

Seconds = Annotated[float, Field(gt=0, le=86_400), expected("a number of seconds, up to a day")]


class JobOptions(Options):
    ray: Text | None = option("With --out: run the job on Ray.", "local|ADDRESS")
    retry: Flag = option("With --out: try the images that have failed again.")
    timeout: Seconds = option("With --out: the longest that a decode may take.", "SECONDS", 60)


class ArchiveOptions(LoadOptions, AnswerOptions, GroupOptions, JobOptions):
    """With Ray, `device` is that of its workers."""

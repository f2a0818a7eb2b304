"""What `bicrcl-predict --out`, or `bicrcl.label_archive`, can be asked."""

from typing import Annotated

from pydantic import Field

from bicrcl.runtime.options import AnswerOptions
from bicrcl.utils.validation import Flag, Text, expected

Seconds = Annotated[float, Field(gt=0, le=86_400), expected("a number of seconds, up to a day")]


class ArchiveOptions(AnswerOptions):
    group_by: Text | None = None
    aggregate: Text | None = None
    ray: Text | None = None  # "local", or a cluster's address
    timeout: Seconds = 60  # to decode one image
    retry: Flag = False  # the images that have failed so far

"""A server and the review page follow a bundle's live version by this one rule."""

from bicrcl.runtime.versions import Version
from bicrcl.utils.validation import PathLike


def successor(path: PathLike, number: int | None, checksum: str | None) -> Version | None:
    """The version that `path` names by now, unless it is the one that is in use.

    The number alone would not tell: a bundle that is exported anew counts from 1 again.
    """
    wanted = Version.find(path)
    return None if (wanted.number, wanted.manifest.digest) == (number, checksum) else wanted

"""Text files as editors and spreadsheets save them."""

import math
from pathlib import Path

import charset_normalizer

from bicrcl.errors import BicrclError

MAX_BYTES = 2**30
ENCODINGS = ["utf_8", "utf_16"]


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """UTF-8, or UTF-16 with its byte-order mark; any line ends."""
    try:
        if (length := path.stat().st_size) > limit:
            raise BicrclError(f"{path}: {length:,} bytes is over the limit of {limit:,}")
        if not path.is_file():
            raise BicrclError(f"{path}: not a regular file")
        data = path.read_bytes()
    except OSError as error:
        raise BicrclError(f"{path}: {error.strerror}") from error
    # With no limit on how odd the text may look: paths and ids look nothing like a language.
    found = charset_normalizer.from_bytes(data, threshold=math.inf, cp_isolation=ENCODINGS).best()
    if found is None or "\0" in (text := str(found)):
        raise BicrclError(f"{path}: not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")

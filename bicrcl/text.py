"""Text files as editors and spreadsheets save them."""

import codecs
from pathlib import Path

from bicrcl.errors import BicrclError

MAX_BYTES = 2**30


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """UTF-8, or UTF-16 with its byte-order mark; any line ends."""
    try:
        if (length := path.stat().st_size) > limit:
            raise BicrclError(f"{path}: {length:,} bytes is over the limit of {limit:,}")
        if not path.is_file():
            raise BicrclError(f"{path}: not a regular file")
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = path.read_text("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise BicrclError(f"{path}: {error.strerror}") from error
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise BicrclError(f"{path}: not UTF-8 text; save it as UTF-8")
    return text

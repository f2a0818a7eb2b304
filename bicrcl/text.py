"""Text files as editors and spreadsheets save them."""

import codecs
from pathlib import Path

from bicrcl.errors import BicrclError


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its byte-order mark; any line ends."""
    try:
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise BicrclError(f"{path}: {error.strerror}") from error
    except UnicodeError as error:
        raise BicrclError(f"{path}: not UTF-8 text; save it as UTF-8") from error

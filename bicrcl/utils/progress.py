"""The package's log, and progress bars that show whenever its INFO messages do."""

import logging
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

log = logging.getLogger("bicrcl")


def progress_bar(description: str, total: int | None, unit: str = "image") -> "tqdm":
    """A bar with the time left. In a log file it appears only for slow steps, and seldom."""
    from tqdm import tqdm  # it is slow to import

    terminal = sys.stderr.isatty()
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        disable=not log.isEnabledFor(logging.INFO),
        leave=not terminal,
        delay=0.5 if terminal else 5,
        mininterval=0.2 if terminal else 30,
        maxinterval=60,
    )

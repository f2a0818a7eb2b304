"""bicrcl-review"""

import contextlib
import os
import signal
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bicrcl.cli import common
from bicrcl.data.options import ReadingOptions
from bicrcl.errors import BicrclError
from bicrcl_export.service.updating.options import Places, TeachingOptions

app = common.new_app()


@app.command(
    epilog="Example: bicrcl-review bundle incoming/ --run run --reference reference/ --work review"
)
@common.reporting
def main(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="The bundle to review and teach.")],
    sources: Annotated[
        list[Path], Argument(metavar="IMAGES...", help="Incoming images, or folders to watch.")
    ],
    *,
    places: Places,
    port: Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1; 0 is any free one.")] = 8700,
    teaching: TeachingOptions,
    reading: ReadingOptions,
) -> None:
    """Serve a local page on which to review images, label them and teach the bundle.

    It prints the link that opens the page. Ctrl-C stops it.
    """
    if lacking := [name for name in ("flask", "waitress") if not find_spec(name)]:
        raise BicrclError(f"the review page needs {lacking[0]}: pip install 'bicrcl[review]'")
    from bicrcl_export.service.review.server import serving
    from bicrcl_export.service.review.settings import Settings

    settings = Settings(bundle, sources, teaching=teaching, reading=reading.given(), **dict(places))
    with serving(settings, port) as (link, desk), contextlib.suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(f"Open {link}", flush=True)
        print("Anyone on this machine who has that link can use the page.", file=sys.stderr)
        try:
            while True:
                time.sleep(3600)
        finally:
            if desk.teacher.step is not None:
                # PyTorch cannot be interrupted, and a lesson is safe to cut short at any point.
                print("Stopped while teaching. The labels are saved.", file=sys.stderr, flush=True)
                os._exit(0)

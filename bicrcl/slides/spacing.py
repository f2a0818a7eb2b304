"""A slide's microns a pixel: its file's, or the user's word. They are never guessed."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bicrcl.images import ImageError
from bicrcl.slides.pyramid import Spacing, is_plausible
from bicrcl.slides.slide import Slide
from bicrcl.utils.progress import log


def spacing(slide: Slide, mpp: float | None) -> Spacing:
    """`mpp` is the user's word, which beats the file's."""
    if mpp is not None:
        return mpp, mpp
    if (stated := slide.pyramid.mpp) and is_plausible(stated):
        return stated
    problem = "it does not state its scale"
    if stated:
        problem = f"it states {max(stated):.3g} µm a pixel, which no slide scanner gives"
    raise ImageError(f"{problem}; give the microns a pixel with --mpp, such as 0.25 for 40×")


def share_out(paths: Sequence[Path], mpp: float | None) -> dict[Path, float | None]:
    """Which slides take --mpp. If some need it, it must not spoil those of another scanner."""
    given: dict[Path, float | None] = dict.fromkeys(paths, mpp)
    if mpp is None:
        return given
    sound = {}
    for path in paths:
        with suppress(ImageError):  # it is reported in its turn
            sound[path] = is_plausible(Slide.at(path).pyramid.mpp)
    if all(sound.values()) or not any(sound.values()):
        return given
    log.info("--mpp is for the slides with no scale; %d others keep theirs", sum(sound.values()))
    return {path: None if sound.get(path) else mpp for path in paths}

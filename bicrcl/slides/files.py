"""Which files are slides, what they are called, and where their outlines lie. It needs no extra."""

import re
from collections.abc import Iterable
from pathlib import Path

from bicrcl.images import dicom_tag
from bicrcl.images.files import quietly
from bicrcl.images.formats import SLIDES

VENDORS = {*SLIDES, ".qptiff", ".vms", ".vmu", ".svslide"}
TIFFS = {".tif", ".tiff", ".btf", ".tf8"}
DICOM_SLIDE = "1.2.840.10008.5.1.4.1.1.77.1.6"  # its SOP class
OUTLINES = ".geojson"
MAP_MARK = '{"type": "FeatureCollection", "generator": "bicrcl-map"'  # how our own GeoJSON starts


def name_of(path: Path) -> str:
    """Without its suffix: that of a.ome.tif is a."""
    return re.sub(r"(?i)(?<=.)\.ome$", "", path.stem)


def may_be_slide(path: Path) -> bool:
    return path.suffix.lower() in VENDORS | TIFFS or _series(path) is not None


def is_plainly_slide(path: Path) -> bool:
    """A TIFF in strips may as well be an ordinary image, and so may one of a few tiles."""
    if path.suffix.lower() not in TIFFS:
        return may_be_slide(path)
    import tifffile

    try:
        with quietly(), tifffile.TiffFile(path) as file:
            page = file.pages.first
            return page.is_tiled and (len(page.dataoffsets) > 16 or len(file.series[0].levels) > 1)
    except Exception:  # tifffile raises many types; the reader will name the damage
        return False


def slides_among(files: Iterable[Path]) -> dict[Path, list[Path]]:
    """Each slide, with all the files that it is made of. In DICOM, each level is a file."""
    found: dict[object, list[Path]] = {}
    for file in files:
        if series := _series(file):
            found.setdefault((file.parent, series), []).append(file)
        elif file.suffix.lower() in VENDORS | TIFFS:
            found[file] = [file]
    return {
        max(own, key=lambda file: file.stat().st_size) if own[1:] else own[0]: own
        for own in found.values()
    }


def outlines_of(files: list[Path]) -> Path | None:
    """Of the slide that is made of these. A DICOM slide's may be named after its folder."""
    names = [
        file.with_name(name) for file in files for name in (name_of(file), file.stem, file.name)
    ]
    names += [files[0].absolute().parent] * (_series(files[0]) is not None)
    beside = (Path(f"{name}{end}") for name in names for end in (OUTLINES, OUTLINES.upper()))
    return next(filter(Path.is_file, beside), None)


def _series(path: Path) -> str | None:
    """Of a level of a DICOM slide."""
    if path.suffix.lower() in (".dcm", ".dicom") and dicom_tag(path, "SOPClassUID") == DICOM_SLIDE:
        return dicom_tag(path, "SeriesInstanceUID") or str(path)
    return None

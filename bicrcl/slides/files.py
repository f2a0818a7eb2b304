"""Which files are slides, what they are called, and where their outlines lie. It needs no extra."""

import gzip
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from bicrcl.images import dicom_tag
from bicrcl.images.files import head_of, quietly
from bicrcl.images.formats import HEAD, SLIDES, is_dicom, is_tiff

TIFFS = {".tif", ".tiff", ".btf", ".tf8"}
DICOM_SLIDE = "1.2.840.10008.5.1.4.1.1.77.1.6"  # its SOP class
OUTLINES = tuple(f"{end}{pack}" for end in (".geojson", ".json") for pack in ("", ".gz", ".zip"))
GEOJSON = re.compile(rb'"(Feature|FeatureCollection|geometry)"')
MAP_MARK = '{"type": "FeatureCollection", "generator": "bicrcl-map"'  # how our own GeoJSON starts


def name_of(path: Path) -> str:
    """Without its suffix: that of a.ome.tif is a."""
    return re.sub(r"(?i)(?<=.)\.ome$", "", path.stem)


def may_be_slide(path: Path) -> bool:
    """By its content. A file that only claims to be one counts, to be refused."""
    head, claims = head_of(path), path.suffix.lower() in SLIDES | TIFFS
    if is_dicom(head):
        return claims or series_of(path) is not None
    return claims or is_tiff(head) or _is_a_vendors(path)


def _is_a_vendors(path: Path) -> bool:
    if not (find_spec("openslide") and path.is_file()):
        return False
    import openslide

    return openslide.OpenSlide.detect_format(path) not in (None, "generic-tiff")


def is_plainly_slide(path: Path) -> bool:
    """A TIFF in strips may as well be an ordinary image, and so may one of a few tiles."""
    if path.suffix.lower() in SLIDES or series_of(path) or _is_a_vendors(path):
        return True
    if not is_tiff(head_of(path)):
        return False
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
        if series := series_of(file):
            found.setdefault((file.parent, series), []).append(file)
        elif may_be_slide(file):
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
    names += [files[0].absolute().parent] * (series_of(files[0]) is not None)
    beside = (Path(f"{n}{own}") for end in OUTLINES for n in names for own in (end, end.upper()))
    return next(filter(_is_drawn, beside), None)


def _is_drawn(file: Path) -> bool:
    """Other programs keep metadata in NAME.json. A map holds a model's answers, not labels."""
    if not file.is_file() or (is_map(file) and file.with_suffix(".csv").exists()):
        return False
    with suppress(Exception):  # the unpackers raise many types; the reader will name the damage
        head = unpacked(file, 16 * HEAD).replace(b"\0", b"")  # as UTF-16 has them
        return "geojson" in file.name.lower() or bool(GEOJSON.search(head))
    return True


def is_map(file: Path) -> bool:
    return head_of(file).startswith(MAP_MARK.encode())


def unpacked(file: Path, length: int) -> bytes:
    """The start of a file, or of what it holds in gzip or ZIP, as QuPath offers them."""
    if (head := head_of(file, 2)) == b"PK":
        with zipfile.ZipFile(file) as archive, archive.open(archive.namelist()[0]) as inner:
            return inner.read(length)
    with (gzip.open if head == b"\x1f\x8b" else open)(file, "rb") as stream:
        return stream.read(length)


def series_of(path: Path) -> str | None:
    """Of a level of a DICOM slide."""
    with suppress(OSError):
        return _series(path, (status := path.stat()).st_ino, status.st_ctime_ns)
    return None


@lru_cache(2**16)  # each slide in a folder asks about all the files beside it
def _series(path: Path, *stamp: int) -> str | None:
    if dicom_tag(path, "SOPClassUID") == DICOM_SLIDE:
        return dicom_tag(path, "SeriesInstanceUID") or str(path)
    return None

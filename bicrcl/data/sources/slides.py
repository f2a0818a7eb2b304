"""Slides as DATA: the tiles inside their outlines are its images, and are read where they lie."""

import hashlib
import os
import statistics
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bicrcl.data.checks.labels import PART_NAMES, part_among
from bicrcl.data.folders import entries, files_under, holds_images, is_folder
from bicrcl.data.imageset import Entry
from bicrcl.data.options import Reading
from bicrcl.data.sample import Region, Sample
from bicrcl.data.sources.layout import TABLES
from bicrcl.errors import BicrclError, listing
from bicrcl.images.files import head_of
from bicrcl.slides import files
from bicrcl.slides.grid import Grid, Place
from bicrcl.slides.scale import needed_side
from bicrcl.slides.slide import Slide, check_extra, naming
from bicrcl.slides.spacing import share_out
from bicrcl.slides.tissue import find_tissue, overview
from bicrcl.utils.progress import log, progress_bar

LOOKED_AT = 1000  # of a folder's files, to tell whether it holds slides
# Unless told, an outline gives up to so many times the others' median, within these bounds.
TIMES_THE_MEDIAN, LEAST_LIMIT, MOST_LIMIT = 4, 256, 2048
MEANT_AS_GLASS = 0.1  # a class with less tissue than this was drawn around glass or ink on purpose


class Patch(NamedTuple):
    """The tiles of one outline."""

    grid: Grid
    label: str
    places: list[Place]


def holds_slides(path: Path, bare: bool = False) -> bool:
    """Ordinary images in class folders may have GeoJSON beside them too.

    With `bare`, a lone TIFF is taken for a slide even if it has no outlines.
    """
    if not path.is_dir():
        outlined = files.may_be_slide(path) and (bare or files.outlines_of([path]) is not None)
        return outlined or files.is_plainly_slide(path)
    some = [*map(Path, islice(files_under(path), LOOKED_AT))]
    if any(file.suffix.lower() == files.OUTLINES for file in some):
        for slide, own in files.slides_among(some).items():
            in_no_class = all(f.lower() in PART_NAMES for f in slide.relative_to(path).parts[:-1])
            if files.outlines_of(own) and (in_no_class or files.is_plainly_slide(slide)):
                return True
    loose = [file for file in some if file.parent == path]
    if any(file.suffix.lower() in TABLES for file in loose):  # it may give the files their labels
        return False
    folders = (Path(entry) for entry in entries(path) if is_folder(entry))
    return any(map(files.is_plainly_slide, loose[:20])) and not any(map(holds_images, folders))


def slides_in(path: Path) -> dict[Path, list[Path]]:
    """Under a folder at any depth, or the one that a file is."""
    if not path.is_dir():
        return {path: [path]}
    return files.slides_among(map(Path, sorted(files_under(path))))


def read_slides(path: Path, reading: Reading) -> list[Entry]:
    """Each slide is a group. Folders named train, val or test make parts."""
    check_extra()
    slides = {slide: _drawn_outlines(own) for slide, own in slides_in(path).items()}
    outlined = {slide: file for slide, file in slides.items() if file}
    if not outlined:
        raise BicrclError(
            f"{path}: no slide has outlines; export them from QuPath as NAME.geojson, beside the "
            "slide NAME.svs"
        )
    _warn_of_strays(path, slides, reading)
    patches: list[Patch] = []
    for grid in _grids([*outlined], reading):
        patches += _patches(grid, outlined[grid.slide.path], reading)
    count = f"{len(outlined):,} slide{'s' * (len(outlined) > 1)}"
    reading.note(f"tiles of {reading.tile_microns:g} µm from {count}")
    _check_classes(path, patches)
    root, parts = path if path.is_dir() else path.parent, dict[str, list[Patch]]()
    for patch in patches:
        named = part_among(patch.grid.slide.path.relative_to(root).parts[-2::-1])
        side = "train" if reading.split_column == "none" else named or "train"
        parts.setdefault(side, []).extend([patch] if patch.places else [])
    if [*parts] == ["train"]:
        parts = {"all": parts["train"]}
    by_slide = reading.group_by is None or reading.group_by.lower() == "slide"
    rows: list[Entry] = []
    for part, own in parts.items():
        for grid, label, places in _limited(own, reading, reading.for_scoring or part == "test"):
            group = os.path.relpath(grid.slide.path, root) if by_slide else None
            rows += (Entry(tile_at(grid, *place), label, part, group) for place in places)
    return rows


def whole_slides(path: Path, reading: Reading) -> list[Sample]:
    """Every tile that may have been learnt from them, even if their outlines have changed since."""
    check_extra()
    slides, samples = slides_in(path), []
    for grid in _grids([*slides], reading):
        with naming(grid.slide.path):
            wanted = find_tissue(grid, overview(grid.slide))
        if file := _drawn_outlines(slides[grid.slide.path]):
            for patch in _patches(grid, file, Reading()):
                wanted[*np.array(patch.places, int).reshape(-1, 2).T] = True
        if not wanted.any():
            raise BicrclError(f"{grid.slide.path}: has no tissue, so none of it was learnt")
        samples += [tile_at(grid, *place) for place in np.argwhere(wanted).tolist()]
    return samples


def tile_at(grid: Grid, row: int, column: int) -> Sample:
    return Sample(grid.slide, region=Region(*grid.box(row, column)))


def _drawn_outlines(own: list[Path]) -> Path | None:
    """A map that was written beside its slide holds a model's answers, which are no labels."""
    file = files.outlines_of(own)
    is_ours = file and head_of(file).startswith(files.MAP_MARK.encode())
    is_map = file and is_ours and file.with_suffix(".csv").exists()
    return None if is_map else file


def _warn_of_strays(path: Path, slides: dict[Path, Path | None], reading: Reading) -> None:
    if bare := [str(slide) for slide, file in slides.items() if not file]:
        reading.passed_over["slides with no outlines"] += len(bare)
        log.warning("%s: leaving out slides with no outlines:%s", path, listing(bare, 5))
    owners: dict[Path, Path] = {}
    for slide, file in slides.items():
        if file and owners.setdefault(file.absolute(), slide) != slide:
            raise BicrclError(
                f"{file}: could belong to {owners[file.absolute()].name} or {slide.name}; "
                "move one of them away"
            )
    beside = sorted(files_under(path)) if path.is_dir() else []
    drawn = (file for file in beside if file.lower().endswith(files.OUTLINES))
    if strays := [file for file in drawn if Path(file).absolute() not in owners]:
        log.warning(
            "%s: passing over GeoJSON that is no slide's outlines:%s", path, listing(strays, 5)
        )


def _grids(paths: list[Path], reading: Reading) -> Iterator[Grid]:
    """It first names all the slides that cannot be opened, or have no scale."""
    microns, grids, problems = needed_side(reading.tile_microns), [], []
    for path, mpp in share_out(paths, reading.mpp).items():
        try:
            with naming(path):
                grids.append(Grid.of(Slide.at(path), microns, mpp))
        except BicrclError as error:
            problems.append(str(error))
    if problems:
        raise BicrclError(f"mend or remove the slides that cannot be used:{listing(problems)}")
    with progress_bar("reading slides", len(grids), "slide") as bar:
        for grid in grids:
            yield grid
            bar.update()


def _patches(grid: Grid, file: Path, reading: Reading) -> list[Patch]:
    from bicrcl.slides.coverage import outlined_tiles  # these need the extra
    from bicrcl.slides.outlines import read_outlines

    outlines = read_outlines(file, reading.passed_over)
    _check_fit(grid, file, np.array([outline.area.bounds for outline in outlines]).reshape(-1, 4))
    tiles = zip(outlines, outlined_tiles(grid, outlines), strict=True)
    patches = [Patch(grid, o.label, places) for o, places in tiles if o.label is not None]
    reading.passed_over["outlines covering too little of any tile"] += sum(
        not p.places for p in patches
    )
    inside = np.zeros((grid.rows, grid.columns), bool)
    for patch in patches:
        inside[*np.array(patch.places, int).reshape(-1, 2).T] = True
    with naming(grid.slide.path):
        tissue = find_tissue(grid, overview(grid.slide), inside)
    counts = Counter((p.label, bool(tissue[place])) for p in patches for place in p.places)
    on_glass = {c for c, _ in counts if counts[c, True] < MEANT_AS_GLASS * counts[c, False]}
    if on_glass:
        names = ", ".join(sorted(on_glass))
        log.warning("%s: the outlines of %s hold no tissue, and are taken as drawn", file, names)
    reading.passed_over["tiles with no tissue"] += sum(
        count for (label, found), count in counts.items() if not (found or label in on_glass)
    )
    return [
        p if p.label in on_glass else p._replace(places=[at for at in p.places if tissue[at]])
        for p in patches
    ]


def _check_fit(grid: Grid, file: Path, bounds: np.ndarray) -> None:
    """QuPath lets no one draw wholly outside a slide."""
    width, height = grid.slide.size
    outside = (bounds[:, :2] >= (width, height)) | (bounds[:, 2:] <= 0)
    if count := outside.any(1).sum():
        raise BicrclError(
            f"{file}: {count} outlines lie outside the {width:,} x {height:,} pixels of "
            f"{grid.slide.name}, so they were drawn on another image, or at another scale"
        )


def _check_classes(path: Path, patches: list[Patch]) -> None:
    if not patches:
        raise BicrclError(f"{path}: no outline has a class; set one in QuPath, and export again")
    kept = {patch.label for patch in patches if patch.places}
    if lost := ", ".join(sorted({patch.label for patch in patches} - kept)):
        problem = f"{path}: no outline of {lost} covers three quarters of a tile"
        if not kept:
            raise BicrclError(f"{problem}; draw larger ones, or lower --tile-microns")
        log.warning("%s, so that is left out; draw larger ones", problem)


def _limited(patches: list[Patch], reading: Reading, for_scoring: bool) -> list[Patch]:
    """The tiles that stay are spread over the outline, and do not depend on the seed."""
    if not patches or (for_scoring and not reading.outline_tiles):
        return patches
    sizes = sorted(len(patch.places) for patch in patches)
    usual = TIMES_THE_MEDIAN * statistics.median(sizes[:-1] or sizes)
    limit = reading.outline_tiles or int(np.clip(usual, LEAST_LIMIT, MOST_LIMIT))
    why = f"tiles over the limit of {limit:,} an outline (--outline-tiles)"
    reading.passed_over[why] += sum(max(size - limit, 0) for size in sizes)
    return [p._replace(places=sorted(sorted(p.places, key=_lot)[:limit])) for p in patches]


def _lot(place: Place) -> bytes:
    return hashlib.sha256(b"%d %d" % place).digest()

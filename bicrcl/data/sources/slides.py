"""Slides as DATA: the tiles inside their outlines are its images, and are read where they lie."""

import hashlib
import os
import shlex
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
from bicrcl.data.options import Reading, as_names
from bicrcl.data.sample import Region, Sample
from bicrcl.data.sources.layout import TABLES
from bicrcl.errors import BicrclError, listing
from bicrcl.images.formats import SUFFIXES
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
STRAY = 0.05  # so little of what was drawn may lie outside a slide by a slip of the hand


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
    if any(file.name.lower().endswith(files.OUTLINES) for file in some):
        for slide, own in files.slides_among(some).items():
            in_no_class = all(f.lower() in PART_NAMES for f in slide.relative_to(path).parts[:-1])
            if files.outlines_of(own) and (in_no_class or files.is_plainly_slide(slide)):
                return True
    loose = [file for file in some if file.parent == path]
    # A table may give the files their labels, unless it is named after one of them.
    names = {files.name_of(f) for f in loose if f.suffix.lower() in SUFFIXES}
    if any(file.suffix.lower() in TABLES and file.stem not in names for file in loose):
        return False
    folders = (Path(entry) for entry in entries(path) if is_folder(entry))
    return any(map(files.is_plainly_slide, loose[:20])) and not any(map(holds_images, folders))


def slides_in(path: Path) -> dict[Path, list[Path]]:
    """Under a folder at any depth, or the one that a file is."""
    if not path.is_dir():
        return {path: [path]}
    return files.slides_among(map(Path, sorted(files_under(path))))


def others_in(folder: Path, slides: dict[Path, list[Path]]) -> list[Path]:
    """The files that are no part of these slides, nor their outlines."""
    used = {
        file.absolute()
        for own in slides.values()
        for file in (*own, files.outlines_of(own))
        if file
    }
    homes = {s.with_suffix("") for s in slides if s.suffix.lower() == ".mrxs"}  # of their pixels
    found = map(Path, sorted(files_under(folder)) if folder.is_dir() else [])
    return [f for f in found if f.absolute() not in used and f.parent not in homes]


def warn_of_others(folder: Path, others: list[Path]) -> None:
    """A line for each suffix, so that one stray slide is not lost among many notes."""
    kinds: dict[str, list[Path]] = {}
    for file in others:
        kinds.setdefault(file.suffix.lower(), []).append(file)
    lines = [f"{a}" + f" and {len(more):,} like it" * bool(more) for a, *more in kinds.values()]
    if lines:
        log.warning(
            "%s: passing over what is no slide, nor its outlines:%s", folder, listing(lines)
        )


def read_slides(path: Path, reading: Reading) -> list[Entry]:
    """Each slide is a group. Folders named train, val or test make parts."""
    check_extra()
    found = slides_in(path)
    slides = {slide: files.outlines_of(own) for slide, own in found.items()}
    outlined = {slide: file for slide, file in slides.items() if file}
    if not outlined:
        raise BicrclError(
            f"{path}: no slide has outlines; export them from QuPath as NAME.geojson, beside the "
            "slide NAME.svs"
        )
    _check_owners(path, slides, reading)
    warn_of_others(path, others_in(path, found))
    patches: list[Patch] = []
    for grid in _grids([*outlined], reading):
        patches += _patches(grid, outlined[grid.slide.path], reading)
    count = f"{len(outlined):,} slide{'s' * (len(outlined) > 1)}"
    reading.note(f"tiles of {reading.tile_microns:g} µm from {count}")
    _check_classes(path, patches, reading)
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
            wanted = find_tissue(grid, overview(grid.slide), with_ink=True)
        if file := files.outlines_of(slides[grid.slide.path]):
            for patch in _patches(grid, file, Reading(keep_class=reading.keep_class)):
                wanted[*np.array(patch.places, int).reshape(-1, 2).T] = True
        if not wanted.any():
            raise BicrclError(f"{grid.slide.path}: has no tissue, so none of it was learnt")
        samples += [tile_at(grid, *place) for place in np.argwhere(wanted).tolist()]
    return samples


def tile_at(grid: Grid, row: int, column: int) -> Sample:
    return Sample(grid.slide, region=Region(*grid.box(row, column)))


def _check_owners(path: Path, slides: dict[Path, Path | None], reading: Reading) -> None:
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

    outlines = read_outlines(file, reading.passed_over, reading.kept_classes)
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
    outside = ((bounds[:, :2] >= (width, height)) | (bounds[:, 2:] <= 0)).any(1)
    sizes = (bounds[:, 2:] - bounds[:, :2]).prod(1)
    if sizes[outside].sum() > STRAY * sizes.sum():
        raise BicrclError(
            f"{file}: {outside.sum()} outlines lie outside the {width:,} x {height:,} pixels of "
            f"{grid.slide.name}, so they were drawn on another image, or at another scale"
        )


def _check_classes(path: Path, patches: list[Patch], reading: Reading) -> None:
    if not patches:
        raise BicrclError(f"{path}: no outline has a class; set one in QuPath, and export again")
    kept = {patch.label for patch in patches if patch.places}
    unwanted = as_names(reading.unlabelled) if kept else []
    if lost := sorted({patch.label for patch in patches}.difference(kept, unwanted)):
        problem = f"{path}: no outline of {', '.join(lost)} covers three quarters of a tile"
        if not (kept and reading.for_scoring):
            way_on = f", or leave it out with --unlabelled {shlex.quote(lost[0])}" * bool(kept)
            raise BicrclError(f"{problem}; draw larger ones, or lower --tile-microns{way_on}")
        log.warning("%s, so that is not scored", problem)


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

"""Map slides: find their tissue, ask a model about its tiles, and write what it says."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from bicrcl.data.sources.slides import others_in, slides_in, tile_at, warn_of_others
from bicrcl.decisions.csv_rows import COLUMNS, csv_writer
from bicrcl.decisions.screening import Screening
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.images.files import head_of
from bicrcl.images.formats import is_flat, kind_of_document
from bicrcl.maps.options import MapOptions
from bicrcl.maps.outputs import PLACE, Outputs
from bicrcl.maps.picture import draw_map
from bicrcl.maps.tile_map import TileMap
from bicrcl.slides.files import name_of, slides_among
from bicrcl.slides.grid import Grid, Place
from bicrcl.slides.scale import needed_side, tile_side
from bicrcl.slides.slide import Slide, check_extra, naming
from bicrcl.slides.spacing import share_out
from bicrcl.slides.tissue import find_tissue, overview
from bicrcl.utils.formatting import for_terminal
from bicrcl.utils.names import composed
from bicrcl.utils.progress import log, progress_bar
from bicrcl.utils.storage import writable_folder

BAND = 16  # rows of tiles that are read column by column, so that few stored tiles decode twice
Answer = dict[str, Any]


class TileModel(Protocol):
    """What a map needs of a run, a bundle or a server."""

    classes: list[str]
    screening: Screening | None
    checksum: str | None
    number: int | None

    @property
    def tile_microns(self) -> float | None: ...

    @property
    def multi_label(self) -> bool: ...

    def stream(self, data: Any, **options: Any) -> Iterator[Any]: ...

    def predict_proba(self, data: Any) -> np.ndarray: ...


class Mapper:
    """One model with one call's options. A wrong call is refused when it is made."""

    def __init__(self, model: TileModel, options: MapOptions) -> None:
        if model.multi_label:
            raise BicrclError(
                "a map gives each tile one class, but this model answers several findings an "
                "image; train one without --multi-label, or give it tiles with bicrcl-predict"
            )
        check_extra()
        self.model, self.options = model, options
        self.microns = needed_side(tile_side(model.tile_microns, options.tile_microns))
        self.asked = options.model_dump(include={"batch_size", "positive", "threshold"})
        model.stream([], **self.asked)

    def map_all(self, slides: dict[Path, str], out: Path) -> Iterator[dict[str, Any]]:
        """A summary of each of `named_slides`, which has an `error` if the slide has no map."""
        writable_folder(out)
        identity = self.identity()
        for number, (path, mpp) in enumerate(share_out([*slides], self.options.mpp).items(), 1):
            outputs, about = Outputs(out, slides[path]), {"slide": str(path)}
            try:
                with naming(path):
                    grid = Grid.of(Slide.at(path), self.microns, mpp)
                    if summary := outputs.finished(grid.slide, _recipe(identity, grid)):
                        log.info("%s: is mapped already", path)
                    else:
                        log.info("Mapping %s (%d of %d)", path, number, len(slides))
                        summary = self.write(grid, outputs, identity)
            except BicrclError as error:
                summary = {"error": str(error)}
            yield about | summary

    def write(
        self, grid: Grid, outputs: Outputs, identity: str, keep: Callable[[Answer], Any] = len
    ) -> dict[str, Any]:
        """Returns the slide's summary. `keep` is shown each answer."""
        from bicrcl.maps.regions import write_regions  # it needs the extra

        model, slide = self.model, grid.slide
        outputs.check_replaceable(slide)
        picture, tiles = overview(slide), TileMap(grid, model.classes)
        refers = self.options.threshold is not None or model.screening is not None
        with outputs.drafts() as draft:
            with draft.table.open("w", encoding="utf-8", newline="") as file:
                columns = (*PLACE, *COLUMNS)
                write = csv_writer(file, columns, model.classes, refers, model.number is not None)
                for answer in self.answers(grid, picture):
                    write(answer)
                    tiles.add(answer)
                    keep(answer)
            with draft.regions.open("w", encoding="utf-8") as file:
                write_regions(tiles, file)
            summary = {"mpp": grid.mpp[0], "classes": tiles.areas(), "failed": tiles.unreadable}
            recipe = None if tiles.unreadable else _recipe(identity, grid)
            draft.save_picture(draw_map(tiles, picture, outputs.name), slide, recipe, summary)
        return summary

    def answers(self, grid: Grid, picture: np.ndarray) -> Iterator[Answer]:
        """For the tiles of tissue, row by row. `picture` is the slide's overview."""
        tissue, rows = find_tissue(grid, picture), 1 if grid.slide.pyramid.in_strips else BAND
        tops = range(0, grid.rows, rows)

        def band(top: int) -> list[Place]:
            return [(top + y, x) for x, y in np.argwhere(tissue[top : top + rows].T).tolist()]

        samples = (tile_at(grid, *place) for top in tops for place in band(top))
        stream = self.model.stream(samples, **self.asked)
        with progress_bar(for_terminal(grid.slide.name), int(tissue.sum()), "tile") as bar:
            for places in map(band, tops):
                found = {}
                for place, answer in zip(places, islice(stream, len(places)), strict=True):
                    if answer.get("version", self.model.number) != self.model.number:
                        raise CheckFailed("the server changed its model meanwhile; load it again")
                    found[place] = dict(zip(PLACE, grid.box(*place), strict=True)) | answer
                    bar.update()
                yield from (found[place] for place in sorted(found))

    def identity(self) -> str:
        """Of what answers. A server, or a model that is not saved, is known by an answer."""
        model, options = self.model, self.options
        known: object = model.checksum
        if known is None:
            probe = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
            known = model.predict_proba(probe).round(4).tolist(), model.classes
        return repr([known, model.number, model.screening, options.positive, options.threshold])


def tile_answers(
    model: TileModel, path: Path, out: Path | None, options: dict[str, Any]
) -> list[Answer]:
    """What a model's `map` returns."""
    mapper = Mapper(model, MapOptions(**options))
    (path, name), *more = named_slides([path]).items()
    if more:
        raise BicrclError(f"{path.parent}: holds several slides, and map takes one at a time")
    with naming(path):
        grid = Grid.of(Slide.at(path), mapper.microns, mapper.options.mpp)
        if out is None:
            return list(mapper.answers(grid, overview(grid.slide)))
        answers: list[Answer] = []
        mapper.write(grid, Outputs(writable_folder(out), name), mapper.identity(), answers.append)
        return answers


def named_slides(paths: Sequence[Path]) -> dict[Path, str]:
    """The slides that these files and folders stand for, each with the name of its map."""
    if not any(map(os.path.exists, paths)):
        raise BicrclError(f"{paths[0]}: no such file or folder")
    loose = [path for path in paths if not os.path.isdir(path)]  # noqa: PTH112
    levels = {file for one, own in slides_among(loose).items() for file in own if file != one}
    named = {path: name_of(path) for path in loose if path not in levels}
    unread: list[Path] = []
    for folder in filter(os.path.isdir, paths):
        others = others_in(folder, found := slides_in(folder))
        unread += (odd := _of_unknown_formats(folder, found, others))
        warn_of_others(folder, sorted({*others} - {*odd}))
        if not (found or odd):
            raise BicrclError(f"{folder}: holds no slides")
        for path, own in found.items():
            is_alone = sum(other.parent == path.parent for other in found) == 1
            fills_a_folder = is_alone and (own[1:] or not path.suffix)
            named[path] = path.absolute().parent.name if fills_a_folder else name_of(path)
    owners: dict[str, Path] = {}
    for path, name in named.items():
        if (
            other := owners.setdefault(composed(name).casefold(), path)
        ).resolve() != path.resolve():
            raise BicrclError(
                f"{other} and {path} would both be written as {name}.csv; rename one, or map "
                "them into different folders"
            )
    return {path: named[path] for path in owners.values()} | {path: path.name for path in unread}


def _of_unknown_formats(folder: Path, slides: Collection[Path], others: list[Path]) -> list[Path]:
    """Those that lie where slides do, and may be another scanner's. They must not pass as mapped.

    A file that is named after a slide is its companion, or what it was converted from.
    """
    places, names = {folder, *(s.parent for s in slides)}, {s.with_name(name_of(s)) for s in slides}
    beside = [f for f in others if f.parent in places and f.with_name(name_of(f)) not in names]
    heads = {file: head_of(file) for file in beside}
    return [
        file
        for file, head in heads.items()
        if b"\0\0" in head and not (is_flat(head) or kind_of_document(head))
    ]


def _recipe(identity: str, grid: Grid) -> str:
    return hashlib.sha256(repr([identity, grid.mpp, grid.width, grid.height]).encode()).hexdigest()

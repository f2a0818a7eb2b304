"""A slide's three files. They replace only earlier maps of that slide, and show when it is done.

The picture is written last. It holds a record of what made the map, and of the other two files.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from bicrcl.errors import BicrclError
from bicrcl.images.files import head_of
from bicrcl.slides.files import is_map
from bicrcl.slides.slide import Slide
from bicrcl.utils.blame import blaming
from bicrcl.utils.checksums import checksum
from bicrcl.utils.storage import flush_tree, remove_abandoned, scratch_folder

PLACE = ("x", "y", "width", "height")
RECORD = "bicrcl-map"
SAMPLED = 2**16  # bytes, at each of a few places in a slide's file


class Outputs:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self.table, self.regions, self.picture = (
            folder / f"{name}{suffix}" for suffix in (".csv", ".geojson", ".png")
        )

    def finished(self, slide: Slide, recipe: str) -> dict[str, Any] | None:
        """The summary of the map that is there, if it is whole and was made in the same way."""
        record = self._record()
        if (record.get("content"), record.get("recipe")) != (_content(slide), recipe):
            return None
        there = self.table.is_file() and self.regions.is_file()
        return record["summary"] if there and record["files"] == self._checksums() else None

    def check_replaceable(self, slide: Slide) -> None:
        """NAME.geojson is also what a pathologist's outlines are called."""
        record = self._record()
        ours = {
            self.table: head_of(self.table).startswith(",".join([*PLACE, "path,label"]).encode()),
            self.regions: is_map(self.regions),
            self.picture: bool(record),
        }
        for file, is_ours in ours.items():
            if file.exists() and not is_ours:
                raise BicrclError(f"{file}: exists, and is no map of ours; choose another --out")
        if record and record["place"] != _place(slide) and record["content"] != _content(slide):
            raise BicrclError(
                f"{self.picture}: is the map of another slide of that name; choose another --out"
            )

    @contextmanager
    def drafts(self) -> Iterator["Outputs"]:
        """Files to write, which take the place of these once the block has finished."""
        with blaming(f"{self.table}: cannot be written"):
            remove_abandoned(".map-*.partial", self.folder)
            with scratch_folder(".map-", ".partial", self.folder) as scratch:
                yield (draft := Outputs(scratch, self.name))
                flush_tree(scratch)
                for file in (draft.table, draft.regions, draft.picture):
                    file.replace(self.folder / file.name)

    def save_picture(
        self, picture: Image.Image, slide: Slide, recipe: str | None, summary: dict[str, Any]
    ) -> None:
        """With no `recipe`, the map is made again next time."""
        record = {"content": _content(slide), "place": _place(slide), "recipe": recipe}
        notes = PngImagePlugin.PngInfo()
        notes.add_text(
            RECORD, json.dumps(record | {"files": self._checksums(), "summary": summary})
        )
        picture.save(self.picture, pnginfo=notes, compress_level=1)

    def _checksums(self) -> list[str]:
        return [checksum(self.table), checksum(self.regions)]

    def _record(self) -> dict[str, Any]:
        with suppress(OSError, KeyError, ValueError), self.picture.open("rb") as file:
            return json.loads(Image.open(file, formats=["PNG"]).info[RECORD])
        return {}


def _content(slide: Slide) -> str:
    """It tells slides apart without reading gigabytes, and stays when one is copied."""
    length = slide.stamp[0]
    digest = hashlib.sha256(b"%d" % length)
    with slide.path.open("rb") as file:
        for part in range(17):
            file.seek(max(length - SAMPLED, 0) * part // 16)
            digest.update(file.read(SAMPLED))
    return digest.hexdigest()


def _place(slide: Slide) -> str:
    """A hash, since the picture gets passed around and a path may name a patient."""
    return hashlib.sha256(bytes(slide.path.resolve())).hexdigest()

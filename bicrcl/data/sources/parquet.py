"""Parquet files, read in a stream. Images are paths, or bytes as Hugging Face stores them."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bicrcl.data.checks.labels import NO_LABEL
from bicrcl.data.folders import Finder
from bicrcl.data.options import Reading
from bicrcl.data.sources.columns import HELD, LABEL_NAMES, RARER_LABEL_NAMES, Table, plain
from bicrcl.data.sources.sheets import MAX_UNPACKED_BYTES as MAX_TEXT_BYTES
from bicrcl.data.sources.sheets import as_text, check_cells
from bicrcl.data.sources.unpacking import MAX_IMAGES, MAX_UNPACKED_BYTES, Scratch
from bicrcl.errors import BicrclError
from bicrcl.images import ImageError, ImageLike
from bicrcl.images.files import MAX_BYTES
from bicrcl.utils.blame import blaming

BATCH_BYTES = 2**26


class ImageColumn:
    """Parquet cannot seek to a row, so the first read copies the images to a temporary file."""

    def __init__(
        self, path: Path, name: str, frame: int | None, finder: Finder, scratch: Scratch
    ) -> None:
        self.path, self.name, self._finder, self._scratch = path, name, finder, scratch
        self.frame = frame  # to take from each of its files
        self._places: list[tuple[int, int] | str] | None = None

    def read(self, index: int) -> ImageLike:
        with self._scratch.lock:
            if self._places is None:
                self._places = list(self._unpacked())
        if not isinstance(place := self._places[index], str):
            return self._scratch.read(*place)
        if len(found := self._finder.find(place)) != 1:
            raise ImageError("the row holds no image, and no path to one")
        return found[0]

    def _unpacked(self) -> Iterator[tuple[int, int] | str]:
        start = self._scratch.length
        with blaming(self.path, BicrclError), _opened(self.path) as file:
            for cell in _cells(file, self.name):
                yield self._scratch.add(data) if (data := _bytes_in(cell)) else as_text(cell)
                _check_length(self._scratch.length - start, MAX_UNPACKED_BYTES)


def parquet_table(path: Path, reading: Reading, finder: Finder, scratch: Scratch) -> Table:
    """Its columns of text, numbers and images. The images are read when they are needed."""
    with _opened(path) as file:
        if (count := file.metadata.num_rows) > MAX_IMAGES:
            raise BicrclError(f"{count:,} rows is over the limit of {MAX_IMAGES:,}")
        labels = [*LABEL_NAMES, *RARER_LABEL_NAMES, plain(reading.label_column or "")]
        fields = [
            field
            for field in file.schema_arrow
            if not field.type.num_fields or _is_image(field) or plain(field.name) in labels
        ]
        check_cells(count, len(fields))
        _check_sizes(file, only_text=not any(map(_is_image, fields)))
        held = [field.name for field in fields if _is_image(field) and _has_bytes(file, field.name)]
        header, length, columns = [field.name for field in fields if field.name not in held], 0, []
        for name in header:
            names, cells = _class_names(file, name), []
            for cell in map(as_text, _cells(file, name)):
                _check_length(length := length + len(cell), MAX_TEXT_BYTES)
                named = "|".join(names.get(n, n) for n in cell.split("|")) if names else cell
                cells.append(sys.intern(named))
            columns.append(cells)
        if not (columns or reading.to_predict):
            raise BicrclError("has no column of labels")
        columns = [[HELD] * count] * len(held) + columns
        rows = [(n, [*row]) for n, row in enumerate(zip(*columns, strict=True), 1)]
    stacks: Any = {
        at: ImageColumn(path, name, reading.one_frame, finder, scratch)
        for at, name in enumerate(held)
    }
    return Table([*held, *header], rows, stacks)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        from pyarrow import parquet
    except ImportError:
        raise BicrclError("Parquet needs pyarrow; `pip install pyarrow` adds it") from None
    with (
        blaming("cannot be read as a Parquet file", Exception),  # pyarrow raises many types
        path.open("rb") as source,
        parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False) as file,
    ):
        yield file


def _is_image(field: Any) -> bool:
    if str(field.type).startswith("struct"):
        return {child.name for child in field.type} >= {"bytes", "path"}
    return str(field.type) in ("binary", "large_binary", "binary_view")


def _row_groups(file: Any) -> list[Any]:
    """Ask them nothing of their columns: if those are damaged, pyarrow aborts the process."""
    return [file.metadata.row_group(number) for number in range(file.num_row_groups)]


def _has_bytes(file: Any, name: str) -> bool:
    """Hugging Face leaves them out where the path is enough."""
    return any(map(_bytes_in, _cells(file, name)))


def _bytes_in(cell: Any) -> bytes | None:
    return cell.get("bytes") if isinstance(cell, dict) else cell


def _cells(file: Any, name: str) -> Iterator[Any]:
    """A value that repeats is stored once, so any one may be as large as its group of rows."""
    largest = max((group.total_byte_size for group in _row_groups(file)), default=0)
    rows = min(max(BATCH_BYTES // max(largest, 1), 1), 4096)
    lacking = file.metadata.num_rows
    for batch in file.iter_batches(rows, columns=[name], use_threads=False):
        lacking -= len(batch)
        yield from batch.column(0).to_pylist()
    if lacking:
        raise ValueError("it does not hold the rows that it states")


def _class_names(file: Any, column: str) -> dict[str, str]:
    """Hugging Face stores numbers, with their names in the schema, and -1 for no label."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        feature = features[column]
        names = feature.get("feature", feature)["names"]  # the first is for a list of labels
        return {"-1": NO_LABEL} | {str(number): as_text(name) for number, name in enumerate(names)}
    return {}


def _check_sizes(file: Any, only_text: bool) -> None:
    groups = _row_groups(file)
    limit = MAX_TEXT_BYTES if only_text else MAX_UNPACKED_BYTES
    _check_length(sum(group.total_byte_size for group in groups), limit)
    if any(group.total_byte_size > MAX_BYTES * max(group.num_rows, 1) for group in groups):
        raise BicrclError(f"holds a row of over {MAX_BYTES:,} bytes, which is the limit")


def _check_length(length: int, limit: int) -> None:
    if length > limit:
        raise BicrclError(f"unpacks to over {limit:,} bytes, which is the limit; split it")

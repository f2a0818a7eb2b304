"""Receipts: a row for each learnt image, with which it can be forgotten once the image is gone."""

import csv
import io
import os
import re
from pathlib import Path
from typing import Any

from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet, own_group
from bicrcl.data.options import Data, Reading
from bicrcl.data.sample import Sample
from bicrcl.data.sources.slides import holds_slides, whole_slides
from bicrcl.errors import BicrclError, listing
from bicrcl.utils.formatting import for_csv
from bicrcl.utils.progress import log
from bicrcl.utils.storage import write_output_file
from bicrcl.utils.text import read_text

COLUMNS = ["path", "group", "label", "token"]
# The prefix keeps a spreadsheet from taking it for a number, and finds it in any layout of a row.
TOKEN = re.compile(r"\bbicrcl-([0-9a-f]{32})\b", re.IGNORECASE)
ROW = re.compile(r"(?!sep=).*\w")  # not blank, nor the line that names Excel's separator
HEADER = re.compile(r"(?!.*bicrcl-).*\btoken\b", re.IGNORECASE)
ANY_LABEL = ""


def write_receipts(images: ImageSet, file: Path) -> None:
    """Of scanned images. Another task's receipts are never written over."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(COLUMNS)
    groups = images.groups or [sample.patient or "" for sample in images.samples]
    for sample, group, label in zip(images.samples, groups, images.labels, strict=True):
        path = Path(str(sample)).absolute() if sample.is_file or sample.slide else sample
        cells = str(path), "" if group == own_group(sample) else group, label
        writer.writerow([*map(for_csv, cells), f"bicrcl-{sample.key.hex()}"])
    content = text.getvalue().encode()
    if file.exists() and file.read_bytes() != content:
        raise BicrclError(f"--receipts {file}: already exists, with other rows; name a new file")
    write_output_file(file, content, private=True)
    if not any(groups):
        log.warning("the receipts name no patient; --group-by fills their `group` column")
    log.info("Wrote %d receipts to %s. Guard them as you would the images", len(images), file)


def images_to_forget(data: Data, reading: dict[str, Any]) -> ImageSet:
    """Receipts, whose samples have their keys already; or else DATA, which is still to be read.

    A slide stands for all its tiles, under any label.
    """
    text = ""
    if isinstance(data, str | os.PathLike):
        if os.path.exists(data) and holds_slides(Path(data), bare=True):  # noqa: PTH110
            tiles = whole_slides(Path(data), Reading(**reading))
            return ImageSet(tiles, [ANY_LABEL] * len(tiles))
        if os.path.isdir(data):  # noqa: PTH112
            reading = reading | {"multi_label": False}  # it has no findings, and need not name them
        if Path(data).suffix.lower() in (".csv", ".tsv", ".txt"):
            text = read_text(Path(data), encoding=reading.get("encoding"))
    elif "token" in getattr(data, "columns", ()):
        data, text = "the DataFrame", data.to_csv(index=False)
    if not (TOKEN.search(text) or text.startswith(",".join(COLUMNS))):
        return read_dataset(data, **reading).part("train")
    lines = {n: line for n, line in enumerate(text.split("\n"), 1) if ROW.match(line)}
    headers = {n for n, line in lines.items() if HEADER.match(line)}
    titles = {n for n in lines if n < min(headers, default=0) and not TOKEN.search(lines[n])}
    rows = sorted(lines.keys() - headers - titles)
    found = {f"{data}, line {n}": TOKEN.search(lines[n]) for n in rows}
    if bad := [place for place, token in found.items() if not token]:
        raise BicrclError(f"--forget: these receipts have no whole token:{listing(bad)}")
    if not found:
        raise BicrclError(f"{data}: holds no receipts")
    samples = [
        Sample(place, key=bytes.fromhex(token[1])) for place, token in found.items() if token
    ]
    return ImageSet(samples, [ANY_LABEL] * len(samples))

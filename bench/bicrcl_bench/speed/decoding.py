"""From file to label, for small and large files of the kinds that a hospital keeps."""

import copy
import io
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from PIL import Image
from pydicom import pixels, uid

import bicrcl
from bicrcl.decisions.rules import answered
from bicrcl.images import picture_of
from bicrcl_bench.speed.archive_jobs import COMMAND
from bicrcl_bench.speed.options import DecodingOptions
from bicrcl_bench.speed.samples import bench_folder, sample_files
from bicrcl_bench.speed.timing import describe_cpu, take_turns, timed

CODECS: dict[uid.UID, Callable[..., Any]] = {
    uid.JPEG2000Lossless: partial(imagecodecs.jpeg2k_encode, codecformat="j2k", bitspersample=12),
    uid.JPEGLosslessSV1: partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
}
RADIOGRAPH, PHOTOGRAPH, PLAIN = (2500, 3000), (4000, 3000), uid.ExplicitVRLittleEndian
KINDS = [(syntax, size) for size in (RADIOGRAPH, (512, 512)) for syntax in (*CODECS, PLAIN)]
KINDS_OF_PILLOW = [("JPEG", PHOTOGRAPH), ("JPEG", (1024, 1024)), ("PNG", (1024, 1024))]
NOISE = 1.5  # of 255. With it, a radiograph compresses to about half, as real ones do


def measure_decoding(bundle: str, asked: DecodingOptions) -> dict[str, Any]:
    model: Any = bicrcl.load(bundle, device="cpu")
    (whole := copy.copy(model)).decoding = replace(model.decoding, least_side=None)
    ways = {"python": model.predict, "whole": whole.predict}
    ways |= {"server": bicrcl.load(asked.url).predict} if asked.url else {}
    sources = sample_files(asked.images, asked.compared)
    noise = np.random.default_rng(0).normal(0, NOISE, (3000, 4000, 1)).astype(np.float32)
    rows, typical = [], sources[len(sources) // 2]
    for kind, size in [*KINDS, *KINDS_OF_PILLOW]:
        with bench_folder() as folder:
            (file := folder / "file").write_bytes(_enlarged(typical, kind, size, noise))
            rivals = ways | _peers(model, file, kind)
            clocks = {name: partial(timed, way, file) for name, way in rivals.items()}
            turns = take_turns(clocks, [()] * asked.rounds, {})
            found: dict[str, Any] = {n: min(spent for spent, _ in own) for n, own in turns.items()}
            found["peer"] = min((found.pop(n) for n in [*found] if n not in ways), default=None)
            if not asked.python_only:
                found |= _commands(bundle, file, int(2 / found["python"]) + 2)
        row = {f"{name}_ms": seconds and 1000 * seconds for name, seconds in found.items()}
        row |= {"file": f"{size[0]} x {size[1]}, {getattr(kind, 'name', kind).split(',')[0]}"}
        rows.append(row | {"gain": found["whole"] / found["python"]})
        if asked.images and (kind, size) in [(PLAIN, RADIOGRAPH), ("JPEG", PHOTOGRAPH)]:
            files = (_enlarged(source, kind, size, noise) for source in sources)
            same = [_share_alike(model, whole, content) for content in files]
            rows[-1] |= {"same_labels": 100 * float(np.mean(same)), "compared": len(same)}
    return {"cpu": describe_cpu(), "files": rows}


def _share_alike(model: Any, other: Any, file: bytes) -> float:
    """Of an image's labels. With several findings, the decision on each is a label."""
    alike = np.equal(*(answered(m.predict_proba(file), m.thresholds) for m in (model, other)))
    return float(alike.mean() if model.multi_label else alike.all())


def _enlarged(source: str | bytes, kind: str, size: tuple[int, int], noise: np.ndarray) -> bytes:
    picture, file = picture_of(source), io.BytesIO()
    picture = picture if size == PHOTOGRAPH else picture.convert("L")
    values = np.atleast_3d(np.asarray(picture.resize(size, Image.Resampling.BICUBIC)))
    values = (values + noise[: size[1], : size[0]]).squeeze().clip(0, 255)
    if not isinstance(kind, uid.UID):
        Image.fromarray(values.astype(np.uint8)).save(file, kind, quality=90)
        return file.getvalue()
    stored, made = (16 * values).astype(np.uint16), pydicom.Dataset()
    made.SOPClassUID = uid.DigitalXRayImageStorageForPresentation
    made.set_pixel_data(stored, "MONOCHROME2", 12)
    made.WindowCenter, made.WindowWidth, made.file_meta.TransferSyntaxUID = 2048, 4096, kind
    if kind in CODECS:
        made.PixelData = pydicom.encaps.encapsulate([bytes(CODECS[kind](stored))])
    made.save_as(file, enforce_file_format=True)
    return file.getvalue()


def _peers(model: Any, file: Path, kind: str) -> dict[str, Callable[[Path], Any]]:
    """The same model behind Pillow, or behind pydicom with each plug-in that can read the file."""

    def label(plugin: str, path: Path) -> Any:
        if isinstance(kind, uid.UID):
            stored = pixels.pixel_array(read := pydicom.dcmread(path), decoding_plugin=plugin)
            picture = Image.fromarray((pixels.apply_voi_lut(stored, read) / 16).astype(np.uint8))
        else:
            picture = Image.open(path)
        small = picture.resize((model.image_size,) * 2, Image.Resampling.BICUBIC)
        return model.scores(np.asarray(small.convert("RGB"))[None])

    able: dict[str, Callable[[Path], Any]] = {}
    for plugin in pixels.get_decoder(kind).available_plugins if kind in CODECS else [""]:
        with suppress(RuntimeError):
            label(plugin, file)
            able[f"peer {plugin}"] = partial(label, plugin)
    return able


def _commands(bundle: str, file: Path, count: int) -> dict[str, float]:
    """The seconds that each file adds, after the first."""
    (images := file.with_name("images")).mkdir()
    for number in range(count):
        (images / str(number)).hardlink_to(file)

    def seconds(source: Path, archive: bool) -> float:
        command = [*COMMAND, bundle, source, *["--out", f"{source}.labels"] * archive]
        return timed(partial(subprocess.run, command, check=True, capture_output=True))[0]

    return {
        name: (seconds(images, name == "archive") - seconds(file, name == "archive")) / (count - 1)
        for name in ("command", "archive")
    }

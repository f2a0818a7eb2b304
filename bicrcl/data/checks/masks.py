"""Segmentation masks that lie among the images, told by their names and their pixels."""

import re
from collections import defaultdict
from itertools import compress, takewhile

import numpy as np
from PIL import Image

from bicrcl.data.folders import below_common_folder
from bicrcl.data.imageset import ImageSet
from bicrcl.data.options import Reading
from bicrcl.data.sample import Sample
from bicrcl.errors import BicrclError, listing
from bicrcl.images import ImageError, picture_of
from bicrcl.utils.names import words

NEVER_A_CLASS = {"masks", "segmentations", "annotations", "labels", "groundtruth", "truth"}
MASK = NEVER_A_CLASS | {"mask", "seg", "segs", "segm", "segmentation", "gt", "annotation", "anno"}
MASK |= {"msk", "segmask", "labelmap", "superpixels", "contour", "contours"}
FILLER = {"image", "images", "img", "imgs", "original", "raw", "ground", "binary", "png", "jpg"}
FEW_VALUES = 16
TRIED = 8  # of the files that are named alike, before all of them are decoded


def without_masks(images: ImageSet, reading: Reading, where: object) -> ImageSet:
    if reading.masks == "keep" or not all(sample.is_file for sample in images.samples):
        return images
    paths = [re.sub(r"\.[a-zA-Z]\w*$", "", p) for p in below_common_folder(images.samples)[1]]
    masks = _named_as_masks(images, paths)
    for pairs in _namesakes(images, paths, np.flatnonzero(~masks).tolist()):
        masks[_flat_ones(images, pairs)] = True
    if not (files := [str(images.samples[row]) for row in np.flatnonzero(masks).tolist()]):
        return images
    if reading.masks is None:
        raise BicrclError(
            f"{where}: {len(files)} files are segmentation masks; pass --masks skip to "
            f"leave them out, or --masks keep to take them as images:{listing(files, 5)}"
        )
    reading.leave_out(where, files, "taken for masks")
    return images.take(np.flatnonzero(~masks))


def _namesakes(images: ImageSet, paths: list[str], rows: list[int]) -> list[list[tuple[int, int]]]:
    """Pairs of a file and another whose name is part of its own, grouped by how they differ."""
    names = {row: paths[row].rpartition("/")[2] for row in rows}
    groups, same = defaultdict(list), defaultdict(list)
    for side in (1, -1):  # with more at the end, then at the start
        shorter: list[tuple[str, int]] = []  # the names that this one starts with
        for name, row in sorted((name[::side], row) for row, name in names.items()):
            while shorter and not name.startswith(shorter[-1][0]):
                shorter.pop()
            if not shorter or shorter[-1][0] != name:
                shorter.append((name, row))
            for start, other in shorter[-3:-1]:
                if not name[len(start) - 1 : len(start) + 1].isdecimal():  # 12 is not 1 and more
                    groups[_shape(name[len(start) :])].append((row, other))
    for row, name in names.items():  # one name in two folders of a class, or with two extensions
        same[name, images.labels[row]].append(row)
    for twins in same.values():
        for row, other in zip(twins, twins[1:] + twins[:1], strict=True) if twins[1:] else ():
            folder, extension = paths[row].rpartition("/")[0], str(images.samples[row])[-4:]
            groups[f"{_shape(folder)}/{extension}"].append((row, other))
    return list(groups.values())


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _flat_ones(images: ImageSet, pairs: list[tuple[int, int]]) -> list[int]:
    """The first of each pair, if it is a mask. A blank image by itself is none."""

    def is_mask(pair: tuple[int, int]) -> bool:
        try:
            values, flat = _flatness(images.samples[pair[0]])
            if values > FEW_VALUES and flat < 0.9:
                return False
            others, flat_too = _flatness(images.samples[pair[1]])
        except ImageError:  # scanning names it
            return False
        return others > max(2 * values, 8) if values <= FEW_VALUES else flat_too < 0.6

    tried = pairs[:: -(-len(pairs) // TRIED)]
    if 2 * sum(map(is_mask, tried)) < len(tried):
        return []
    found = [pair[0] for pair in pairs if is_mask(pair)]
    return found if len(found) > 1 or _flatness(images.samples[found[0]])[0] > 1 else []


def _flatness(sample: Sample) -> tuple[int, float]:
    """How many colours it has, and the share of it that is flat, which JPEG leaves high."""
    picture = picture_of(str(sample), sample.frame).resize((64, 64), Image.Resampling.NEAREST)
    pixels = np.asarray(picture).reshape(-1, 3)
    counts = np.sort(np.unique(pixels @ np.array([1, 256, 65536]), return_counts=True)[1])
    extreme = ((pixels < 24) | (pixels > 231)).all(1)
    return len(counts), max(counts[-4:].sum(), extreme.sum()) / len(pixels)


def _named_as_masks(images: ImageSet, paths: list[str]) -> np.ndarray:
    """A word for a mask is not enough: there must be images without one, for it to belong to."""
    marked = np.array([not MASK.isdisjoint(words(path)) for path in paths], bool)
    if marked.all() or not marked.any():
        return np.zeros_like(marked)
    others = [*compress(paths, ~marked)]
    originals = {_key(words(path)) for path in others}
    names = {_key(words(path.rpartition("/")[2])) for path in others}

    def is_mask(path: str, label: str) -> bool:
        *folders, name = map(words, path.split("/"))
        above = [word for folder in folders for word in folder]
        start = [*takewhile(lambda word: word not in MASK, name)]
        if _key(above + name) in originals or (start and _key(above + start) in originals):
            return True
        # Two classes may both have a 1.png, and one of them may be called "seg" or "mask".
        twin = _key(name) in names and not "".join(_key(name)).isdecimal()
        return any(
            twin or folder != words(label) or NEVER_A_CLASS.intersection(folder)
            for folder in folders
            if MASK.intersection(folder) and (not _key(folder) or folder[-1] in NEVER_A_CLASS)
        )

    rows = zip(marked, paths, images.labels, strict=True)
    return np.array([has_word and is_mask(path, label) for has_word, path, label in rows], bool)


def _key(name: list[str]) -> tuple[str, ...]:
    """What an image's path and its mask's have in common."""
    return tuple(word for word in name if word not in MASK and word not in FILLER)

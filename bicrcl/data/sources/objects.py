"""Data that a program already holds: arrays, PIL images, DataFrames and PyTorch's Datasets."""

import os
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bicrcl.data.checks.labels import EMPTY_LIST, NO_LABEL, ONE_CLASS
from bicrcl.data.imageset import ImageSet
from bicrcl.data.options import Reading
from bicrcl.data.sample import Sample, Stack, as_sample
from bicrcl.data.sources.columns import HELD, Table
from bicrcl.data.sources.findings import mark_reader
from bicrcl.data.sources.sheets import as_text
from bicrcl.data.targets import Findings
from bicrcl.errors import BicrclError
from bicrcl.images import ImageError
from bicrcl.utils.names import SEPARATOR

NAME = Path("data")  # what messages call it
FORMS = "a path, (images, labels), a DataFrame, or a sequence or Dataset of (image, label)"
MAX_WRAPPERS = 20


class HeldImages:
    """Each is fetched when it is needed, so a Dataset that reads files is never all in memory."""

    path, name = NAME, "images"

    def __init__(self, fetch: Callable[[int], Any]) -> None:
        self._fetch = fetch

    def read(self, index: int) -> Any:
        return self._fetch(index)


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach") and hasattr(value, "numpy")


def from_tensor(tensor: Any) -> np.ndarray:
    """As torchvision has them: channels first, and floats from 0 to 1."""
    floating = tensor.is_floating_point()
    array = (tensor.float() if floating else tensor).numpy(force=True)
    if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = array.transpose(1, 2, 0)
    if not floating or not array.size:
        return array
    if (low := array.min()) < -0.01 or not (high := array.max()) <= 255:
        raise ImageError(
            f"its values run from {low:.3g} to {array.max():.3g}, where 0 to 1 is expected; "
            "leave out Normalize, as the model does that itself"
        )
    return (array * (255 if high <= 1.01 else 1)).round().clip(0, 255).astype(np.uint8)


def frame_table(frame: Any) -> Table:
    """A DataFrame's cells as its CSV file would have them, and the images that it holds."""
    columns, held = [], dict[int, Stack]()
    for at in range(len(frame.columns)):
        series = frame.iloc[:, at] if hasattr(frame, "iloc") else frame[frame.columns[at]]
        cells = [cell.get("bytes") or cell if isinstance(cell, dict) else cell for cell in series]
        columns.append([*map(_as_cell, cells)])
        if HELD in columns[-1]:
            held[at] = HeldImages(cells.__getitem__)
    rows = [(line, list(cells)) for line, cells in enumerate(zip(*columns, strict=True), 1)]
    return Table([*map(str, frame.columns)], rows, held, titled=False)


def _as_cell(value: Any) -> str:
    if isinstance(value, Image.Image):
        value.load()  # several threads may read it at once
    if not isinstance(value, str | os.PathLike) and _is_image(value):
        return HELD
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' own for no value
        return ""
    return as_text(value.tolist() if hasattr(value, "tolist") else value)


def read_objects(data: Any, argument: str, reading: Reading) -> tuple[ImageSet, bool]:
    """Also whether the labels are a Dataset's own numbering, which names nothing."""
    if isinstance(data, bytes | Mapping | np.ndarray) or is_tensor(data):
        raise BicrclError(f"{argument} is {FORMS}, not {type(data).__name__}")
    if isinstance(data, tuple | list) and len(data) == 2 and _is_pair_of_columns(*data):
        return _image_set(data[0], data[1], reading), False
    items = data
    if not _is_indexed(data):
        if not isinstance(data, Iterable):
            raise BicrclError(f"{argument} is {FORMS}, not {type(data).__name__}")
        items = list(data)
    held, samples, values = HeldImages(lambda index: items[index][0]), [], []
    for index in range(len(items)):
        if not isinstance(item := items[index], tuple | list) or len(item) != 2:
            raise BicrclError(f"{argument} is {FORMS}, but item {index} is no such pair")
        samples.append(_sample(item[0], held, index))
        values.append(item[1])
    titles = _class_names(data) or _class_names(getattr(data, "dataset", None)) or {}
    labels = _labels(values, [titles[at] for at in sorted(titles)], reading)
    if isinstance(data, tuple | list | Iterator) or any(isinstance(x, str) for x in values):
        return _not_empty(ImageSet(samples, labels)), False
    if reading.multi_label:
        numbered = not titles and any(isinstance(label, Findings) for label in labels)
        return _not_empty(ImageSet(samples, labels)), numbered
    names = [_class_name(data, index, label) for index, label in enumerate(labels)]
    if None in names and hasattr(data, "datasets") and any(names):
        raise BicrclError(f"{argument}: only some of its Datasets have `classes`; give all names")
    unnamed = None in names
    return _not_empty(ImageSet(samples, labels if unnamed else [*map(str, names)])), unnamed


def _is_indexed(data: Any) -> bool:
    return hasattr(data, "__getitem__") and isinstance(data, Sized)


def _class_name(data: Any, index: int, label: str, depth: int = 0) -> str | None:
    """From the Dataset that the item comes from, through any wrappers that keep its label."""
    if (names := _class_names(data)) is not None:
        if depth or getattr(data, "target_transform", None):
            own = data.targets[index] if hasattr(data, "targets") else data[index][1]
            if isinstance(own, str) or _label(own, index) != label:
                return None
        return names.get(int(label == "True") if label in ("True", "False") else int(label))
    if hasattr(data, "cumulative_sizes"):  # a ConcatDataset
        at = bisect(data.cumulative_sizes, index)
        inner, index = [data.datasets[at]], index - [0, *data.cumulative_sizes][at]
    elif hasattr(data, "dataset") and hasattr(data, "indices"):  # a Subset
        inner, index = [data.dataset], int(data.indices[index])
    else:
        inner = [
            value
            for value in getattr(data, "__dict__", {}).values()
            if hasattr(value, "__dict__") and not hasattr(value, "shape") and _is_indexed(value)
            if isinstance(data, Sized) and len(value) == len(data)
        ]
    if len(inner) != 1 or depth > MAX_WRAPPERS:
        return None
    return _class_name(inner[0], index, label, depth + 1)


def _class_names(data: Any) -> dict[int, str] | None:
    """By number. torchvision has both forms, and other Datasets often one."""
    if isinstance(numbers := getattr(data, "class_to_idx", None), Mapping):
        return {int(number): str(name) for name, number in numbers.items()}
    names = getattr(data, "classes", getattr(data, "class_names", None))
    if isinstance(names, Mapping):
        return {n: str(name) for n, name in names.items() if isinstance(n, int)}
    return dict(enumerate(map(str, names))) if isinstance(names, Iterable) else None


def _is_pair_of_columns(images: Any, labels: Any) -> bool:
    """Two items of (image, label) are told from it by the image in the second."""
    if not isinstance(labels, Sized) or isinstance(labels, str):
        return False
    if not isinstance(labels, tuple | list) or len(labels) != 2 or not isinstance(images, Sized):
        return True
    if isinstance(images, tuple | list) and len(images) == 2:
        return _is_image(images[1]) and not _is_image(labels[0])
    return True


def _is_image(value: Any) -> bool:
    if isinstance(value, str):
        return os.path.isfile(value)  # noqa: PTH113
    return isinstance(value, bytes | os.PathLike | Image.Image) or getattr(value, "ndim", 0) > 1


def _image_set(images: Any, labels: Any, reading: Reading) -> ImageSet:
    if isinstance(images, str | bytes) or not isinstance(images, Iterable):
        raise BicrclError(f"DATA is {FORMS}, but its images are one {type(images).__name__}")
    images = images if getattr(images, "ndim", 1) > 1 else list(images)
    if len(images) != len(labels):
        raise BicrclError(f"there are {len(images)} images, but {len(labels)} labels")
    titles = [*map(str, getattr(labels, "columns", ()))]
    values = labels.to_numpy() if titles else labels
    return _not_empty(ImageSet(samples_of(images), _labels(values, titles, reading)))


def samples_of(images: Any) -> list[Sample]:
    held = HeldImages(images.__getitem__)
    return [_sample(image, held, index) for index, image in enumerate(images)]


def _sample(image: Any, held: HeldImages, index: int) -> Sample:
    if isinstance(image, Image.Image):
        image.load()  # several threads may read it at once
    named = isinstance(image, str | os.PathLike | Sample)
    return as_sample(image) if named else Sample(held, index)


def _labels(values: Iterable[Any], titles: list[str], reading: Reading) -> list[str]:
    """An image's findings are names, or a row of marks under `titles`, or else under numbers."""
    if not reading.multi_label:
        return [_label(value, index) for index, value in enumerate(values)]
    labels, marked = [], None
    for index, value in enumerate(values):
        row = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(row, list | tuple | set | frozenset):
            labels.append(_as_cell(row) or NO_LABEL)
        elif all(isinstance(item, str) for item in row) and getattr(values, "ndim", 1) == 1:
            labels.append("".join(f"{name}{SEPARATOR}" for name in row) or EMPTY_LIST)
        else:
            marked = marked or mark_reader(titles or [*map(str, range(len(row)))], reading)
            labels.append(marked([*map(_as_cell, row)], f"label {index}"))
    return labels


def _label(value: Any, index: int) -> str:
    if hasattr(value, "item") and np.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    if isinstance(value, str) and value.strip():
        return value.strip()
    if isinstance(value, Real) and float(value).is_integer():
        return str(value if isinstance(value, bool) else int(float(value)))
    several = f"; {ONE_CLASS}" * (isinstance(value, Sized) and not isinstance(value, str))
    raise BicrclError(f"label {index} must be a name or a whole number, not {value!r}{several}")


def _not_empty(images: ImageSet) -> ImageSet:
    if not images:
        raise BicrclError("DATA holds no image")
    return images

"""`make demo`: train, export, predict and time, with the real commands and a small backbone."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image

from bicrcl.cli import common
from bicrcl.data.datasets import read_dataset
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import image_of
from bicrcl.errors import BicrclError
from bicrcl.images import picture_of

BACKBONE = ["--backbone", "facebook/dinov2-small"]
DIGITS = ["--depth", "4", "--image-size", "56"]
OWN_IMAGES = ["--image-size", "112"]

app = common.new_app()


@app.command()
@common.reporting
def main(data: Annotated[Path | None, typer.Argument(help="Else digits.")] = None) -> None:
    Path("build").mkdir(exist_ok=True)
    folder = Path("build", Path(tempfile.mkdtemp(prefix="demo-", dir="build")).name)
    run, bundle = folder / "run", folder / "bundle"
    dataset = read_dataset(data or _write_digits(folder / "digits"))
    train, test = dataset.part("train"), dataset.parts.get("test")
    held_out = [] if test else ["--holdout", "0.3"]
    tasks = min(max(len(train.classes) // 2, 2), len(train.classes), 5)
    size = OWN_IMAGES if data else DIGITS
    _run("bicrcl-train", dataset.path, "--out", run, "--tasks", tasks, *held_out, *BACKBONE, *size)
    _run("bicrcl-export", run, "--out", bundle)
    _run("bicrcl-predict", bundle, *_sample_files(folder, test or train))
    if test:
        _run("bicrcl-eval", bundle, dataset.path)
    _run("bicrcl-bench", "latency", bundle, "--rounds", 5, "--skip", "compiled,resnet")
    print(f"\nTo serve it: {Path(sys.executable).with_name('bicrcl-serve')} {bundle}")


def _run(command: str, *arguments: object) -> None:
    words = [str(argument) for argument in arguments]
    print(f"\n$ {shlex.join([command, *words])}", flush=True)
    if status := subprocess.call([Path(sys.executable).with_name(command), *words]):
        raise typer.Exit(status)


def _write_digits(folder: Path) -> Path:
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise BicrclError("the digits come with scikit-learn; install it, or give DATA") from error
    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / ("train" if index % 4 else "test") / str(label) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255 / 16).astype(np.uint8)).save(path)
    return folder


def _sample_files(folder: Path, test: ImageSet) -> list[object]:
    """One image from each of a few classes. The rows of an `.npz` file become files first."""
    files: list[object] = []
    for sample in test.per_class(1).samples[:4]:
        if not isinstance(sample.file, str):
            files.append(path := folder / f"row{len(files)}.png")
            picture_of(*image_of(sample)).save(path)
        else:
            files.append(sample)
    return files


if __name__ == "__main__":
    app()

"""bicrcl-predict"""

import json
from pathlib import Path
from typing import Annotated

import typer

import bicrcl
from bicrcl.cli import common
from bicrcl.errors import BicrclError, CheckFailed

app = common.new_app()


@app.command(epilog="Example: bicrcl-predict bundle scans/ --json")
@common.reporting
def main(
    model: common.ModelArgument,
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Images, or folders.")],
    as_json: common.JsonOption = False,
    batch_size: common.BatchSizeOption = None,
    frame: common.FrameOption = None,
    device: common.DeviceOption = "auto",
    precision: common.PrecisionOption = "auto",
    backbone: common.BackboneOption = None,
    version: common.VersionOption = False,
) -> None:
    """Label images: one line each, in the order given."""
    from bicrcl.folders import find_images
    from bicrcl.progress import log

    files = []
    for path in paths:
        found = find_images(Path(path)) if Path(path).is_dir() else [path]
        if not found:
            raise BicrclError(f"{path}: holds no images")
        files += found
    if not any(Path(file).exists() for file in files):
        raise BicrclError(f"{files[0]}: no such file or folder")
    predictor = bicrcl.load(model, device=device, precision=precision, backbone=backbone)
    failed = 0
    for result in predictor.stream(files, batch_size, frame=frame):
        if "error" in result:
            failed += 1
            log.warning("%s: %s", result["path"], result["error"])
        if as_json:
            print(json.dumps(result), flush=True)
        elif "error" not in result:
            print(f"{result['path']}\t{result['label']}\t{result['confidence']:.3f}", flush=True)
    if failed:
        raise CheckFailed(f"{failed} of {len(files)} images could not be read")

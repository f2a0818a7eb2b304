"""bicrcl-eval"""

import json

import bicrcl
from bicrcl.cli import common
from bicrcl.cli.common import number
from bicrcl.errors import CheckFailed, listing

app = common.new_app()


@app.command(epilog="Example: bicrcl-eval bundle blood/ --json")
@common.reporting
def main(
    model: common.ModelArgument,
    data: common.DataArgument,
    as_json: common.JsonOption = False,
    images: common.ImagesOption = None,
    image_column: common.ImageColumnOption = None,
    label_column: common.LabelColumnOption = None,
    frame: common.FrameOption = None,
    batch_size: common.BatchSizeOption = None,
    device: common.DeviceOption = "auto",
    precision: common.PrecisionOption = "auto",
    backbone: common.BackboneOption = None,
    version: common.VersionOption = False,
) -> None:
    """Score MODEL on DATA's test part, or on all of DATA if it has no parts."""
    from bicrcl.datasets import read_dataset
    from bicrcl.evaluation import evaluate

    test = read_dataset(
        data, images, image_column=image_column, label_column=label_column, frame=frame
    ).part("test")
    predictor = bicrcl.load(model, device=device, precision=precision, backbone=backbone)
    result = evaluate(predictor, test, data, batch_size)
    if as_json:
        print(json.dumps(result))
    else:
        rows = [[name, c["images"], number(c["recall"])] for name, c in result["per_class"].items()]
        print(common.table([["class", "images", "recall"], *rows]))
        print(
            f"{result['images']} images: accuracy {number(result['accuracy'])}, "
            f"balanced accuracy {number(result['balanced_accuracy'])}"
        )
    if failed := [f"{image['path']}: {image['error']}" for image in result["failed"]]:
        raise CheckFailed(f"the scores leave out images that cannot be read:{listing(failed)}")

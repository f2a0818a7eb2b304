"""The commands of bicrcl-bench that time something."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument

from bicrcl.cli.common import DataArgument, JsonOption, ModelArgument, new_app, reporting
from bicrcl.errors import CheckFailed
from bicrcl.utils.storage import check_output
from bicrcl_bench.cli import text
from bicrcl_bench.speed import options
from bicrcl_export.cli.serve import TritonOption

app = new_app()
Models = Annotated[list[str], Argument(metavar="MODEL...", help="Bundles, or runs to export.")]
Server = Annotated[str, Argument(metavar="URL_OR_BUNDLE", help="A server, or a bundle to serve.")]
Served = Annotated[str, Argument(metavar="BUNDLE", help="To serve on loopback for the test.")]
AnyBundle = Annotated[str | None, Argument(metavar="[BUNDLE]", help="Else a tiny one.")]
AnySlide = Annotated[Path | None, Argument(metavar="SLIDE", help="Else one is generated.")]


@app.command(epilog="Example: bicrcl-bench latency run --data blood/ --out report")
@reporting
def latency(models: Models, asked: options.LatencyOptions, as_json: JsonOption = False) -> None:
    """Time our engines beside the paper's model in PyTorch and as a stock ONNX export.

    With no --data, --images is a folder to time on; with neither, the images are generated.
    """
    if asked.out:
        check_output(asked.out)
    from bicrcl_bench.speed.latency import measure_latency, write_report

    text.show(report := measure_latency(models, asked), text.latency, as_json)
    if asked.out:
        write_report(asked.out, report, text.latency(report))


@app.command(epilog="Example: bicrcl-bench train blood/ --tasks 4")
@reporting
def train(data: DataArgument, asked: options.TrainingOptions, as_json: JsonOption = False) -> None:
    """Time training beside timm's features with scikit-learn's ridge classifier."""
    from bicrcl_bench.speed.training import measure_training

    text.show(measure_training(data, asked), text.training, as_json)


@app.command(epilog="Example: bicrcl-bench update blood/ --updates 300")
@reporting
def update(data: DataArgument, asked: options.UpdatingOptions, as_json: JsonOption = False) -> None:
    """The time, memory and disk of the 1st, 50th, 100th, 300th and last of many updates."""
    from bicrcl_bench.speed.updating import measure_updates

    text.show(measure_updates(data, asked), text.updates, as_json)


@app.command(epilog="Example: bicrcl-bench gpu-check")
@reporting
def gpu_check(asked: options.GpuCheckOptions, as_json: JsonOption = False) -> None:
    """Check every installed GPU path against the CPU, and time it. Needs no data or network."""
    check_output(out := asked.out or Path(time.strftime("gpu-check-%Y%m%d-%H%M%S")))

    from bicrcl_bench.speed.gpu_check import check_gpu
    from bicrcl_bench.speed.latency import write_report

    text.show(report := check_gpu(asked), text.latency, as_json)
    write_report(out, report, text.latency(report))
    if failed := [check["path"] for check in report["checks"] if check["result"] == "FAILED"]:
        raise CheckFailed(f"these paths failed: {'; '.join(failed)}")


@app.command(epilog="Example: bicrcl-bench serve http://127.0.0.1:8000 --images blood/test")
@reporting
def serve(model: Server, asked: options.LoadOptions, as_json: JsonOption = False) -> None:
    """Sweep the load on a server: throughput, latency, errors and the time in each step."""
    from bicrcl_bench.speed.load import measure_load

    text.show(measure_load(model, asked), text.load, as_json)


@app.command(epilog="Example: bicrcl-bench serve-memory bundle")
@reporting
def serve_memory(bundle: Served, triton: TritonOption = None, as_json: JsonOption = False) -> None:
    """How far a server's memory grows under a request of 1 GB, and under uploads that stall."""
    from bicrcl.images import read_file
    from bicrcl_bench.speed.memory import measure_memory
    from bicrcl_bench.speed.samples import sample_files
    from bicrcl_export.service.serve.server import Address, serving

    with serving(bundle, Address.free(), triton) as server:
        found = measure_memory(server, read_file(sample_files(None, 1)[0]))
    text.show(found, text.memory, as_json)


@app.command(epilog="Example: bicrcl-bench decode bundle")
@reporting
def decode(bundle: str, asked: options.DecodingOptions, as_json: JsonOption = False) -> None:
    """Time file to label for each kind of file, beside whole decoding and pydicom or Pillow."""
    from bicrcl_bench.speed.decoding import measure_decoding

    text.show(measure_decoding(bundle, asked), text.decoding, as_json)


@app.command(epilog="Example: bicrcl-bench slides bundle biopsy.svs")
@reporting
def slides(
    model: ModelArgument,
    asked: options.SlideOptions,
    slide: AnySlide = None,
    as_json: JsonOption = False,
) -> None:
    """Time the mapping of a slide, beside its tiles as files, and WSInfer if that is installed."""
    from bicrcl_bench.speed.slides import measure_slide

    text.show(measure_slide(model, slide, asked), text.slides, as_json)


@app.command(epilog="Example: bicrcl-bench mosaic pcam/ --out slides --tile-microns 93 --pixels 96")
@reporting
def mosaic(data: DataArgument, asked: options.MosaicOptions) -> None:
    """Lay labelled images out as slides with outlines, to compare learning from both."""
    from bicrcl_bench.speed.slides_generated import write_mosaics

    count, mpp = write_mosaics(data, asked)
    print(f"Saved {asked.out}: {count} slides at {mpp:.4g} µm a pixel")


@app.command(epilog="Example: bicrcl-bench archive bundle --images blood/ --sizes 10000 --kills 20")
@reporting
def archive(
    asked: options.ArchiveOptions, bundle: AnyBundle = None, as_json: JsonOption = False
) -> None:
    """Time `bicrcl-predict --out`, and check that no mishap changes its rows.

    The mishaps and Ray get the first of the lists.
    """
    from bicrcl_bench.speed.archive import measure_archive

    text.show(report := measure_archive(bundle, asked), text.archive, as_json)
    if wrong := [job["job"] for job in report["jobs"] if not job["same_rows"]]:
        raise CheckFailed(f"the rows are wrong after: {'; '.join(wrong)}")

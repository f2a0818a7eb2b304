"""What each benchmark of speed can be asked."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from bicrcl.config import MAX_BATCH_SIZE
from bicrcl.data.options import Count, MppOption, ReadingOptions, TileMicronsOption
from bicrcl.decisions.options import BatchSizeOption
from bicrcl.run.options import TestOption
from bicrcl.runtime.backends import targets
from bicrcl.runtime.options import BackboneOption, DeviceOption
from bicrcl.utils.validation import Flag, Options, Ordinal, option
from bicrcl_export.options import DecodersOption

Peer = Literal["compiled", "stock", "stock-int8", "run", "openvino", "resnet"]
GpuPath: Any = Literal["compiled", "triton", *targets()]
Clients = Annotated[int, Field(ge=1, le=4096)]
RequestSize = Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE)]
Seconds = Annotated[float, Field(ge=0.1, le=86400)]
Port = Annotated[int, Field(ge=1, le=65535)]
SlideSide = Annotated[int, Field(ge=1024, le=400_000)]
TileSide = Annotated[int, Field(ge=16, le=1024)]
PerSlide = Annotated[int, Field(ge=1, le=4096)]


class LatencyOptions(ReadingOptions):
    data: Path | None = option("Time on its test part, and give accuracy too.", "DATA")
    scored: Count = option("Images to draw from --data.", "N", 1000)
    batch_sizes: list[Count] = option("Else 1,8 on a CPU and 1,8,32,64 on a GPU.", "1,8", ())
    rounds: Count = option("Timed batches; more for batches under 4.", "N", 10)
    skip: list[Peer] = option("compiled, stock, stock-int8, run, openvino or resnet.", "A,B", ())
    decoded: Flag = option("Leave decoding out of the times.")
    out: Path | None = option("For the table, JSON and plot.", "FOLDER")
    device: DeviceOption = "auto"
    backbone: BackboneOption = None


class TrainingOptions(ReadingOptions):
    tasks: Count | None = option("Split the classes into this many tasks.", "N")
    presets: list[str] = option("To time.", "A,B", ("default", "fast"))
    test: TestOption = None
    device: DeviceOption = "auto"
    backbone: str | None = option("In place of ViT-B/16.", "NAME_OR_FOLDER")


class UpdatingOptions(Options):
    updates: Count = option("How many to make.", "N", 3)
    learnt: Count = option("Images in the first run.", "N", 500)
    lesson: Count = option("Images in each update.", "N", 30)
    between: Count | None = option("Images in those that are not shown, to save time.", "N")
    reference: Count = option("Images for the gate.", "N", 150)
    folder: Path | None = option("Keeps the work, so that a later call goes on with it.", "FOLDER")
    prepare: bool = option("Stop before the updates that are timed.", default=False)
    preset: str = option("Of the run.", default="fast")
    backbone: str | None = option("In place of the preset's.", "NAME_OR_FOLDER")


class GpuCheckOptions(Options):
    out: Path | None = option("For the report; else gpu-check-DATE-TIME.", "FOLDER")
    device: Literal["cuda", "cpu"] = option("cpu rehearses the check.", default="cuda")
    backbone: str | None = option("In place of a random ViT-B.", "NAME_OR_FOLDER")
    triton: Path | None = option("An installed Triton; else any that is found.", "FOLDER")
    skip: list[GpuPath] = option("compiled, triton, or a target such as tensorrt.", "A,B", ())


class LoadOptions(Options):
    images: Path | None = option("To send; else generated JPEGs.", "FOLDER")
    concurrency: list[Clients] = option("Requests in flight.", "1,4,16", (1, 4, 16))
    batch_size: RequestSize = option("Images per request.", "N", 1)
    seconds: Seconds = option("Each run ends after this.", default=10)
    requests: Count = option("Or after so many requests.", "N", 100_000)
    protocol: Literal["http", "grpc"] = option("What carries the load.", default="http")
    grpc_port: Port = option("With a URL and --protocol grpc: the server's.", "N", 8001)
    triton: Path | None = option("An installed Triton; else one for the CPU, from PyPI.", "FOLDER")
    decoders: DecodersOption = None
    pipeline_only: Flag = option("With a bundle: its encoder and heads do no work.")


class DecodingOptions(Options):
    images: Path | None = option("Enlarge these, and compare their labels too.", "FOLDER")
    compared: Count = option("How many of them.", "N", 300)
    url: str | None = option("Also time this server of the same bundle.", "URL")
    rounds: Count = option("How often each is timed; the best counts.", "N", 5)
    python_only: Flag = option("Leave out the command and the archive job.")


class SlideOptions(Options):
    images: Path | None = option("The tiles to generate it from.", "FOLDER")
    side: SlideSide = option("Its side.", "PX", 12288)
    mpp: MppOption = None
    tile_microns: TileMicronsOption = None
    rounds: Count = option("How often each is timed.", "N", 3)
    skip: list[Literal["files", "wsinfer"]] = option("files or wsinfer.", "A,B", ())
    device: DeviceOption = "auto"


class MosaicOptions(ReadingOptions):
    out: Path = option("For the slides and their outlines.", "FOLDER", ...)
    pixels: TileSide = option("An image's side on a slide.", "PX", 224)
    per_slide: PerSlide = option("The most images on one.", "N", 400)
    jpeg: Flag = option("Compress them with loss, as scanners do.")


class ArchiveOptions(Options):
    images: Path | None = option("The lists repeat these; else generated ones.", "FOLDER")
    sizes: list[Count] = option("The lists' lengths.", "N,...", (10_000,))
    kills: Ordinal = option("Also kill a job at this many random moments.", "N", 0)
    full_disk: Path | None = option("Also fill this small disk up under that job.", "FOLDER")
    nodes: Ordinal = option("Also use a Ray cluster of so many nodes here, and kill one.", "N", 0)
    batch_size: BatchSizeOption = None

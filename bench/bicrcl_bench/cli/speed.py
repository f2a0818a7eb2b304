"""bicrcl-bench latency, train, gpu-check, serve and serve-memory"""

import contextlib
import json
import time
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from bicrcl.cli import common
from bicrcl.config import MAX_BATCH_SIZE
from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.utils.formatting import number, table
from bicrcl.utils.storage import atomic_folder, check_output
from bicrcl_export.cli.serve import DecodersOption, TritonOption

app = common.new_app()
SAMPLE = 1024  # files to draw for timing
MAX_CLIENTS = 4096


@app.command(epilog="Example: bicrcl-bench latency run --data blood/ --out report")
@common.reporting
@common.reads_data
def latency(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL...", help="Bundles, or runs to export for every engine here."),
    ],
    reading: common.Reading,
    data: Annotated[
        Path | None, Option(metavar="DATA", help="Time on its test part, and give accuracy too.")
    ] = None,
    scored: Annotated[int, Option(min=1, help="Images to draw from --data.")] = 1000,
    batch_sizes: Annotated[
        str | None, Option(metavar="1,8", help="1,8 on a CPU and 1,8,32,64 on a GPU, unless set.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Timed batches; more for batches under 4.")] = 10,
    skip: Annotated[
        str | None,
        Option(metavar="NAME,...", help="compiled, stock, stock-int8, run, openvino or resnet."),
    ] = None,
    decoded: Annotated[bool, Option("--decoded", help="Leave decoding out of the times.")] = False,
    out: Annotated[Path | None, Option(help="A folder for the table, JSON and plot.")] = None,
    device: common.DeviceOption = "auto",
    backbone: common.BackboneOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Time our engines beside the paper's model in PyTorch and as a stock ONNX export.

    With no --data, --images is a folder to time on; with neither, the images are generated.
    """
    import numpy as np

    from bicrcl.data.datasets import read_dataset
    from bicrcl.data.scanning import check_readable
    from bicrcl_bench.speed.report import as_text, write_report
    from bicrcl_bench.speed.samples import sample_files

    sizes = common.split_numbers(batch_sizes, "--batch-sizes")
    if out is not None:
        check_output(out)
    test, train, images = None, None, reading.get("images")
    if data is not None:
        dataset, random = read_dataset(data, **reading), np.random.RandomState(0)
        test = dataset.part("test").shuffled(random)
        if "train" in dataset.parts:
            train = dataset.part("train").shuffled(random)
        test = test.take(range(min(scored, len(test))))
        check_readable(test.samples)
    files = sample_files(images, SAMPLE) if test is None else test.samples

    from bicrcl_bench.speed.latency import measure_latency

    skipped = common.split_names(skip) or []
    report = measure_latency(
        models, files, test, sizes, rounds, device, backbone, skipped, decoded, train
    )
    report["images"] = str(data or images or "generated")
    print(json.dumps(report) if as_json else as_text(report))
    if out is not None:
        with atomic_folder(out) as draft:
            write_report(draft, report)


@app.command(epilog="Example: bicrcl-bench train blood/ --tasks 4")
@common.reporting
@common.reads_data
def train(
    data: common.DataArgument,
    tasks: Annotated[int | None, Option(help="Split the classes into this many tasks.")] = None,
    presets: Annotated[str, Option(metavar="NAME,...", help="To time.")] = "default,fast",
    *,
    reading: common.Reading,
    test: common.TestOption = None,
    device: common.DeviceOption = "auto",
    backbone: Annotated[
        str | None, Option(metavar="NAME_OR_FOLDER", help="In place of ViT-B/16.")
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Time training beside timm's features with scikit-learn's ridge classifier."""
    from bicrcl_bench.speed.report import training_as_text
    from bicrcl_bench.speed.training import measure_training

    options, names = reading | {"tasks": tasks, "test": test}, common.split_names(presets) or []
    report = measure_training(data, options, names, backbone, device)
    print(json.dumps(report) if as_json else training_as_text(report))


@app.command(epilog="Example: bicrcl-bench gpu-check")
@common.reporting
def gpu_check(
    out: Annotated[
        Path | None, Option(help="A folder for the report; else gpu-check-DATE-TIME.")
    ] = None,
    device: Annotated[Literal["cuda", "cpu"], Option(help="cpu rehearses the check.")] = "cuda",
    backbone: Annotated[
        str | None, Option(metavar="NAME_OR_FOLDER", help="In place of a random ViT-B.")
    ] = None,
    triton: Annotated[
        Path | None, Option(metavar="FOLDER", help="An installed Triton; else any that is found.")
    ] = None,
    skip: Annotated[
        str | None, Option(metavar="NAME,...", help="compiled, tensorrt or triton.")
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Check every installed GPU path against the CPU, and time it. Needs no data or network."""
    check_output(out := out or Path(time.strftime("gpu-check-%Y%m%d-%H%M%S")))

    from bicrcl.utils.progress import log
    from bicrcl_bench.speed.gpu_check import check_gpu
    from bicrcl_bench.speed.report import as_text, write_report

    report = check_gpu(device, backbone, triton, common.split_names(skip) or [])
    print(json.dumps(report) if as_json else as_text(report))
    with atomic_folder(out) as draft:
        write_report(draft, report)
    log.info("The report is in %s", out)
    if failed := [check["path"] for check in report["checks"] if check["result"] == "FAILED"]:
        raise CheckFailed(f"these paths failed: {'; '.join(failed)}")


@app.command(epilog="Example: bicrcl-bench serve http://127.0.0.1:8000 --images blood/test")
@common.reporting
def serve(
    model: Annotated[
        str, Argument(metavar="URL_OR_BUNDLE", help="A server, or a bundle to serve for the test.")
    ],
    images: Annotated[Path | None, Option(help="A folder to send; else generated JPEGs.")] = None,
    concurrency: Annotated[str, Option(metavar="1,4,16", help="Requests in flight.")] = "1,4,16",
    batch_size: Annotated[int, Option(min=1, max=MAX_BATCH_SIZE, help="Images per request.")] = 1,
    seconds: Annotated[float, Option(min=0.1, max=86400, help="Each run ends after this.")] = 10,
    requests: Annotated[int, Option(min=1, help="Or after so many requests.")] = 100_000,
    protocol: Annotated[Literal["http", "grpc"], Option(help="What carries the load.")] = "http",
    grpc_port: Annotated[
        int, Option(min=1, max=65535, help="With a URL and --protocol grpc: the server's.")
    ] = 8001,
    triton: TritonOption = None,
    decoders: DecodersOption = None,
    pipeline_only: Annotated[
        bool, Option("--pipeline-only", help="With a bundle: its encoder and heads do no work.")
    ] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Sweep the load on a server: throughput, latency, errors and the time in each step."""
    from bicrcl.images import read_file
    from bicrcl_bench.speed.hollow import hollow_copy
    from bicrcl_bench.speed.load import sweep
    from bicrcl_bench.speed.samples import bench_folder, sample_files
    from bicrcl_bench.speed.traffic import OUTCOMES
    from bicrcl_export.service.serve.server import Address, allow_many_connections, serving

    clients = common.split_numbers(concurrency, "--concurrency") or []
    if max(clients) > MAX_CLIENTS:
        raise BicrclError(f"--concurrency is at most {MAX_CLIENTS}, not {max(clients)}")
    files = [read_file(file) for file in sample_files(images, SAMPLE // 4)]
    with contextlib.ExitStack() as stack:
        allow_many_connections()
        processes, resize = [], "auto"
        if "://" not in model:
            if pipeline_only:
                folder = stack.enter_context(bench_folder())
                model = str(hollow_copy(model, folder / "bundle"))
            server = stack.enter_context(serving(model, Address.free(), triton, decoders))
            model, processes = server.url, [server.process.pid, server.relay.pid]
            resize, grpc_port = server.live.manifest.resize, server.address.ports["grpc"]
        elif triton or decoders or pipeline_only:
            raise BicrclError("--triton, --decoders and --pipeline-only need a bundle, not a URL")
        port = grpc_port if protocol == "grpc" else None
        report = sweep(
            model, files, clients, batch_size, seconds, requests, processes, resize, port
        )
    if as_json:
        print(json.dumps(report))
        return
    runs, figures = report["results"], ("images_per_second", "p50_ms", "p95_ms", "p99_ms")
    costs = ("server_cpu_ms_per_image", "client_cpu_ms_per_image")
    rows = [
        [r["concurrency"], r["requests"], r["errors"], *(number(r[k]) for k in figures + costs)]
        for r in runs
    ]
    titles = ["concurrency", "requests", "errors", "images/s", "p50 ms", "p95 ms", "p99 ms"]
    titles += ["server CPU ms", "client CPU ms"]
    print(table([titles, *rows]), end="\n\n")
    rows = [
        [r["concurrency"], *(r[outcome] for outcome in OUTCOMES), number(r["longest_wait_seconds"])]
        for r in runs
    ]
    print(table([["concurrency", *OUTCOMES, "longest wait s"], *rows]), end="\n\n")
    rows = [
        [step, run["concurrency"], *map(number, spent.values())]
        for run in runs
        for step, spent in run["steps"].items()
    ]
    print(table([["step", "concurrency", "queue ms", "compute ms", "mean batch"], *rows]))
    for run in runs:
        for cause, count in run["causes"].items():
            print(f"At concurrency {run['concurrency']}, {count} times: {cause}")
    rate = report["decoded_per_second_per_core"]
    print(f"Triton {report['triton']}. One core here decodes {rate:.0f} of these images a second.")


@app.command(epilog="Example: bicrcl-bench serve-memory bundle")
@common.reporting
def serve_memory(
    bundle: Annotated[str, Argument(metavar="BUNDLE", help="To serve on loopback for the test.")],
    triton: TritonOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """How far a server's memory grows under a request of 1 GB, and under uploads that stall."""
    from bicrcl.images import read_file
    from bicrcl_bench.speed.memory import measure_memory
    from bicrcl_bench.speed.samples import sample_files
    from bicrcl_export.service.serve.server import Address, serving

    with serving(bundle, Address.free(), triton) as server:
        found = measure_memory(server, read_file(sample_files(None, 1)[0]))
    rows = [[title.replace("_", " ") for title in found[0]], *([*row.values()] for row in found)]
    print(json.dumps(found) if as_json else table(rows))

"""bicrcl-export and bicrcl-serve"""

import contextlib
import signal
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bicrcl.cli import common
from bicrcl.errors import CheckFailed
from bicrcl.machine import Device
from bicrcl_export.api import export

export_app = common.new_app()
serve_app = common.new_app()


@export_app.command(epilog="Example: bicrcl-export run --out bundle --check blood/")
@common.reporting
def export_command(
    run: Annotated[Path, Argument(metavar="RUN", help="A run from bicrcl-train.")],
    out: Annotated[Path, Option(metavar="BUNDLE", help="The new bundle's folder.")],
    precision: Annotated[str, Option(metavar="auto|fp32", help="Of the encoder.")] = "auto",
    check: Annotated[
        Path | None, Option(metavar="DATA", help="Also compare bundle and run on these images.")
    ] = None,
    images: common.ImagesOption = None,
    name: Annotated[str, Option(help="The Triton model's name.")] = "bicrcl",
    device: Annotated[Device, Option(help="Where the bundle will serve.")] = "auto",
    backbone: common.BackboneOption = None,
    version: common.VersionOption = False,
) -> None:
    """Fold a run into ONNX graphs and a Triton model repository, checked against PyTorch."""
    description = export(
        run,
        out,
        precision=precision,
        name=name,
        check=check,
        images=images,
        device=device,
        backbone=backbone,
    )
    print(_describe_check(description["check"]))
    size = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    learners = (
        "both learners" if len(description["learners"]) == 2 else "one learner (they are equal)"
    )
    print(
        f"Saved {out}: {len(description['classes'])} classes, {learners}, "
        f"{description['precision']} for {description['device']}, {size / 1e6:.1f} MB"
    )


def _describe_check(check: dict[str, Any]) -> str:
    sizes = ", ".join(map(str, check["batch_sizes"]))
    text = (
        f"Checked against PyTorch at batch sizes {sizes}: no NaN; logits differ by at most "
        f"{check['largest_logit_difference']:.1e} (limit {check['tolerance']:g})\n"
    )
    if not (data := check["data"]):
        return text + "Accuracy was not checked, as the images were generated; use --check DATA."
    return text + (
        f"Same label on {data['same_label']} of {data['images']} images; accuracy "
        f"{data['run_accuracy']:.2f} for the run, {data['bundle_accuracy']:.2f} for the bundle"
    )


@serve_app.command(epilog="Example: bicrcl-serve bundle --http-port 8000")
@common.reporting
def serve_command(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="A bundle from bicrcl-export.")],
    host: Annotated[str, Option(help="Triton has no authentication: take care.")] = "127.0.0.1",
    http_port: Annotated[int, Option(min=1, max=65535)] = 8000,
    grpc_port: Annotated[int, Option(min=1, max=65535)] = 8001,
    metrics_port: Annotated[int, Option(min=1, max=65535)] = 8002,
    version: common.VersionOption = False,
) -> None:
    """Serve a bundle from NVIDIA's Triton on the CPU, with no Docker. Ctrl-C stops it."""
    from bicrcl.bundle import Version
    from bicrcl_export.serve import Address, serving

    live = Version.live(bundle)
    address = Address(host, {"http": http_port, "grpc": grpc_port, "metrics": metrics_port})
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), serving(live, address) as server:
        print(
            f"Ready: model {live.name}, version {live.number}\n"
            f"  HTTP     http://{address.of('http')}/v2/models/{live.name}/infer\n"
            f"  gRPC     {address.of('grpc')}\n"
            f"  metrics  http://{address.of('metrics')}/metrics",
            flush=True,
        )
        raise CheckFailed(f"Triton stopped by itself, with status {server.wait()}")

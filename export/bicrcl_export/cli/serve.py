"""bicrcl-serve"""

import contextlib
import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bicrcl.cli import common
from bicrcl.errors import CheckFailed
from bicrcl_export.options import DecodersOption
from bicrcl_export.service.serve.uploads import MAX_REQUEST_MB

app = common.new_app()
TritonOption = Annotated[
    Path | None,
    Option(metavar="FOLDER", help="An installed Triton; else one for the CPU, from PyPI."),
]


@app.command(epilog="Example: bicrcl-serve bundle --http-port 8000")
@common.reporting
def main(
    bundle: Annotated[
        str, Argument(metavar="BUNDLE", help="A bundle, or BUNDLE@VERSION to stay on that one.")
    ],
    host: Annotated[str, Option(help="Triton has no authentication: take care.")] = "127.0.0.1",
    http_port: Annotated[int, Option(min=1, max=65535)] = 8000,
    grpc_port: Annotated[int, Option(min=1, max=65535)] = 8001,
    metrics_port: Annotated[int, Option(min=1, max=65535)] = 8002,
    decoders: DecodersOption = None,
    max_request_mb: Annotated[
        int, Option(min=1, max=2000, help="A larger request is refused.")
    ] = MAX_REQUEST_MB,
    triton: TritonOption = None,
) -> None:
    """Serve a bundle from NVIDIA's Triton, and follow its live version. Ctrl-C stops it."""
    from bicrcl_export.service.serve.server import Address, serving

    address = Address(host, {"http": http_port, "grpc": grpc_port, "metrics": metrics_port})
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if stop != signal.SIGHUP or signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        serving(bundle, address, triton, decoders, max_request_mb) as server,
    ):
        print(
            f"Ready: model {server.live.name}, version {server.live.number}\n"
            f"  HTTP     {server.url}/infer\n"
            f"  gRPC     {address.of('grpc')}\n"
            f"  metrics  http://{address.of('metrics')}/metrics\n"
            f"  try      bicrcl-predict {server.url} IMAGE",
            flush=True,
        )
        for live in server.follow(bundle):
            print(f"Serving version {live.number}", flush=True)
        raise CheckFailed(f"Triton stopped by itself, with status {server.process.returncode}")

"""A real Triton server, on loopback."""

import contextlib
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

import bicrcl
from bicrcl_export import export
from support import command, contents, executable, free_ports

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or sys.version_info >= (3, 13),
    reason="Triton from PyPI needs Linux and Python 3.11 or 3.12",
)
CLIENTS = {"http": tritonclient.http, "grpc": tritonclient.grpc}


@contextlib.contextmanager
def serve(bundle):
    ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True))
    flags = [f"--{service}-port={port}" for service, port in ports.items()]
    arguments = [executable("bicrcl-serve"), bundle, *flags]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("Ready")
            yield process, ports
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def ports(bundle):
    before = contents(bundle)
    with serve(bundle) as (_, ports):
        yield ports
    assert contents(bundle) == before


def infer(ports, protocol, images):
    module = CLIENTS[protocol]
    tensor = module.InferInput("image", [len(images), 1], "BYTES")
    data = [image if isinstance(image, bytes) else Path(image).read_bytes() for image in images]
    tensor.set_data_from_numpy(np.array(data, object)[:, None])
    with module.InferenceServerClient(f"127.0.0.1:{ports[protocol]}") as client:
        return client.infer("bicrcl", [tensor])


def assert_same_answers(response, expected):
    def column(name):
        return response.as_numpy(name).tolist()

    assert column("label") == [[r["label"].encode()] for r in expected]
    assert column("classes") == [[name.encode() for name in r["probabilities"]] for r in expected]
    assert column("version") == [[1]] * len(expected)
    rows = [list(r["probabilities"].values()) for r in expected]
    np.testing.assert_allclose(column("probabilities"), rows, atol=1e-4)
    for name in ("confidence", "disagreement"):
        np.testing.assert_allclose(column(name), [[r[name]] for r in expected], atol=1e-3)


@pytest.mark.parametrize("protocol", CLIENTS)
@pytest.mark.parametrize("count", [1, 24])
def test_triton_gives_the_bundles_answers(ports, bundle, files, protocol, count):
    expected = bicrcl.load(bundle, device="cpu").predict(files[:count])
    assert_same_answers(infer(ports, protocol, files[:count]), expected)


def test_requests_are_batched_and_a_bad_image_fails_alone(ports, bundle, files):
    expected = bicrcl.load(bundle, device="cpu").predict(files)

    def ask(i):
        rows = slice(i % 20, i % 20 + 1 + i % 3)
        if i % 7:
            assert_same_answers(infer(ports, "grpc", files[rows]), expected[rows])
        else:
            with pytest.raises(InferenceServerException, match="image 1: not an image"):
                infer(ports, "grpc", [files[0], b"junk"])

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, range(300)))
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{ports['grpc']}") as client:
        (encoder,) = client.get_inference_statistics("bicrcl_encoder_v1").model_stats
    assert encoder.execution_count < encoder.inference_stats.success.count


def test_it_listens_on_loopback_only(ports):
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [
        line.split()
        for table in tables
        if table.exists()
        for line in table.read_text().splitlines()
    ]
    for port in ports.values():
        (address,) = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")]
        assert address.split(":")[0].endswith("0100007F")


def test_a_port_in_use_is_explained(ports, bundle):
    done = command("bicrcl-serve", bundle, "--http-port", ports["http"], status=2)
    assert "--http-port" in done.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_the_server_stops_with_the_command(bundle, stop):
    with serve(bundle) as (process, ports):
        process.send_signal(stop)
        assert process.wait(60) == (0 if stop == signal.SIGINT else -stop)
    with pytest.raises(ConnectionRefusedError):
        for _ in range(300):
            socket.create_connection(("127.0.0.1", ports["http"])).close()
            time.sleep(0.1)


def test_real_blood_cells_from_training_to_triton(real_data, tmp_path):
    options = {"depth": 3, "image_size": 96, "epochs": 1, "projection": 512}
    model = bicrcl.train(real_data / "blood", tmp_path / "run", tasks=4, device="cpu", **options)
    assert model.metrics["acc_last"] > 75
    export(tmp_path / "run", tmp_path / "bundle", precision="fp32", device="cpu")
    files = sorted((real_data / "blood" / "test").rglob("*.jpg"))[::8]
    expected = bicrcl.load(tmp_path / "bundle", device="cpu").predict(files)
    assert [r["label"] for r in expected] == [r["label"] for r in model.predict(files)]
    with serve(tmp_path / "bundle") as (_, ports):
        assert_same_answers(infer(ports, "http", files), expected)

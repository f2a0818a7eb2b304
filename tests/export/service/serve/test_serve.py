"""A real Triton server, on loopback."""

import base64
import contextlib
import itertools
import json
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

import bicrcl
from bicrcl.runtime.client import Client, Refused, infer_body
from bicrcl_bench.speed import memory
from bicrcl_bench.speed.traffic import send_traffic
from bicrcl_export import export
from bicrcl_export.service.serve.server import SHARED_MEMORY
from serving import (
    CLIENTS,
    TRITON_FLAGS,
    assert_same_answers,
    assert_takes_standard_calls,
    eventually,
    infer,
    needs_triton,
    relay_before,
    serve,
)
from support import (
    CLASSES,
    ROOT,
    command,
    contents,
    json_lines,
    picture,
    probabilities,
    some_pixels,
)

pytestmark = needs_triton


@pytest.fixture(scope="module")
def ports(bundle, tmp_path_factory):
    bundle = shutil.copytree(bundle, tmp_path_factory.mktemp("served") / "bundle")
    before = contents(bundle)
    with serve(bundle, "--decoders", 2, "--max-request-mb", 3) as (_, ports):
        yield ports
    assert contents(bundle) == before


@pytest.mark.parametrize("protocol", CLIENTS)
@pytest.mark.parametrize("count", [1, 24])
def test_triton_gives_the_bundles_answers(ports, bundle, files, protocol, count):
    expected = bicrcl.load(bundle, device="cpu").predict(files[:count])
    assert_same_answers(infer(ports, protocol, files[:count]), expected)


def test_any_output_can_be_asked_for_and_the_version_pinned(ports, files):
    assert_takes_standard_calls(ports, files)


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


def url(ports):
    return f"http://127.0.0.1:{ports['http']}"


def test_clients_may_decode_for_themselves(ports, bundle):
    pixels = some_pixels(5)
    assert_same_answers(infer(ports, "grpc", pixels), bicrcl.load(bundle).predict(pixels))
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{ports['grpc']}") as client:
        assert client.get_model_config("bicrcl_decode_v1").config.instance_group[0].count == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty file"),
        (b"P6 9000 9000 255 ", "over 80,000,000 pixels"),
        (b"P6 99999 99999 255 ", "over 80,000,000 pixels"),
    ],
)
def test_the_cause_is_named(ports, content, cause):
    with pytest.raises(InferenceServerException, match=f"image 0: .*{cause}"):
        infer(ports, "http", [content])


@pytest.mark.parametrize(
    "encode",
    [
        base64.b64encode,
        base64.encodebytes,
        lambda data: base64.urlsafe_b64encode(data).rstrip(b"="),
        lambda data: b"data:image/png;base64," + base64.b64encode(data),
    ],
    ids=["plain", "lines", "url-safe", "data url"],
)
def test_json_takes_base64(ports, files, encode):
    client, content = Client(url(ports)), Path(files[7]).read_bytes()

    def ask(data):
        tensor = {"name": "image", "datatype": "BYTES", "shape": [1, 1], "data": [data.decode()]}
        return client.call("models/bicrcl/infer", json.dumps({"inputs": [tensor]}).encode())

    found = {output["name"]: output["data"] for output in ask(encode(content))["outputs"]}
    assert found["probabilities"] == client.infer([content])["probabilities"][0].tolist()
    with pytest.raises(Refused, match="image 0: truncated PNG"):
        ask(encode(content[:300]))


def padded(file, size):
    """A decoder ignores what follows an image."""
    return Path(file).read_bytes().ljust(size, b"\0")


@pytest.mark.parametrize(
    ("protocol", "options"),
    [
        ("http", {}),
        ("http", {"request_compression_algorithm": "gzip"}),
        ("http", {"request_compression_algorithm": "deflate"}),
        ("grpc", {}),
        ("grpc", {"compression_algorithm": "gzip"}),
        ("grpc", {"compression_algorithm": "deflate"}),
    ],
)
def test_a_request_over_the_limit_is_refused(ports, files, protocol, options):
    with pytest.raises(InferenceServerException, match=r"limit of 3 MB.*--max-request-mb"):
        infer(ports, protocol, [padded(files[0], 3_000_001)], **options)
    found = infer(ports, protocol, [padded(files[0], 2_999_000)], **options)
    assert found.as_numpy("label").tolist() == [[b"ant"]]


def test_a_refusal_leaves_the_other_calls_of_a_channel_alone(ports, files):
    def tensors(size):
        tensor = tritonclient.grpc.InferInput("image", [1, 1], "BYTES")
        return [tensor.set_data_from_numpy(np.array([[padded(files[0], size)]], object))]

    def ask(size):
        try:
            return client.infer("bicrcl", tensors(size)).as_numpy("label").item()
        except InferenceServerException as error:
            return error.status()

    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{ports['grpc']}") as client:
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(ask, [0, 2_000_000, 9_000_000] * 20))
        assert found == [b"ant", b"ant", "StatusCode.RESOURCE_EXHAUSTED"] * 20
        replies = queue.Queue()
        client.start_stream(lambda result, error: replies.put(error or result.as_numpy("label")))
        for size, expected in [(0, "ant"), (2_000_000, "ant"), (9_000_000, "limit of 3 MB")]:
            client.async_stream_infer("bicrcl", tensors(size))
            assert expected in str(replies.get(timeout=60))


@pytest.mark.parametrize("protocol", CLIENTS)
def test_large_requests_take_turns_when_room_is_short(ports, files, protocol):
    flags = {"clients": 12, "seconds": 60, "requests": 36}
    with relay_before(ports, LEAST_ROOM=0) as (_, near):
        port = near["grpc"] if protocol == "grpc" else None
        found = send_traffic(
            Client(url(near)), [[padded(files[0], 2_500_000)]], **flags, grpc_port=port
        )
    assert found.outcomes == {"answered": 36}


def test_the_bench_stalls_uploads_which_are_closed_while_others_are_answered(
    ports, files, monkeypatch
):
    monkeypatch.setattr(memory, "TRIALS", {"stalls": (4, 2, 1)})
    with relay_before(ports, LEAST_ROOM=0, IDLE_SECONDS=1.5, YIELD_SECONDS=0.5) as (relay, near):
        server = Mock(process=relay, relay=relay, url=url(near), address=Mock(ports=near))
        found = memory.measure_memory(server, Path(files[0]).read_bytes())
    assert [(row["protocol"], row["refused"], row["others_failed"]) for row in found] == [
        ("http", 4, 0),
        ("grpc", 4, 0),
    ]
    assert all(row["others_answered"] for row in found)


def test_our_client_splits_its_batches_to_fit(ports, files):
    images = [padded(file, 1_400_000) for file in files[:13]]
    images[5], images[9] = padded(files[5], 4_000_000), b"junk"
    model = bicrcl.load(url(ports))
    found, expected = model.predict(images, 13), model.predict(files[:13])
    assert "--max-request-mb" in found[5]["error"] and "not an image" in found[9]["error"]
    rows = [row for row in range(13) if row not in (5, 9)]
    found, expected = (probabilities([some[row] for row in rows]) for some in (found, expected))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("route", "flags", "status", "said"),
    [
        ("health/ready", "--http1.0", 200, ""),
        ("health/ready", "--http1.0 -H Connection:keep-alive", 200, ""),
        ("models/bicrcl", "--http1.0", 200, '"versions":["1"]'),
        ("models/bicrcl/infer", "-F image=@small", 415, "JSON with the file in base64"),
        ("models/bicrcl/infer", "--data-binary @small", 415, "JSON with the file in base64"),
        (
            "models/bicrcl/infer",
            "--data-binary @small -H Inference-Header-Content-Length:0",
            200,
            "ant",
        ),
        ("models/bicrcl/infer", "--data-binary @large -H Expect:100-continue", 413, "3 MB"),
        ("models/bicrcl/infer", "--data-binary @large -H Transfer-Encoding:chunked", 413, "3 MB"),
    ],
)
def test_curl_gets_an_answer_or_is_told_what_to_send(
    ports, files, tmp_path, route, flags, status, said
):
    for name, size in (("small", 0), ("large", 4_000_000)):
        (tmp_path / name).write_bytes(padded(files[0], size))
    curl = [
        "curl",
        "-sS",
        "--noproxy",
        "*",
        "--max-time",
        "60",
        "-w",
        "%{http_code}",
        *flags.split(),
    ]
    found = subprocess.check_output([*curl, f"{url(ports)}/v2/{route}"], cwd=tmp_path)
    assert int(found[-3:]) == status and said.encode() in found


def test_the_client_keeps_several_requests_in_flight(ports, bundle, files, monkeypatch):
    model, together = bicrcl.load(url(ports)), threading.Barrier(6, timeout=60)
    send = model.client.infer
    monkeypatch.setattr(model.client, "infer", lambda batch: (together.wait(), send(batch))[1])
    found = model.predict(files, 4)
    assert [r["path"] for r in found] == files
    expected = probabilities(bicrcl.load(bundle).predict(files))
    np.testing.assert_allclose(probabilities(found), expected, atol=1e-4)


def test_a_url_is_a_model(ports, bundle, data, files, tmp_path):
    (tmp_path / "cut.png").write_bytes(Path(files[0]).read_bytes()[:200])
    paths = [files[0], tmp_path / "cut.png", files[5], tmp_path / "none.png", tmp_path / "cut.png"]
    served, local = (
        json_lines(command("bicrcl-predict", model, *paths, "--json", status=1))
        for model in (f"{url(ports)}/v2/models/bicrcl", bundle)
    )
    for key in ("path", "label", "error"):
        assert [r.get(key) for r in served] == [r.get(key) for r in local]
    (served,), (local,) = (
        json_lines(command("bicrcl-eval", model, data, "--json")) for model in (url(ports), bundle)
    )
    assert (served.pop("learnt"), local.pop("learnt")) == (None, 0)  # a server cannot tell
    assert served == local
    served, local = (
        bicrcl.load(model).predict(some_pixels(70, 50), 99) for model in (url(ports), bundle)
    )
    np.testing.assert_allclose(probabilities(served), probabilities(local), atol=1e-4)


def test_a_pass_against_the_server_counts_for_its_version(ports, staged, data):
    flags = ["--against", url(ports), "--margin", 100]
    command("bicrcl-eval", f"{staged}@2", data, *flags)
    assert command("bicrcl-release", staged, "promote", "--gated").stdout == "Version 2 is live\n"


def site_gauges(ports):
    """By site, as Prometheus would read its name, and then by gauge."""
    with urllib.request.urlopen(f"http://127.0.0.1:{ports['metrics']}/metrics") as response:
        text = response.read().decode()
    found = defaultdict(dict)
    line = r'(?m)^bicrcl_site_(\w+)\{model="bicrcl",site=(".*"),version="1"\} (\S+)$'
    for name, site, value in re.findall(line, text):
        found[json.loads(site)][name] = float(value)
    return found


def gauges_after(ports, site, **expected):
    """Read anew, since even one reading takes the gauges in turn. `images` is set last."""
    eventually(lambda: expected.items() <= site_gauges(ports)[site].items())
    return site_gauges(ports)[site]


def test_each_site_has_the_alarms_of_a_summary_until_its_images_are_usual_again(
    ports, bundle, data
):
    usual = sorted((data / "train").rglob("*.png"))
    tinted = [(picture(label, 0) * [1, 0.5, 1]).astype(np.uint8)[:20] for label in CLASSES * 5]
    lab = bicrcl.load(f"{url(ports)}?site=lab")
    lab.predict(tinted)
    infer(ports, "grpc", usual[::3], parameters={"site": "home"})
    for site, images, pixels in (("lab", tinted, 20 * 48), ("home", usual[::3], 40 * 48)):
        found, expected = gauges_after(ports, site, images=len(images)), bicrcl.load(bundle)
        expected = expected.summarise(images)
        for name in ("shift", "shift_limit"):
            assert found[name] == pytest.approx(expected[name], abs=1e-3)
        assert 100 * found["unfamiliar_ratio"] == pytest.approx(expected["unfamiliar"])
        assert found["shift_alarm"] == found["unfamiliar_alarm"] == (site == "lab")
        assert found["pixels"] == pixels
    lab.predict(usual * 2)
    found = gauges_after(ports, "lab", shift_alarm=0, unfamiliar_alarm=0, pixels=40 * 48)
    assert found["images"] <= 128


def test_a_site_s_name_stays_text_and_there_are_only_so_many(ports, files):
    names = {'a"} 1\\ é': 'a"} 1\\ é', "two\nlines\t": "two?lines?", "x" * 999: "x" * 64, 7: "7"}
    for protocol, name in itertools.product(CLIENTS, names):
        infer(ports, protocol, files[:1], parameters={"site": name})
    for shown in names.values():
        gauges_after(ports, shown, images=2)
    body, length = infer_body([Path(files[0]).read_bytes()], "??")
    Client(url(ports)).call("models/bicrcl/infer", body.replace(b"??", b"\xff\xfe", 1), length)
    for number in range(40):
        infer(ports, "http", some_pixels(1), parameters={"site": f"site {number}"})

    def counted():
        found = site_gauges(ports)
        sites = ["(others)", *(site for site in found if site.startswith("site "))]
        return sum(found[site].get("images", 0) for site in sites)

    eventually(lambda: counted() == 1 + 40)  # the gauges are set site by site
    assert site_gauges(ports)["(others)"]["images"] > 40 - 32
    assert len(site_gauges(ports).keys() - {"", "(others)"}) == 32
    with pytest.raises(bicrcl.BicrclError, match="only site=NAME"):
        bicrcl.load(f"{url(ports)}?sight=lab")


def test_a_wrong_url_is_explained(ports):
    for address, cause in {
        f"{url(ports)}/v2/models/cells": "name the model",
        f"http://127.0.0.1:{ports['grpc']}": "HTTP port|cannot be reached",
        f"grpc://127.0.0.1:{ports['grpc']}": "HTTP address",
    }.items():
        with pytest.raises(bicrcl.BicrclError, match=cause):
            bicrcl.load(address)


def test_the_calls_in_the_docs_work(ports, files, tmp_path):
    shutil.copy(files[0], tmp_path / "cell.jpg")
    section = (ROOT / "docs" / "serving.md").read_text().split("## Call it")[1].split("\n## ")[0]
    blocks = re.findall(r"```(python|sh)\n(.*?)```", section, re.S)
    assert {language for language, _ in blocks} == {"python", "sh"}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in blocks:
        shell = [sys.executable, "-c"] if language == "python" else ["bash", "-ec"]
        done = subprocess.run(
            [*shell, code.replace(":8000", f":{ports['http']}")],
            cwd=tmp_path,
            env=os.environ | {"PATH": path, "no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        assert re.search(r"\bant\b", done.stdout), done.stdout + done.stderr


def test_models_cannot_be_loaded_or_unloaded_from_outside(ports):
    for action in ("load", "unload"):
        with pytest.raises(Refused, match="not allowed"):
            Client(url(ports)).call(f"repository/models/bicrcl/{action}", b"{}")


def test_the_routes_and_the_metric_of_the_manifests_exist(ports):
    text = "".join(p.read_text() for p in (ROOT / "triton_models" / "kubernetes").iterdir())
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert [direct.open(url(ports) + r).status for r in re.findall(r"path: (/v2\S+),", text)] == [
        200
    ] * 3
    metrics = direct.open(f"http://127.0.0.1:{ports['metrics']}/metrics").read().decode()
    assert re.search(r"nv_\w+", text)[0] + '{model="bicrcl_encoder_v1"' in metrics


def test_overload_is_refused_and_the_server_recovers(ports, files):
    client, large = Client(url(ports)), [Path(files[0]).read_bytes()] * 64

    def ask(_):
        try:
            return set(client.infer(large)["label"].flat)
        except Refused as error:
            assert error.overloaded, error
            return {"refused"}

    with ThreadPoolExecutor(300) as pool:
        assert set().union(*pool.map(ask, range(300))) == {"ant", "refused"}
    assert ask(0) == {"ant"}


@pytest.mark.parametrize("protocol", CLIENTS)
def test_a_thousand_requests_at_once_all_end(ports, data, protocol):
    flags = ["--images", data / "test", "--concurrency", 1000, "--requests", 2000, "--json"]
    flags += ["--protocol", protocol, "--grpc-port", ports["grpc"]]
    (report,) = json_lines(command("bicrcl-bench", "serve", url(ports), *flags))
    (found,) = report["results"]
    assert found["unanswered"] == 0 < found["answered"]
    assert found["answered"] + found["refused"] + found["closed"] >= 1000


def test_the_bench_sweeps_concurrency(ports, data):
    flags = ["--images", data / "test", "--concurrency", "1,4", "--requests", 30, "--batch-size", 2]
    (report,) = json_lines(
        command("bicrcl-bench", "serve", url(ports), *flags, "--seconds", 60, "--json")
    )
    assert [(r["concurrency"], r["requests"], r["errors"]) for r in report["results"]] == [
        (1, 30, 0),
        (4, 30, 0),
    ]
    steps = report["results"][0]["steps"]
    assert set(steps) == {"decode", "encoder", "labels", *["heads", "fusion"] * bool(TRITON_FLAGS)}
    assert steps["encoder"]["mean_batch"] == 2 and steps["encoder"]["compute_ms"] > 0


@pytest.mark.slow
def test_the_bench_times_the_pipeline_alone(bundle):
    flags = ["--pipeline-only", "--concurrency", 4, "--requests", 200, *TRITON_FLAGS, "--json"]
    before = contents(bundle)
    (report,) = json_lines(command("bicrcl-bench", "serve", bundle, *flags))
    assert report["results"][0]["errors"] == 0 < report["results"][0]["server_cpu_ms_per_image"]
    assert contents(bundle) == before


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


def processes_naming(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [path] * (str(folder).encode() in path.read_bytes())
    return found


@pytest.mark.slow
def test_the_server_outlives_a_step_but_not_the_command_and_the_next_clears_up(
    bundle, files, tmp_path
):
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}}
    (stranger := tmp_path / "bicrcl-serve-notes").mkdir()
    with serve(bundle, **options) as (process, _):
        assert len(processes_naming(tmp_path)) > 2
        (left,) = set(tmp_path.glob("bicrcl*")) - {stranger}
        assert list(SHARED_MEMORY.glob(f"{left.name}*"))
        process.kill()
        assert process.wait(60) == -signal.SIGKILL
    eventually(lambda: not processes_naming(tmp_path))
    (region := SHARED_MEMORY / f"{left.name}-0").touch()  # as if Triton had been killed too
    with serve(bundle, "--decoders", 2, stderr=subprocess.PIPE, **options) as (process, ports):
        assert not left.exists() and not region.exists()
        stubs = psutil.Process(process.pid).children(recursive=True)
        next(stub for stub in stubs if "bicrcl_decode_v1_0_1" in stub.cmdline()).kill()
        assert "bicrcl_decode_v1" in next(line for line in process.stderr if "has died" in line)
        assert any("Triton answers again" in line for line in process.stderr)
        expected = bicrcl.load(bundle, device="cpu").predict(files)
        for _ in range(4):
            assert_same_answers(infer(ports, "grpc", files), expected)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert not processes_naming(tmp_path)
    assert list(tmp_path.glob("bicrcl*")) == [stranger]


@pytest.mark.slow
def test_real_blood_cells_from_training_to_triton(real_data, tmp_path):
    options = {"depth": 3, "image_size": 96, "epochs": 1, "projection": 512, "symmetry": "none"}
    options |= {"adapter_images": 48, "read_class_token": [0], "read_mean_token": [1]}
    model = bicrcl.train(real_data / "blood", tmp_path / "run", tasks=2, device="cpu", **options)
    assert model.metrics["acc_last"] > 75
    assert export(tmp_path / "run", tmp_path / "bundle", device="cpu")["precision"] == "int8"
    files = sorted((real_data / "blood" / "test").rglob("*.jpg"))[::8]
    expected = bicrcl.load(tmp_path / "bundle", device="cpu").predict(files)
    same = [a["label"] == b["label"] for a, b in zip(expected, model.predict(files), strict=True)]
    assert np.mean(same) >= 0.95
    with serve(tmp_path / "bundle") as (_, ports):
        assert_same_answers(infer(ports, "http", files), expected)

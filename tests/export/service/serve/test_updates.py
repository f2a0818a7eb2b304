"""Versions change under a real Triton server while clients call it."""

import collections
import contextlib
import io
import itertools
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from PIL import Image
from tritonclient.utils import InferenceServerException

import bicrcl
from bicrcl.errors import CheckFailed
from bicrcl.migrations import THREADS
from bicrcl.runtime.client import Client, Refused
from bicrcl.runtime.manifest import EngineRecord
from bicrcl.runtime.versions import Version
from bicrcl_export.bundle import releases
from bicrcl_export.bundle.configs import read_config, write_configs
from bicrcl_export.service.following import successor
from bicrcl_export.service.serve.install import Triton
from bicrcl_export.service.serve.repository_manager import RepositoryManager
from bicrcl_export.service.serve.server import Address, _command, serving
from serving import (
    CLIENTS,
    TRITON,
    assert_same_answers,
    assert_takes_standard_calls,
    infer,
    needs_triton,
    serve,
)
from support import mixed_pixels

pytestmark = needs_triton


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@contextlib.contextmanager
def clients(ports, bundle):
    """Every answer must be the offline one of the version that it names. Yields their counts."""
    images = [png(pixels) for pixels in mixed_pixels(20)]
    offline = {n: bicrcl.load(f"{bundle}@{n}", device="cpu").predict(images) for n in (1, 2)}
    counts = collections.Counter({(n, pin): 0 for n in (1, 2) for pin in ("", str(n))})
    stop = threading.Event()

    def call(protocol, pin):
        for i in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            rows = slice(i % 18, i % 18 + 1 + i % 3)
            try:
                response = infer(ports, protocol, images[rows], model_version=pin)
            except InferenceServerException as error:
                assert pin and "version" in str(error)
                time.sleep(0.02)
                continue
            version = int(response.as_numpy("version")[0, 0])
            assert_same_answers(response, offline[version][rows], version)
            assert pin in ("", str(version))
            counts[version, pin] += 1
            time.sleep(0.02)

    with ThreadPoolExecutor(8) as pool:
        kinds = itertools.product(CLIENTS, ("", "", "1", "2"))
        running = [pool.submit(call, protocol, pin) for protocol, pin in kinds]

        def wait_for(version):
            goal = counts + collections.Counter({(version, ""): 30, (version, str(version)): 10})
            while not counts >= goal and not any(client.done() for client in running):
                time.sleep(0.05)

        try:
            yield wait_for
        finally:
            stop.set()
        for client in running:
            client.result()


def line_with(stream, text):
    return next(line for line in stream if text in line)


WRONG_MODE = 'parameters { key: "execution_mode" value { string_value: "7" } }'
STALE = """
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.session = onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx"))
        self.before = None

    def execute(self, requests):
        return [*map(self.answer, requests)]

    def answer(self, request):
        (now,) = self.session.run(None, {t.name(): t.as_numpy() for t in request.inputs()})
        stale, self.before = now if self.before is None else self.before, now
        features = pb_utils.Tensor("features", np.resize(stale, now.shape))
        return pb_utils.InferenceResponse([features])
"""


def make_stale(version):
    """Its encoder gets a backend that returns the previous batch's output."""
    (version.files("encoder") / "stale.py").write_text(STALE)
    config = version.folder("encoder") / "config.pbtxt"
    python = '"python" default_model_filename: "stale.py"'
    config.write_text(config.read_text().replace('"onnxruntime"', python))


@pytest.mark.slow
def test_a_stale_backend_is_refused_at_the_start(staged):
    make_stale(Version.find(staged))
    with (
        pytest.raises(CheckFailed, match=r"@1 is not served.*in request \d+ of \d+"),
        serving(staged, Address.free(), TRITON),
    ):
        pass


@pytest.mark.slow
def test_a_broken_update_a_good_one_and_a_rollback_fail_no_request(staged):
    second = Version.find(f"{staged}@2")
    with (
        serve(staged, stderr=subprocess.PIPE) as (process, ports),
        clients(ports, staged) as wait_for,
    ):
        wait_for(1)
        # Only a server can find this fault: the checksums do not cover configs.
        config = second.folder("heads") / "config.pbtxt"
        config.write_text(config.read_text().replace("onnxruntime", "missing"))
        releases.promote(second.bundle, second.number)
        config = second.folder("heads") / "config.pbtxt"
        assert "bicrcl_heads_v2" in line_with(process.stderr, "still serving version 1")
        wait_for(1)

        # Triton tries this one again and again, which must not pass for progress.
        write_configs(second, second.manifest)
        config.write_text(config.read_text() + WRONG_MODE)
        releases.promote(second.bundle, second.number)
        assert "execution_mode" in line_with(process.stderr, "still serving version 1")
        wait_for(1)

        write_configs(second, second.manifest)
        make_stale(second)
        releases.promote(second.bundle, second.number)
        assert "answers of its ONNX graphs" in line_with(process.stderr, "still serving version 1")
        wait_for(1)

        write_configs(second, second.manifest)
        releases.promote(second.bundle, second.number)
        line_with(process.stdout, "Serving version 2")
        wait_for(2)
        assert_takes_standard_calls(ports, [png(pixels) for pixels in mixed_pixels(2)], 2)

        releases.rollback(staged, force=True)
        releases.prune(staged, 0)
        line_with(process.stdout, "Serving version 1")
        wait_for(1)
        assert_takes_standard_calls(ports, [png(pixels) for pixels in mixed_pixels(2)], 1)


def test_a_restart_falls_back_and_old_versions_are_unloaded(staged, caplog, monkeypatch):
    second = Version.find(f"{staged}@2")
    releases.promote(second.bundle, second.number)
    whole = second.graph("encoder").read_bytes()
    second.graph("encoder").write_bytes(whole[:-1])
    with serving(staged, Address.free(), TRITON) as server:
        assert server.live.number == 1
        assert f"going back to version 1. {second.graph('encoder')}: damaged" in caplog.text
        second.graph("encoder").write_bytes(whole)
        assert next(server.follow(staged)) == second
        monkeypatch.setattr("bicrcl_export.service.serve.repository_manager.DRAIN_SECONDS", 0)
        with pytest.raises(Refused):
            for _ in range(300):
                server.manager.retire_idle()
                server.manager.client.call("models/bicrcl_encoder_v1")
                time.sleep(0.1)
        assert not server.manager.copy_of(second.sibling(1)).shelf.exists()
        assert bicrcl.load(server.manager.client.url).classes[-1] == "gnu"


@pytest.mark.parametrize("gpu", [False, True])
def test_a_bundle_for_a_gpu_is_recast_only_for_a_triton_without_one(staged, tmp_path, gpu):
    version = Version.find(staged)
    description = replace(version.manifest, device="cuda")
    write_configs(version, description)
    version.save_manifest(description)
    (manager := RepositoryManager(tmp_path, Client("http://127.0.0.1:1"), gpu, None)).place(version)
    assert (
        "KIND_GPU" in (manager.repository / "bicrcl_encoder_v1" / "config.pbtxt").read_text()
    ) == gpu


def test_another_version_under_a_loaded_number_is_noticed_and_refused(
    bundle, screening_bundle, tmp_path
):
    loaded, other = Version.find(bundle), Version.find(screening_bundle)
    assert successor(bundle, 1, loaded.manifest.digest) is None
    assert successor(screening_bundle, 1, loaded.manifest.digest) == other
    (manager := RepositoryManager(tmp_path, Client("http://127.0.0.1:1"), 0, None)).place(loaded)
    with pytest.raises(bicrcl.BicrclError, match="@1: has been replaced"):
        manager.swap(other)


def test_only_untouched_configs_are_sized_for_the_serving_machine(staged, tmp_path, monkeypatch):
    version = Version.find(staged)
    monkeypatch.setattr("bicrcl_export.bundle.configs.cores", lambda: 20)

    def served(root):
        root.mkdir()
        (manager := RepositoryManager(root, Client("http://127.0.0.1:1"), False, None)).place(
            version
        )
        config = read_config(manager.repository / "bicrcl_encoder_v1" / "config.pbtxt")
        return config.instance_group[0].count, config.parameters[THREADS].string_value

    assert served(tmp_path / "untouched") == (6, "3")
    path = version.folder("encoder") / "config.pbtxt"
    path.write_text(re.sub(r'string_value: "\d+"', 'string_value: "7"', path.read_text()))
    assert served(tmp_path / "tuned") == (read_config(path).instance_group[0].count, "7")


@pytest.mark.parametrize(
    ("stand_in", "number", "tuned", "joined"),
    [
        (True, 1, None, True),
        (False, 1, None, False),
        (True, 2, None, False),  # a cascade
        (True, 1, "encoder", False),
        (True, 1, "fusion", False),
    ],
)
def test_the_stand_in_runs_untouched_graphs_in_one_step(
    staged, tmp_path, stand_in, number, tuned, joined
):
    version = Version.find(f"{staged}@{number}")
    if tuned:
        path = version.folder(tuned) / "config.pbtxt"
        path.write_text(path.read_text().replace("max_batch_size: 64", "max_batch_size: 8"))
    manager = RepositoryManager(tmp_path, Client("http://127.0.0.1:1"), 0, None, stand_in)
    manager.place(version)
    for step in ("heads", "fusion"):
        assert (manager.repository / version.step(step)).exists() != joined
    manager.copy_of(version).verify()


def for_tensorrt(version):
    built = EngineRecord("tensorrt", "10.8", None, 80, None, {})
    return replace(version.manifest, device="cuda", target="tensorrt", engines=built)


@pytest.mark.parametrize("engines", [False, True])
def test_a_gpus_memory_pool_is_turned_off_for_engines_alone(staged, tmp_path, engines):
    version = Version.find(staged)
    description = for_tensorrt(version) if engines else replace(version.manifest, device="cuda")
    write_configs(version, description)
    version.save_manifest(description)
    (manager := RepositoryManager(tmp_path, Client("http://127.0.0.1:1"), 2, None)).place(version)
    flags = set(_command(Triton(tmp_path, {}, gpus=2), manager, Address.free(), Address.free()))
    assert ({f"--cuda-memory-pool-byte-size={gpu}:0" for gpu in (0, 1)} < flags) == engines
    fusion = (manager.repository / "bicrcl_fusion_v1" / "config.pbtxt").read_text()
    assert ("KIND_CPU" in fusion) == engines


def test_the_cuda_graphs_of_a_released_config_are_turned_off(staged, tmp_path):
    version = Version.find(staged)
    version.save_manifest(description := for_tensorrt(version))
    write_configs(version, description)
    sound = read_config(path := version.folder("encoder") / "config.pbtxt")
    assert sound.platform == "tensorrt_plan" and not sound.optimization.HasField("cuda")
    assert releases.mend(staged) == []
    graphs = "cuda { graphs: true output_copy_stream: true graph_spec { batch_size: 1 } }"
    path.write_text(path.read_text().replace("optimization {", "optimization { " + graphs))
    (manager := RepositoryManager(tmp_path, Client("http://127.0.0.1:1"), 1, None)).place(version)
    assert read_config(manager.repository / "bicrcl_encoder_v1" / "config.pbtxt") == sound
    assert releases.mend(staged) == [path] and read_config(path) == sound

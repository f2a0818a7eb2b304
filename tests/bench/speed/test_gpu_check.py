import json
import os
import subprocess
import sys
from concurrent.futures import Executor, Future
from contextlib import nullcontext

import numpy as np
import pytest

from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.nn.backbone import load_backbone
from bicrcl_bench.speed import gpu_check, samples
from bicrcl_bench.speed.discovery import exports
from bicrcl_export import export
from support import ROOT, command, json_lines

HIDDEN = "cykooz_resizer httptools imagecodecs openpyxl pydicom tensorrt tensorrt_rtx tritonclient"


@pytest.mark.slow
def test_it_rehearses_from_a_bare_checkout(backbone, tmp_path):
    """Python's own start-up script hides the packages, in the workers too."""
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({HIDDEN.split()}))\n"
        f"\n"
        f"if '-m' in sys.argv: sys.path[:] = [p for p in sys.path if p not in {OURS}]"
    )
    flags = ["--device", "cpu", "--backbone", backbone, "--skip", "compiled"]
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "bench.bicrcl_bench",
            "gpu-check",
            *flags,
            "--out",
            tmp_path / "out",
        ],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "out" / "latency.json").read_text())
    passed = {check["path"] for check in report["checks"] if check["result"] == "passed"}
    assert passed == {"training on cpu", "PyTorch", "PyTorch, folded", "ONNX Runtime CPU"}
    assert passed - {row["engine"] for row in report["results"]} == {"training on cpu"}
    for path in ("PyTorch, CUDA graphs", "ONNX Runtime CUDA", "TensorRT fp16", "Triton"):
        assert f"skipped {path}" in done.stdout


OURS = [str(ROOT), str(ROOT / "export"), str(ROOT / "bench")]


class InProcess(nullcontext):
    """A worker whose bundle has its classes the wrong way round, and whose folded PyTorch dies."""

    def __init__(self, opener, deadline=None):
        self.enter_result, self.age = self, 0
        self.engine, self.dies = opener(), "folded" in getattr(opener, "args", ())

    def ask(self, job, *arguments):
        if self.dies:
            raise CheckFailed("its process died")
        found = job(self.engine, *arguments)
        wrong = job is gpu_check.answers and hasattr(self.engine, "version")
        return np.flip(found, 1) if wrong else found


class AtOnce(Executor):
    """In one process, an export beside the other paths would race them for PyTorch's flags."""

    def submit(self, function, *arguments, **options):
        (future := Future()).set_result(function(*arguments, **options))
        return future


@pytest.mark.slow
def test_it_goes_on_past_a_path_that_fails_and_exits_1(backbone, tmp_path, monkeypatch):
    for module in ("gpu_check", "latency"):
        monkeypatch.setattr(f"bicrcl_bench.speed.{module}.Worker", InProcess)
    monkeypatch.setattr(gpu_check, "ThreadPoolExecutor", lambda _: AtOnce())
    monkeypatch.setattr("bicrcl_bench.speed.latency.SETTLE_SECONDS", 0)
    monkeypatch.setattr("bicrcl_bench.speed.hardware.SIDE", {"cpu": 64})
    flags = ["--device=cpu", f"--backbone={backbone}", "--skip=compiled,triton"]
    command("bicrcl-bench", "gpu-check", *flags, "--out", tmp_path / "out", status=1)
    text = (tmp_path / "out" / "latency.txt").read_text()
    assert "FAILED  PyTorch, folded: its process died" in text
    assert "FAILED  ONNX Runtime CPU: in batches of 1, its logits are" in text
    assert "passed  PyTorch:" in text


def test_the_random_backbone_loads(tmp_path):
    folder = samples.write_backbone(tmp_path / "vit", embed_dim=24)
    assert len(load_backbone(str(folder)).vit.blocks) == 12


def test_export_takes_each_bundle_that_a_gpu_would_be_checked_on(data, tmp_path):
    found = {name: options for name, _, options in exports(data / "test")}
    assert [*found] == ["ONNX Runtime CPU", "ONNX Runtime CUDA", "TensorRT fp16", "TensorRT int8"]
    for options in found.values():
        with pytest.raises(BicrclError, match=r"no run[:/]"):  # the options are judged first
            export(tmp_path / "no run", tmp_path / "bundle", **options)


@pytest.mark.gpu
def test_every_installed_path_passes(backbone, tmp_path):
    flags = ["--backbone", backbone, "--out", tmp_path / "out", "--json"]
    (report,) = json_lines(command("bicrcl-bench", "gpu-check", *flags))
    assert "PyTorch, CUDA graphs" in {row["engine"] for row in report["results"]}

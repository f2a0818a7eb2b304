"""A bundle on disk, as other programs treat it."""

import gc
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import nullcontext
from itertools import product
from unittest.mock import Mock

import numpy as np
import onnxruntime
import psutil
import pytest

import bicrcl
from bicrcl.runtime.versions import Version
from bicrcl.utils.checksums import checksum, verify_file
from bicrcl_export.bundle import releases
from support import ROOT, contents, probabilities, some_pixels


def overwrite(bundle):
    """In place, as `cp` does, with graphs that would run."""
    old, new = (Version.find(f"{bundle}@{number}") for number in (1, 2))
    for step in ("encoder", "heads", "fusion"):
        shutil.copyfile(new.graph(step), old.graph(step))


def promote_and_prune(bundle):
    releases.promote(f"{bundle}@2")
    releases.prune(bundle, 0)


@pytest.mark.parametrize("room", [True, False], ids=["on disk", "in memory"])
@pytest.mark.parametrize("change", [overwrite, promote_and_prune, shutil.rmtree])
def test_a_loaded_model_answers_as_the_version_that_it_verified(
    staged, bundle, monkeypatch, change, room
):
    reference, pixels = bicrcl.load(bundle), some_pixels(os.cpu_count())
    if not room:
        monkeypatch.setattr("tempfile.TemporaryFile", Mock(side_effect=OSError(28, "No space")))
    model = bicrcl.load(staged)
    change(staged)
    for one, batch in product((model, pickle.loads(pickle.dumps(model))), (pixels[:1], pixels)):
        # Each size of batch opens the encoder in its own way.
        np.testing.assert_array_equal(one.scores(batch).logits, reference.scores(batch).logits)


IN_PROCESSES = """
import multiprocessing, os, shutil, sys
import bicrcl, joblib

def inherited(batch):
    return model.predict(batch)

if __name__ == "__main__":
    model, batches = bicrcl.load(sys.argv[1]), [sys.argv[2:3], sys.argv[2:]]
    shutil.rmtree(sys.argv[1])
    found = []
    for _ in ("while it is loading", "once it has threads"):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            found += [pool.map(inherited, batches), pool.map(model.predict, batches)]
        expected = [*map(model.predict, batches)]
    if not os.fork():  # as a web server's worker does, this one ends in the ordinary way
        sys.exit([*map(inherited, batches)] != expected)
    assert os.wait()[1] == 0
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        found.append(pool.map(model.predict, batches))
    found.append(joblib.Parallel(2)(map(joblib.delayed(model.predict), batches)))
    assert found == [expected] * 6
"""


def test_a_loaded_model_answers_in_other_processes(staged, files, tmp_path):
    (script := tmp_path / "script.py").write_text(IN_PROCESSES)
    subprocess.run([sys.executable, script, staged, *files], check=True, timeout=300)


def test_a_model_takes_its_copies_with_it(bundle):
    gc.collect()
    before = psutil.Process().num_fds()
    bicrcl.load(bundle).scores(some_pixels(1))
    gc.collect()
    assert psutil.Process().num_fds() <= before


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_bundles_and_runs_work_after_git_has_changed_their_line_ends(staged, run, files, tmp_path):
    for folder in (ROOT / "tests" / "fixtures").glob("format*"):
        shutil.copytree(folder / "bundle", tmp_path / folder.name)
    shutil.copytree(run, tmp_path / "run")
    models = sorted(tmp_path.iterdir())
    for words in ("init", "add --force .", "checkout-index --all --prefix=out/"):
        git = ["git", "-c", "core.autocrlf=true", *words.split()]
        subprocess.run(git, cwd=tmp_path, check=True, capture_output=True)
    for model in models:
        copy = tmp_path / "out" / model.name
        assert contents(copy) != contents(model)
        found, expected = (probabilities(bicrcl.load(m).predict(files)) for m in (copy, model))
        np.testing.assert_array_equal(found, expected)
    releases.promote(tmp_path / "out" / f"{staged.name}@2")
    assert "gnu" in bicrcl.load(tmp_path / "out" / staged.name).classes


@pytest.mark.parametrize(
    ("name", "now", "message"),
    [
        ("model.py", b"a\nb\n", None),
        ("model.py", b"a\nc\n", "damaged"),
        ("model.onnx", b"a\nb\n", "damaged"),
        ("model.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_only_the_line_ends_of_text_may_change(tmp_path, name, now, message):
    (path := tmp_path / name).write_bytes(b"a\r\nb\r\n")
    expected = checksum(path)
    path.write_bytes(now)
    with pytest.raises(bicrcl.BicrclError, match=message) if message else nullcontext():
        verify_file(path, expected)


def test_a_gpu_with_no_cudnn_is_not_accepted_and_nothing_is_printed(
    paper_bundle, files, monkeypatch, capsys
):
    real = onnxruntime.InferenceSession

    class OnGpu(real):
        def __init__(self, graph, options, providers):
            super().__init__(graph, options, providers[-1:])
            self.gpu = len(providers) > 1

        def get_providers(self):
            return ["CUDAExecutionProvider"] * self.gpu

        def run(self, *arguments):
            if self.gpu:
                raise RuntimeError("libcudnn.so.9: cannot open shared object file")
            return super().run(*arguments)

    monkeypatch.setattr(onnxruntime, "InferenceSession", OnGpu)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcudnn"))
    monkeypatch.setattr("bicrcl.runtime.sessions.has_cuda", lambda: True)
    with pytest.raises(bicrcl.BicrclError, match=r"libcudnn.*onnxruntime-gpu\[cuda,cudnn\]"):
        bicrcl.load(paper_bundle, device="cuda")
    model = bicrcl.load(paper_bundle)
    assert model.device == "cpu" and model.predict(files[0])[0]["label"] == "ant"
    assert capsys.readouterr().out == ""

import gc
import os
import shutil
import time
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from torch.onnx._internal.exporter._registration import ONNXRegistry

import bicrcl
import bicrcl_export
from bicrcl.nn.compute import Compute
from bicrcl_export.graphs import trace_cache
from support import CLASSES, FINDINGS, QUICK, findings_table, write_classes, write_timm_backbone

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
gc.set_threshold(100_000)  # with PyTorch loaded, the usual sweeps are a sixth of the time


def pytest_configure(config):
    """With a GPU in sight, "auto" would mean bf16 on it, and most tests' numbers would move."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and `pytest -m gpu`")
    deadline = float(os.environ.get("BICRCL_TEST_DEADLINE", "inf"))
    if item.get_closest_marker("slow") and time.time() > deadline:
        pytest.skip(f"no time was left for {item.nodeid}")


def pytest_collection_modifyitems(items):
    """The slow files first, so that the workers finish together."""
    slow = [
        "tests/test_tutorial",
        "tests/test_small_install",
        "tests/test_readme",
        "tests/runtime/test_dicom_sr",
        "tests/export/service",
        "tests/bench",
        "tests/export",
        "tests/run",
        "",
    ]
    items.sort(key=lambda item: [*map(item.nodeid.startswith, slow)].index(True))


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """`shared(name, make)` is a path that `make` has filled, once for all workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def shared(name, make):
        with FileLock(root / f"{name}.lock"):
            if not (done := root / f"{name}.done").exists():
                shutil.rmtree(root / name, ignore_errors=True)
                make(root / name)
                done.touch()
        return root / name

    return shared


@pytest.fixture(scope="session", autouse=True)
def traces_apart(shared):
    """The workers share them, and no test's patch reaches the user's cache."""
    folder = shared("traces", Path.mkdir)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace_cache, "trace_folder", lambda: folder)
        # PyTorch would build its table of operators anew for every trace.
        patch.setattr(
            ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib))
        )
        yield


@pytest.fixture(scope="session")
def backbone(shared):
    return shared("backbone", write_timm_backbone)


@pytest.fixture(scope="session")
def data(shared):
    def make(folder):
        write_classes(folder / "train", CLASSES, 12)
        write_classes(folder / "test", CLASSES, 4, "test")

    return shared("data", make)


@pytest.fixture(scope="session")
def files(data):
    return sorted(str(path) for path in (data / "test").rglob("*.png"))


@pytest.fixture(scope="session")
def train(backbone):
    def train(data, out=None, **options):
        return bicrcl.train(
            data, out, **{"backbone": backbone, "device": "cpu", **QUICK, **options}
        )

    return train


@pytest.fixture(scope="session")
def run(train, data, shared):
    """Three tasks with the `fast` preset. A third of the tiny backbone would be only one block."""
    options = {"preset": "fast", "depth": "all", "tasks": 3, "class_order": CLASSES}
    return shared("run", lambda folder: train(data, folder, **options))


@pytest.fixture(scope="session")
def bundle(run, shared):
    """What users get: int8, on the CPU."""
    return shared("bundle", partial(bicrcl_export.export, run, precision="int8", device="cpu"))


@pytest.fixture(scope="session")
def screening_bundle(run, shared):
    options = {"precision": "int8", "device": "cpu", "positive": ["ant", "cat"], "threshold": 0.3}
    return shared("screening", partial(bicrcl_export.export, run, **options))


@pytest.fixture(scope="session")
def findings(shared):
    """A folder of images with several findings each, and its train.csv and test.csv."""

    def make(folder):
        findings_table(folder, count=80)
        findings_table(folder, count=40, key="test")

    return shared("findings", make)


@pytest.fixture(scope="session")
def findings_run(train, findings, shared):
    """Two tasks of two findings each, on the same images."""
    options = {"preset": "fast", "depth": "all", "tasks": 2, "class_order": FINDINGS}
    options |= {"multi_label": True, "test": findings / "test.csv"}
    return shared("findings_run", lambda folder: train(findings / "train.csv", folder, **options))


@pytest.fixture(scope="session")
def findings_bundle(findings_run, shared):
    export = partial(bicrcl_export.export, findings_run, precision="int8", device="cpu")
    return shared("findings_bundle", export)


@pytest.fixture(scope="session")
def paper_run(train, data, shared):
    """For what needs two learners that differ much, or an unpruned encoder."""
    options = {"preset": "paper", "tasks": 3, "class_order": CLASSES, "learning_rate": 0.05}
    return shared("paper_run", lambda folder: train(data, folder, **options))


@pytest.fixture(scope="session")
def paper_bundle(paper_run, shared):
    """In fp32, so it gives its run's answers."""
    options = {"precision": "fp32", "device": "cpu"}
    return shared("paper_bundle", partial(bicrcl_export.export, paper_run, **options))


@pytest.fixture(scope="session")
def versions(train, data, bundle, shared, tmp_path_factory):
    """A bundle whose version 1 is live. Version 2, staged, is an int8 cascade with a new class."""

    def make(folder):
        model = train(data, preset="paper", tasks=2, seed=5, learning_rate=0.05)
        model.learn(write_classes(tmp_path_factory.mktemp("new"), ["gnu"], 12))
        options = {"precision": "int8", "learners": "cascade", "update": True, "stage": True}
        options["same_labels"] = 0  # every layer is rounded
        bicrcl_export.export(model, shutil.copytree(bundle, folder), **options)

    return shared("versions", make)


@pytest.fixture
def staged(versions, tmp_path):
    """A copy of `versions` that a test may change."""
    return shutil.copytree(versions, tmp_path / "staged")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("BICRCL_TEST_DATA"):
        pytest.skip("BICRCL_TEST_DATA does not name a folder of real images")
    return Path(os.environ["BICRCL_TEST_DATA"])


@pytest.fixture
def one_by_one(monkeypatch):
    """A feature's last digits depend on its batch, and may tip it over a step of its 8 bits.

    So two runs that learn an image have the very same row of it only if it passes alone.
    """
    monkeypatch.setattr(Compute, "batch_size", 1)


@pytest.fixture
def any_settings(monkeypatch):
    """Lets a new run have what only a stored one may."""
    monkeypatch.setattr("bicrcl.config.NOT_FOR_NEW_RUNS", {})

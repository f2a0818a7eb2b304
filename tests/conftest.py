import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import bicrcl
import bicrcl_export
from support import CLASSES, QUICK, write_classes, write_timm_backbone

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """With a GPU in sight, "auto" would mean bf16 on it, and most tests' numbers would move."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and `pytest -m gpu`")


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    write_timm_backbone(folder)
    return folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_classes(folder / "train", CLASSES, 12)
    write_classes(folder / "test", CLASSES, 4, "test")
    return folder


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
def run(train, data, tmp_path_factory):
    """Three tasks with the paper's preset."""
    folder = tmp_path_factory.mktemp("run") / "run"
    train(data, folder, preset="paper", tasks=3, class_order=CLASSES, learning_rate=0.05)
    return folder


@pytest.fixture(scope="session")
def bundle(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle") / "bundle"
    bicrcl_export.export(run, folder, precision="fp32", device="cpu")
    return folder


@pytest.fixture(scope="session")
def versions(train, data, bundle, tmp_path_factory):
    """A bundle whose version 1 is live. Version 2, staged, is an int8 cascade with a new class."""
    folder = tmp_path_factory.mktemp("versions")
    shutil.copytree(bundle, folder / "bundle")
    model = train(data, preset="paper", tasks=2, seed=5, learning_rate=0.05)
    model.learn(write_classes(folder / "new", ["gnu"], 12))
    options = {"precision": "int8", "learners": "cascade", "update": True, "stage": True}
    bicrcl_export.export(model, folder / "bundle", **options)
    return folder / "bundle"


@pytest.fixture
def staged(versions, tmp_path):
    """A copy of `versions` that a test may change."""
    return shutil.copytree(versions, tmp_path / "staged")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("BICRCL_TEST_DATA"):
        pytest.skip("BICRCL_TEST_DATA does not name a folder of real images")
    return Path(os.environ["BICRCL_TEST_DATA"])

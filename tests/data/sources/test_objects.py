"""Data in memory gives the model that the same images give as files."""

import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, Subset, TensorDataset
from torchvision import datasets, transforms

import bicrcl
from bicrcl.data.datasets import read_dataset
from support import picture, write_classes

SAME = {"epochs": 0, "folds": "rank", "resize": "pillow"}


def forms(folder):
    paths = sorted(folder.rglob("*.png"))
    labels, arrays = [p.parent.name for p in paths], [np.asarray(Image.open(p)) for p in paths]
    relative = [str(path.relative_to(folder)) for path in paths]
    yield (np.stack(arrays), np.array(labels)), {}
    yield ([Image.open(path) for path in paths], pandas.Series(labels, range(5, 77))), {}
    yield (torch.tensor(np.stack(arrays)).permute(0, 3, 1, 2) / 255, labels), {}
    yield zip(map(type(folder).read_bytes, paths), labels, strict=True), {}
    yield pandas.DataFrame({"File Name": relative, "dx": labels, "age": 1}), {"images": folder}
    yield pandas.DataFrame({"x": arrays, "y": labels}), {"image_column": "x"}
    yield datasets.ImageFolder(folder, transforms.ToTensor()), {}


def test_every_form_gives_the_same_model(train, data, files):
    expected = train(data / "train", **SAME)
    for form, options in forms(data / "train"):
        model = train(form, **SAME, **options)
        assert model.classes == expected.classes
        np.testing.assert_allclose(
            model.predict_proba(files), expected.predict_proba(files), atol=1e-4
        )


def test_two_pairs_are_not_taken_for_images_and_labels(files):
    first, second = picture("ant", 0), picture("bee", 0)
    for data in (
        [(first, "ant"), (second, "bee")],
        ([first, second], ["ant", "bee"]),
        ((files[0], "ant"), (files[1], "bee")),
        (files[:2], ("ant", "bee")),
    ):
        assert read_dataset(data).part("train").labels == ["ant", "bee"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (([picture("ant", 0)] * 3, [1, 2]), "3 images, but 2 labels"),
        (([picture("ant", 0)] * 2, [1, float("nan")]), "label 1 must be a name"),
        ((torch.randn(3, 3, 9, 9), [0, 1, 1]), "leave out Normalize"),
        (np.zeros((4, 9, 9, 3)), "DATA is a path, "),
        ([], "holds no image"),
        ([1, 2, 3], "item 0 is no such pair"),
        (pandas.DataFrame({"a": [1], "b": [2]}), "choose with image_column"),
    ],
)
def test_mistakes_are_named(train, data, message):
    with pytest.raises(bicrcl.BicrclError, match=message):
        train(data)


def test_a_run_and_its_bundle_answer_in_arrays(paper_run, paper_bundle, data, files, tmp_path):
    models = bicrcl.load(paper_run), bicrcl.load(paper_bundle)
    tensors = torch.stack([transforms.ToTensor()(Image.open(file)) for file in files])
    for model in models:
        rows = [[r["probabilities"][c] for c in model.classes] for r in model.predict(files)]
        np.testing.assert_allclose(model.predict_proba(tensors), rows, atol=1e-5)
        pairs = tensors, [file.split("/")[-2] for file in files]
        assert model.evaluate(pairs)["confusion"] == model.evaluate(data)["confusion"]
        assert model.embed([]).shape == (0, 32)
        with pytest.raises(bicrcl.BicrclError, match="image 1: "):
            model.predict_proba([files[0], b"no image"])
    np.testing.assert_allclose(*(model.embed(files) for model in models), atol=1e-3)


class Wrapper(Dataset):
    def __init__(self, inner, relabel=int):
        self.inner, self.relabel = inner, relabel

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        image, label = self.inner[index]
        return image, self.relabel(label)


def test_a_wrapped_dataset_keeps_its_names(tmp_path):
    first, second = (
        datasets.ImageFolder(write_classes(tmp_path / names, names, 2)) for names in ("ab", "cd")
    )
    for data, labels in (
        (Subset(first, [3, 0]), "ba"),
        (Wrapper(Subset(Subset(first, [3, 0, 1]), torch.tensor([2, 0]))), "ab"),
        (Subset(first + second, [0, 4, 7]), "acd"),
        (Wrapper(first, lambda label: 1 - label), "1100"),
    ):
        assert read_dataset(data).part("train").labels == [*labels]


def test_a_datasets_bare_numbers_must_not_land_on_known_classes():
    pair = torch.rand(2, 3, 8, 8), torch.tensor([0, 1])
    with pytest.raises(bicrcl.BicrclError, match=r"classes called 1;.*literal_labels=True"):
        read_dataset(TensorDataset(*pair)).check_numbering(["1", "2"])
    read_dataset(TensorDataset(*pair)).check_numbering(["2", "3"])
    read_dataset(TensorDataset(*pair), literal_labels=True).check_numbering(["1"])
    read_dataset(pair).check_numbering(["1"])

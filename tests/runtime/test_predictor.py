"""What `predict` and `stream` take."""

import io

import numpy as np
import pytest

import bicrcl
from support import command, json_lines


@pytest.fixture(scope="module")
def model(bundle):
    return bicrcl.load(bundle)


def test_a_folder_gives_the_commands_answers(model, bundle, data, files):
    folder = data / "test"
    expected = json_lines(command("bicrcl-predict", bundle, folder, "--json"))
    assert [result["path"] for result in expected] == files
    assert model.predict(folder) == list(model.stream(str(folder))) == expected
    assert model.predict(np.array(files)) == expected
    mixed = model.predict([files[-1], folder / "ant"])
    assert [result["path"] for result in mixed] == [files[-1], *files[:4]]


def test_a_folder_with_no_image_is_refused(model, tmp_path):
    with pytest.raises(bicrcl.BicrclError, match="holds no images"):
        model.predict(tmp_path)


@pytest.mark.parametrize("verb", ["predict", "stream"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "missing a required argument: 'data'"),
        ({"data": [], "batchsize": 2}, "did you mean 'batch_size'"),
        ({"data": [], "batch_size": "2"}, "batch_size must be a whole number"),
        ({"data": [], "batch_size": 0}, "at least 1"),
        ({"data": [], "frame": 1.5}, "frame must be a whole number"),
        ({"data": None}, "not NoneType"),
        ({"data": {"a.png": "ant"}}, "not dict"),
        ({"data": io.BytesIO(b"a\nb")}, "not BytesIO"),
    ],
)
def test_a_wrong_call_is_explained_at_once(model, verb, options, message):
    with pytest.raises(bicrcl.BicrclError, match=message):
        getattr(model, verb)(**options)

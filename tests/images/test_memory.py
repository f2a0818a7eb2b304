import fcntl
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from bicrcl.images import Decoding, ImageError, decode, memory, simd
from dicoms import dicom
from support import some_pixels
from tiffs import tiff

PIXELS = some_pixels(1, 64)[0]
RESIZES = ["pillow", "simd"] if simd.available() else ["pillow"]


def encoded(array, kind):
    Image.fromarray(array).save(file := io.BytesIO(), kind)
    return file.getvalue()


FILES = [
    encoded(PIXELS, "PNG"),
    encoded(PIXELS, "JPEG"),
    tiff(PIXELS * np.uint16(257)),
    dicom(PIXELS),
]


@pytest.fixture
def budget(monkeypatch):
    """With room for one image of 64 x 64, and not two."""
    monkeypatch.setattr(memory, "SMALL", 100)
    monkeypatch.setattr(memory, "PIXELS", memory.Budget(5000))
    return memory.PIXELS


@pytest.mark.parametrize("resize", RESIZES)
@pytest.mark.parametrize("file", FILES, ids=["PNG", "JPEG", "TIFF", "DICOM"])
def test_a_decode_waits_for_room(budget, monkeypatch, file, resize):
    settled, wait = threading.Event(), budget._changed.wait
    monkeypatch.setattr(budget._changed, "wait", lambda timeout: settled.set() or wait(timeout))
    with ThreadPoolExecutor() as pool, memory.reserving():
        decode(file, 8, Decoding(resize))
        second = pool.submit(decode, file, 8, Decoding(resize))
        second.add_done_callback(lambda _: settled.set())
        settled.wait()
        assert not second.done()
    assert second.result().shape == (8, 8, 3) and budget.free == budget.total


def test_a_failed_decode_and_one_over_the_budget_give_their_room_back(budget):
    with pytest.raises(ImageError):
        decode(FILES[0][:-900], 8)
    decode(some_pixels(1, 100)[0], 8)
    assert budget.free == budget.total


def test_processes_take_turns_at_large_images(budget, tmp_path):
    budget.lock_file = tmp_path / "lock"
    with budget.lock_file.open("w") as other:
        with memory.reserving(), pytest.raises(BlockingIOError):
            decode(FILES[0], 8)
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize("resize", RESIZES)
def test_working_in_strips_changes_no_pixel(monkeypatch, resize):
    alpha = np.dstack([PIXELS, PIXELS[::-1, :, 0]])
    alpha[:20, :, 3] = 255
    images = [*FILES, alpha, PIXELS[..., 0] * np.uint16(257)]
    whole = [decode(image, 24, Decoding(resize)) for image in images]
    monkeypatch.setattr(memory.strips, "__defaults__", (7 * 64,))
    np.testing.assert_array_equal([decode(image, 24, Decoding(resize)) for image in images], whole)

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

import bicrcl
from bicrcl.config import Config
from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import pixel_batches
from bicrcl.data.sample import Sample
from bicrcl.data.scanning import read_whole
from bicrcl.data.views import (
    FLIPS,
    KINDS,
    MIRROR,
    MOVES,
    Change,
    Kind,
    allowed_moves,
    as_text,
    changed,
    class_views,
    from_text,
    is_changed,
    turned,
)
from bicrcl.evaluation.robustness import CHANGES
from bicrcl.images import decode
from bicrcl.learning.ledger import find, pages
from support import CLASSES, picture, probabilities, some_pixels, statistics, write_classes


def test_the_eight_flips_differ_and_are_the_flips_and_turns():
    (image,) = some_pixels(1, 4)
    expected = [np.rot90(side, n).tobytes() for side in (image, image[:, ::-1]) for n in range(4)]
    assert [changed(image, turned(*move)).tobytes() for move in np.ndindex(2, 4)] == expected
    assert {changed(image, view).tobytes() for view in FLIPS} == set(expected)


def test_images_with_a_right_way_up_are_only_mirrored():
    noise = some_pixels(20, 8) // 4
    upright = noise + np.arange(0, 160, 20, np.uint8)[:, None, None]

    def allowed(symmetry, pixels):
        return tuple(allowed_moves(symmetry, lambda: pixels))

    assert allowed("auto", noise) == allowed("all", upright) == MOVES
    assert allowed("auto", upright) == (MIRROR,)
    assert allowed("auto", noise[:1]) == allowed("none", noise) == ()


@pytest.mark.parametrize(
    ("images", "count"), [(1, 8), (16, 8), (17, 4), (64, 2), (65, 1), (999, 1)]
)
def test_a_smaller_class_gets_more_views(images, count):
    assert class_views([b""], images, None, Config(symmetry="all")) == [FLIPS[:count]]
    assert class_views([b""], images, None, Config(symmetry="mirror")) == [[(), (MIRROR,)][:count]]


@given(st.lists(st.binary(min_size=1), min_size=2, max_size=4, unique=True))
def test_an_images_changed_views_are_its_own_and_can_be_stored(keys):
    config = Config(symmetry="mirror", changed_views=2)
    views = class_views(keys, 100, None, config)
    assert views[1:] == class_views(keys[1:], 128, None, config) and views[0] != views[1]
    assert [own[:2] for own in views] == class_views(keys, 129, None, config)
    for own in views:
        assert [*map(is_changed, own)] == [False, True, True] and from_text(as_text(own)) == own
        kinds = {change.kind for view in own for change in view}
        assert kinds <= {"mirror", "stained", "exposed", "shrunk", "jpeg"}


@given(st.integers(1, 20), st.integers(1, 20), st.sampled_from([*CHANGES.values()]))
def test_a_change_takes_a_picture_of_any_size_and_keeps_it_recognisable(height, width, change):
    flat = np.full((height, width, 3), (180, 90, 140), np.uint8)
    found = changed(flat, (change,), full_size=True)
    assert found.dtype == np.uint8 and found.size and found.shape[2] == 3
    assert np.abs(found - flat[0, 0].astype(int)).max() < (60 if change.kind == "jpeg_2000" else 25)


def blur(pixels, radius):
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius)))


@pytest.fixture
def blurring(monkeypatch):
    """All that it takes to add a kind of view."""
    kind = Kind(blur, True, 1, lambda random: [random.uniform(0.5, 1.5)])
    monkeypatch.setitem(KINDS, "blur", kind)


def test_a_change_may_act_at_the_files_own_resolution(blurring, tmp_path):
    Image.fromarray(whole := picture("ant", 0)).save(png := str(tmp_path / "one.png"))
    ((found,),) = pixel_batches([[Sample(png, view=(MIRROR, Change("blur", (1.25,))))]], 16)
    np.testing.assert_array_equal(found, decode(blur(whole, 1.25), 16)[:, ::-1])
    assert (found != blur(decode(whole, 16), 1.25)[:, ::-1]).any()


def test_a_new_kind_is_learnt_stored_and_forgotten_exactly(
    blurring, train, files, tmp_path, monkeypatch, one_by_one
):
    monkeypatch.setattr("bicrcl.learning.harm.harmful_changes", lambda *_: [])
    options = {"epochs": 0, "symmetry": "all", "projection": 3000}
    train(write_classes(tmp_path / "first", CLASSES[:2], 6), tmp_path / "base", **options)
    staying = write_classes(tmp_path / "staying", CLASSES[2:4], 12)
    going = write_classes(tmp_path / "going", ["cat", "eel"], 3, "going")
    both = [(file, file.parent.name) for part in (going, staying) for file in part.rglob("*.png")]
    bicrcl.train(both, tmp_path / "run", from_run=tmp_path / "base")
    model, never = bicrcl.load(tmp_path / "run"), bicrcl.train(staying, from_run=tmp_path / "base")
    assert sum(len(gram.rows) for gram in statistics(model)[0].gram) == 10 * (12 + 24 + 6)

    model.forget(going)
    found, expected = (probabilities(m.predict(files)) for m in (model, never))
    np.testing.assert_allclose(found, expected, atol=1e-6, rtol=0)

    files, labels = zip(*both[6:], strict=True)
    images = read_whole(ImageSet.of_files(map(str, files), labels))
    page, radii = pages(model.state)[1], set()
    for (_, place), at in find(model.state, images)[0].items():
        (views,) = page.entries([place]).views
        assert [views] == class_views([images.keys[at]], 12, None, model.config)
        radii |= {change.parameters for change in views[-1] if change.kind == "blur"}
    assert len(radii) > 20

    ours, base = (statistics(m)[0] for m in (model.forget(staying), bicrcl.load(tmp_path / "base")))
    for fold in range(2):
        left, before = (sums.gram[fold] @ torch.eye(sums.cross.shape[1]) for sums in (ours, base))
        torch.testing.assert_close(left, before, rtol=0, atol=1e-8 * before.max())

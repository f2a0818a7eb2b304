from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bicrcl import BicrclError
from bicrcl.data.datasets import read_dataset
from support import some_pixels
from trees import write


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{c}/{n}.png", "{c}/{n}_mask.png"),
        ("{c}/{c} ({i}).png", "{c}/{c} ({i})_mask_1.png"),
        ("{c}/ISIC_{n}.jpg", "{c}/ISIC_{n}_Segmentation.png"),
        ("{c}/{n}.jpg", "{c}/{n}.jpg.mask.png"),
        ("{c}/{n}.tif", "{c}/{n}-GT.tif"),
        ("{c}/{n}.png", "{c}/mask_{n}.png"),
        ("{c}/img{i}.png", "{c}/mask{i}.png"),
        ("{c}/{n}/image.png", "{c}/{n}/mask.png"),
        ("{c}/images/{i}.png", "{c}/masks/{i}.png"),
        ("{c}/{n}.png", "{c}/Ground Truth/{i}.png"),
        ("{c}/{n}.png", "{c}/lung masks/{n}.png"),
        ("{c}/{i}.png", "{c}_mask/{i}.png"),
        ("{c}/{n}.png", "mask/{n}.png"),
        ("{c}/{i}.png", "masks/{c}/{i}.png"),
    ],
)
def test_masks_stop_the_reading_until_they_are_skipped_or_kept(root, image, mask):
    images, masks = write(root, image), write(root, mask)
    with pytest.raises(BicrclError, match=f"{len(masks)} files .* --masks skip") as refusal:
        read_dataset(root)
    assert masks[0] in str(refusal.value)
    assert sorted(map(str, read_dataset(root, masks="skip").part("train").samples)) == images
    assert len(read_dataset(root, masks="keep").part("train")) == len(images + masks)


@pytest.mark.parametrize(
    "patterns",
    [
        ["mask/{i}.png", "no_mask/{i}.png", "nomask/{i}.png", "with_mask/{i}.png"],
        ["seg/{i}.png", "band/{i}.png"],
        ["{c}/lesion_{i}.png", "{c}/img_{i}.png", "{c}/{n}_tumor.png", "{c}/length{i}.png"],
        ["{c}/gt/{i}.png"],
    ],
)
def test_a_word_for_a_mask_is_not_enough(root, patterns):
    assert write(root, *patterns) == sorted(map(str, read_dataset(root).part("train").samples))


def test_masks_in_a_table(root):
    files = write(root, "{n}.png", "{n}_mask.png")
    (root / "l.csv").write_text("image,dx,id\n" + "".join(f"{f},x,{Path(f).stem}\n" for f in files))
    images = read_dataset(root / "l.csv", masks="skip", group_by="id").part("train")
    assert len(images) == 8 and images.groups == [Path(f.file).stem for f in images.samples]


@pytest.mark.parametrize(
    "pattern",
    [
        "a/{}-r.bmp",
        "a/{}_lesion.bmp",
        "a/{}L.png",
        "a/{}_reader2.jpg",
        "a/y_{}.tif",
        "a/drawn/{}.png",
        "a/{}.gif",
        "b/{}_z.png",
    ],
)
def test_a_mask_is_known_by_its_pixels_whatever_its_suffix(root, pattern):
    flat = np.zeros((64, 64), np.uint8)
    for number, pixels in enumerate(some_pixels(3, 64)):
        (mask := root / pattern.format(f"n{number}")).parent.mkdir(parents=True, exist_ok=True)
        (root / "a").mkdir(exist_ok=True)
        Image.fromarray(pixels).save(root / "a" / f"n{number}.png")
        Image.fromarray(pixels[::-1]).save(root / "a" / f"n{number}_flipped.png")
        Image.fromarray(flat).save(mask)
        flat[11:30, 13 : 40 + number] = 255
    with pytest.raises(BicrclError, match="3 files are segmentation masks"):
        read_dataset(root)
    assert len(read_dataset(root, masks="skip").part("train")) == 6

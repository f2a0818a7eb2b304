import numpy as np
from PIL import Image

from bicrcl.data.imageset import ImageSet
from bicrcl.data.loading import pixel_batches
from bicrcl.data.sample import Region, Sample
from bicrcl.data.scanning import read_whole
from bicrcl.data.views import MIRROR
from support import picture


def keys(*samples):
    return read_whole(ImageSet(samples, ["x"] * len(samples))).keys


def test_frames_are_told_apart_only_where_a_file_has_several(tmp_path):
    first, second = (Image.fromarray(picture("ant", n)) for n in range(2))
    first.save(png := str(tmp_path / "one.png"))
    first.save(tiff := str(tmp_path / "two.tif"), save_all=True, append_images=[second])
    assert Sample(tiff, 0) != Sample(tiff, 1)
    assert len(set(keys(Sample(tiff, 0), Sample(tiff, 1)))) == 2
    assert len(set(keys(Sample(png), Sample(png, 0), Sample(png, 1)))) == 1


def test_a_region_and_a_view_give_their_own_pixels(tmp_path):
    Image.fromarray(whole := picture("ant", 0)).save(png := str(tmp_path / "one.png"))
    part, mirrored = (Sample(png, region=Region(8, 4, 16, 16), view=v) for v in ((), (MIRROR,)))
    (found,) = pixel_batches([[part, mirrored]], 16)
    np.testing.assert_array_equal(found, [whole[4:20, 8:24], whole[4:20, 8:24][:, ::-1]])
    assert len(set(keys(part, Sample(png)))) == 2

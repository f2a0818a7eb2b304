import pytest

from bicrcl import BicrclError
from bicrcl.data.checks.repeats import warn_of_copies, without_clashes
from bicrcl.data.imageset import ImageSet
from bicrcl.data.sample import Sample


@pytest.mark.parametrize(("copied", "refused"), [(1, False), (2, False), (5, True)])
def test_the_same_pixels_under_two_labels(caplog, copied, refused):
    keys = [*range(100), *range(copied)]
    samples = [Sample(f"{row}.png", key=bytes([key])) for row, key in enumerate(keys)]
    images = ImageSet(samples, ["a"] * 50 + ["b"] * (50 + copied))
    if refused:
        with pytest.raises(BicrclError, match=r"(?s)multi-label: 5 of its 100.* = 100\.png \(b\)"):
            without_clashes(images, "DATA")
    else:
        assert without_clashes(images, "DATA").samples == samples[copied:100]
        assert "0.png (a) = 100.png (b)" in caplog.text


def test_a_test_image_that_is_learnt_under_another_label_gets_a_warning(caplog):
    one, two, three, four = (Sample(f"{n}.png", key=bytes([n % 2])) for n in range(1, 5))
    warn_of_copies(ImageSet([one, two], ["a", "b"]), ImageSet([three, four], ["b", "b"]))
    (message,) = caplog.messages
    assert message.endswith("different labels (pairs: 1):\n  1.png (a) = 3.png (b)")

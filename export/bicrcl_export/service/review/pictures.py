"""A case's pictures. Each is decoded when it is asked for, by the model's decoder, and not kept."""

import io

from PIL import Image

from bicrcl.data.loading import image_of, pixel_batches
from bicrcl.data.sample import Sample
from bicrcl.decisions.heat_maps import overlay
from bicrcl.images import picture_of
from bicrcl.runtime.bundle import Bundle

SIDES = {"whole": 4096, "small": 320}  # px, at the most


def render(kind: str, sample: Sample, model: Bundle) -> bytes:
    """A PNG of the `whole` picture, a `small` one, the model's `input` or the `heat` map."""
    if kind == "input":
        (pixels,) = pixel_batches([[sample]], model.image_size, model.resize)
        picture = Image.fromarray(pixels[0])
    else:
        picture = picture_of(*image_of(sample))
        if kind == "heat":
            picture = overlay(picture, model.explain([sample])[0])
        else:
            picture.thumbnail((SIDES[kind], SIDES[kind]))
    # Over loopback, compressing would take longer than sending.
    picture.save(file := io.BytesIO(), "PNG", compress_level=0, icc_profile=None)
    return file.getvalue()

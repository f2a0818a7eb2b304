"""A case's pictures. Each is decoded when it is asked for, by the model's decoder, and not kept."""

import io

from PIL import Image

from bicrcl.data.loading import pixel_batches, whole_picture
from bicrcl.data.sample import Sample
from bicrcl.decisions.heat_maps import heat_map, overlay
from bicrcl.runtime.bundle import Bundle

SIDES = {"whole": 4096, "small": 480}  # px, at the most


def render(kind: str, sample: Sample, model: Bundle, label: int | None = None) -> bytes:
    """A PNG of the `whole` picture, a `small` one, the model's `input` or a class's `heat` map."""
    if kind in SIDES:
        picture = whole_picture(sample, model.decoding)
        picture.thumbnail((SIDES[kind], SIDES[kind]))
    else:
        (pixels,) = pixel_batches([[sample]], model.image_size, model.decoding)
        picture = Image.fromarray(pixels[0])
        if kind == "heat":
            heat = heat_map(model.scores, pixels[0], model.batch_size, label)
            picture = overlay(whole_picture(sample, model.decoding), heat)
    # Over loopback, compressing would take longer than sending.
    picture.save(file := io.BytesIO(), "PNG", compress_level=0, icc_profile=None)
    return file.getvalue()

"""What `bicrcl-map`, or a model's `map`, can be asked."""

from bicrcl.slides.scale import MicronsPerPixel, TileMicrons
from bicrcl.utils.validation import BatchSize, Names, Number, Options


class MapOptions(Options):
    tile_microns: TileMicrons | None = None
    mpp: MicronsPerPixel | None = None
    batch_size: BatchSize | None = None
    positive: Names | None = None
    threshold: Number | None = None

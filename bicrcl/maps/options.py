"""What `bicrcl-map`, or a model's `map`, can be asked."""

from bicrcl.data.options import MppOption, TileMicronsOption
from bicrcl.decisions.options import BatchSizeOption, ReferralOptions


class MapOptions(ReferralOptions):
    batch_size: BatchSizeOption = None
    tile_microns: TileMicronsOption = None
    mpp: MppOption = None

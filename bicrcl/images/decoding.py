"""A run's way of decoding. Its sums depend on it, so it is fixed, and travels with its bundle."""

from dataclasses import dataclass

Window = tuple[float, float]  # its centre and its width


@dataclass(frozen=True)
class Decoding:
    """The defaults show the whole of a file as it asks, which is what a ledger's keys are of."""

    resize: str = "pillow"  # or "simd": the library whose bicubic filter is used
    least_side: int | None = None  # a large picture may be halved until it is about to go below it
    window: Window | None = None  # for all CT, in place of each file's own
    measuring_luts: bool = True  # whether a look-up table that is not for display is applied too


AS_STORED = Decoding()

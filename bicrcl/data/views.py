"""Views: named changes of an image's pixels, which can be stored and made again.

A new kind of change needs only an entry in `KINDS`. Loading makes it, the ledger stores it, and
learning adds its rows to the sums, unless they look less like their class.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bicrcl.config import Config, Symmetry


class Change(NamedTuple):
    kind: str  # its name in `KINDS` and in the ledger, so it must never change
    parameters: tuple[float, ...] = ()


View = tuple[Change, ...]  # made in this order. With no change, it is the image as it is


class Kind(NamedTuple):
    apply: Callable[..., np.ndarray]  # to uint8 [height, width, 3], with the change's parameters
    full_size: bool = False  # whether it acts on the file's own pixels, before they are resized
    # If this is set, every image that is learnt gets one such view, with the parameters it draws.
    draw: Callable[[np.random.Generator], Sequence[float]] | None = None


KINDS = {
    "mirror": Kind(lambda pixels: np.flip(pixels, -2)),
    "upside_down": Kind(lambda pixels: np.flip(pixels, -3)),
    "transpose": Kind(lambda pixels: pixels.swapaxes(-3, -2)),
}
MIRROR, UPSIDE_DOWN, TRANSPOSE = MOVES = tuple(map(Change, ("mirror", "upside_down", "transpose")))
# The eight flips and turns, each as unlike those before it as can be.
FLIPS: list[View] = [
    (),
    (MIRROR, UPSIDE_DOWN, TRANSPOSE),
    (MIRROR,),
    (UPSIDE_DOWN, TRANSPOSE),
    (MIRROR, UPSIDE_DOWN),
    (UPSIDE_DOWN,),
    (TRANSPOSE,),
    (MIRROR, TRANSPOSE),
]
ALLOWED = {"all": MOVES, "flips": (MIRROR, UPSIDE_DOWN), "mirror": (MIRROR,), "none": ()}
# Cells and skin score under 0.25 for every move; chest X-rays over 0.35 for all but the mirror.
ORIENTED = 0.3


def changed(pixels: np.ndarray, view: View, full_size: bool = False) -> np.ndarray:
    """By those of its changes that come after resizing, or with `full_size` by the others."""
    for kind, parameters in view:
        if KINDS[kind].full_size == full_size:
            pixels = KINDS[kind].apply(pixels, *parameters)
    return pixels


def turned(mirrored: int, quarters: int) -> View:
    """Mirrored or not, and then turned anticlockwise."""
    return (MIRROR,) * mirrored + (MIRROR, TRANSPOSE) * quarters


def as_text(views: Sequence[View]) -> bytes:
    """One line of JSON."""
    return json.dumps(views, separators=(",", ":")).encode() + b"\n"


def from_text(line: bytes) -> list[View]:
    return [tuple(Change(kind, tuple(rest)) for kind, rest in view) for view in json.loads(line)]


def drawn_views(key: bytes) -> list[View]:
    """They depend on the image's key alone, so not on which other images are learnt with it."""
    views: list[View] = []
    for name, kind in KINDS.items():
        if kind.draw:
            # The parameters are stored openly, and the hash keeps them from giving the key away.
            seed = int.from_bytes(hashlib.sha256(f"bicrcl view {name}".encode() + key).digest())
            views.append((Change(name, tuple(map(float, kind.draw(np.random.default_rng(seed))))),))
    return views


def class_flips(images: int, thumbnails: Callable[[], np.ndarray], config: Config) -> list[View]:
    """One, two, four or eight: the most that keep a class of so many images a small class."""
    room = config.small_class // images
    moves = allowed_moves(config.symmetry, thumbnails) if room > 1 else ()
    return [view for view in FLIPS if {*view} <= {*moves}][: 2 ** max(room.bit_length() - 1, 0)]


def allowed_moves(symmetry: Symmetry, thumbnails: Callable[[], np.ndarray]) -> Sequence[Change]:
    """Those that do not change the diagnosis. `thumbnails` reads some of one class."""
    if symmetry != "auto":
        return ALLOWED[symmetry]
    pixels = thumbnails()
    return [move for move in MOVES if orientation(pixels, move) < ORIENTED]


def orientation(pixels: np.ndarray, move: Change) -> float:
    """The share of what a move changes that is the same in all of these images, without bias.

    It is 0 for a class that has no right way up, and 1 if that cannot be told.
    """
    changes = (pixels.astype(float) - changed(pixels, (move,))).reshape(len(pixels), -1)
    energy = np.square(changes).sum()
    if len(pixels) < 2 or not energy:
        return 1
    return float((np.square(changes.sum(0)).sum() / energy - 1) / (len(pixels) - 1))

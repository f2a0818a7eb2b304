"""Views: named changes of an image's pixels, which can be stored and made again.

A new kind of change needs only an entry in `KINDS`. Loading makes it, the ledger stores it, and
learning adds its rows to the sums, unless the task's own images show that they do harm.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from bicrcl.config import Config, Symmetry
from bicrcl.data import changes


class Change(NamedTuple):
    kind: str  # its name in `KINDS` and in the ledger, so it must never change
    parameters: tuple[float, ...] = ()


View = tuple[Change, ...]  # made in this order. With no change, it is the image as it is


class Kind(NamedTuple):
    apply: Callable[..., np.ndarray]  # to uint8 [height, width, 3], with the change's parameters
    full_size: bool = False  # whether it acts on the file's own pixels, before they are resized
    chance: float = 0  # that a changed view has it
    draw: Callable[[Generator], Iterable[float]] = lambda _: ()  # its parameters there


def _dyes(random: Generator) -> Iterable[float]:
    return (np.diag(random.normal(1, 0.1, 3)) + random.normal(0, 0.04, (3, 3))).ravel()


def _exposure(random: Generator) -> Iterable[float]:
    gamma, brightness, *tint = random.normal(0, [0.2, 0.08, 0.035, 0.035, 0.035])
    return np.exp([gamma, *np.add(brightness, tint)])


def _compression(random: Generator) -> Iterable[float]:
    """Half of them are on the file's own grid."""
    return np.r_[random.integers(60, 95), random.integers(8, size=2) * random.integers(2)]


# In the order in which a changed view makes them: the laboratory's, the scanner's, the archive's.
KINDS = {
    "mirror": Kind(lambda pixels: np.flip(pixels, -2)),
    "upside_down": Kind(lambda pixels: np.flip(pixels, -3)),
    "transpose": Kind(lambda pixels: pixels.swapaxes(-3, -2)),
    "stained": Kind(changes.stained, True, 0.5, _dyes),
    "exposed": Kind(changes.exposed, True, 0.5, _exposure),
    "shrunk": Kind(changes.shrunk, True, 0.4, lambda random: [random.uniform(0.4, 0.8)]),
    "jpeg": Kind(changes.jpeg, True, 0.65, _compression),
    # These are never learnt, so that they can show whether a model generalises.
    "sharpened": Kind(changes.sharpened, True),
    "jpeg_2000": Kind(changes.jpeg_2000, True),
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


def is_changed(view: View) -> bool:
    """Whether it is more than a flip or a turn."""
    return not {*view} <= {*MOVES}


def class_views(
    keys: Sequence[bytes], images: int, thumbnails: Callable[[], np.ndarray], config: Config
) -> list[list[View]]:
    """Of each of these images, whose class has so many in all. The first is the image as it is.

    It has one, two, four or eight flips: the most that keep the class a small one. Its changed
    views follow, of which a class that is not small needs only half as many.
    """
    room, count = config.small_class // images, config.changed_views
    count -= count // 2 * (not room)
    moves = allowed_moves(config.symmetry, thumbnails) if room > 1 or count else ()
    flips = [view for view in FLIPS if {*view} <= {*moves}]
    kept = flips[: 2 ** max(room.bit_length() - 1, 0)]
    return [kept + [_changed_view(key, n, flips) for n in range(count)] for key in keys]


def _changed_view(key: bytes, number: int, flips: list[View]) -> View:
    """It depends on the image's key, and not on which other images are learnt with it."""
    # The parameters are stored openly, and the hash keeps them from giving the key away.
    seed = hashlib.sha256(f"bicrcl view {number}".encode() + key).digest()
    random, view = np.random.default_rng(int.from_bytes(seed)), list[Change]()
    while not view:
        view = [
            Change(name, tuple(round(float(value), 3) for value in kind.draw(random)))
            for name, kind in KINDS.items()
            if random.random() < kind.chance
        ]
    return (*view, *flips[random.integers(len(flips))])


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
    gaps = (pixels.astype(float) - changed(pixels, (move,))).reshape(len(pixels), -1)
    energy = np.square(gaps).sum()
    if len(pixels) < 2 or not energy:
        return 1
    return float((np.square(gaps.sum(0)).sum() / energy - 1) / (len(pixels) - 1))

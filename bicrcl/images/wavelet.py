"""A large radiograph at a fraction of its size, with the same values in every lossless encoding.

Lossless JPEG 2000 holds the low bands of the reversible 5/3 wavelet (ITU-T T.800, annex F), and one
of those decodes many times as fast as the whole. So that band is what all encodings are reduced to.
"""

import numpy as np

from .memory import strips

IN_CACHE = 2**18  # pixels


def halvings(shape: tuple[int, ...], least_side: int | None) -> int:
    return max((min(shape) // least_side).bit_length() - 1, 0) if least_side else 0


def low_band(values: np.ndarray, levels: int, reach: float) -> np.ndarray:
    """Of integers [H, W], whose range, with 0 in it, is `reach` long. It overshoots at edges."""
    step, parts = 2**levels, []
    for rows in strips(-(-len(values) // step), values.shape[1] * step, IN_CACHE):
        top = max(rows.start - 2, 0)  # a value depends on less than two steps to each side
        band = values[top * step : (rows.stop + 1) * step]
        for done in range(2 * levels):
            # A pass widens the range by half at most, and its sums reach twice the range.
            kind = np.int16 if reach * 1.5**done < 2**14 - 8 else np.int32
            band = _halved(band, kind).T
        parts.append(band[rows.start - top : rows.stop - top])
    return np.concatenate(parts)


def centred(band: np.ndarray, shape: tuple[int, ...], levels: int) -> np.ndarray:
    """A band's values lie on the corners of their blocks, which would shift the picture."""
    band = band.astype(np.float32)
    for whole in shape:
        index = np.arange(len(band) - 1)
        shifts = ((index + 0.5) * whole / len(band) - 0.5) / 2**levels - index
        slopes = band[1:] - band[:-1]
        slopes *= shifts.astype(np.float32)[:, None]
        band[:-1] += slopes
        band = band.T
    return band


def _halved(values: np.ndarray, kind: type[np.signedinteger]) -> np.ndarray:
    """Along the first axis, by the two lifting steps, with both ends mirrored."""
    even, detail = values[0::2].astype(kind), values[1::2].astype(kind)
    sums, count = np.empty_like(even), len(detail)
    np.add(even[:-1], even[1:], out=sums[:-1])
    sums[-1] = 2 * even[-1]
    sums >>= 1
    detail -= sums[:count]
    np.add(detail[:-1], detail[1:], out=sums[1:count])
    sums[0], sums[count:] = 2 * detail[0], 2 * detail[-1]
    sums += 2
    sums >>= 2
    even += sums
    return even

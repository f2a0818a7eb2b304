"""A series is its slices, each once: which images of a group have no vote in its answer."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from bicrcl.data.sample import Sample
from bicrcl.images import dicom_tags

OTHER, SLICE, SCOUT, CAPTURE = KINDS = range(4)
CAUSES = ("scouts", "captures", "repeats")
TOMOGRAPHY = ("CT", "MR", "PT", "NM")
SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.7."  # a SOP class, with those below it
PLACE = ("ImagePositionPatient", "InstanceNumber", "SOPInstanceUID")
SAME = 1e-3  # how far rounding may move the scores of one picture


def role_of(image: Any) -> int:
    """Its kind and a hash of its place, in one number that a job can store. 0 unless DICOM."""
    file = image.file if isinstance(image, Sample) else image
    keywords = ("ImageType", "SOPClassUID", "Modality", *PLACE)
    if not (isinstance(file, str | bytes) and (tags := dicom_tags(file, keywords))):
        return OTHER
    image_type, (position, number, uid) = tags.get("ImageType", "").upper(), map(tags.get, PLACE)
    if "LOCALIZER" in image_type or "SCOUT" in image_type:
        kind = SCOUT
    elif "SCREEN" in image_type or f"{tags.get('SOPClassUID')}.".startswith(SECONDARY_CAPTURE):
        kind = CAPTURE
    else:
        kind = SLICE if position or tags.get("Modality") in TOMOGRAPHY else OTHER
    # An archive may give a slice a new UID each time that it sends it.
    place = hashlib.sha256(f"{position} {number if position else uid}".encode()).digest()
    return int.from_bytes(place[:7]) * len(KINDS) + kind


def left_out(roles: Sequence[int], frames: Sequence[int | None], scores: np.ndarray) -> list[str]:
    """For each image of a group: why it has no vote, or nothing. `scores` has a row for each.

    Scouts and captures give way only to slices, since a radiograph may be stored as a capture.
    A repeat must have the same scores too, since an anonymiser may give all slices one place.
    """
    kinds, causes = [role % len(KINDS) for role in roles], []
    aside = {SCOUT: "scouts", CAPTURE: "captures"} if SLICE in kinds else {}
    voters = defaultdict[tuple[int, int | None], list[int]](list)
    for row, (role, frame) in enumerate(zip(roles, frames, strict=True)):
        cause, earlier = aside.get(kinds[row], ""), voters[role, frame]
        if role and not cause:
            if earlier and np.isclose(scores[earlier], scores[row], SAME, SAME).all(1).any():
                cause = "repeats"
            else:
                earlier.append(row)
        causes.append(cause)
    return causes

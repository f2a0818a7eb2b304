"""DICOM files made to order. Each names a patient, who must never show up anywhere."""

import io

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

PATIENT = "SECRET^PATIENT"
CODECS = {
    uid.JPEGBaseline8Bit: lambda a: imagecodecs.jpeg8_encode(a, level=100, subsampling="444"),
    uid.JPEGExtended12Bit: lambda a: imagecodecs.jpeg8_encode(a, level=100, bitspersample=12),
    uid.JPEGLosslessSV1: lambda a: imagecodecs.jpeg8_encode(a, lossless=True, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k", mct=False),
}


def item(**fields):
    made = Dataset()
    made.update(fields)
    return made


def dicom(*frames, syntax=uid.ExplicitVRLittleEndian, **fields):
    first, colour = frames[0], frames[0].ndim == 3
    file = item(
        SOPClassUID=uid.SecondaryCaptureImageStorage,
        SOPInstanceUID="1.2.3",
        PatientName=PATIENT,
        Rows=first.shape[0],
        Columns=first.shape[1],
        NumberOfFrames=len(frames),
        SamplesPerPixel=3 if colour else 1,
        PlanarConfiguration=0,
        PhotometricInterpretation="RGB" if colour else "MONOCHROME2",
        BitsAllocated=8 * first.itemsize,
        BitsStored=8 * first.itemsize,
        PixelRepresentation=int(first.dtype.kind == "i"),
    )
    file.update(fields)
    file.file_meta = FileMetaDataset(item())
    file.file_meta.TransferSyntaxUID = syntax
    if syntax in CODECS:
        file.PixelData = encapsulate(
            [bytes(CODECS[syntax](np.ascontiguousarray(f))) for f in frames]
        )
    else:
        file.PixelData = np.stack(frames).tobytes()
    file.save_as(out := io.BytesIO(), enforce_file_format=True)
    return out.getvalue()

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


def lut(entries, first=0, bits=16, stored="<u2"):
    """A sequence of one look-up table. `stored` is its entries' type, or "US" for numbers."""
    made = item()
    made.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries) % 2**16, first, bits])
    if stored == "US":
        made.add_new("LUTData", "US", list(map(int, entries)))
    else:
        made.add_new("LUTData", "OW", np.asarray(entries).astype(stored).tobytes())
    return [made]


def palette(entries, first=0, bits=16, stored="<u2"):
    """The fields of a palette that is grey."""
    table = {"Descriptor": [len(entries), first, bits], "Data": entries.astype(stored).tobytes()}
    return {"PhotometricInterpretation": "PALETTE COLOR"} | {
        f"{colour}PaletteColorLookupTable{part}": value
        for colour in ("Red", "Green", "Blue")
        for part, value in table.items()
    }


def jpeg_ls_planes(colour):
    """Coded plane by plane, which the encoder will not do: three grey scans under one header."""
    greys = [bytes(imagecodecs.jpegls_encode(colour[..., c].copy())) for c in range(3)]
    size = b"".join(side.to_bytes(2) for side in colour.shape[:2])
    stream = b"\xff\xd8\xff\xf7\0\x11\x08" + size + b"\3\1\x11\0\2\x11\0\3\x11\0"
    for number, grey in enumerate(greys, 1):
        scan = grey[grey.index(b"\xff\xda") : -2]
        stream += scan[:5] + bytes([number]) + scan[6:]
    return stream + b"\xff\xd9"


def dicom(*frames, syntax=uid.ExplicitVRLittleEndian, codec=None, **fields):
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
    if codec := codec or CODECS.get(syntax):
        file.PixelData = encapsulate([bytes(codec(np.ascontiguousarray(f))) for f in frames])
    elif first.dtype.kind == "f":
        del file.BitsStored, file.PixelRepresentation
        file.FloatPixelData = np.stack(frames).tobytes()
    else:
        file.PixelData = b"".join(frame.tobytes() for frame in frames)
    file.save_as(out := io.BytesIO(), enforce_file_format=True)
    return out.getvalue()


def report(kind=uid.BasicTextSRStorage, **fields):
    """An object with no picture."""
    file = item(SOPClassUID=kind, SOPInstanceUID="1.2.4", PatientName=PATIENT, **fields)
    file.file_meta = FileMetaDataset(item(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    file.save_as(out := io.BytesIO(), enforce_file_format=True)
    return out.getvalue()

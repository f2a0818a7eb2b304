"""What a file is, judged by its first bytes or else by its name."""

import re
import zlib
from collections.abc import Iterator

HEAD = 4096  # bytes that tell the format
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM")
VOLUMES = {".nii", ".nrrd", ".mha", ".mhd"}
SLIDES = {".svs", ".ndpi", ".mrxs", ".scn", ".vsi", ".bif", ".czi"}
CAMERA_RAW = "camera raw"
# Images that we cannot read: how each starts, and its suffixes.
LACKING = {
    "AVIF": (rb"....ftyp(avi[fs]|m[is]f1.{4,20}avif)", ".avif"),
    "HEIC": (rb"....ftyp(he[iv][cxms]|m[is]f1)", ".heic .heif .hif"),
    "JPEG XL": (rb"\xff\x0a|\0\0\0\x0cJXL ", ".jxl"),
    "JPEG XR": (rb"II\xbc\x01", ".jxr .wdp"),
    CAMERA_RAW: (
        rb"II\*\0....CR\x02|....ftypcrx |IIR[OS]\x08|MMOR\0|IIU\0|FUJIFILMCCD",
        ".dng .cr2 .cr3 .nef .arw .orf .rw2 .raf .pef .srw",
    ),
    "Photoshop": (rb"8BPS\0", ".psd .psb"),
    "OpenEXR": (rb"v/1\x01", ".exr"),
    "Radiance HDR": (rb"#\?(RADIANCE|RGBE)", ""),
    "FITS": (rb"SIMPLE  =", ".fits"),
    "QOI": (rb"qoif\0", ".qoi"),
    "PAM": (rb"P7\n", ".pam"),
    "colour PFM": (rb"PF\n\d", ""),
    "Targa": (None, ".tga"),
    "PCX": (None, ".pcx"),
    "Nikon ND2": (rb"\xda\xce\xbe\x0a", ".nd2"),
    "Leica LIF": (None, ".lif"),
    "Olympus FluoView": (None, ".oib .oir"),
}
# These lie beside images for other reasons, so they are named only if given as an image.
DOCUMENTS = {
    "a PDF": rb"%PDF-",
    "an SVG drawing": rb"(<\?xml.*)?<svg",
    "a video": rb"....ftyp|RIFF....AVI |\x1aE\xdf\xa3",
    "a ZIP archive": rb"PK\x03\x04",
    "a gzip archive": rb"\x1f\x8b",
    "a tar archive": rb".{257}ustar",
    "a compressed archive": rb"7z\xbc\xaf|Rar!\x1a|BZh\d1AY|\xfd7zXZ|\(\xb5/\xfd",
    "a Parquet file": rb"PAR1[\0\x15]",
    "a NumPy array": rb"\x93NUMPY",
    "an HDF5 file": rb"\x89HDF",
}
# What we cannot read is listed too, so that it is refused by name, not passed over.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".jp2", ".ppm", ".pgm"}
    | {".pbm", ".pnm", ".dcm", ".dicom", *VOLUMES, *SLIDES}
    | {suffix for _, suffixes in LACKING.values() for suffix in suffixes.split()}
)
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a", b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")
JPEG_PROCESSES = {
    **dict.fromkeys((0xC0, 0xC1, 0xC2), "JPEG"),
    0xC3: "lossless JPEG",
    **dict.fromkeys((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE), "hierarchical JPEG"),
    **dict.fromkeys((0xC9, 0xCA, 0xCB), "arithmetic-coded JPEG"),
    0xF7: "JPEG-LS",
}


def is_dicom(head: bytes) -> bool:
    """Old files have no preamble, and start with a low tag of group 2 or 8.

    One that was saved as it came over the network starts with its request, which is group 0.
    """
    tags = (b"\0\0", b"\2\0", b"\x08\0")
    low = (head[:2] in tags and head[3:4] == b"\0") or head[:3] == b"\0\x08\0"  # or big-endian
    return head[128:132] == b"DICM" or (low and b"1.2.840.10008" in head[:HEAD])


def is_dicom_index(head: bytes) -> bool:
    """A DICOMDIR under any name, by its SOP class. It lists a disc's images, and holds none."""
    return is_dicom(head) and b"1.2.840.10008.1.3.10" in head[:512]


def is_tiff(head: bytes) -> bool:
    return head[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def is_flat(head: bytes) -> bool:
    others = head[8:12] == b"WEBP" or (head[:2] == b"BM" and head[6:10] == bytes(4))
    netpbm = head[:2] in (b"P5", b"P6") and head[2:3].isspace()
    return head.startswith(_MAGIC) or is_tiff(head) or is_dicom(head) or others or netpbm


def is_volume(head: bytes) -> bool:
    if head.startswith(b"\x1f\x8b"):  # NIfTI is usually gzipped
        try:
            head = zlib.decompressobj(31).decompress(head, HEAD)
        except zlib.error:
            return False
    nifti = head[344:348] in (b"n+1\0", b"ni1\0") or head[4:8] == b"n+2\0"
    return (nifti and not is_flat(head)) or head.startswith((b"NRRD0", b"ObjectType"))


def lacking_format(head: bytes, suffix: str = "") -> str | None:
    """The name of an image's format, if it is one that we know and cannot read."""
    by_content = (n for n, (start, _) in LACKING.items() if start and re.match(start, head, re.S))
    by_name = (name for name, (_, suffixes) in LACKING.items() if suffix in suffixes.split())
    return next(by_content, None) or next(by_name, None)


def lacking_encoding(data: bytes) -> str | None:
    """For a file that failed to decode: what is unusual about it, if it need not be damaged."""
    if data.startswith(b"\x89PNG") and data[12:16] == b"CgBI":
        return "Apple's CgBI variant of PNG"
    for head in jpeg_segments(data):
        if process := JPEG_PROCESSES.get(head[1]):
            if head[4] != 8 and 2 <= head[4] <= 16:
                return f"{head[4]}-bit {process}"
            return None if process == "JPEG" else process
    return None


def kind_of_document(head: bytes) -> str | None:
    return next((name for name, start in DOCUMENTS.items() if re.match(start, head, re.S)), None)


def jpeg_segments(data: bytes) -> Iterator[bytes]:
    """The start of each, of ten bytes or more: 0xFF, its marker, its length, and so on."""
    at = 2 if data.startswith((b"\xff\xd8", b"\xff\x4f")) else len(data)  # or JPEG 2000
    while len(head := data[at : at + 64]) >= 10 and head[0] == 0xFF:
        if head[1] in (0xFF, 0xD8):  # padding, or the start that follows a SPIFF header
            at += 1 if head[1] == 0xFF else 2
        else:
            yield head
            at += 2 + int.from_bytes(head[2:4])

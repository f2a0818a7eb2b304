"""Generated slides and outlines."""

import json
import zlib

import imagecodecs
import numpy as np
import tifffile
from PIL import Image
from pydicom import uid

from dicoms import dicom, item

TILE, MPP, MICRONS = 32, 2.0, 64  # a tile's pixels, a pixel's microns, and so a tile's
GLASS = (243, 243, 241)
STAINS = {"T": (120, 60, 150), "S": (225, 140, 185), "N": (175, 95, 130)}
NAMES = {"T": "Tumor", "S": "Stroma", "N": "Necrosis"}


def painted(plan, seed=0):
    """A tile for each letter of the rows, which spaces part. A dot is glass."""
    rows, random = plan.split(), np.random.default_rng([seed, zlib.crc32(plan.encode())])
    colours = np.array([[STAINS.get(letter, GLASS) for letter in row] for row in rows], float)
    colours = colours.repeat(TILE // 2, 0).repeat(TILE // 2, 1)
    grain = random.normal(0, 18, (*colours.shape[:2], 1)) * (colours[..., 1:2] != GLASS[1])
    return (colours + grain).clip(0, 255).astype(np.uint8).repeat(2, 0).repeat(2, 1)


def write_slide(path, pixels, mpp=MPP, kind=None, downsamples=(1, 4), **options):
    """`kind` is that of the path's suffix unless given: svs, ome, scn, or else a plain TIFF."""
    kind = kind or path.name.split(".")[1]
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"tile": (48, 48), "compression": "zlib", "photometric": "rgb"} | options
    levels = [np.asarray(Image.fromarray(pixels).reduce(factor)) for factor in downsamples]
    if options.get("planarconfig") == "separate":
        levels = [np.moveaxis(level, 2, 0) for level in levels]
    first = {"metadata": None}
    if kind == "ome":
        sizes = {f"PhysicalSize{axis}": mpp for axis in "XY" if mpp}
        first = {"metadata": sizes, "subifds": len(levels) - 1}
    elif kind == "svs":
        first["description"] = "Aperio format" + f"|MPP = {mpp}" * bool(mpp)
    elif mpp:
        first |= {"resolution": 1e4 / np.broadcast_to(mpp, 2), "resolutionunit": "centimeter"}
    if kind == "scn":
        first["description"] = _leica(pixels.shape, levels, mpp)
    with tifffile.TiffWriter(path, ome=kind == "ome") as file:
        file.write(levels[0], **first, **options)
        for level in levels[1:]:
            file.write(level, subfiletype=int(kind != "svs"), metadata=None, **options)
    return path


def reduced(pixels, factor, whole_tiles=1):
    """A level, padded on its right and below."""
    level = np.asarray(Image.fromarray(pixels).reduce(factor))
    spare = [(0, -side % whole_tiles) for side in level.shape[:2]]
    return np.pad(level, [*spare, (0, 0)], constant_values=255)


def write_dicom_level(path, pixels, mpp=MPP, says="RGB", holds="rgb", kind="NONE"):
    """A file of a slide's series, in JPEG tiles of 32 px."""
    padded, (height, width, _) = reduced(pixels, 1, 32), pixels.shape
    tiles = padded.reshape(-1, 32, padded.shape[1] // 32, 32, 3).swapaxes(1, 2)
    measures = item(PixelMeasuresSequence=[item(PixelSpacing=[mpp / 1000] * 2)])
    options = {"colorspace": "rgb", "outcolorspace": holds, "subsampling": "444", "level": 100}
    content = dicom(
        *tiles.reshape(-1, 32, 32, 3),
        syntax=uid.JPEGBaseline8Bit,
        codec=lambda tile: imagecodecs.jpeg8_encode(tile, **options),
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=f"1.2.{width}",
        SeriesInstanceUID="1.2",
        ImageType=["ORIGINAL", "PRIMARY", "VOLUME", kind],
        DimensionOrganizationType="TILED_FULL",
        PhotometricInterpretation=says,
        HighBit=7,
        TotalPixelMatrixColumns=width,
        TotalPixelMatrixRows=height,
        SharedFunctionalGroupsSequence=[measures],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_pictures(path, *pictures):
    """A TIFF of several, each given as its pixels, its microns a pixel and tifffile's options."""
    is_ome = ".ome." in path.name
    with tifffile.TiffWriter(path, ome=is_ome) as file:
        for pixels, mpp, own in pictures:
            options = {"tile": (32, 32), "photometric": "rgb", "metadata": None} | own
            if is_ome:
                options["metadata"] = {f"PhysicalSize{axis}": mpp for axis in "XY" if mpp}
                options["metadata"] |= {"Name": options.pop("description", "scan")}
            elif mpp:
                options |= {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "centimeter"}
            file.write(pixels, **options)
    return path


SCAN_OFFSET = (200, 120)  # px from the corner of a Leica slide's glass


def _leica(shape, levels, mpp):
    """OpenSlide gives such a slide bounds, and transparent black around them."""
    nm = round(mpp * 1000)
    (height, width, _), (x, y) = shape, SCAN_OFFSET
    sizes = "".join(
        f'<dimension sizeX="{level.shape[1]}" sizeY="{level.shape[0]}" r="{at}" ifd="{at}"/>'
        for at, level in enumerate(levels)
    )
    return (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{(width + 2 * x) * nm}" sizeY="{(height + 2 * y) * nm}"><image>'
        f'<pixels sizeX="{width}" sizeY="{height}">{sizes}</pixels>'
        f'<view sizeX="{width * nm}" sizeY="{height * nm}" offsetX="{x * nm}" offsetY="{y * nm}"/>'
        "<scanSettings><objectiveSettings><objective>5</objective></objectiveSettings>"
        "<illuminationSettings><illuminationSource>brightfield</illuminationSource>"
        "</illuminationSettings></scanSettings></image></collection></scn>"
    )


def ring(left, top, right, bottom, side=TILE):
    """Its edges are counted in tiles."""
    corners = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
    return [[x * side, y * side] for x, y in corners]


def outline(name, *rings, **properties):
    classification = {"classification": {"name": name, "color": [1, 2, 3]}} if name else {}
    geometry = {"type": "Polygon", "coordinates": list(rings)}
    properties = {"objectType": "annotation"} | classification | properties
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def write_outlines(path, features):
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def places(plan, side=TILE):
    """Each stained tile's class, by its x and y."""
    return {
        (x * side, y * side): NAMES[letter]
        for y, row in enumerate(plan.split())
        for x, letter in enumerate(row)
        if letter in NAMES
    }


def write_outlined(path, plan, seed=0, **options):
    """A slide with an outline around each stained tile."""
    write_slide(path, painted(plan, seed), **options)
    features = [outline(name, ring(x, y, x + 1, y + 1)) for (x, y), name in places(plan, 1).items()]
    write_outlines(path.with_name(path.name.split(".")[0] + ".geojson"), features)
    return path


def damage_tile(path, index):
    """One of the tiles that level 0 is stored in."""
    with tifffile.TiffFile(path) as file:
        offset, length = file.pages[0].dataoffsets[index], file.pages[0].databytecounts[index]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(length))

"""Files of many frames: counting them, and reading one at the cost of one."""

import io
from pathlib import Path

import imagecodecs
import numpy as np
import psutil
import pydicom
import pytest
import tifffile
from PIL import Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from pydicom import uid
from pydicom.encaps import encapsulate, encapsulate_extended

from bicrcl.errors import BicrclError
from bicrcl.images import ImageError, NoPicture, files, frame_count, picture_of
from bicrcl.runtime.pictures import Pictures
from dicoms import PATIENT, dicom, item, report

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
LOOP = np.random.default_rng(0).integers(0, 128, (60, 127, 129), np.uint8)
SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"


def changed(content, change):
    change(file := pydicom.dcmread(io.BytesIO(content)))
    file.save_as(out := io.BytesIO())
    return out.getvalue()


def compressed(**packing):
    def pack(file):
        streams = [bytes(imagecodecs.jpegls_encode(frame)) for frame in LOOP]
        if packing:
            file.PixelData = encapsulate(streams, **packing)
        else:
            file.PixelData, *tables = encapsulate_extended(streams)
            file.ExtendedOffsetTable, file.ExtendedOffsetTableLengths = tables

    return changed(dicom(*LOOP, syntax=uid.JPEGLSLossless), pack)


def stack(**options):
    tifffile.imwrite(out := io.BytesIO(), LOOP, photometric="minisblack", **options)
    return out.getvalue()


LOOPS = {
    "explicit": lambda: dicom(*LOOP),
    "implicit": lambda: dicom(*LOOP, syntax=uid.ImplicitVRLittleEndian),
    "rle": lambda: changed(dicom(*LOOP), lambda file: file.compress(uid.RLELossless)),
    "offsets": lambda: compressed(has_bot=True, fragments_per_frame=2),
    "no offsets": lambda: compressed(has_bot=False),
    "extended offsets": compressed,
    "tiff": stack,
    "deflated tiff": lambda: stack(compression="zlib"),
    "one page": lambda: stack(truncate=True),
}


@pytest.mark.parametrize("kind", LOOPS)
def test_a_frame_is_read_without_the_others_even_from_a_file_over_the_limit(
    kind, tmp_path, monkeypatch
):
    (path := tmp_path / "loop").write_bytes(content := LOOPS[kind]())
    monkeypatch.setattr(files, "MAX_BYTES", len(content) // 2)
    assert frame_count(path) == frame_count(content) == len(LOOP)
    picture_of(path, 0), picture_of(path, 1)  # so that every codec has been imported
    for frame in (59, 0, 31):
        before = psutil.Process().io_counters().read_chars
        assert np.array_equal(picture_of(path, frame).getchannel(0), LOOP[frame])
        assert psutil.Process().io_counters().read_chars - before < len(content) / 8
    with pytest.raises(ImageError, match="has no frame 60"):
        picture_of(path, 60)


def test_a_frame_by_itself_equals_that_frame_of_the_whole_file(monkeypatch):
    compared = 0
    for path in sorted(SAMPLES.glob("*.dcm")):
        try:
            last = frame_count(path) - 1
            with monkeypatch.context() as patch:
                patch.setattr("bicrcl.images.dicom.read_frame", lambda *_: None)
                whole = picture_of(path, last)
        except ImageError:
            continue
        assert picture_of(path, last) == whole, path
        compared += last > 0
    assert compared >= 5


def test_each_frame_has_its_own_window_in_any_order(tmp_path):
    def windows(centre):
        return item(FrameVOILUTSequence=[item(WindowCenter=centre, WindowWidth=2)])

    groups = {"SharedFunctionalGroupsSequence": [windows(50)]}
    groups["PerFrameFunctionalGroupsSequence"] = [item(), windows(200)]
    (path := tmp_path / "mr").write_bytes(dicom(*np.full((3, 4, 4), 100, np.uint16), **groups))
    assert [picture_of(path, n).getpixel((0, 0))[0] for n in (1, 0, 2, 1)] == [0, 255, 255, 0]


def test_a_file_that_changes_is_read_anew_and_one_cut_short_keeps_its_first_frames(tmp_path):
    (path := tmp_path / "loop").write_bytes(dicom(*LOOP[:3]))
    assert frame_count(path) == 3
    path.write_bytes(dicom(*LOOP[5:10])[:-100])
    assert frame_count(path) == 5
    assert np.array_equal(picture_of(path, 3).getchannel(0), LOOP[8])
    with pytest.raises(ImageError, match="truncated"):
        picture_of(path, 4)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "jpeg"},
        {"compression": "jpeg", "bigtiff": True},
        {"compression": "zlib", "byteorder": ">", "photometric": "miniswhite"},
        {"photometric": "miniswhite"},
    ],
)
def test_a_late_page_is_what_pillow_shows_without_a_walk_past_the_others(
    options, tmp_path, monkeypatch
):
    tifffile.imwrite(path := tmp_path / "stack", LOOP, **{"photometric": "minisblack"} | options)
    with Image.open(path) as walked:
        walked.seek(50)
        expected = np.array(walked)
    content, pages, real = path.read_bytes(), [], ImageFileDirectory_v2.load
    monkeypatch.setattr(ImageFileDirectory_v2, "load", lambda *a: pages.append(1) or real(*a))
    for source in (path, content):
        assert np.array_equal(picture_of(source, 50).getchannel(0), expected)
    assert 0 < len(pages) < 10
    assert path.read_bytes() == content


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_goes_on_from_its_last_frame(kind, monkeypatch):
    first, *rest = map(Image.fromarray, LOOP[:8])
    first.save(out := io.BytesIO(), kind, save_all=True, append_images=rest, lossless=True)
    assert frame_count(content := out.getvalue()) == 8
    opened, real = [], Image.open
    monkeypatch.setattr(Image, "open", lambda *a, **k: opened.append(1) or real(*a, **k))
    for frame in (0, 1, 2, 5, 3, 7):
        assert np.array_equal(picture_of(content, frame).getchannel(0), LOOP[frame])
    assert len(opened) == 2


def test_one_picture_counts_as_one_and_a_slide_or_an_endless_file_is_refused():
    Image.fromarray(LOOP[0]).save(jpeg := io.BytesIO(), "JPEG")
    assert [*map(frame_count, [jpeg.getvalue(), dicom(LOOP[0]), LOOP[0]])] == [1, 1, 1]
    slide = dicom(*LOOP[:2], SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage)
    for content in (slide, stack(tile=(64, 64))):
        with pytest.raises(ImageError, match="whole-slide"):
            frame_count(content)
        with pytest.raises(ImageError, match=r"give it to bicrcl-map$"):
            picture_of(content)
    with pytest.raises(ImageError, match="claims over"):
        frame_count(dicom(LOOP[0], NumberOfFrames=2**31 - 1))


@pytest.mark.parametrize("read", [frame_count, picture_of])
def test_an_object_with_no_picture_differs_from_an_image_that_was_cut_short(read):
    real = [SAMPLES / name for name in ("test-SR.dcm", "rtplan.dcm", "waveform_ecg.dcm")]
    made = [report(uid.GrayscaleSoftcopyPresentationStateStorage), report("1.3.12.2.1107.5.9.1")]
    for source in (*real, *made):
        with pytest.raises(NoPicture, match="no image in it") as raised:
            read(source)
        assert PATIENT not in str(raised.value)
    content = dicom(LOOP[0], SOPClassUID=uid.CTImageStorage)
    for length in range(132, content.index(b"\xe0\x7f\x10\0")):
        with pytest.raises(ImageError) as raised:
            read(content[:length])
        assert not isinstance(raised.value, NoPicture), length


@pytest.mark.parametrize(
    ("syntax", "name"),
    [(uid.MPEG4HP41, "H.264"), (uid.HEVCMP51, "H.265"), (uid.MPEG2MPMLF, "MPEG2")],
)
def test_a_video_is_named_however_its_frames_are_asked_for(syntax, name):
    def one_stream(file):
        file.NumberOfFrames, file.PhotometricInterpretation = 25, "YBR_PARTIAL_420"

    video = changed(dicom(LOOP[0], syntax=syntax, codec=lambda _: bytes(500)), one_stream)
    for read in (frame_count, picture_of, lambda file: picture_of(file, 3)):
        with pytest.raises(ImageError, match=f"^DICOM video in .*{name}"):
            read(video)


@pytest.mark.parametrize("name", ["DICOMDIR", "dicomdir.dcm"])
def test_a_discs_index_is_refused_for_its_folder(name, tmp_path, caplog):
    (index := tmp_path / name).write_bytes(report(uid.MediaStorageDirectoryStorage))
    (image := tmp_path / "IM1").write_bytes(dicom(LOOP[0]))
    with pytest.raises(BicrclError, match=f"{name}: .* give the folder"):
        list(Pictures([index], None, pass_over=True))
    assert [*map(str, Pictures([index, image], None, pass_over=True))] == [str(image)]
    assert "give the folder" in caplog.text

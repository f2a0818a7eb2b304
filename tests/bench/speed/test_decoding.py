import pytest

from bicrcl_bench.cli import text
from bicrcl_bench.speed import decoding
from bicrcl_bench.speed.options import DecodingOptions


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(decoding, "RADIOGRAPH", size := (300, 280))
    monkeypatch.setattr(decoding, "KINDS", [(s, size) for s in (*decoding.CODECS, decoding.PLAIN)])
    monkeypatch.setattr(decoding, "KINDS_OF_PILLOW", [("JPEG", size), ("PNG", size)])


def test_each_kind_is_timed_beside_its_rivals_and_labels_are_compared(small, bundle, data):
    asked = DecodingOptions(images=data / "test", compared=3, rounds=1, python_only=True)
    report = decoding.measure_decoding(str(bundle), asked)
    *_, plain, jpeg, _ = rows = report["files"]
    assert len(rows) == 6
    assert all(row["python_ms"] > 0 and row["whole_ms"] > 0 for row in rows)
    assert plain["peer_ms"] > 0 < jpeg["peer_ms"]
    assert plain["compared"] == 3
    assert "300 x 280, JPEG-LS" in text.decoding(report)

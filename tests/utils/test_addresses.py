"""An address is refused as text, before anything is opened or made."""

from pathlib import Path

import pytest

import bicrcl
import bicrcl_export
from bicrcl import BicrclError
from bicrcl.utils.validation import local
from support import ROOT, command

BUNDLE, RUN = (ROOT / "tests/fixtures/format4" / name for name in ("bundle", "run"))
AT = "gs://bucket/x"


@pytest.mark.parametrize(
    "address",
    [AT, "s3a://b/k", "gs:/b", "file:///x", "me@host:/x", "zip::s3://b", r"\\nas\x", r"D:\x"],
)
def test_what_is_an_address(address):
    for given in (address, ["a.png", address]):
        with pytest.raises(BicrclError, match="is an address"):
            local(given)


@pytest.mark.parametrize("path", ["run-12:30/x", "bundle@3", "/mnt/gs:/x", "a/b:/c", "-", "a:b"])
def test_what_is_a_path(path):
    assert local(path) == path


@pytest.mark.parametrize(
    "line",
    [
        *(f"predict {BUNDLE} {words}" for words in (AT, f"--list {AT}", f". --out {AT}")),
        *(
            f"predict {BUNDLE} {ROOT}/docs/report.png --{flag} {AT}"
            for flag in ("gather", "explain")
        ),
        *(f"train . --out run --{flag} {AT}" for flag in ("from", "test", "receipts", "config")),
        *(f"train {AT} --out run", f"train . --out {AT}", f"map {BUNDLE} {AT} --out maps"),
        *(f"eval {BUNDLE} {AT}", f"export {RUN} --out {AT}", f"release {AT} list"),
        f"update {BUNDLE} . --run {RUN} --reference . --work {AT}",
    ],
)
def test_no_command_takes_one_for_a_path(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "/bucket/x: is an address" in command(*f"bicrcl-{line}".split(), status=2).stderr
    assert not list(tmp_path.iterdir())


def test_nor_does_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = bicrcl.load(BUNDLE)
    for call in (
        lambda: bicrcl.train(AT),
        lambda: bicrcl.train(".", Path(AT)),
        lambda: bicrcl.train(".", from_run=RUN, merge=[RUN, AT]),
        lambda: bicrcl.label_archive(model, ".", out=AT),
        lambda: bicrcl.label_archive(model, iter([AT]), out="out"),
        lambda: model.predict([AT]),
        lambda: model.map("a.svs", AT),
        lambda: bicrcl_export.export(AT, "out"),
    ):
        with pytest.raises(BicrclError, match="is an address"):
            call()
    assert not list(tmp_path.iterdir())

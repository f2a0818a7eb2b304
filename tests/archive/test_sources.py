import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bicrcl import BicrclError
from bicrcl.archive.backlog import Backlog, scratch_database
from bicrcl.archive.sources import File, as_text, files_in, from_text, read_list

NAMES = ["a.png", "é ü.png", "sub/细胞.png"]


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    for name in NAMES:
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line", ["{}\n", "{}\r\n", "{}\r", ' "{}" \n\n', "{}\t\n"])
def test_a_list_is_read_however_it_was_saved(here, encoding, line):
    (here / "list").write_bytes("".join(map(line.format, NAMES)).encode(encoding))
    assert list(read_list("list")) == NAMES


def test_relative_paths_start_here_or_else_beside_the_list(here):
    (here / "sub" / "list").write_text("gone.png\n细胞.png\na.png\n")
    assert list(read_list("sub/list")) == ["gone.png", "sub/细胞.png", "sub/a.png"]
    (here / "sub" / "list").write_text("a.png\n细胞.png\n")
    assert list(read_list("sub/list")) == ["a.png", str(here / NAMES[2])]


@pytest.mark.parametrize(
    "line",
    [
        *("sub\\007.png", ".\\SUB\\007.PNG", "D:\\export\\sub\\007.png", "/old/sub/007.png"),
        *("\\\\nas\\share\\sub\\007.png", "007", "7"),
    ],
)
@pytest.mark.parametrize("away", [False, True])
def test_a_list_follows_the_rules_of_a_table(here, line, away, monkeypatch):
    (here / "sub" / "007.png").touch()
    (here / "list").write_text(f"{line}\r\nD:\\export\\sub\r\nD:\\gone.png\r\n")
    (here / "away").mkdir()
    monkeypatch.chdir(here / "away" if away else here)
    file, folder, gone = read_list(here / "list")
    assert (here / "sub" / "007.png").samefile(file) and (here / "sub").samefile(folder)
    assert gone.endswith("D:\\gone.png")


def test_a_missing_file_is_not_taken_for_another(here, monkeypatch):
    (here / "list").write_text("\n".join(lines := [str(here / NAMES[1]), "/gone/a.png"]))
    assert list(read_list("list")) == lines
    (here / "sub" / "a.jpg").write_text("other")
    (here / "list").write_text("a")
    with pytest.raises(BicrclError, match="line 1 could be"):
        read_list("list")
    monkeypatch.setattr("bicrcl.archive.sources.MOST_SEARCHED", 2)
    (here / "list").write_text("a\nD:\\x\\sub\\a.jpg")
    assert list(read_list("list")) == ["a", str(here / "sub" / "a.jpg")]


def test_odd_names_are_kept_if_they_exist(here):
    for name in (odd := [os.fsdecode(b"\xe9.png"), " spaced.png "]):
        (here / name).touch()
    (here / "list").write_bytes(b"\n".join(map(os.fsencode, odd)))
    assert list(read_list("list")) == odd


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "lists no files"),
        (b"path,label\na.png,cat\n", "none of its first 2 lines names a file"),
        ("a.png\né ü.png".encode("cp1252"), "line 2 is not UTF-8"),
        (b"a.png\0b.png\0", "line 1 is not a path"),
        (b"a.png\n" + b"x" * 10**5, "line 2 is not a path"),
        ("a.png\n".encode("utf-16") + b"\0\xd8", "damaged utf-16"),
    ],
    ids=range(6),
)
def test_what_is_no_list_is_refused(here, content, cause):
    (here / "list").write_bytes(content)
    with pytest.raises(BicrclError, match=f"list: {cause}"):
        list(read_list("list"))


@given(st.binary().filter(lambda name: b"\\" not in name).map(os.fsdecode))
def test_any_name_becomes_text_and_comes_back(name):
    assert from_text(as_text(name).encode().decode()) == name


def test_a_walk_reads_no_folder_twice(here, tmp_path_factory):
    (outside := tmp_path_factory.mktemp("outside") / "deep").mkdir()
    for path in (outside / "b.png", here / ".hidden.png", here / "Thumbs.db"):
        path.touch()
    links = {"up": "..", "again": "sub", "x": outside.parent, "y": outside, "z": outside}
    for name, target in links.items():
        (here / name).symlink_to(target)
    found = sorted(file.path for file in files_in(["."], pytest.fail))
    assert found == sorted(f"./{name}" for name in [*NAMES, "z/b.png"])


@given(st.lists(st.integers(0, 40)), st.sets(st.integers(0, 40)), st.integers(1, 20))
def test_the_backlog_gives_each_new_file_once_in_order(named, done, largest):
    forms = ["{}", "./{}", "/base/{}", "/base//x/../{}"]
    files = [File(forms[row % 4].format(name)) for row, name in enumerate(named)]
    with scratch_database() as database:
        backlog = Backlog(database, "/base", [*map(str, done)] * 2)
        with backlog.filling(files):
            chunks = []
            for chunk in (c for chunks in backlog.rounds(largest, 1) for c in chunks):
                chunks.append(chunk[:3])
                backlog.returned([(file, [None]) for file in chunk[3:]])
    given = [int(file.path.rpartition("/")[2]) for chunk in chunks for file in chunk]
    assert given == [name for name in dict.fromkeys(named) if name not in done]
    assert backlog.length == len(given)
    assert all(len(chunk) <= largest for chunk in chunks)

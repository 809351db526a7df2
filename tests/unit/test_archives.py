"""Unpacking a build."""

import io
import tarfile
import zipfile

import pytest

from swapper.system.archives import unpack_together, unzip

FILE, LINK, HARD_LINK = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def pack(path, *members):
    with tarfile.open(path, "w:gz") as packed:
        for name, kind, text in members:
            info = tarfile.TarInfo(name)
            info.type, info.mode = kind, 0o4777
            if kind == FILE:
                info.size = len(text)
            else:
                info.linkname = text
            packed.addfile(info, io.BytesIO(text.encode()))
    return path


ONLY_TAR = pytest.mark.unix("Windows' builds come as zip files")


@ONLY_TAR
def test_files_and_links_of_several_archives_lie_together(tmp_path):
    first = pack(
        tmp_path / "first",
        ("./b1/lib.so", LINK, "lib.so.1"),
        ("./b1/lib.so.1", FILE, "library"),
        ("./b1/copy", HARD_LINK, "./b1/lib.so.1"),
        ("./b1/sub/up", LINK, "../lib.so"),
    )
    second = pack(tmp_path / "second", ("cudart", tarfile.DIRTYPE, ""), ("cudart/x", FILE, "more"))
    unpack_together([first, second], out := tmp_path / "out")
    texts = [(out / name).read_text() for name in ("lib.so", "copy", "sub/up", "x")]
    assert texts == ["library", "library", "library", "more"]
    assert (out / "x").stat().st_mode & 0o7777 == 0o755


WAYS_OUT = {
    "a path upwards": [("b/../../outside/file", FILE, "new")],
    "an absolute path": [("OUTSIDE/file", FILE, "new")],
    "a link upwards": [("b/link", LINK, "../outside"), ("b/link/file", FILE, "new")],
    "an absolute link": [("b/link", LINK, "OUTSIDE/file"), ("b/link", FILE, "new")],
    "up from a link": [("b/here", LINK, "."), ("b/link", LINK, "here/../outside")],
    "a link in a link": [("b/here", LINK, "."), ("b/here/link", LINK, "../outside")],
    "a hard link": [("b/link", HARD_LINK, "OUTSIDE/file")],
    "a pipe": [("b/pipe", tarfile.FIFOTYPE, "")],
}


@ONLY_TAR
@pytest.mark.parametrize("members", WAYS_OUT.values(), ids=WAYS_OUT)
def test_nothing_leaves_the_folder(tmp_path, members):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("old")
    filled = [
        (name.replace("OUTSIDE", str(outside)), kind, text.replace("OUTSIDE", str(outside)))
        for name, kind, text in members
    ]
    with pytest.raises((tarfile.TarError, OSError)):
        unpack_together([pack(tmp_path / "archive", *filled)], tmp_path / "out")
    assert [path.read_text() for path in outside.iterdir()] == ["old"]


def test_nothing_of_a_zip_lands_outside_its_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "zip", "w") as packed:
        for name in ("server.exe", "../up", "/root", "sub/../../round"):
            packed.writestr(name, "text")
    unzip(tmp_path / "zip", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "zip"]
    assert (tmp_path / "out/server.exe").read_text() == "text"

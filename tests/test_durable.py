import errno
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from sedna_like import durable
from sedna_like.durable import DRAFT_PREFIX, drafted, write_file
from sedna_like.errors import InputError
from sedna_like.storage.store import FolderStore

WRITER = """
import sys, threading, pathlib
from sedna_like.durable import drafted, write_file

def parts():
    yield b"half"
    with drafted(pathlib.Path("out/folder")) as draft:
        draft.mkdir()
        print("writing", flush=True)
        threading.Event().wait()

write_file(pathlib.Path("out/file"), parts())
"""
NEXT_WRITER = "from sedna_like.durable import *; write_file(Path('out/other'), [b''])"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def parts():
        yield b"half"
        raise OSError("full")

    write_file(tmp_path / "file", [b"o", b"ld"])
    with pytest.raises(OSError, match="full"):
        write_file(tmp_path / "file", parts())
    with pytest.raises(OSError, match="full"), drafted(tmp_path / "file") as draft:
        draft.write_bytes(b"".join(parts()))
    with pytest.raises(FileExistsError):
        write_file(tmp_path / "file", [b"new"], overwrite=False)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("by_library", [False, True])
def test_the_file_is_synced_before_it_appears_and_its_folder_after(
    tmp_path, monkeypatch, by_library
):
    path, synced = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    if by_library:
        with drafted(path) as draft:
            draft.write_bytes(b"x")
    else:
        write_file(path, [b"x"])
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_the_drafts_of_a_killed_writer_are_removed_and_those_of_a_live_one_are_not(start, tmp_path):
    writer = start(sys.executable, "-c", WRITER)
    writer.wait_for_line("writing")
    start(sys.executable, "-c", NEXT_WRITER).wait()
    assert len(list(tmp_path.glob(f"out/{DRAFT_PREFIX}*"))) == 3
    store = FolderStore(tmp_path / "out")
    assert (store.keys(""), store.walk(""), store.folders()) == (["other"], ["other"], [])
    writer.kill()
    start(sys.executable, "-c", NEXT_WRITER).wait()
    assert os.listdir(tmp_path / "out") == ["other"]  # noqa: PTH208


def test_a_disk_without_hard_links_is_refused_at_once(tmp_path, monkeypatch):
    def as_exfat_on_windows(*_):
        raise OSError(errno.EINVAL, "Incorrect function")

    monkeypatch.setattr(os, "link", as_exfat_on_windows)
    with pytest.raises(InputError, match="it has no hard links"):
        FolderStore(tmp_path).create("a", b"")


@pytest.fixture
def as_windows(monkeypatch):
    monkeypatch.setattr(durable, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(durable, "_REPLACE_PAUSES_SECONDS", (0, 0))


def test_on_windows_a_file_that_a_reader_has_open_is_replaced_later(
    as_windows, tmp_path, monkeypatch
):
    def replace(source, target):
        if refusals:
            raise refusals.pop()
        return original(source, target)

    original, refusals = Path.replace, [PermissionError()] * 2
    monkeypatch.setattr(Path, "replace", replace)
    write_file(tmp_path / "file", [b"first"])
    refusals += [PermissionError()] * 3
    with pytest.raises(PermissionError):
        write_file(tmp_path / "file", [b"second"])
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


def test_on_windows_only_old_drafts_are_removed(as_windows, tmp_path):
    for name in ("old", "new"):
        (tmp_path / f"{DRAFT_PREFIX}{name}").touch()
    (tmp_path / f"{DRAFT_PREFIX}old.folder").mkdir()
    os.utime(tmp_path / f"{DRAFT_PREFIX}old", (0, 0))
    write_file(tmp_path / "file", [b""])
    assert {path.name for path in tmp_path.iterdir()} == {"file", f"{DRAFT_PREFIX}new"}

"""Bytes and text from a path or s3://, and the limit on what they may expand to."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sedna_like.errors import InputError, printable
from sedna_like.storage.locations import open_store, split_location
from sedna_like.storage.store import Store

MAX_EXPANSION = 100
EXPANSION_ALLOWED_BYTES = 256 * 2**20
"""Up to this size, a file may expand by any factor."""


def read(location: str) -> bytes:
    with _open(location) as file:
        return file.read()


def _open(location: str) -> BinaryIO:
    if "://" in location:
        return io.BytesIO(read_key(*split_location(location)))
    path = Path(location).expanduser()
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise InputError(f"There is no data file {path.absolute()}. Check the path.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_key(store: Store, key: str) -> bytes:
    content = store.read(key)
    if content is None:
        raise InputError(f"There is no data file {printable(store.url(key))}. Check the path.")
    return content.tobytes()


def is_folder(location: str) -> bool:
    if "://" in location:
        return bool(open_store(location).walk(""))
    return Path(location).expanduser().is_dir()


def read_text(location: str) -> str:
    with open_text(location) as text:
        return text.read()


@contextmanager
def open_text(location: str) -> Iterator[io.TextIOWrapper]:
    """Give a file's text, with every line ending in \\n."""
    from charset_normalizer import from_fp

    with _open(location) as file:
        # Among all encodings, it takes short Western files for Asian ones. With chunk_size=0 it
        # goes by validity alone: judging by looks, it rates 'Â½' above '½'.
        match = from_fp(
            file,
            cp_isolation=["utf_8", "utf_16", "cp1252"],
            steps=1,
            chunk_size=0,
            preemptive_behaviour=False,
        ).best()
        # pandas would silently end a cell at a NUL.
        if match is None or "\0" in str(match):
            raise InputError(
                f"{location} is not text in one of UTF-8, UTF-16 and Windows-1252. Save it as "
                "'CSV UTF-8', or, if it is a workbook, end its name in .xlsx."
            )
        encoding = match.encoding.replace("utf_8", "utf_8_sig")
        del match  # It holds the whole file twice.
        file.seek(0)
        yield io.TextIOWrapper(file, encoding)


def read_archive(location: str) -> io.BytesIO:
    """Return a zip file that is safe to unpack. Raises `zipfile.BadZipFile`."""
    content = read(location)
    # zipfile never yields more than a member's declared size.
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_expansion(location, len(content), sum(m.file_size for m in archive.infolist()))
    return io.BytesIO(content)


def check_expansion(location: str, packed_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > max(EXPANSION_ALLOWED_BYTES, MAX_EXPANSION * packed_bytes):
        raise InputError(
            f"{location} would expand from {packed_bytes:,} to {unpacked_bytes:,} bytes, but the "
            f"limit is {MAX_EXPANSION} times its size. If it is genuine, save it uncompressed."
        )

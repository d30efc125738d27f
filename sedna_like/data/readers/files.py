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
    from charset_normalizer import from_bytes

    problem = InputError(
        f"{location} is not text in one of UTF-8, UTF-16 and Windows-1252. Save it as "
        "'CSV UTF-8', or, if it is a workbook, end its name in .xlsx."
    )
    with _open(location) as file:
        sample, has_zeros = _survey(file)
        # Left to choose among all encodings, it takes short Western files for Asian ones.
        matches = from_bytes(
            sample,
            cp_isolation=["utf_8", "utf_16", "cp1252"],
            threshold=float("inf"),
            preemptive_behaviour=False,
        )
        # Not best(), which rates 'Â½' above '½'. Text is hardly ever valid UTF-8 by chance.
        match = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
        if match is None or (has_zeros and match.encoding != "utf_16"):
            raise problem
        file.seek(0)
        try:
            yield io.TextIOWrapper(file, match.encoding.replace("utf_8", "utf_8_sig"))
        except UnicodeError as error:
            raise problem from error


def _survey(file: BinaryIO) -> tuple[bytes, bool]:
    """Return the first block that is not ASCII, and whether any byte is 0.

    To hold and decode a large file whole would take longer than to parse it.
    """
    sample, has_zeros = b"", False
    while block := file.read(2**20):
        if not sample and not block.isascii():
            sample = block
            # A character must not be cut in two.
            while sample[-1] >= 0x80 and len(sample) < 2**20 + 4096 and (more := file.read(2)):
                sample += more
        has_zeros = has_zeros or b"\0" in block
    return sample, has_zeros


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

"""Bytes and text from a path or s3://, and the limit on what they may expand to."""

import io
import zipfile
from pathlib import Path

from sedna_like.errors import InputError, printable
from sedna_like.storage.locations import open_store, split_location
from sedna_like.storage.store import Store

MAX_EXPANSION = 100
EXPANSION_ALLOWED_BYTES = 256 * 2**20
"""Up to this size, a file may expand by any factor."""


def read(location: str) -> bytes:
    if "://" in location:
        return read_key(*split_location(location))
    path = Path(location).expanduser()
    try:
        return path.read_bytes()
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
    """Return a file's text, with every line ending in \\n."""
    from charset_normalizer import from_bytes

    # Left to choose among all encodings, it takes short Western files for Asian ones.
    match = from_bytes(
        read(location),
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        threshold=float("inf"),
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise InputError(
            f"{location} is not text in UTF-8, UTF-16 or Windows-1252. Save it as 'CSV UTF-8', "
            "or, if it is a workbook, end its name in .xlsx."
        )
    # DOS programs end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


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

"""Read bytes and text from a path or s3://, and limit what a compressed file may expand to."""

import codecs
import gzip
import io
import re
import tomllib
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import IO, Any

import webencodings

from sedna_like.data.names import listed
from sedna_like.errors import InputError, SednaLikeError, printable
from sedna_like.storage.store import Store, split_location

TEXT_TABLES = (".csv", ".tsv", ".tab", ".psv", ".txt", ".data", ".dat", ".train", ".test", "")
MAX_EXPANSION = 100
EXPANSION_ALLOWED_BYTES = 256 * 2**20
"""The unpacked size up to which a compressed file is accepted, whatever its compression ratio."""
LITTER = re.compile(r"(^|/)(\.|__MACOSX/|thumbs\.db$|desktop\.ini$)", re.IGNORECASE)
"""A pattern for the hidden and system files that macOS, Windows and notebooks leave in a folder."""


def read(location: str) -> bytes:
    if "://" in location:
        return read_key(*split_location(location))
    path = Path(location).expanduser()
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def opened(location: str) -> IO[bytes]:
    """Open a file to read parts of it. Only one that is not on a local disk is read whole."""
    path = Path(location).expanduser()
    if "://" not in location:
        with suppress(OSError):  # `read` explains it.
            if path.is_file():
                return path.open("rb")
    return io.BytesIO(read(location))


def read_key(store: Store, key: str) -> bytes:
    content = store.read(key)
    if content is None:
        raise InputError(f"There is no data file {printable(store.url(key))}. Check the path.")
    return content.tobytes()


def read_text(location: str, encoding: str | None = None) -> str:
    return decode(read(location), location, encoding)


def read_toml(location: str, remedy: str) -> dict[str, Any]:
    text = read_text(location)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location} is not TOML: {printable(str(error))}. {remedy}") from error


def decode(content: bytes, location: str, encoding: str | None = None) -> str:
    """Return a file's text, with every line ending in \\n.

    A byte-order mark decides the encoding, and otherwise `encoding` does. Pass None for a kind
    of file whose encoding the user cannot set, and which must be UTF-8.
    """
    remedy = "Save it as UTF-8."
    if encoding:
        remedy += " If all of it is in another encoding, name that, as in --encoding windows-1252."
    name = encoding or "utf-8"
    try:
        codec = webencodings.Encoding(name, codecs.lookup(name))
        text: str = webencodings.decode(content, codec, errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{location}, line {line} is not {error.encoding}. {remedy}") from None
    if "\0" in text:  # pandas would silently end a cell there.
        raise InputError(f"{location} is not text: it holds zero bytes. {remedy}")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


@contextmanager
def parsing(location: str, remedy: str) -> Iterator[None]:
    """Turn whatever a library's parser raises for a damaged file into an `InputError`."""
    try:
        yield
    except (SednaLikeError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"Cannot read {location}: {printable(str(error))}. {remedy}") from error


def read_compressed(location: str) -> bytes:
    """Return the content of a .gz file, or of the one file in a .zip."""
    content, unpacked = read(location), io.BytesIO()
    with parsing(location, "Unpack it, or compress it again without a password."):
        is_zip = location.lower().endswith(".zip")
        with _only_table(content, location) if is_zip else gzip.open(io.BytesIO(content)) as file:
            # A .gz does not say truly how large it is, so the limit is checked piece by piece.
            while piece := file.read(2**20):
                unpacked.write(piece)
                check_expansion(location, len(content), unpacked.tell())
    return unpacked.getvalue()


def _only_table(content: bytes, location: str) -> IO[bytes]:
    archive = open_zip(io.BytesIO(content), location)
    names = [name for name in archive.namelist() if not (name.endswith("/") or LITTER.search(name))]
    if len(names) != 1 or PurePath(names[0]).suffix.lower() not in TEXT_TABLES:
        raise InputError(
            f"{location} holds {listed(names) or 'nothing'}, but a .zip is read only if it holds "
            "one CSV or TSV file. Unpack it."
        )
    return archive.open(names[0])


def open_zip(file: IO[bytes], location: str) -> zipfile.ZipFile:
    """Open a zip file, refusing an archive that would unpack to too much (a zip bomb).

    Raises `zipfile.BadZipFile` if it is damaged or uses an unusual compression method.
    """
    size, archive = file.seek(0, io.SEEK_END), zipfile.ZipFile(file)
    # zipfile stops at a member's declared size, but unpacks bzip2 and LZMA without any bound.
    if {m.compress_type for m in archive.infolist()} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise zipfile.BadZipFile("it is not compressed with Deflate, the usual method")
    check_expansion(location, size, sum(m.file_size for m in archive.infolist()))
    return archive


def check_expansion(location: str, packed_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > max(EXPANSION_ALLOWED_BYTES, MAX_EXPANSION * packed_bytes):
        raise InputError(
            f"{location} would expand from {packed_bytes:,} to {unpacked_bytes:,} bytes or more, "
            f"but the limit is {MAX_EXPANSION} times its size. If it is genuine, save it "
            "uncompressed."
        )

"""Sedna's `FileOps`, which copies files and folders between this machine, S3 and the web."""

import hashlib
import pickle
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from sedna_like.data.readers import files
from sedna_like.data.readers.files import check_expansion, read_key
from sedna_like.durable import drafted
from sedna_like.errors import InputError, UnavailableError, printable
from sedna_like.storage.store import FolderStore, open_store, split_location

__all__ = ["FileOps"]

Location = str | Path

HTTP_TIMEOUT_SECONDS = 60


class NoSuchFileError(InputError, RuntimeError):
    """The error for a local file or an S3 prefix that does not exist.

    It is a `RuntimeError` because Sedna raises that type for an S3 prefix that matches nothing.
    """


class FileOps:
    """Sedna's file helpers. They take paths, file:// and s3://, and can read from http(s)://."""

    @classmethod
    def download(cls, src: Location, dst: Location | None = None, unzip: bool = False) -> str:
        """Copy a file or a folder to this machine, and return where it is."""
        name = Path(str(src).partition("?")[0]).name
        target = _local(dst) if dst else Path(tempfile.mkdtemp(), name)
        _fetch(str(src), target)
        if target.is_dir() and (_is_web(str(src)) or is_file(str(src))):
            target /= name
        return str(_unpack(target) if unzip else target)

    @classmethod
    def upload(
        cls, src: Location, dst: Location | None, tar: bool = False, clean: bool = True
    ) -> str:
        """Copy a local file or folder `src` to the path or S3 URL `dst`, and return `dst`.

        If `tar` is true, it is packed as a .tar.gz first. If `clean` is true, `src` is then
        deleted.
        """
        source = _local(src)
        target = str(dst or Path(tempfile.mkdtemp(), source.name))
        with tempfile.TemporaryDirectory() as folder:
            packed = source
            if tar:
                root, inside = (source, ".") if source.is_dir() else (source.parent, source.name)
                packed = Path(shutil.make_archive(f"{folder}/{source.name}", "gztar", root, inside))
            _send(packed, target)
        # Where the copy is the source, or lies in it, cleaning would leave nothing.
        path = _path_of(target)
        is_only_copy = path and (
            path.resolve().is_relative_to(source.resolve())
            or (source.is_file() and path.resolve() == source.resolve().parent)
        )
        if clean and not is_only_copy:
            cls.delete(source)
        return target

    @classmethod
    def dump(cls, obj: Any, dst: Location | None = None) -> str:
        """Pickle `obj` to `dst`, or else to a temporary file, and return where it is."""
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder, "object.pkl")
            draft.write_bytes(pickle.dumps(obj))
            return cls.upload(draft, dst)

    @classmethod
    def load(cls, src: Location) -> Any:
        """Unpickle a file on this machine. A remote one is refused."""
        if cls.is_remote(src):
            raise InputError(
                f"{src} is not loaded, because a pickle runs whatever code its writer chose. "
                "If you trust all who can write there, call FileOps.load(FileOps.download(url))."
            )
        try:
            return pickle.loads(files.read(str(src)))
        except (pickle.UnpicklingError, EOFError, ModuleNotFoundError) as error:
            raise InputError(
                f"Cannot load {src}: {error}. If Sedna wrote it, read it with joblib.load."
            ) from error

    @classmethod
    def dump_pickle(cls, obj: Any, filename: Location) -> str:
        """Pickle `obj` to the path or S3 URL `filename`, and return that location."""
        return cls.dump(obj, filename)

    @classmethod
    def load_pickle(cls, filename: Location) -> Any:
        """Unpickle the local file `filename`, and return the object. A remote URL is refused."""
        return cls.load(filename)

    @classmethod
    def join_path(cls, *args: Location) -> str:
        """Join the parts with slashes. A later part's leading slash does not restart the path."""
        joined = ""
        for part in filter(None, map(str, args)):
            joined = f"{joined.removesuffix('/')}/{part.lstrip('/')}" if joined else part
        return joined

    @classmethod
    def make_dir(cls, *args: Location) -> None:
        """Join the arguments into a path and create that folder. A remote URL is ignored."""
        if path := _path_of(cls.join_path(*args)):
            path.mkdir(parents=True, exist_ok=True)

    @classmethod
    def make_base_dir(cls, *args: Location) -> None:
        """Join the arguments into a path and create its parent folder. A remote URL is ignored."""
        if path := _path_of(cls.join_path(*args)):
            path.parent.mkdir(parents=True, exist_ok=True)

    @classmethod
    def clean_folder(cls, target: Location | list[Location], clean: bool = True) -> None:
        """Create each folder if it is missing and, with `clean`, delete what is in it."""
        for folder in filter(None, target if isinstance(target, list | tuple) else [target]):
            cls.make_dir(folder)
            for entry in _local(folder).iterdir() if clean else ():
                cls.delete(entry)

    @classmethod
    def delete(cls, path: Location) -> None:
        """Remove a file or a whole folder on this machine, if it exists."""
        # To pathlib, an unset variable's "" would mean the current folder.
        if not path:
            return
        local = _local(path)
        if local.is_dir() and not local.is_symlink():
            shutil.rmtree(local)
        else:
            local.unlink(missing_ok=True)

    @classmethod
    def exists(cls, folder: Location | None) -> bool:
        """Say whether the path exists on this machine."""
        return bool(folder) and not cls.is_remote(str(folder)) and _local(str(folder)).exists()

    @classmethod
    def get_file_hash(cls, filepath: Location) -> str:
        """Return the file's MD5 in hexadecimal."""
        return hashlib.md5(files.read(str(filepath)), usedforsecurity=False).hexdigest()

    @classmethod
    def remove_path_prefix(cls, org_str: str, prefix: str) -> str:
        """Return the path `org_str` with `prefix` removed from its start, if it is there."""
        return org_str.removeprefix(prefix)

    @classmethod
    def is_local(cls, src: Location) -> bool:
        """Return whether `src` is on this machine: a plain path or a file:// URL."""
        return not cls.is_remote(src)

    @classmethod
    def is_remote(cls, src: Location) -> bool:
        """Return whether `src` is a remote location: any URL other than a file:// one."""
        return "://" in str(src) and not str(src).startswith("file://")

    @classmethod
    def copy_file(cls, src: Location, dst: Location) -> str:
        """Copy a file or a folder to this machine, and return where it is."""
        return cls.download(src, dst)

    @classmethod
    def s3_upload(cls, src: Location, dst: Location) -> str:
        """Copy the local file or folder `src` to the S3 URL or path `dst`, leaving `src` intact."""
        return cls.upload(src, dst, clean=False)

    copy_folder = s3_download = http_download = copy_file


def _local(location: Location) -> Path:
    if path := _path_of(str(location)):
        return path
    raise InputError(f"{location} is not on this machine. Give a path here.")


def _is_web(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def _path_of(location: str) -> Path | None:
    """Return the local path of a path or a file:// URL, or None for a remote location."""
    if _is_web(location) or location.startswith("s3://"):
        return None
    store = open_store(location)
    return Path(store.url()) if isinstance(store, FolderStore) else None


def is_file(location: str) -> bool:
    if path := _path_of(location):
        return path.is_file()
    if location.rstrip("/").count("/") == 2:  # a bucket
        return False
    store, name = split_location(location)
    return name in store.keys("")


def _fetch(source: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    path = _path_of(source)
    if _is_web(source):
        _fetch_from_web(source, target)
    elif path and path.is_dir():
        if path.resolve() != target.resolve():
            shutil.copytree(path, target, dirs_exist_ok=True)
    elif path and path.exists():
        with suppress(shutil.SameFileError):
            shutil.copy(path, target)
    elif not path and is_file(source):
        store, name = split_location(source)
        (target / name if target.is_dir() else target).write_bytes(read_key(store, name))
    elif not path and (keys := (store := open_store(source)).walk("")):
        for key in keys:
            if not (file := target / key).resolve().is_relative_to(target.resolve()):
                raise InputError(f"The key {printable(key)} leads out of {target}. Rename it.")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(read_key(store, key))
    else:
        raise NoSuchFileError(f"There is nothing at {source}. Check the location.")


def _send(source: Path, target: str) -> None:
    if _is_web(target):
        raise InputError(f"{target} can only be read. Upload to a path or to s3://.")
    if not source.exists():
        raise NoSuchFileError(f"There is nothing at {source}. Check the location.")
    if path := _path_of(target):
        _fetch(str(source), path)
    elif source.is_dir():
        store = open_store(target)
        for key in open_store(source).walk(""):
            store.put(key, [(source / key).read_bytes()])
    else:
        store, name = split_location(target + source.name if target.endswith("/") else target)
        store.put(name, [source.read_bytes()])


def _unpack(archive: Path) -> Path:
    """Unpack a zip or a tar into a folder beside it. Anything else is left as it is."""
    folder = archive.with_name(archive.stem.removesuffix(".tar") if archive.suffix else "unpacked")
    size, unpacked = archive.stat().st_size, 0
    try:
        # Tar first: one whose last member is a zip, such as a .keras file, passes for a zip too.
        if archive.is_file() and tarfile.is_tarfile(archive):
            if not hasattr(tarfile, "data_filter"):
                raise InputError(
                    f"Cannot unpack {archive} safely with this Python. Use Python 3.11.4 or "
                    "later, or pack it as a .zip."
                )
            with tarfile.open(archive) as tar:
                for member in tar:
                    check_expansion(str(archive), size, unpacked := unpacked + member.size)
                    tarfile.data_filter(member, str(folder))
                tar.extractall(folder, filter="data")
        elif archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                check_expansion(str(archive), size, sum(m.file_size for m in zipped.infolist()))
                zipped.extractall(folder)
        else:
            return archive
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise InputError(f"Cannot unpack {archive}: {error}. Pack it again.") from error
    return folder


def _fetch_from_web(url: str, target: Path) -> None:
    target = target / Path(url.partition("?")[0]).name if target.is_dir() else target
    try:
        with (
            urllib.request.urlopen(url, timeout=HTTP_TIMEOUT_SECONDS) as response,
            drafted(target) as draft,
        ):
            with draft.open("wb") as file:
                shutil.copyfileobj(response, file)
            if response.length:
                raise ConnectionError("the answer was cut short")
    except OSError as error:
        # A query may hold a signature.
        shown = url.partition("?")[0]
        raise UnavailableError(f"Cannot download {shown}: {error}. Check the URL.") from error

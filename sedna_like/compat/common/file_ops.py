"""Sedna's file operations, on paths, file://, s3:// and, for reading, http(s)://."""

import hashlib
import pickle
import shutil
import tempfile
from pathlib import Path
from typing import Any

from sedna_like.compat.absent import explain_absent_names
from sedna_like.compat.common import transfers
from sedna_like.data.readers import files
from sedna_like.errors import InputError

__all__ = ["FileOps"]
explain_absent_names(__name__)

Location = str | Path


class FileOps:
    """Operations on paths, file://, s3:// and, for reading, http(s)://."""

    @classmethod
    def download(cls, src: Location, dst: Location | None = None, unzip: bool = False) -> str:
        """Copy a file or a folder to this machine, and return where it is."""
        name = Path(str(src).partition("?")[0]).name
        target = _local(dst) if dst else Path(tempfile.mkdtemp(), name)
        transfers.fetch(str(src), target)
        if target.is_dir() and (transfers.is_web(str(src)) or transfers.is_file(str(src))):
            target /= name
        return str(transfers.unpack(target) if unzip else target)

    @classmethod
    def upload(
        cls, src: Location, dst: Location | None, tar: bool = False, clean: bool = True
    ) -> str:
        """Copy `src` to `dst`, as a .tar.gz with `tar`. With `clean`, then delete `src`."""
        source = _local(src)
        target = str(dst or Path(tempfile.mkdtemp(), source.name))
        with tempfile.TemporaryDirectory() as folder:
            packed = source
            if tar:
                root, inside = (source, ".") if source.is_dir() else (source.parent, source.name)
                packed = Path(shutil.make_archive(f"{folder}/{source.name}", "gztar", root, inside))
            transfers.send(packed, target)
        # Where the copy is the source, or lies in it, cleaning would leave nothing.
        path = transfers.path_of(target)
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
        """Call `dump`."""
        return cls.dump(obj, filename)

    @classmethod
    def load_pickle(cls, filename: Location) -> Any:
        """Call `load`."""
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
        """Create the joined path as a folder, if it is on this machine."""
        if path := transfers.path_of(cls.join_path(*args)):
            path.mkdir(parents=True, exist_ok=True)

    @classmethod
    def make_base_dir(cls, *args: Location) -> None:
        """Create the folder that holds the joined path, if it is on this machine."""
        if path := transfers.path_of(cls.join_path(*args)):
            path.parent.mkdir(parents=True, exist_ok=True)

    @classmethod
    def clean_folder(cls, target: Location | list[Location], clean: bool = True) -> None:
        """Make each folder exist and, with `clean`, be empty."""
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
        """Return `org_str` without `prefix`."""
        return org_str.removeprefix(prefix)

    @classmethod
    def is_local(cls, src: Location) -> bool:
        """Say whether `src` is a path or file://."""
        return not cls.is_remote(src)

    @classmethod
    def is_remote(cls, src: Location) -> bool:
        """Say whether `src` is a URL other than file://."""
        return "://" in str(src) and not str(src).startswith("file://")

    @classmethod
    def copy_file(cls, src: Location, dst: Location) -> str:
        """Copy a file or a folder to this machine, and return where it is."""
        return cls.download(src, dst)

    @classmethod
    def s3_upload(cls, src: Location, dst: Location) -> str:
        """Copy `src` to `dst`, and keep `src`."""
        return cls.upload(src, dst, clean=False)

    copy_folder = s3_download = http_download = copy_file


def _local(location: Location) -> Path:
    if path := transfers.path_of(str(location)):
        return path
    raise InputError(f"{location} is not on this machine. Give a path here.")

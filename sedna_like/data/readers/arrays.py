"""NumPy's .npz files."""

import zipfile
import zlib

import numpy as np

from sedna_like.data.names import listed
from sedna_like.data.readers import files
from sedna_like.data.source import DataSource
from sedna_like.errors import InputError
from sedna_like.settings.reading import ReadingSettings

_REMEDY = "Save it with numpy.savez(path, x=..., y=...)."
# MemoryError comes from a header that claims an enormous array.
_DAMAGE = (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_npz(location: str, settings: ReadingSettings) -> DataSource:
    if settings.features or settings.ignore or settings.categories:
        raise InputError(f"{location} has no named columns to pick. Give only `label`.")
    label = settings.label or "y"
    try:
        with np.lib.npyio.NpzFile(files.read_archive(location), allow_pickle=False) as archive:
            names = archive.files
            arrays = {name: np.asarray(archive[name]) for name in ("x", label) if name in names}
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"Cannot read {location}: {error}. {_REMEDY}") from error
    for name in ("x", settings.label or "x"):
        if name not in arrays:
            raise InputError(f"{location} has no array {name!r}, only {listed(names)}. {_REMEDY}")
    if label not in arrays and len(names) > 1:
        raise InputError(
            f"{location} has no array 'y', only {listed(names)}. Name the targets with `label`."
        )
    return DataSource(arrays["x"], arrays.get(label))

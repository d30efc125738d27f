"""A folder of images by class, and a text index of images."""

import logging
import posixpath
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from sedna_like.data.images import SUFFIXES, ImageFormat, Images
from sedna_like.data.names import listed, tidy
from sedna_like.data.readers import files
from sedna_like.data.source import DataSource
from sedna_like.errors import InputError
from sedna_like.settings.reading import ReadingSettings
from sedna_like.storage.locations import open_store
from sedna_like.storage.store import Store

logger = logging.getLogger(__name__)

# What macOS, Windows and notebooks leave in a folder.
_LITTER = re.compile(r"(^|/)(\.|__MACOSX/|thumbs\.db$|desktop\.ini$)", re.IGNORECASE)
_SPLIT = re.compile(r"(train(ing)?|test(ing)?|val(id(ation)?)?)", re.IGNORECASE)
_INDEX_LINE = re.compile(r'"(?P<quoted>[^"]+)"\s+(?P<text>.+)|(?P<path>.*\S)\s+(?P<word>\S+)')


def read_image_folder(location: str, settings: ReadingSettings) -> DataSource:
    """Each image's class is the name of the top folder that it lies in."""
    store = open_store(location)
    keys = [key for key in store.walk("") if not _LITTER.search(key)]
    images = [key for key in keys if PurePosixPath(key).suffix.lower() in SUFFIXES]
    loose = [key for key in images if "/" not in key]
    if not images or (loose and loose != images):
        problem = f"has images outside any class, such as {listed(loose[:3])}"
        raise InputError(
            f"The folder {location} {problem if images else 'holds no images'}. "
            "Lay it out as CLASS/NAME.png, or give the path of a data file."
        )
    tops = {key.partition("/")[0] for key in images}
    if all(map(_SPLIT.fullmatch, tops)) and any(key.count("/") > 1 for key in images):
        raise InputError(
            f"In the folder {location}, {listed(sorted(tops))} would be read as classes, but "
            "seem to hold the folders of the classes. Give the path of one of them."
        )
    if others := sorted(set(keys) - set(images)):
        logger.warning(
            "%s: left out %d files that are not images: %s.", location, len(others), listed(others)
        )
    labels = None if loose else np.array([tidy(key.partition("/")[0]) for key in images])
    locations = [store.url(key) for key in images]
    return DataSource(_opened(locations, partial(_read_within, store), settings), labels)


def read_image_index(location: str, settings: ReadingSettings) -> DataSource:
    """Each line holds an image's path, from the index's folder, and then its label."""
    remote = "://" in location
    folder = location.rpartition("/")[0] if remote else Path(location).expanduser().parent
    locations, labels = [], []
    for number, line in enumerate(files.read_text(location).split("\n"), 1):
        if not line.strip() or line.startswith("#"):
            continue
        match = _INDEX_LINE.fullmatch(line.strip())
        path = (match["quoted"] or match["path"]).replace("\\", "/") if match else ""
        if not match or PurePosixPath(path).suffix.lower() not in SUFFIXES:
            raise InputError(
                f"{location}, line {number}: {listed([line])} is not an image's path followed by "
                'a label. Write cat/1.png cat, or "cat/1.png" tabby cat. If the file is a table, '
                "name its label column with `label`."
            )
        if "://" not in path and remote:
            path = f"{folder}/{posixpath.normpath(path)}"
        elif "://" not in path:
            path = str(Path(folder, path).absolute())
            if not Path(path).is_file():
                raise InputError(
                    f"{location}, line {number}: there is no file {listed([path])}. "
                    "Write each path from the index's own folder."
                )
        locations.append(path)
        labels.append(tidy(match["text"] or match["word"]))
    if not labels:
        raise InputError(f"{location} is empty. Give a line of 'path label' for each image.")
    read = partial(_read_within, open_store(folder))
    return DataSource(_opened(locations, read, settings), _as_targets(labels))


def _opened(
    locations: Sequence[str], read: Callable[[str], bytes], settings: ReadingSettings
) -> Images:
    (height, width), (low, high) = settings.image_size, settings.pixel_range
    form = ImageFormat((height, width, settings.channels), (float(low), float(high)))
    images = Images(locations, read, form)
    _ = images[0]  # A missing reader or the wrong kind of file shows now, not in round 1.
    return images


def _read_within(store: Store, location: str) -> bytes:
    """Read through `store` where it can, which keeps its connections open."""
    root = f"{store.url()}/"
    if "://" in root and location.startswith(root):
        return files.read_key(store, location.removeprefix(root))
    return files.read(location)


def _as_targets(labels: Sequence[str]) -> np.ndarray:
    if all(re.fullmatch(r"[+-]?[0-9]{1,18}", label) for label in labels):
        return np.array(labels).astype(np.int64)
    if all(re.fullmatch(r"[+-]?[0-9]*\.?[0-9]+", label) for label in labels):
        return np.array(labels).astype(np.float32)
    return np.array(labels)

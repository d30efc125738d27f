"""Read a folder of images by class, or a text file that lists images and their labels."""

import logging
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sedna_like.data.images import SUFFIXES, ImageFormat, Images
from sedna_like.data.names import listed, tidy
from sedna_like.data.readers import files
from sedna_like.data.source import DataSource
from sedna_like.errors import InputError
from sedna_like.settings.reading import ReadingSettings
from sedna_like.storage.store import Store, open_store

logger = logging.getLogger(__name__)

_OTHER_IMAGE = re.compile(
    r"\.(hei[cf]|avif|jxl|jp[2e]|jfif|dcm|nii(\.gz)?|dng|raw|cr[23]|nef|arw|psd|svg|exr|p[bn]m)$",
    re.IGNORECASE,
)
_SPLIT = re.compile(r"(train(ing)?|test(ing)?|val(id(ation)?)?)", re.IGNORECASE)
_IMAGE = rf".*?(?i:{'|'.join(map(re.escape, SUFFIXES))})"
_INDEX_HEADER = re.compile(r'"?(file|image|img|path)\w*"?\s*[,;\s]\s*"?\w+"?', re.IGNORECASE)
_INDEX_LINES = (
    re.compile(r'"(?P<path>[^"]+)"(\s*[,;]\s*|\s+)(?P<label>.+)'),
    # Commas between the numbers of a box do not make it a class.
    re.compile(rf'(?P<path>{_IMAGE})\s*[,;\t]\s*(?P<label>"[^"]+"|[^,;\t]+)'),
    re.compile(rf"(?P<path>{_IMAGE})\s+(?P<label>\S+)"),
)


def read_image_folder(location: str, settings: ReadingSettings) -> DataSource:
    """Read a folder of images. Each image's class is the name of the top folder that it lies in."""
    store = open_store(location)
    keys = [key for key in store.walk("") if not files.LITTER.search(key)]
    images = [key for key in keys if key.lower().endswith(SUFFIXES)]
    others = sorted({*keys} - {*images})
    # Stray files are skipped, but not unsupported images, or files in a class without images.
    tops = {key.partition("/")[0] for key in images} | set(others)
    if lost := [k for k in others if _OTHER_IMAGE.search(k) or k.partition("/")[0] not in tops]:
        raise InputError(
            f"In the folder {location}, {len(lost):,} pictures or files of a class are in a format "
            f"that is not read: {listed(lost)}. Convert them to PNG or JPEG, or move them away."
        )
    loose = [key for key in images if "/" not in key]
    if not images or (loose and loose != images):
        problem = f"has images outside any class, such as {listed(loose[:3])}"
        raise InputError(
            f"The folder {location} {problem if images else 'holds no images'}. "
            "Lay it out as CLASS/NAME.png, or give the path of a data file."
        )
    images = _each_once(store, images)
    _check_classes(location, images, is_confirmed=bool(settings.categories))
    if others:
        logger.warning("%s: left out files that are not images: %s.", location, listed(others))
    labels = None if loose else np.array([tidy(key.partition("/")[0]) for key in images])
    return DataSource(_opened([store.url(key) for key in images], settings), labels)


def _check_classes(location: str, images: Sequence[str], *, is_confirmed: bool) -> None:
    """Raise if an image folder's subfolders may not be its classes, as with train/ and test/.

    `is_confirmed` skips that check, because the user has said that they are the classes. A class
    name that is not UTF-8 is always refused.
    """
    paths = [key.split("/") for key in images]
    tops = {path[0] for path in paths}
    inner = {(path[0], path[1]) for path in paths if len(path) > 2}
    if garbled := [path[0] for path in paths if path[1:] and re.search("[\ud800-\udfff]", path[0])]:
        raise InputError(
            f"In the folder {location}, the name of the class {listed(garbled[:1])} is not UTF-8. "
            "Rename it."
        )
    within = Counter(name for top, name in inner if name != top)
    is_split = inner and all(map(_SPLIT.fullmatch, tops))
    is_grid = sum(count == len(tops) for count in within.values()) > 1
    # An archive that is unpacked twice leaves a copy of all classes beside them.
    if (is_split or is_grid or within.keys() & tops) and not is_confirmed:
        raise InputError(
            f"In the folder {location}, {listed(sorted(tops))} would be read as classes, but the "
            f"folders {listed(sorted(within))} within may be meant. Give the path of a folder that "
            "holds those, or list the images in an index. If not, give --categories label."
        )


def _each_once(store: Store, images: list[str]) -> list[str]:
    """Return the image paths without the duplicates that symbolic links to folders cause."""
    if "://" in store.url():
        return images
    folders, root = {key.rpartition("/")[0] for key in images}, Path(store.url()).resolve()
    real = {folder: (root / folder).resolve() for folder in folders}
    kept: dict[Path, str] = {}
    # A folder itself comes before a link to it, and a short path before a loop.
    for folder in sorted(folders, key=lambda name: (real[name] != root / name, len(name), name)):
        kept.setdefault(real[folder], folder)
    if again := folders - set(kept.values()):
        logger.warning("%s: left out %s, which are linked twice.", root, listed(sorted(again)[:3]))
    return [key for key in images if key.rpartition("/")[0] not in again]


def read_image_index(location: str, settings: ReadingSettings) -> DataSource:
    """Load an image data set from a text file of `path label` lines, with paths relative to it."""
    remote = "://" in location
    folder = location.rpartition("/")[0] if remote else Path(location).expanduser().parent
    locations, labels = [], []
    lines = files.read_text(location, settings.encoding).split("\n")
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#") or (number == 1 and _INDEX_HEADER.fullmatch(line)):
            continue
        match = next(filter(None, (form.fullmatch(line) for form in _INDEX_LINES)), None)
        path = match["path"].replace("\\", "/") if match else ""
        if not match or not path.lower().endswith(SUFFIXES):
            raise InputError(
                f"{location}, line {number}: {listed([line])} is not an image's path followed by "
                "a label. Write cat/1.png cat, or cat/1.png,tabby cat. If the file is a table, "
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
        labels.append(tidy(match["label"].strip('"')))
    if not labels:
        raise InputError(f"{location} is empty. Give a line of 'path label' for each image.")
    targets = np.array(labels) if settings.categories else _as_targets(labels)
    if len(np.unique(targets)) < len(set(labels)) <= 1000:
        raise InputError(
            f"{location} has labels that are one number, but are written in two ways, as 1 and 01 "
            "are. Write them alike, or, if they are different classes, give --categories label."
        )
    return DataSource(_opened(locations, settings), targets)


def _opened(locations: Sequence[str], settings: ReadingSettings) -> Images:
    (height, width), (low, high) = settings.image_size, settings.pixel_range
    shape = (height, width, settings.channels)
    images = Images(locations, ImageFormat(shape, (float(low), float(high))))
    _ = images[0]  # A missing reader or the wrong kind of file shows now, not in round 1.
    return images


def _as_targets(labels: Sequence[str]) -> np.ndarray:
    for number, dtype in (("[0-9]{1,18}", np.int64), (r"[0-9]*\.?[0-9]+", np.float32)):
        if all(re.fullmatch(f"[+-]?{number}", label) for label in labels):
            return np.array(labels).astype(dtype)
    return np.array(labels)

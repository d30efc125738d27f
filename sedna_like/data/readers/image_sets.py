"""Read a folder of images, by class or with masks, or a text file that lists them."""

import logging
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sedna_like.data.images import SUFFIXES, ImageFormat, Images
from sedna_like.data.masks import read_masks
from sedna_like.data.names import listed, tidy
from sedna_like.data.readers import files
from sedna_like.data.readers.mask_layouts import SPLIT, find_pairs
from sedna_like.data.source import DataSource
from sedna_like.errors import InputError
from sedna_like.settings.reading import ReadingSettings
from sedna_like.storage.store import Store, open_store

logger = logging.getLogger(__name__)

_OTHER_IMAGE = re.compile(
    r"\.(hei[cf]|avif|jxl|jp[2e]|jfif|dcm|nii(\.gz)?|dng|raw|cr[23]|nef|arw|psd|svg|exr|p[bn]m)$",
    re.IGNORECASE,
)
_OTHER_MASK = re.compile(r"\.(np[yz]|mat|mh[ad]|nrrd|h5|json|xml|txt)$", re.IGNORECASE)
_IMAGE = rf".*?(?i:{'|'.join(map(re.escape, SUFFIXES))})"
_INDEX_HEADER = re.compile(r'"?(file|image|img|path)\w*"?\s*[,;\s]\s*"?\w+"?', re.IGNORECASE)
_INDEX_LINES = (
    re.compile(r'"(?P<path>[^"]+)"(\s*[,;]\s*|\s+)(?P<label>.+)'),
    # Commas between the numbers of a box do not make it a class.
    re.compile(rf'(?P<path>{_IMAGE})\s*[,;\t]\s*(?P<label>"[^"]+"|[^,;\t]+)'),
    re.compile(rf"(?P<path>{_IMAGE})\s+(?P<label>\S+|{_IMAGE})"),
)


def read_image_folder(location: str, settings: ReadingSettings) -> DataSource:
    """Read a folder of images. An image's target is its mask, or else its top folder's name."""
    store = open_store(location)
    keys = [key for key in store.walk("") if not files.LITTER.search(key)]
    images = [key for key in keys if key.lower().endswith(SUFFIXES)]
    others = sorted({*keys} - {*images})
    tops = {key.partition("/")[0] for key in images} | set(others)
    images = _each_once(store, images)
    _check_none_lost(location, [key for key in others if _OTHER_IMAGE.search(key)])
    if pairs := None if settings.categories else find_pairs(store, images, settings.label):
        source = _with_masks(location, [*pairs], [*pairs.values()], settings)
    else:
        # Stray files are skipped, but not those of a class without images.
        _check_none_lost(location, [key for key in others if key.partition("/")[0] not in tops])
        source = _by_class(location, store, images, settings)
    if others:
        logger.warning("%s: left out files that are not images: %s.", location, listed(others))
    return source


def _check_none_lost(location: str, lost: Sequence[str]) -> None:
    if lost:
        raise InputError(
            f"In the folder {location}, {len(lost):,} pictures or files of a class are in a format "
            f"that is not read: {listed(lost)}. Convert them to PNG or JPEG, or move them away."
        )


def _with_masks(
    location: str, images: Sequence[str], masks: Sequence[str], settings: ReadingSettings
) -> DataSource:
    x = _opened(images, settings)
    y, meaning = read_masks(location, x, masks, settings.mask_values)
    return DataSource(Images(images, replace(x.format, masks=meaning)), y)


def _by_class(
    location: str, store: Store, images: Sequence[str], settings: ReadingSettings
) -> DataSource:
    loose = [key for key in images if "/" not in key]
    if not images or (loose and loose != images):
        problem = f"has images outside any class, such as {listed(loose[:3])}"
        raise InputError(
            f"The folder {location} {problem if images else 'holds no images'}. "
            "Lay it out as CLASS/NAME.png, or give the path of a data file."
        )
    _check_classes(location, images, is_confirmed=bool(settings.categories))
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
    is_split = inner and all(map(SPLIT.fullmatch, tops))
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
    """Read a text file of `path label` or `image mask` lines, with paths from its own folder."""
    locations, labels, masks = [], [], []
    lines = files.read_text(location, settings.encoding).split("\n")
    # A spreadsheet writes separators for its empty rows and columns too.
    for number, line in enumerate((each.strip().rstrip(",;\t ") for each in lines), 1):
        if not line or line.startswith("#") or (number == 1 and _INDEX_HEADER.fullmatch(line)):
            continue
        match = next(filter(None, (form.fullmatch(line) for form in _INDEX_LINES)), None)
        if not match or not match["path"].lower().endswith(SUFFIXES):
            raise InputError(
                f"{location}, line {number}: {listed([line])} is not an image's path followed by "
                "a label or a mask's path. Write cat/1.png cat, or cat/1.png,tabby cat. If the "
                "file is a table, name its label column with `label`."
            )
        locations.append(_located(match["path"], location, number))
        label = match["label"].strip('" ')
        if label.lower().endswith(SUFFIXES):
            masks.append(_located(label, location, number))
        elif (_OTHER_IMAGE.search(label) or _OTHER_MASK.search(label)) and not settings.categories:
            raise InputError(
                f"{location}, line {number}: {listed([label])} is a file in a format that is not "
                "read. Convert the masks to PNG. If it is a class, give --categories label."
            )
        else:
            labels.append(tidy(label))
        if masks and labels:
            raise InputError(
                f"{location}, line {number}: some images have a mask, and others a label. "
                "Give all of them the same kind."
            )
    if masks:
        return _with_masks(location, locations, masks, settings)
    if not labels:
        raise InputError(f"{location} is empty. Give a line of 'path label' for each image.")
    targets = np.array(labels) if settings.categories else _as_targets(labels)
    if len(np.unique(targets)) < len(set(labels)) <= 1000:
        raise InputError(
            f"{location} has labels that are one number, but are written in two ways, as 1 and 01 "
            "are. Write them alike, or, if they are different classes, give --categories label."
        )
    return DataSource(_opened(locations, settings), targets)


def _located(path: str, index: str, line: int) -> str:
    """Return the absolute path or the URL of a file that a line of an index names."""
    path = path.replace("\\", "/")
    if "://" in path:
        return path
    if "://" in index:
        return f"{index.rpartition('/')[0]}/{posixpath.normpath(path)}"
    file = (Path(index).expanduser().parent / path).absolute()
    if not file.is_file():
        raise InputError(
            f"{index}, line {line}: there is no file {listed([str(file)])}. "
            "Write each path from the index's own folder."
        )
    return str(file)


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

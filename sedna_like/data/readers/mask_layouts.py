"""Tell segmentation masks from images in a folder, and pair each image with its mask.

One rule covers the usual layouts. A mask's path has a word such as "mask" that the images' paths
lack. A mask and its image have the same path, apart from what all paths of their own kind share.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePosixPath

import numpy as np

from sedna_like.data.images import SUFFIXES, decoded
from sedna_like.data.names import listed
from sedna_like.data.readers import files
from sedna_like.errors import InputError
from sedna_like.storage.store import Store, open_store

SPLIT = re.compile(r"(train(ing)?|test(ing)?|val(id(ation)?)?)", re.IGNORECASE)
_MASK_WORD = re.compile(
    r"(no|train|test|val)?(masks?|labels?|ann|annos?|annot(ation)?s?|segs?|segmentations?|gts?"
    r"|(ground)?truths?|trimaps?)",
    re.IGNORECASE,
)
_IMAGE_WORD = re.compile(r"images?|imgs?", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MOST_TWIN_FOLDERS, _COMPARED_NAMES = 8, 100
_SAMPLED_FILES, _COMMONEST_COLOURS = 5, 8
_MASK_FLATNESS, _PHOTOGRAPH_FLATNESS = 0.85, 0.5
_IF_CLASSES = "If the folders are classes, and hold no masks, give --categories label."

Files = Mapping[str, str]
"""Some image files: the location of each, by its path within the folder that was given."""


def find_pairs(store: Store, keys: Sequence[str], label: str | None) -> dict[str, str] | None:
    """Return the location of each image's mask by that of the image, or None if there are no masks.

    `keys` are the image files in the folder `store`. `label` may name the masks' folder, or the
    ending of their names. Raise `InputError` if there are masks, but not exactly one for each.
    """
    found = {key: store.url(key) for key in keys}
    counts = {key: sum(map(bool, map(_MASK_WORD.fullmatch, _WORD.findall(key)))) for key in keys}
    fewest = min(counts.values(), default=0)
    images = {key: found[key] for key in keys if counts[key] == fewest}
    masks = {key: found[key] for key in keys if counts[key] > fewest}
    if label and 0 < len(named := _named(found, label)) < len(found):
        # Masks of another kind, such as those of instances, are no images either.
        rest = {key: found[key] for key in keys if key not in named}
        return _paired(store, {key: rest[key] for key in rest if key in images} or rest, named)
    if label and found and (named := _beside(store, label)):
        return _paired(store, found, named)
    if masks and _are_masks(store, images, masks):
        return _paired(store, images, masks)
    _check_no_class_is_masks(store, found)
    return None


def _named(found: Files, label: str) -> Files:
    """Return the files that lie in a folder called `label`, or whose names end in it."""
    name = re.escape(label.replace("\\", "/").strip("/"))
    pattern = re.compile(rf"(^|/){name}/|(\b|(?<![a-z])|(?=_)){name}\.\w+$", re.IGNORECASE)
    return {key: location for key, location in found.items() if pattern.search(key)}


def _beside(store: Store, label: str) -> Files:
    """Return the masks that lie outside a folder of images, such as masks/train for images/train.

    Their folder's path has `label` in place of the last word such as "images".
    """
    parts = store.url().rstrip("/").split("/")
    first = 3 if "://" in store.url() else 0  # Another bucket is never opened.
    for place in reversed(range(max(first, len(parts) - 2), len(parts))):
        if _IMAGE_WORD.search(parts[place]):
            for name in (_IMAGE_WORD.sub(lambda _: label, parts[place]), label):
                folder = open_store("/".join([*parts[:place], name, *parts[place + 1 :]]))
                keys = [key for key in folder.walk("") if not files.LITTER.search(key)]
                if masks := {k: folder.url(k) for k in keys if k.lower().endswith(SUFFIXES)}:
                    return masks if folder.url() != store.url() else {}
    return {}


def _are_masks(store: Store, images: Files, masks: Files) -> bool:
    """Say whether files that are called masks are so, and not a class such as faces with a mask."""

    def are_called_images(keys: Iterable[str]) -> bool:
        return all(_IMAGE_WORD.search(key.rpartition("/")[0]) for key in keys)

    if are_called_images(images) and not are_called_images(masks):
        return True
    has_pairs = not _by_name(images, masks).keys().isdisjoint(_by_name(masks, images))
    if _flatness(masks.values()) <= _MASK_FLATNESS:
        return False
    flatness = _flatness(images.values())
    if has_pairs and flatness > _MASK_FLATNESS:
        raise InputError(
            f"In the folder {store.url()}, files such as {listed([min(masks)])} may be the masks "
            "of the others, but those are just as plain. If they are masks, name their folder or "
            f"the ending of their names with --label. {_IF_CLASSES}"
        )
    return has_pairs or flatness < _PHOTOGRAPH_FLATNESS


def _check_no_class_is_masks(store: Store, found: Files) -> None:
    """Raise `InputError` if one top folder seems to hold the masks of another's photographs."""
    folders: dict[str, dict[str, str]] = {}
    for key, location in found.items():
        top, is_inside, _ = key.partition("/")
        if is_inside and len(folders.setdefault(top, {})) < _COMPARED_NAMES:
            folders[top][key] = location
    if len(folders) > _MOST_TWIN_FOLDERS:
        return
    for name, masks in folders.items():
        for other, images in folders.items():
            own, theirs = _by_name(masks, images), _by_name(images, masks)
            if (
                name != other
                and 2 * len(own.keys() & theirs.keys()) > len(own)
                and _flatness(masks.values()) > _MASK_FLATNESS
                and _flatness(images.values()) < _PHOTOGRAPH_FLATNESS
            ):
                raise InputError(
                    f"In the folder {store.url()}, {listed([name])} seems to hold the masks of the "
                    f"images in {listed([other])}. If so, give --label {listed([name])}. "
                    f"{_IF_CLASSES}"
                )


def _flatness(locations: Collection[str]) -> float:
    """Return the share of pixels that have one of their image's commonest colours, in a few files.

    It is near 1 for masks, and far lower for photographs.
    """
    shares = []
    for location in sorted(locations)[:: -(-len(locations) // _SAMPLED_FILES)]:
        pixels = np.atleast_3d(decoded(files.read(location), location, any_depth=True))
        step = max(1, max(pixels.shape[:2]) // 128)
        colours = pixels[::step, ::step].reshape(-1, pixels.shape[2])
        counts = np.sort(np.unique(colours, axis=0, return_counts=True)[1])
        shares.append(counts[-_COMMONEST_COLOURS:].sum() / len(colours))
    return float(np.mean(shares))


def _paired(store: Store, images: Files, masks: Files) -> dict[str, str]:
    folders = {key.rpartition("/")[0] for key in images}
    words = {word for folder in folders for word in _WORD.findall(folder) if SPLIT.fullmatch(word)}
    if len({word[:2].lower() for word in words}) > 1:
        raise InputError(
            f"The folder {store.url()} holds both {listed(sorted(words))}, which would be read as "
            "one data set. Give the path of one, such as DATA/train. If the masks lie outside it, "
            "also name their folder, as in DATA/images/train with --label masks."
        )
    own, theirs = _by_name(images, masks), _by_name(masks, images)
    problems = {
        "images have the same name": [k for keys in own.values() if keys[1:] for k in keys],
        "masks have the same name": [k for keys in theirs.values() if keys[1:] for k in keys],
        "masks have no image": [keys[0] for name, keys in theirs.items() if name not in own],
        "images have no mask": [keys[0] for name, keys in own.items() if name not in theirs],
    }
    if found := [f"{len(k):,} {what} ({listed(k[:3])})" for what, k in problems.items() if k]:
        raise InputError(
            f"The folder {store.url()} has images and masks, but {', and '.join(found)}. Give each "
            "image one mask of the same name, or list the pairs in a .txt index. If there are "
            f"several kinds of mask, name one's folder or ending with --label. {_IF_CLASSES}"
        )
    return {images[keys[0]]: masks[theirs[name][0]] for name, keys in own.items()}


def _by_name(keys: Collection[str], others: Collection[str]) -> dict[tuple[str, ...], list[str]]:
    """Group paths of one kind by the name that they should share with one of the `others`.

    That is the path's parts, without the words that only tell the two kinds apart.
    """
    parts = {key: _parts_of(key) for key in keys}
    shared = set.intersection(*map(set, parts.values())) - set.intersection(
        *(set(_parts_of(key)) for key in others)
    )
    # A number tells images apart, except that 0000 is nnU-Net's ending for a first channel.
    marks = {part for part in shared if not part.isdecimal() or part == "0000"}
    names: dict[tuple[str, ...], list[str]] = {}
    for key, own in parts.items():
        names.setdefault(tuple(part for part in own if part not in marks), []).append(key)
    return names


def _parts_of(key: str) -> list[str]:
    """Split a path, less its suffixes, into words and numbers, but not those such as "mask"."""
    path = PurePosixPath(key)
    while path.suffix.lower() in SUFFIXES:  # A mask may be called 1.jpg.png.
        path = path.with_suffix("")
    text = _WORD.sub(
        lambda word: (
            " " if _MASK_WORD.fullmatch(word[0]) or _IMAGE_WORD.fullmatch(word[0]) else word[0]
        ),
        str(path),
    )
    return re.findall(r"[^\W_]+", text.lower())

"""Read segmentation masks as arrays that hold a class number for each pixel.

A pixel's value is its grey level, its palette index or its colour. Values are never numbered in the
order in which a site has them, because a site that lacks one class would then shift the others.
"""

import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from sedna_like.data.images import ImageFormat, Images
from sedna_like.errors import InputError, SetupError, printable
from sedna_like.settings.reading import MASK_VALUE
from sedna_like.weights.layout import Array

UNLABELLED = 255
"""The value with which masks of class numbers mark the pixels that belong to no class."""
_CLASS_NUMBERS, _BLACK_AND_WHITE = "class numbers", "0,255"
EVIDENT_MEANINGS = ("", _CLASS_NUMBERS, _BLACK_AND_WHITE)
"""The values of `ImageFormat.masks` that masks can have without the setting `mask_values`."""
_COLOUR = 2**24
"""What is added to a colour's 24 bits, to tell its value from a grey level or a palette index."""
_WHITES = (255, 65535)
_JPEG_NOISE = 64
"""How far JPEG compression may move a black or a white pixel's level."""
_FEW_CLASSES, _MANY_CLASSES = 32, 200
_MOST_LISTED_VALUES = 40


def read_masks(
    source: str, images: Images, locations: Sequence[str], mask_values: Sequence[str]
) -> tuple[Array, str]:
    """Read each image's mask, and return them with their meaning, as `ImageFormat.masks` gives it.

    The masks are int16, in the shape (count, height, width). All are read now, because what a value
    means can depend on the values in the other masks. `source` names the folder or index in errors.
    """
    height, width, _ = images.format.shape
    masks = np.empty((len(locations), height, width), np.int16)
    listed_classes = _listed_classes(mask_values)
    by_colour = any("#" in value for value in mask_values)
    values_by_mask: list[list[int]] = []
    colours_by_index: dict[int, tuple[int, str]] = {}
    for row, (image, location) in enumerate(zip(images.locations, locations, strict=True)):
        mask = images.opened(location, any_depth=True)
        _check_covers(mask.size, images.opened(image).size, location, image)
        has_indices = mask.mode in ("P", "PA") and not by_colour and not _is_black_and_white(mask)
        pixels = np.asarray(mask.getchannel(0)) if has_indices else _values_of(mask, location)
        if location.lower().endswith((".jpg", ".jpeg")) and not mask_values:
            pixels = _without_noise(np.asarray(mask.convert("L")), location)
        values = np.unique(pixels)
        if len(values) > np.iinfo(np.int16).max:
            raise InputError(f"{printable(location)} has {len(values):,} values, so it is no mask.")
        if has_indices:
            _check_palette(mask, values.tolist(), location, colours_by_index)
        values_by_mask.append(values.tolist())
        # For now, each pixel holds the place of its value among those of its own mask.
        masks[row] = np.searchsorted(values, _resized(pixels, height, width))
    classes = listed_classes or _evident_classes(source, values_by_mask, colours_by_index.keys())
    for row, own in enumerate(values_by_mask):
        if unknown := [value for value in own if value not in classes]:
            raise InputError(
                f"{printable(locations[row])} has the values {_written(unknown)}, which "
                "`mask_values` lacks. Add them there, or correct the mask."
            )
        masks[row] = np.array([classes[value] for value in own])[masks[row]]
    return masks, _meaning(classes, mask_values)


def mask_mismatch(ours: ImageFormat | None, theirs: ImageFormat | None) -> str | None:
    """Explain how a value could be another class in one set of masks, or return None if none can.

    The text compares `ours` with `theirs`, as in "read as 0,255, and not as class numbers".
    """
    if not (ours and theirs and ours.masks and theirs.masks) or ours.masks == theirs.masks:
        return None
    return f"read as {printable(ours.masks, 200)}, and not as {printable(theirs.masks, 200)}"


def _meaning(classes: dict[int, int], mask_values: Sequence[str]) -> str:
    """Return `ImageFormat.masks` for masks whose values have been given these `classes`."""
    if classes.keys() == {0}:  # Black is class 0 by either evident reading.
        return ""
    if all(value == number for value, number in classes.items()):
        return _CLASS_NUMBERS
    return ",".join(entry.strip().lower() for entry in mask_values) or _BLACK_AND_WHITE


def _resized(pixels: Array, height: int, width: int) -> Array:
    """Resize by the value at each new pixel's centre, since a blend would be another class."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for new, old in zip((height, width), pixels.shape, strict=True)
    )
    nearest: Array = pixels[np.ix_(rows, columns)]
    return nearest


def _check_covers(size: tuple[int, int], wanted: tuple[int, int], mask: str, image: str) -> None:
    """Raise `InputError` unless a mask has its image's proportions, to within a pixel."""
    if abs(size[0] * wanted[1] - size[1] * wanted[0]) >= max(*size, *wanted):
        raise InputError(
            f"The mask {printable(mask)} is {size[0]} wide and {size[1]} high, but the image "
            f"{printable(image)}, when upright, is {wanted[0]} wide and {wanted[1]} high. Turn or "
            "crop one of them, so that the mask covers the image."
        )


def _is_black_and_white(mask: Any) -> bool:
    """Say whether a palette has only black and white, which programs store in either order."""
    return set(_packed(np.reshape(mask.getpalette(), (-1, 3))).tolist()) <= {0, 255}


def _values_of(mask: Any, location: str) -> Array:
    """Return each pixel's grey level or colour, where a transparent pixel counts as black."""
    if mask.mode in ("L", "I", "F") or mask.mode.startswith("I;16"):
        levels = np.asarray(mask)
        if not ((abs(levels) < _COLOUR / 2) & (levels == levels.round())).all():
            raise InputError(
                f"{printable(location)} has values that are not class numbers, such as fractions. "
                "Save it with a whole number for each class."
            )
        return levels.astype(np.int32)
    pixels = np.asarray(mask.convert("RGBA"))
    values, alpha = _packed(pixels), pixels[..., 3]
    if alpha.min() == alpha.max() and (alpha.max() or not values.all()):
        return values
    drawn = values[alpha > 0]
    if not drawn.any():  # It is drawn in the alpha channel alone.
        return alpha
    if not drawn.all() and not alpha.all():
        raise InputError(
            f"{printable(location)} has transparent, black and other pixels, so it is not clear "
            "which are the background. Save it without transparency."
        )
    return np.where(alpha > 0, values, 0)


def _packed(colours: Array) -> Array:
    """Convert colours to one value each. That of a grey is its level, as in a grey file."""
    red, green, blue = (colours[..., channel].astype(np.int32) for channel in range(3))
    return np.where((red == green) & (red == blue), red, _COLOUR | red << 16 | green << 8 | blue)


def _without_noise(levels: Array, location: str) -> Array:
    """Restore a black and white mask that JPEG compression has blurred, and refuse any other."""
    is_white = levels > 255 - _JPEG_NOISE
    is_black = levels < _JPEG_NOISE if is_white.any() else levels == 0
    if not (is_white | is_black).all():
        raise InputError(
            f"{printable(location)} is a JPEG, which blurs a mask's values, and is not plainly "
            "black and white. Export the masks again as PNG. If they have two classes, give "
            "--mask-values 0-127,128-255."
        )
    return np.where(is_white, 255, 0)


def _check_palette(
    mask: Any, indices: Iterable[int], location: str, seen: dict[int, tuple[int, str]]
) -> None:
    """Raise `InputError` if a palette index has another colour than in an earlier mask.

    Programs that shrink files number each one's colours anew. `seen` holds each index's colour and
    the first mask that had it, and is updated.
    """
    colours = dict(enumerate(_packed(np.reshape(mask.getpalette(), (-1, 3))).tolist()))
    for index in indices:
        colour, first = seen.setdefault(index, (colours.get(index, 0), location))
        if colour != colours.get(index, 0):
            raise InputError(
                f"The palette index {index} has one colour in {printable(first)} and another in "
                f"{printable(location)}, so it is no class number. List the colours in the order "
                "of their classes at every site, as in --mask-values '#000000,#ff0000'."
            )


def _listed_classes(mask_values: Sequence[str]) -> dict[int, int]:
    """Return the class of each value that the setting `mask_values` lists."""
    classes: dict[int, int] = {}
    for number, entry in enumerate(map(str.strip, mask_values)):
        match = MASK_VALUE.fullmatch(entry)
        assert match
        values: Collection[int]
        if match["low"]:
            values = range(int(match["low"]), int(match["high"] or match["low"]) + 1)
        else:
            values = [int(_packed(np.frombuffer(bytes.fromhex(entry[1:]), np.uint8)))]
        if not values or classes.keys() & values:
            raise SetupError(
                f"In mask_values, {entry} is empty or repeats a value. Give each value one class."
            )
        classes |= dict.fromkeys(values, number)
    # With colours, 255 is white, which is a class like any other.
    is_numbered = classes and not any("#" in entry for entry in mask_values)
    return {UNLABELLED: UNLABELLED} | classes if is_numbered else classes


def _evident_classes(
    source: str, values_by_mask: Sequence[Sequence[int]], indices: Collection[int]
) -> dict[int, int]:
    """Return the class of each value, where the values leave no doubt, or raise `InputError`.

    `indices` are the values that are palette indices, and so class numbers whatever their size.
    """
    found = set[int]().union(*values_by_mask)
    if found <= {0, *_WHITES} and UNLABELLED not in indices:
        return {value: min(value, 1) for value in found}
    numbers = found - {UNLABELLED, *indices}
    highest = max(numbers, default=0)
    # Grey levels that are chosen to be seen lie far apart, and smoothed edges reach up to white.
    are_dense = highest < min(_MANY_CLASSES, 3 * len(found))
    if min(found) < -1 or not (highest < _FEW_CLASSES or are_dense):
        flag = shlex.quote(
            _written(found) if len(found) <= _MOST_LISTED_VALUES else "0-127,128-255"
        )
        raise InputError(
            f"The masks in {source} have the values {_written(found)}, which are neither class "
            "numbers nor black and white. List the values of all sites in the order of their "
            f"classes, and give every site the same list, as in --mask-values {flag}."
        )
    with_white = [{*own} for own in values_by_mask if UNLABELLED in own]
    if with_white and UNLABELLED not in indices and all(own <= {0, 255} for own in with_white):
        raise InputError(
            f"Some masks in {source} are black and white, and others hold class numbers. If white "
            "is class 1, give --mask-values 0,1-255. If it marks pixels without a class, give "
            f"--mask-values {','.join(map(str, range(max(found - {UNLABELLED}) + 1)))}."
        )
    return {value: value for value in found}


def _written(values: Collection[int]) -> str:
    """Write values as `mask_values` takes them, and end a long list with their count."""
    shown = sorted(values)[:_MOST_LISTED_VALUES]
    text = ",".join(f"#{each - _COLOUR:06x}" if each >= _COLOUR else str(each) for each in shown)
    return text if len(shown) == len(values) else f"{text},... ({len(values):,} in all)"

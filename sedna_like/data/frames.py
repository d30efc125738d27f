"""Images as a camera, a file or a program gives them, brought to a model's format.

uint8 and uint16 run from black at 0 to white at their largest value, as in a file. Other numbers
are taken to be in the model's pixel range already.
"""

from copy import copy
from os import PathLike
from typing import Any

import numpy as np

from sedna_like.data.images import ImageFormat, at_size, decoded, in_pixel_range, upright
from sedna_like.data.readers import files
from sedna_like.errors import InputError
from sedna_like.loading import import_extra
from sedna_like.weights.layout import Array

_OVERSHOOT = 0.5
"""Filters and noise may leave the pixel range by this share of it. Another scale leaves it more."""


def as_frames(data: Any) -> Array | None:
    """Return an array with an image in each row, or None if `data` holds no images.

    Paths, files' bytes, Pillow's images and arrays that differ become an array of objects.
    """
    if _is_picture(data):
        data = [data]
    if isinstance(data, list) and (any(map(_is_picture, data)) or _are_unlike(data)):
        return np.fromiter(data, object, len(data))
    if isinstance(data, tuple | dict):  # a model's several inputs
        return None
    try:
        frames = np.asarray(data)
    except ValueError as error:
        raise InputError(f"The batch is not an array: {error} Give a list of images.") from error
    if frames.dtype.kind in "OU":
        return frames.astype(object) if frames.ndim == 1 else None
    if frames.ndim < 3 and frames.dtype != np.uint8:
        return None
    if frames.ndim < 3 or (frames.ndim == 3 and frames.shape[-1] in (1, 3, 4)):
        raise InputError(
            f"The batch has the shape {frames.shape}, which is that of a single image. "
            "Give a list of images, even for one."
        )
    return frames


def converted(frames: Array, format: ImageFormat) -> Array:
    """Return the model's inputs: just what training would have read from files of these images."""
    pixels = resized(frames, format)
    return in_pixel_range(pixels, 255, format) if pixels.dtype == np.uint8 else pixels


def resized(frames: Array, format: ImageFormat) -> Array:
    """Like `converted`, but 8-bit images stay uint8, in which they are a quarter of the size."""
    if _fits(frames.shape[1:], frames, format):
        if frames.dtype != np.uint8:
            _check_range(frames, format)
        return frames
    rows = [_resized_frame(frame, format) for frame in frames]
    if all(row.dtype == np.uint8 for row in rows):
        return np.array(rows, np.uint8).reshape(-1, *format.shape)
    return np.concatenate([converted(row[np.newaxis], format) for row in rows])


def detached(frames: Array) -> Array:
    """Replace the files, images and buffers in an array of objects with copies of them."""
    if frames.dtype != object:
        return frames
    copies = (
        files.read(str(frame)) if isinstance(frame, str | PathLike) else copy(frame)
        for frame in frames
    )
    return np.fromiter(copies, object, len(frames))


def _resized_frame(frame: Any, format: ImageFormat) -> Array:
    if isinstance(frame, np.ndarray) and _fits(frame.shape, frame, format):
        return frame
    pixels, white = at_size(picture_of(frame, format), format)
    return pixels if white == 255 else in_pixel_range(pixels, white, format)


def picture_of(frame: Any, format: ImageFormat) -> Any:
    """Return one frame as Pillow's image, upright and at its own size."""
    if isinstance(frame, bytes):
        return decoded(frame, "an image's bytes")
    if isinstance(frame, str | PathLike):
        return decoded(files.read(str(frame)), str(frame))
    if _is_picture(frame):
        if frame.mode in ("I", "F"):
            raise InputError("An image's 32-bit pixels have no fixed range. Give it as an array.")
        try:
            return upright(frame)
        except Exception as error:  # A damaged file raises whatever its decoder happens to.
            raise InputError(
                f"Cannot read an image: {error}. Give one that is open and whole."
            ) from error
    pixels = np.asarray(frame)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    is_image = pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,), (4,)) and pixels.size
    if not is_image or pixels.dtype.kind not in "biuf":
        raise InputError(
            f"A row is {pixels.dtype} of shape {pixels.shape}, but the model takes images "
            f"({format}). Give arrays of height, width and 1, 3 or 4 channels, or paths."
        )
    if _has_16_bits(pixels):
        # Pillow keeps the upper byte of a colour file, too.
        pixels = (pixels >> 8).astype(np.uint8) if pixels.ndim == 3 else pixels.astype(np.uint16)
    elif pixels.dtype != np.uint8:
        _check_range(pixels, format)
        low, high = format.pixel_range
        shares = (pixels.astype(np.float32) - low) / (high - low)
        pixels = np.rint(255 * shares.clip(0, 1)).astype(np.uint8)
    return import_extra("PIL.Image", "images").fromarray(pixels)


def _is_picture(value: Any) -> bool:
    return isinstance(value, str | bytes | PathLike) or hasattr(value, "getexif")


def _are_unlike(frames: list[Any]) -> bool:
    """In one array with floats, a frame of uint8 would no longer be known for one."""
    return len({(each.shape, each.dtype) for each in frames if isinstance(each, np.ndarray)}) > 1


def _fits(shape: tuple[int, ...], pixels: Array, format: ImageFormat) -> bool:
    return shape == format.shape and pixels.dtype.kind in "biuf" and not _has_16_bits(pixels)


def _has_16_bits(pixels: Array) -> bool:
    return pixels.dtype.kind == "u" and pixels.itemsize == 2


def _check_range(pixels: Array, format: ImageFormat) -> None:
    low, high = sorted(format.pixel_range)
    slack = _OVERSHOOT * (high - low)
    if pixels.size and not (low - slack <= pixels.min() and pixels.max() <= high + slack):
        raise InputError(
            f"The images are {pixels.dtype} from {pixels.min():g} to {pixels.max():g}, but the "
            f"model's are {format}. Give them in that range, or as uint8."
        )

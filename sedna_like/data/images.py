"""Resize and scale images to a model's input format: files in training, frames in prediction.

A frame is one image as a camera or a program gives it. uint8 and uint16 run from black at 0 to
white at their largest value, as in a file. Other numbers must be in the model's pixel range.
"""

import io
import os
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import numpy as np
import xxhash

from sedna_like.data.readers import files
from sedna_like.errors import InputError, SetupError, cause_of, printable
from sedna_like.loading import import_extra
from sedna_like.settings.reading import check_image_format
from sedna_like.storage.store import Store, open_store
from sedna_like.weights.layout import Array

MAX_PIXELS = 80_000_000
SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
_MOVE = "model.register_forward_pre_hook(lambda _, x: x[0].movedim(-1, 1).repeat(1, 1, 1, 1))"
"""The line that makes any PyTorch module take images with their channels last. Unlike a layer in
front of the module, it leaves the names of the weights as they are. `repeat` makes a plain copy:
`contiguous` keeps a grey image's strides, and `view` then fails on a convolution's output."""
# Pillow hands some other formats to outside programs.
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_OVERSHOOT = 0.5
"""How far an image's values may lie outside the model's pixel range, as a fraction of that range.
Filters and noise cause such values."""
_GROUNDS = (255, 0, 128)
"""The grey levels on which a transparent image may be laid, in order of preference."""
_LEAST_CONTRAST = 16
_MOST_HIDDEN_SHARE = 0.02
_SUBFILE_TYPE_TAG, _ORIENTATION_TAG, _CHANNEL_COUNT_TAG = 254, 274, 277
_MOST_THREADS = 8
_KEPT_BYTES, _ENTRY_BYTES = 2**28, 1000
_kept: dict[tuple[bytes, tuple[int, ...]], tuple[Array, int]] = {}
"""The resized pixels of large photos, by their file's digest, so that only a job's first epoch has
to decode them. Epochs visit images in random order, so once it is full, nothing is replaced."""
_kept_bytes = 0
_opening = threading.Lock()
"""Held while an image's header is read, because all threads share Python's warning filters."""
if hasattr(os, "register_at_fork"):  # A data loader may fork while another thread opens an image.
    os.register_at_fork(
        before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release
    )
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


@dataclass(frozen=True)
class ImageFormat:
    """The size, channel count and pixel range to which all of a job's images are converted."""

    shape: tuple[int, int, int]
    """The height, width and number of channels of each image that the model takes."""
    pixel_range: tuple[float, float]
    """The pixel values that stand for black and for white, such as (0, 1) or (-1, 1)."""
    masks: str = field(default="", compare=False, repr=False)
    """What the values in the images' segmentation masks stand for: "class numbers", or the value of
    each class as `mask_values` lists them. It is empty if there are no masks, or only black ones.
    Two formats that differ only in this field are equal."""

    def __post_init__(self) -> None:
        check_image_format(self.shape[:2], self.shape[2], self.pixel_range)

    def __str__(self) -> str:
        return "{}x{}x{} with pixels from {:g} to {:g}".format(*self.shape, *self.pixel_range)


class Images:
    """A list of image files that are read on demand, and indexed like one float32 array.

    Its shape is (count, height, width, channels). It has no `__array__`, so that nothing loads it
    whole by accident.
    """

    dtype = np.dtype(np.float32)
    ndim = 4

    def __init__(self, locations: Sequence[str], format: ImageFormat) -> None:
        self.locations = locations
        self.format = format
        self.shape = (len(locations), *format.shape)
        self._buckets: dict[str, Store] = {}

    def __len__(self) -> int:
        return len(self.locations)

    def __iter__(self) -> Iterator[Array]:
        return map(self._pixels, self.locations)

    def __getitem__(self, rows: Any) -> Array:
        if isinstance(rows, int | np.integer):
            return self._pixels(self.locations[int(rows)])
        chosen = self.subset(rows).locations
        batch = np.empty((len(chosen), *self.format.shape), self.dtype)

        def fill(rows: Array) -> None:
            for row in rows:
                batch[row] = self._pixels(chosen[row])

        # Pillow decodes and resizes without Python's lock.
        count = min(_MOST_THREADS, os.cpu_count() or 1)
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(fill, np.array_split(np.arange(len(chosen)), count)))
        return batch

    def subset(self, rows: Any) -> "Images":
        """Return the images at the indices `rows` as a new `Images`, without reading any file."""
        return Images([self.locations[row] for row in np.arange(len(self))[rows]], self.format)

    def opened(self, location: str, *, any_depth: bool = False) -> Any:
        """Read and decode the file at a path or an s3:// URL, as `decoded` does."""
        return decoded(self._read(location), location, any_depth=any_depth)

    def _read(self, location: str) -> bytes:
        """Return the bytes of an image file at a path or s3:// URL, with one client per bucket."""
        if not location.startswith("s3://"):
            return files.read(location)
        bucket, _, key = location.removeprefix("s3://").partition("/")
        if bucket not in self._buckets:
            self._buckets[bucket] = open_store(f"s3://{bucket}")
        return files.read_key(self._buckets[bucket], key)

    def _pixels(self, location: str) -> Array:
        global _kept_bytes
        content = self._read(location)
        key = xxhash.xxh3_128_digest(content), self.format.shape
        if (small := _kept.get(key)) is None:
            image = decoded(content, location)
            small = at_size(image, self.format)
            height, width, _ = self.format.shape
            is_large = image.width * image.height >= 4 * height * width
            if is_large and _kept_bytes + small[0].nbytes <= _KEPT_BYTES:
                _kept[key], _kept_bytes = small, _kept_bytes + small[0].nbytes + _ENTRY_BYTES
        return in_pixel_range(*small, self.format)


@contextmanager
def explaining_channel_order(inputs: Any) -> Iterator[None]:
    """Name the line to add, if a PyTorch module fails on `inputs` because their channels are last.

    Call the module inside the `with` block. Any other error passes unchanged.
    """
    try:
        yield
    except (RuntimeError, ValueError) as error:
        shape = tuple(getattr(inputs, "shape", ()))
        if len(shape) != 4 or shape[3] not in (1, 3) or shape[1] == shape[3]:
            raise
        _, height, width, channels = shape
        # How convolutions, norms and broadcasting say that they took the height for the channels.
        signs = (
            rf"but got {height} channels|should contain {height} elements|channel dimension"
            rf"|tensor [ab] \({height}\).* dimension 1|channels.* {height}, {width}, {channels}\]"
        )
        if not re.search(signs, str(error)):
            raise
        raise SetupError(
            f"Each image has the shape {shape[1:]}, with its channels last, but the model takes "
            f"them first. Add this line to build(), before it returns the model: {_MOVE}",
            private=f"  # The model raised: {cause_of(error)}",
        ) from error


def decoded(content: bytes, title: str, *, any_depth: bool = False) -> Any:
    """Decode a file's bytes into an upright Pillow image. `title` names the file in errors.

    32-bit pixels are refused unless `any_depth` is set, because no value of theirs is white.
    """
    pillow = import_extra("PIL.Image", "images")
    try:
        # Pillow warns only of sizes above MAX_PIXELS, which are refused just below.
        with (
            _opening,
            warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning),
        ):
            image = pillow.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise pillow.DecompressionBombError
        _check_is_one_picture(image, printable(title))
        if (image.format, image.mode) == ("PPM", "I"):  # how Pillow opens a 16-bit PGM
            image = image.convert("I;16")
        if image.mode in ("I", "F") and not any_depth:
            raise ValueError("its 32-bit pixels have no fixed range")
        return upright(image)
    except InputError:
        raise
    except pillow.DecompressionBombError:
        raise InputError(
            f"{printable(title)} has more than {MAX_PIXELS:,} pixels. Scale it down."
        ) from None
    except Exception as error:  # A damaged file raises whatever its decoder happens to.
        cause = "it is not an image" if "cannot identify" in str(error) else error
        raise InputError(
            f"Cannot read {printable(title)}: {cause}. Save it again as PNG, or remove it."
        ) from error


def _check_is_one_picture(image: Any, title: str) -> None:
    """Raise `InputError` if an open file has pages, frames or channels that would not be read."""
    # The further pictures in a camera's JPEG, which Pillow calls MPO, are previews and the like.
    count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if image.format == "TIFF":
        if (channels := image.tag_v2.get(_CHANNEL_COUNT_TAG, 1)) > len(image.getbands()):
            raise InputError(
                f"{title} has {channels} channels, but an image is read as grey or as colour. "
                "Give such images as an array, or in an .npz file."
            )
        shown = image.tell()
        for page in range(1, count):
            image.seek(page)
            count -= image.tag_v2.get(_SUBFILE_TYPE_TAG, 0) & 1  # a smaller copy of another page
        image.seek(shown)
    if count > 1:
        raise InputError(
            f"{title} has {count:,} pages or frames, but is read as one image. Save each as a file "
            "of its own, or give them as an array. Of an open Pillow image, give a frame's copy()."
        )


def _flattened(image: Any) -> Any:
    """Lay a Pillow image with transparency on a plain ground, and return it in mode RGB.

    The ground is white, as in most viewers. If that would hide the outline of what is drawn, as
    with white strokes, it is black, and if that would too, it is grey.
    """
    image = image.convert("RGBA")
    alpha = np.asarray(image.getchannel("A"))
    # An alpha that is the same everywhere draws nothing. Screen captures often leave it at 0.
    if alpha.min() == alpha.max():
        return image.convert("RGB")
    around = np.pad(alpha, 1, mode="edge")
    neighbours = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    outline = np.asarray(image.convert("L"))[alpha > np.minimum.reduce(neighbours)].astype(int)
    hidden = [np.mean(abs(outline - ground) < _LEAST_CONTRAST) for ground in _GROUNDS]
    level = _GROUNDS[np.maximum(hidden, _MOST_HIDDEN_SHARE).argmin()]
    ground = import_extra("PIL.Image", "images").new("RGB", image.size, (level,) * 3)
    ground.paste(image, mask=image)
    return ground


def at_size(image: Any, format: ImageFormat) -> tuple[Array, int]:
    """Resize a Pillow image to the height, width and channels of `format`.

    Return its unscaled pixels, and the pixel value of white: 255, or 65535 for a 16-bit image.
    """
    height, width, channels = format.shape
    if image.mode.startswith("I;16"):
        # Converting to RGB would clip all but the darkest 256 levels.
        image, white = image.convert("I").convert("F"), 65535
    else:
        image = _flattened(image) if image.has_transparency_data else image
        mode = "RGB" if channels == 3 else "L"
        image, white = image if image.mode == mode else image.convert(mode), 255
    bilinear = import_extra("PIL.Image", "images").Resampling.BILINEAR
    pixels = np.asarray(image.resize((width, height), bilinear)).reshape(height, width, -1)
    return np.broadcast_to(pixels, format.shape), white


def in_pixel_range(pixels: Array, white: int, format: ImageFormat) -> Array:
    low, high = format.pixel_range
    scaled: Array = pixels * ((high - low) / white) + low
    return scaled.astype(np.float32)


def upright(image: Any) -> Any:
    """Rotate or flip a Pillow image as its EXIF orientation tag says."""
    # Not by ImageOps.exif_transpose, which writes all tags out again, and fails on a damaged one.
    image.load()  # This turns a TIFF, and removes its tag.
    turn = _TURNS.get(image.getexif().get(_ORIENTATION_TAG))
    return image.transpose(import_extra("PIL.Image", "images").Transpose[turn]) if turn else image


def as_frames(data: Any) -> Array | None:
    """Convert the data given for a prediction to an array with one image per row.

    Return None if the data is not images. The array has the dtype `object` if the images are paths,
    files' bytes or Pillow images, or are arrays that differ in shape or dtype.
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
    """Convert images to the model's float32 inputs, resized and scaled exactly as in training."""
    pixels = resized(frames, format)
    return in_pixel_range(pixels, 255, format) if pixels.dtype == np.uint8 else pixels


def resized(frames: Array, format: ImageFormat) -> Array:
    """Resize a batch of images to the height, width and channels that the model takes.

    A batch of 8-bit images stays uint8, not yet scaled to the model's pixel range, to save memory.
    """
    if _fits(frames.shape[1:], frames, format):
        if frames.dtype != np.uint8:
            _check_range(frames, format)
        return frames
    rows = [_resized_frame(frame, format) for frame in frames]
    if all(row.dtype == np.uint8 for row in rows):
        return np.array(rows, np.uint8).reshape(-1, *format.shape)
    return np.concatenate([converted(row[np.newaxis], format) for row in rows])


def detached(frames: Array) -> Array:
    """Return a copy of a batch of images that is safe from the caller overwriting them.

    An image that is given as a path is replaced by the file's bytes. Only a batch of dtype `object`
    is copied. A numeric array is returned as it is.
    """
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
    """Convert a path, a file's bytes or a pixel array to an upright Pillow image, not resized."""
    if isinstance(frame, bytes):
        return decoded(frame, "an image's bytes")
    if isinstance(frame, str | PathLike):
        return decoded(files.read(str(frame)), str(frame))
    if _is_picture(frame):
        if frame.mode in ("I", "F"):
            raise InputError("An image's 32-bit pixels have no fixed range. Give it as an array.")
        try:
            _check_is_one_picture(frame, "An image")
            return upright(frame)
        except InputError:
            raise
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
    """Say whether the arrays in a list differ in shape or dtype, and so must not be stacked."""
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

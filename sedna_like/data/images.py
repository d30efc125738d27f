"""Images that are read when they are used."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sedna_like.errors import InputError, printable
from sedna_like.loading import import_extra
from sedna_like.settings.reading import check_image_format
from sedna_like.weights.layout import Array

MAX_PIXELS = 80_000_000
SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
# Pillow hands some other formats to outside programs.
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_ORIENTATION_TAG = 274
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
    """How the images of a job are read."""

    shape: tuple[int, int, int]
    """Height, width and channels."""
    pixel_range: tuple[float, float]
    """The values of black and of white."""

    def __post_init__(self) -> None:
        check_image_format(self.shape[:2], self.shape[2], self.pixel_range)

    def __str__(self) -> str:
        return "{}x{}x{} with pixels from {:g} to {:g}".format(*self.shape, *self.pixel_range)


class Images:
    """Image files, indexed like a float32 array of shape (count, height, width, channels).

    It has no `__array__`, so that nothing loads it whole by accident.
    """

    dtype = np.dtype(np.float32)
    ndim = 4

    def __init__(
        self, locations: Sequence[str], read: Callable[[str], bytes], format: ImageFormat
    ) -> None:
        self.locations = locations
        self.format = format
        self.shape = (len(locations), *format.shape)
        self._read = read

    @staticmethod
    def joined(parts: Sequence["Images"]) -> "Images":
        """Return the parts as one. Each location gets its part's number, since two may share it."""

        def read(numbered: str) -> bytes:
            number, _, location = numbered.partition(":")
            return parts[int(number)]._read(location)

        numbered = [
            f"{n}:{location}" for n, part in enumerate(parts) for location in part.locations
        ]
        return Images(numbered, read, parts[0].format)

    def __len__(self) -> int:
        return len(self.locations)

    def __iter__(self) -> Iterator[Array]:
        return map(self._pixels, self.locations)

    def __getitem__(self, rows: Any) -> Array:
        if isinstance(rows, int | np.integer):
            return self._pixels(self.locations[int(rows)])
        chosen = np.arange(len(self))[rows]
        batch = np.empty((len(chosen), *self.format.shape), self.dtype)
        for place, row in enumerate(chosen):
            batch[place] = self._pixels(self.locations[row])
        return batch

    def subset(self, rows: Any) -> "Images":
        """Return some of the images, still unread."""
        chosen = np.arange(len(self))[rows]
        return Images([self.locations[row] for row in chosen], self._read, self.format)

    def at(self, format: ImageFormat) -> "Images":
        """Return the same files, to be read in another size or range."""
        return Images(self.locations, self._read, format)

    def _pixels(self, location: str) -> Array:
        image = decoded(self._read(location), location)
        return in_pixel_range(*at_size(image, self.format), self.format)


def decoded(content: bytes, title: str) -> Any:
    """Return a file's content as Pillow's image, upright."""
    pillow = import_extra("PIL.Image", "images")
    try:
        # Pillow's warning starts above the limit here, which is an error.
        with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
            image = pillow.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise pillow.DecompressionBombError
        if (image.format, image.mode) == ("PPM", "I"):  # how Pillow opens a 16-bit PGM
            image = image.convert("I;16")
        if image.mode in ("I", "F"):
            raise ValueError("its 32-bit pixels have no fixed range")
        return upright(image)
    except pillow.DecompressionBombError:
        raise InputError(
            f"{printable(title)} has more than {MAX_PIXELS:,} pixels. Scale it down."
        ) from None
    except Exception as error:  # A damaged file raises whatever its decoder happens to.
        cause = "it is not an image" if "cannot identify" in str(error) else error
        raise InputError(
            f"Cannot read {printable(title)}: {cause}. Save it again as PNG, or remove it."
        ) from error


def at_size(image: Any, format: ImageFormat) -> tuple[Array, int]:
    """Return the pixels of Pillow's image in the format's shape, and their value of white."""
    height, width, channels = format.shape
    if image.mode.startswith("I;16"):
        # Converting to RGB would clip all but the darkest 256 levels.
        image, white = image.convert("I").convert("F"), 65535
    else:
        image = image.convert("RGBA") if image.has_transparency_data else image
        image, white = image.convert("RGB" if channels == 3 else "L"), 255
    bilinear = import_extra("PIL.Image", "images").Resampling.BILINEAR
    pixels = np.asarray(image.resize((width, height), bilinear)).reshape(height, width, -1)
    return np.broadcast_to(pixels, format.shape), white


def in_pixel_range(pixels: Array, white: int, format: ImageFormat) -> Array:
    low, high = format.pixel_range
    scaled: Array = pixels * ((high - low) / white) + low
    return scaled.astype(np.float32)


def upright(image: Any) -> Any:
    # Not by ImageOps.exif_transpose, which writes all tags out again, and fails on a damaged one.
    image.load()  # This turns a TIFF, and removes its tag.
    turn = _TURNS.get(image.getexif().get(_ORIENTATION_TAG))
    return image.transpose(import_extra("PIL.Image", "images").Transpose[turn]) if turn else image

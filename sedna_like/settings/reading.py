"""The options for reading a site's data files, such as the label column and the image size.

Each option is both a keyword of `data.load` and a command-line flag.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from sedna_like.errors import SetupError

MAX_IMAGE_SIDE = 8192
MASK_VALUE = re.compile(r"#[0-9a-fA-F]{6}|(?P<low>[0-9]{1,5})(-(?P<high>[0-9]{1,5}))?")
"""One entry of `mask_values`: a colour, a number or a range of numbers."""


@dataclass(frozen=True, kw_only=True)
class ReadingSettings:
    """The options for reading a site's data files, such as the label column and the image size."""

    label: str | None = None
    """The column, or the array of an .npz, that holds the targets. Separate several columns with
    commas. For images with segmentation masks, it is the masks' folder or the ending of their
    names, which is needed only if that is not a usual one, such as masks."""
    column_names: tuple[str, ...] = ()
    """The names of all columns, in order, for a table without a header row or for the array x of an
    .npz file."""
    features: tuple[str, ...] = ()
    """The columns to learn from. By default, all but the label."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out, such as an id."""
    categories: tuple[str, ...] = ()
    """The columns to read as categories (text) even if they look like numbers, such as postcodes.
    The label column may be one of them. Their distinct values may be shared with all sites."""
    text: tuple[str, ...] = ()
    """The columns of free text, such as notes or reviews. They reach the estimator as strings, in
    this order. Neither their names nor their cells enter the job's schema or leave the site."""
    missing: str = "refuse"
    """What to do with empty cells: refuse, drop (the row), mean (of the column), a number, or keep
    (as NaN). By default they are refused, but kept for an analysis that takes gaps."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a table's numbers, for a file in which it is ambiguous."""
    encoding: str = "utf-8"
    """The encoding of a text file that has no byte-order mark, such as windows-1252 or gbk."""
    sheet: str | None = None
    """The sheet of an Excel file. By default, the only visible one with the label column."""
    image_size: tuple[int, int] = (224, 224)
    """The height and width to which images are stretched."""
    channels: int = 3
    """The number of channels with which images are read: 3 for colour, or 1 for grey."""
    pixel_range: tuple[float, float] = (0.0, 1.0)
    """The pixel values to which black and white are scaled when images are read."""
    mask_values: tuple[str, ...] = ()
    """What stands for class 0, 1, 2 and so on in segmentation masks: for each, a grey level or
    palette index such as 128, a range such as 128-255, or a colour such as #ff0000. Masks of class
    numbers, or in black and white, need none."""

    @classmethod
    def of(cls, options: Mapping[str, Any] | None) -> "ReadingSettings":
        """Build the settings from the keywords of `data.load`, and refuse an unknown keyword."""
        known = [field.name for field in fields(cls)]
        for name in sorted((options or {}).keys() - known):
            raise SetupError(f"load() has no option {name!r}. It has {', '.join(known)}.")
        return cls(**(options or {}))

    def __post_init__(self) -> None:
        if isinstance(label := self.label, list | tuple):
            quoted = ('"{}"'.format(str(name).replace('"', '""')) for name in label)
            one = str(label[0]) if len(label) == 1 else ",".join(quoted)
            object.__setattr__(self, "label", one or None)
        elif not isinstance(label, str | None):
            raise SetupError(f"label is {label!r}. Give a column's name, or a list of names.")
        for setting in ("column_names", "features", "ignore", "categories", "text", "mask_values"):
            names = getattr(self, setting)
            names = [names] if isinstance(names, str) else () if names is None else names
            object.__setattr__(self, setting, tuple(map(str, names)))
        for setting in ("column_names", "mask_values"):
            if len(names := getattr(self, setting)) == 1:
                object.__setattr__(self, setting, tuple(names[0].split(",")))
        if not all(MASK_VALUE.fullmatch(value.strip()) for value in self.mask_values):
            raise SetupError(
                f"mask_values is {list(self.mask_values)}. Give one entry for each class: a number "
                "such as 128, a range such as 128-255, or a colour such as '#ff0000'."
            )
        if self.missing not in ("refuse", "drop", "mean", "keep") and not _is_number(self.missing):
            raise SetupError(
                f"missing is {self.missing!r}. Give refuse, drop, mean, keep or a number."
            )
        if self.decimal not in (None, ".", ","):
            raise SetupError(f"decimal is {self.decimal!r}. Give '.' or ','.")
        try:
            "a".encode(self.encoding)
        except (LookupError, TypeError, ValueError):
            raise SetupError(
                f"encoding is {self.encoding!r}. Give one that Python knows, such as utf-8, "
                "windows-1252, gbk or cp932."
            ) from None
        check_image_format(self.image_size, self.channels, self.pixel_range)


def check_image_format(size: Sequence[int], channels: int, pixel_range: Sequence[float]) -> None:
    if not _is_pair(size) or not all(isinstance(n, int) and 0 < n <= MAX_IMAGE_SIDE for n in size):
        raise SetupError(
            f"image_size is {size!r}. Give a height and a width, each from 1 to {MAX_IMAGE_SIDE}."
        )
    if channels not in (1, 3):
        raise SetupError(f"channels is {channels!r}. Give 3 for colour, or 1 for grey.")
    if not _is_pair(pixel_range) or not float(pixel_range[0]) < float(pixel_range[1]):
        raise SetupError(f"pixel_range is {pixel_range!r}. Give black and white, such as 0 and 1.")


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_number, value))


def _is_number(value: object) -> bool:
    try:
        return math.isfinite(float(str(value)))
    except ValueError:
        return False

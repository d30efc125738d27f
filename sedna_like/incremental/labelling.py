"""Hard examples as files that a person can label: an .npz, or PNG images in folders by class."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from sedna_like.data import ImageFormat
from sedna_like.data.frames import picture_of
from sedna_like.loading import import_extra
from sedna_like.weights.layout import Array

UNSORTED = "unsorted"


@dataclass(frozen=True, kw_only=True)
class ExampleDetails:
    """What is kept with an example. An earlier release kept none of it."""

    time: datetime | None = None
    version: int = 0
    id: str = ""
    guess: str = ""
    """The class that the output names."""
    images: ImageFormat | None = None


class Example(NamedTuple):
    """A row, the answer that it was given, and its details."""

    x: Array
    output: Array
    details: ExampleDetails


def as_npz(examples: list[Example]) -> bytes:
    """Pack examples of one form. The list is emptied, since a device has little memory."""
    x, output, details = zip(*examples, strict=True)
    examples.clear()
    x, content = np.stack(x), io.BytesIO()  # type: ignore[assignment]
    times = [each.time and each.time.astimezone(UTC).replace(tzinfo=None) for each in details]
    np.savez(
        content,
        x=x,
        output=np.stack(output),
        time=np.array(times, "datetime64[ms]"),
        version=[each.version for each in details],
        id=[each.id for each in details],
    )
    return content.getvalue()


def as_png(example: Example, number: int, format: ImageFormat) -> tuple[str, bytes]:
    """Return the image's path within a folder, and its file. Both tell its details."""
    details, content = example.details, io.BytesIO()
    time = f"{details.time:%Y%m%dT%H%M%S.%f}Z" if details.time else ""
    notes = import_extra("PIL.PngImagePlugin", "images").PngInfo()
    for key, value in {"time": time, "version": details.version, "id": details.id}.items():
        notes.add_text(key, str(value))
    picture_of(example.x, format).save(content, "PNG", pnginfo=notes)
    name = _joined([time, f"v{details.version}", re.sub(r"\W", "_", details.id)[:40], str(number)])
    return f"{_folder_for(details.guess)}/{name}.png", content.getvalue()


def _joined(parts: Sequence[str]) -> str:
    return "-".join(filter(None, parts))


def _folder_for(guess: str) -> str:
    """A class's name must come back from `load` as it is, and must not lead out of the folder."""
    is_plain = re.fullmatch(r'[^./\\:*?"<>|\0-\x1f][^/\\:*?"<>|\0-\x1f]{0,59}', guess)
    return guess if is_plain else UNSORTED

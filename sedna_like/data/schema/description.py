"""The description of a site's data (columns, labels, no rows) that it sends to the aggregator."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sedna_like.data.identifiers import why_private
from sedna_like.data.images import ImageFormat, Images
from sedna_like.data.masks import mask_mismatch
from sedna_like.data.names import key_of, listed, repeated, union_of
from sedna_like.data.source import (
    DataSource,
    as_table,
    is_frame,
    numbers_in,
    text_labels,
    without_sample_weights,
)
from sedna_like.errors import InputError, SetupError

MAX_DESCRIPTION_BYTES = 2**20
"""The size limit, as JSON, of a site's data description, and of the schema built from them all."""
_FEWEST_STEPS = 16


@dataclass(frozen=True)
class Description:
    """A summary of a site's data for the aggregator: its columns and labels, without any rows.

    It is validated on construction, and so also when a peer's description is decoded.
    """

    columns: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    """The distinct class names that occur in the site's labels. Empty if the labels are numbers."""
    text_labels: bool = False
    numeric_labels: bool = False
    label_columns: tuple[str, ...] = ()
    """The names of the table columns from which the site's labels were read, if they are named."""
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The distinct values that occur in each of the site's text columns, by column name."""
    width: int | None = None
    """The number of input columns (the last axis), if the site's inputs are one numeric array."""
    channels_may_come_first: bool = False
    """Whether the inputs are an array without column names, whose shape leaves open which axis
    holds the channels."""
    images: ImageFormat | None = None

    def __post_init__(self) -> None:
        if twins := repeated(self.columns):
            raise SetupError(f"The columns {listed(twins)} cannot be told apart. Rename one.")
        if unknown := self.categories.keys() - set(self.columns):
            raise SetupError(
                f"There are categories for {listed(sorted(unknown))}, but no such columns. "
                "Name them in `columns`."
            )
        if self.columns and self.width not in (None, len(self.columns)):
            raise SetupError("The data's width and its column names differ in length.")

    def with_texts(self, *, categories: bool = False, classes: bool = False) -> Self:
        """Return a copy of a site's data description, without its category values and class names.

        `categories=True` keeps the category values, and `classes=True` keeps the class names.
        """
        return replace(
            self,
            labels=self.labels if classes else (),
            categories=self.categories if categories else dict.fromkeys(self.categories, ()),
        )


def describe(train_data: Any, valid_data: Any = None) -> Description:
    """Summarise the columns and labels of a site's data as a `Description`, for the aggregator.

    Data that only the estimator can read gets an empty description.
    """
    given = [without_sample_weights(data) for data in (train_data, valid_data)]
    sources = [data for data in given if isinstance(data, DataSource)]
    for frame in (source.x for source in sources if is_frame(source.x)):
        _check_frame(frame, {name for source in sources for name in source.categories})
    sources = list(map(as_table, sources))
    if not sources:
        return Description()
    first, last = sources[0], sources[-1]
    _check_alike(first, last)
    labels = [set(text_labels(source.y)) for source in sources]
    numeric = [s.y is not None and len(s) > 0 and not labels[i] for i, s in enumerate(sources)]
    if any(labels) and any(numeric):
        raise SetupError(
            "Of the training and the validation labels, some are text and some are numbers. "
            "Write both in the same way."
        )
    more = {key_of(name): values for name, values in last.categories.items()}
    shape = () if (numbers := numbers_in(first.x)) is None else numbers.shape
    return Description(
        columns=tuple(first.columns or ()),
        labels=union_of(labels),
        text_labels=any(labels),
        numeric_labels=any(numeric),
        label_columns=_label_columns(first),
        categories={
            name: union_of([values, more[key_of(name)]])
            for name, values in first.categories.items()
        },
        width=shape[-1] if shape else None,
        channels_may_come_first=not first.columns and channels_may_come_first(shape),
        images=_image_format(first, last),
    )


def channels_may_come_first(shape: tuple[int, ...]) -> bool:
    """Say whether an array of series or images may have its channels after the rows, and not last.

    Keras puts the channels last, and PyTorch's convolutions put them first. Even (64, 4) may be 64
    channels of 4 steps. A row's shape leaves no doubt only if its last axis has one place, or has
    two while each other axis has at least 16, since two steps are no series.
    """
    if len(shape) < 3 or shape[-1] == 1:
        return False
    return shape[-1] > 2 or min(shape[1:-1]) < _FEWEST_STEPS


def too_large(subject: str, size: int) -> str:
    """Return the error message for a site whose column and label names are too large to send.

    `size` is their size in bytes, which exceeds `MAX_DESCRIPTION_BYTES`. The message begins with
    `subject`.
    """
    return (
        f"{subject} {size:,} bytes, but the limit is {MAX_DESCRIPTION_BYTES:,}. "
        "Check --label, or give the data as arrays, with classes as numbers."
    )


def _check_frame(frame: Any, named: Container[str]) -> None:
    """Raise `InputError` if a DataFrame has text columns that look like names, ids or dates.

    Columns that the user has `named` as categories are allowed.
    """
    reasons = {
        name: "holds dates or times"
        if cells.dtype.kind in "Mm"
        else why_private(name, cells.dropna().astype(str).value_counts().to_dict())
        for name, cells in frame.items()
        if cells.dtype.kind not in "biuf" and name not in named
    }
    if found := {name: reason for name, reason in reasons.items() if reason}:
        problems = " ".join(f"The column {listed([name])} {why}." for name, why in found.items())
        raise InputError(
            f"{problems} A text column's values leave this site, as the job's categories. Drop "
            f"them with frame.drop(columns={list(found)}), or, if all sites may see them, give "
            f"DataSource(frame, y, categories={dict.fromkeys(found, ())})."
        )


def _check_alike(train: DataSource, valid: DataSource) -> None:
    for what, ours, theirs in (
        ("columns", train.columns or (), valid.columns or train.columns or ()),
        ("text columns", train.categories, valid.categories),
    ):
        if odd := set(map(key_of, ours)) ^ set(map(key_of, theirs)):
            names = [name for name in (*ours, *theirs) if key_of(name) in odd]
            raise SetupError(
                f"The training and the validation data differ in the {what} {listed(names)}. "
                "Give both the same, or pick columns with `features`."
            )


def _image_format(train: DataSource, valid: DataSource) -> ImageFormat | None:
    """Return the format of a site's images, or raise if its two sets of masks differ in meaning."""
    ours, theirs = (s.x.format if isinstance(s.x, Images) else None for s in (train, valid))
    if difference := mask_mismatch(theirs, ours):
        raise SetupError(
            f"The validation masks are {difference} like the training masks, so one value could be "
            "two classes. Give both the same `mask_values`."
        )
    return replace(ours, masks=ours.masks or theirs.masks) if ours and theirs else ours


def _label_columns(source: DataSource) -> tuple[str, ...]:
    """Return the names of the file's or DataFrame's columns from which the labels were read."""
    names: Any = source.y.columns if is_frame(source.y) else [getattr(source.y, "name", None)]
    is_named = hasattr(source.y, "iloc") and all(isinstance(name, str) for name in names)
    return source.label_columns or (tuple(names) if is_named else ())

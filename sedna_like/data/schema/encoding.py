"""The job's schema, and how it turns a site's data into the model's inputs and targets."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec
import numpy as np

from sedna_like.data.images import ImageFormat, Images, as_frames, converted
from sedna_like.data.names import key_of, listed, places_in, repeated
from sedna_like.data.source import (
    DataSource,
    as_table,
    beside_text,
    by_column,
    is_frame,
    is_scaled_in_float64,
    numbers_in,
    text_labels,
    without_sample_weights,
)
from sedna_like.errors import DamagedError, InputError, SetupError
from sedna_like.weights.layout import Array

logger = logging.getLogger(__name__)

_LARGEST_SCALED_VALUE = 100


@dataclass(frozen=True, kw_only=True)
class Schema:
    """The columns, categories, classes and scaling that all of a job's sites share.

    It says what the model's inputs and outputs mean. Each part is empty where the data has none.
    """

    columns: tuple[str, ...] = ()
    """The names of the table's input columns, in the order in which the model takes them."""
    classes: tuple[str, ...] = ()
    """The names of the classes. A text label becomes its index in this list."""
    categories: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The possible values of each text column, by column name. The column is one-hot encoded."""
    mean: tuple[float, ...] = ()
    """The mean that `standardize` subtracts from each column, computed over the training rows of
    the sites that started the job."""
    deviation: tuple[float, ...] = ()
    """The standard deviation by which `standardize` divides each centred column of numbers."""
    images: ImageFormat | None = None
    """The size and pixel range at which images are read."""
    takes_class_numbers: bool = False
    """Whether a site may give its labels as indices into `classes`, in place of class names. This
    is allowed when the user has listed the classes, and so fixed their order."""
    label_columns: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The names of the table columns that hold the label. Two schemas that differ only in this
    field are equal."""
    exact_inputs: Literal["complete", "with_gaps"] | msgspec.UnsetType = field(
        default=msgspec.UNSET, repr=False
    )
    """Set only for the model of an analysis, whose inputs are float64. "with_gaps" also allows
    empty cells: a number becomes NaN, and a text value none of its categories."""

    def __post_init__(self) -> None:
        if len(set(self.classes)) != len(self.classes):
            raise SetupError(f"The classes {listed(self.classes)} repeat a name. Give each once.")
        if (
            len(self.mean) != len(self.deviation)
            or (self.mean and self.columns and len(self.mean) != len(self.columns))
            or not self.categories.keys() <= set(self.columns)
        ):
            raise SetupError("The schema's columns, categories and scaling do not belong together.")

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the model's inputs, such as ('age', 'arm=left', 'arm=right')."""
        names: list[str] = []
        for column in self.columns:
            values = self.categories.get(column)
            names += [column] if values is None else [f"{column}={value}" for value in values]
        return tuple(names)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample (a row or an image) as the model takes it, for `keras.Input`."""
        if self.images:
            return self.images.shape
        if not self.columns:
            raise SetupError(
                "The schema has no input shape: only a job on tables or images gives it one. "
                "Pass what sedna_like.data.load returns, or write the shape in the estimator. To "
                "try build() outside a job, first set estimator.schema = Schema(columns=...)."
            )
        return (len(self.inputs),)

    def transform(self, data: Any) -> Any:
        """Convert new data to the model's inputs, encoded and scaled just as in training.

        Columns are found by name, and others left out, in what `load` returns, a DataFrame, a dict
        of columns, a list of dicts, or one row as a dict. An array or a list of rows must have the
        order of `columns`. An empty cell, NaN or an unknown category raises `InputError`.

        Images may be paths, files' bytes, Pillow's images or arrays, of any size. uint8 and uint16
        are read as in a file. Other numbers must be in the schema's pixel range.
        """
        x = data.x if isinstance(data, DataSource) else data
        if isinstance(x, Images) and self.images:
            return Images(x.locations, self.images)
        if isinstance(data, DataSource) and data.text and data.columns:
            return x[0], self.transform(as_table(data))
        _check_text_is_known(data, self)
        if not (self.columns or self.mean):
            if self.images and (frames := as_frames(x)) is not None:
                return converted(frames, self.images)
            return x
        if self._is_in_order(data) and not self.exact_inputs:
            # A device scales row after row, so this path is kept to a few array operations.
            rows = data.astype(np.float32, copy=False)
            _check_finite(rows, self.columns)
            return ((rows - self.mean) / self.deviation).astype(np.float32) if self.mean else rows
        return self._encoded(data)

    @property
    def _needs_float64(self) -> bool:
        """Whether the model's inputs depend on more of a table's digits than float32 keeps."""
        return bool(self.exact_inputs) or any(map(is_scaled_in_float64, self.mean, self.deviation))

    def _read_columns(self, data: Any) -> dict[str, Array]:
        """Return a table's columns by name, in schema order, as numbers or category indices."""
        source = as_table(data if isinstance(data, DataSource) else DataSource(by_column(data)))
        own = {key_of(name): values for name, values in source.categories.items()}
        columns = {}
        for index, cells in enumerate(self._cells_of(source)):
            name = self.columns[index] if self.columns else str(index)
            if name in self.categories:
                columns[name] = _codes(name, cells, own.get(key_of(name)), self._known(name))
            else:
                columns[name] = _numbers(name, cells, own.get(key_of(name)))
        return columns

    def _known(self, column: str) -> tuple[str, ...]:
        """Return a text column's values, and last the empty one if only a gap can stand for it."""
        values = self.categories[column]
        return (*values, "") if self.exact_inputs == "with_gaps" and "" not in values else values

    def _check_cells(self, rows: Array, names: Sequence[str]) -> None:
        takes_gaps = self.exact_inputs == "with_gaps"
        _check_finite(np.where(np.isnan(rows), 0, rows) if takes_gaps else rows, names)

    def _encoded(self, data: Any) -> Array:
        columns = self._read_columns(data)
        shape, width = next(iter(columns.values())).shape, len(self.inputs) or len(columns)
        try:
            result, start = np.zeros((*shape, width), float if self.exact_inputs else np.float32), 0
        except MemoryError:
            raise SetupError(
                f"{np.prod(shape):,} rows of {width:,} inputs do not fit in memory. Leave out the "
                "text columns that have many categories, with `ignore`."
            ) from None
        for index, (name, numbers) in enumerate(columns.items()):
            if name in self.categories:
                is_known = numbers < len(self.categories[name])
                result[*is_known.nonzero(), start + numbers[is_known]] = 1
                start += len(self.categories[name])
                continue
            if self.mean:
                mean, deviation = self.mean[index], self.deviation[index]
                if not is_scaled_in_float64(mean, deviation):
                    numbers = numbers.astype(np.float32).astype(np.float64)
                numbers = (numbers - mean) / deviation
            result[..., start] = numbers
            start += 1
        self._check_cells(result, self.inputs)
        return result

    def _is_in_order(self, data: Any) -> bool:
        return (
            isinstance(data, np.ndarray)
            and not self.categories
            and data.dtype.kind in "biuf"
            and data.ndim >= 2
            and data.shape[-1] == len(self.columns or self.mean)
            and (
                data.dtype == np.float32
                or not any(map(is_scaled_in_float64, self.mean, self.deviation))
            )
        )

    def _cells_of(self, source: DataSource) -> list[Array]:
        x, width = source.x, len(self.columns) or len(self.mean)
        if self.columns and (is_frame(x) or isinstance(x, Mapping)):
            names = list(x.keys())
            return [_as_cells(x[names[index]]) for index in _order(names, self.columns)]
        array = np.asarray(x, object if isinstance(x, list) else None)
        if self.columns and source.columns:
            return [array[..., index] for index in _order(source.columns, self.columns)]
        if array.ndim < 2 or array.shape[-1] != width:
            raise SetupError(
                f"The data has shape {array.shape}, but the model takes rows of {width} columns. "
                f"Give a list of such rows{(self.columns and ': ' + listed(self.columns)) or ''}."
            )
        return [array[..., index] for index in range(width)]


def stored_schema(content: Mapping[str, Any], round: int) -> Schema:
    """Parse the `Schema` that a stored round's manifest holds as plain JSON."""
    try:
        return msgspec.convert(content, Schema)
    except msgspec.ValidationError as error:
        raise DamagedError(f"Round {round}'s schema is damaged: {error}.") from error


def coded(data: Any, schema: Schema) -> Array:
    """Return a table's checked cells as float64 in the schema's order, with text as its indices."""
    rows: Array = np.stack(list(schema._read_columns(data).values()), axis=-1, dtype=np.float64)
    schema._check_cells(rows, schema.columns)
    return rows


def in_order(data: Any, schema: Schema) -> Array:
    """Return a table as one array, with its columns validated and put in the schema's order.

    The values are neither scaled nor one-hot encoded. The array is float32 if that loses no
    precision, and otherwise float64. If the schema has a text column, it is an array of strings.
    """
    if isinstance(data, DataSource) and data.text:
        raise SetupError(
            "Free text cannot be sent to a model in one array with other columns. Load the model "
            "in Python, and pass the DataSource to its predict()."
        )
    rows = coded(data, schema)
    if ((narrow := rows.astype(np.float32)) == rows).all():
        rows = narrow
    if not schema.categories:
        return rows
    texts = [
        np.array(schema._known(name))[cells.astype(np.intp)]
        if schema.categories.get(name)
        else cells.astype(str)
        for name, cells in zip(schema.columns, np.moveaxis(rows, -1, 0), strict=True)
    ]
    return np.stack(texts, axis=-1)


def with_classes(schema: Schema, classes: tuple[str, ...]) -> Schema:
    """Return a copy of `schema` with the user's list of `classes` as its class names.

    If that list is empty, return `schema` unchanged.
    """
    # With classes such as '1' and '2', the label 1 could be a name or a position.
    numbered = all(name == str(index) for index, name in enumerate(classes) if name.isdecimal())
    return replace(schema, classes=classes, takes_class_numbers=numbered) if classes else schema


def differing_parts(wanted: Schema, actual: Schema) -> str:
    """Name the parts in which two schemas differ, as in "columns and classes", for a message.

    Parts that `wanted` leaves empty are not compared.
    """
    differs = {
        "columns": wanted.columns
        and [*map(key_of, wanted.columns)] != [*map(key_of, actual.columns)],
        "categories": wanted.columns
        and _categories_in_order(wanted) != _categories_in_order(actual),
        "classes": wanted.classes and wanted.classes != actual.classes,
        "scaling": wanted.mean
        and (wanted.mean, wanted.deviation) != (actual.mean, actual.deviation),
    }
    return " and ".join(part for part, differing in differs.items() if differing)


def _categories_in_order(schema: Schema) -> list[tuple[str, ...]]:
    return [schema.categories[name] for name in schema.columns if name in schema.categories]


def conform(data: Any, schema: Schema) -> Any:
    """Encode a site's `data` by the job's schema: inputs ordered and scaled, labels as indices."""
    if not isinstance(data, DataSource):
        source = without_sample_weights(data)
        return data if source is data else (*conform(source, schema), data[2])
    if data.text and data.columns:
        return beside_text(data, lambda table: conform(table, schema))
    _check_text_is_known(data, schema)
    columns = tuple(data.x.columns if is_frame(data.x) else data.columns or ())
    for values in (schema.classes, *schema.categories.values()):
        if twins := repeated(values):
            logger.warning("The job counts %s as different. Is one misspelt?", listed(twins))
    if schema.categories or schema.mean:
        x = schema.transform(data)
        data = replace(data, x=x, columns=schema.inputs or None, categories={})
    elif columns and schema.columns and columns != schema.columns:
        order = _order(columns, schema.columns)
        if is_frame(data.x):
            x = data.x.iloc[:, order].set_axis(schema.columns, axis=1)
        else:
            # take() keeps C order, on which the last bits of a matrix product depend.
            x = np.asarray(data.x).take(order, axis=-1)
        data = replace(data, x=x, columns=schema.columns)
    elif schema.images and isinstance(data.x, np.ndarray):
        data = replace(data, x=schema.transform(data))
    if schema.columns and (numbers := numbers_in(data.x)) is not None:
        schema._check_cells(numbers, schema.inputs)
    if labels := text_labels(data.y):
        return replace(data, y=_indices("The label", labels, schema.classes))
    if schema.takes_class_numbers and isinstance(data.y, np.ndarray) and data.y.ndim == 1:
        for label in data.y[~np.isin(data.y, np.arange(len(schema.classes)))][:1]:
            raise InputError(
                f"The label {label} is not the number of one of the job's classes. "
                f"Count {listed(schema.classes)} from 0, or write their names."
            )
    return data


def missing_classes_hint(data: Any, schema: Schema) -> str:
    """Return a phrase for an error message that explains why a job's list of classes is empty.

    Either the data has no labels, or its labels were read as numbers. In any other case, return "".
    """
    if not isinstance(data, DataSource) or schema.classes:
        return ""
    if data.y is None:
        return " for data without labels (see --label)"
    are_whole = isinstance(data.y, np.ndarray) and data.y.dtype.kind in "biu" and data.y.ndim == 1
    if are_whole and (schema.columns or schema.images):
        return (
            " with no classes in the schema, as the labels are numbers (if they stand for "
            "classes, name the label in `categories`)"
        )
    return ""


def warn_if_unscaled(data: Any, schema: Schema) -> None:
    """Warn of large, unscaled columns, the commonest reason why a network learns nothing."""
    is_raw_table = isinstance(data, DataSource) and schema.columns and not schema.mean
    if is_raw_table and (numbers := numbers_in(data.x)) is not None:
        largest = max(float(numbers.max(initial=0)), -float(numbers.min(initial=0)))
        if largest > _LARGEST_SCALED_VALUE:
            logger.warning(
                "The columns hold values up to %.4g. Unless the model scales them itself, start "
                "the job with --standardize. Where sites withhold their statistics, as with "
                "epsilon, declare the scaling in its --schema instead.",
                largest,
            )


def _check_text_is_known(data: Any, schema: Schema) -> None:
    """Raise `SetupError` if the data has text columns, but the model has no schema to encode them.

    Loading a file replaces each text value by an index that is specific to that file, so without a
    schema these indices would mean nothing to the model.
    """
    if not schema.columns and isinstance(data, DataSource) and data.categories:
        raise SetupError(
            f"The data has text in {listed(data.categories)}, but the model has no schema that "
            "says what to make of it. Leave it out with --ignore, or give it as numbers."
        )


def _check_finite(rows: Array, names: Sequence[str]) -> None:
    # A ReLU turns NaN into 0, so the model would answer as if nothing were wrong.
    if not (finite := np.isfinite(rows)).all():
        row, *_, column = map(int, np.unravel_index(finite.argmin(), rows.shape))
        raise SetupError(
            f"Row {row} (counting from 0), column {listed([names[column]]) if names else column}: "
            "the cell is empty, NaN or infinite. Fill it in, or leave the row out. For a file, "
            "`missing` does either."
        )


def _order(given: Sequence[str], wanted: Sequence[str]) -> list[int]:
    place = {key_of(str(name)): index for index, name in enumerate(given)}
    if missing := [name for name in wanted if key_of(name) not in place]:
        raise SetupError(f"The data lacks the model's columns {listed(missing)}. Add them.")
    return [place[key_of(name)] for name in wanted]


def _as_cells(column: Any) -> Array:
    cells = np.asarray(column)
    is_text = cells.dtype.kind == "U"
    # In a list of strings, NumPy would turn NaN into the string "nan".
    return np.asarray(column, object) if isinstance(column, list) and is_text else cells


def _codes(name: str, cells: Array, own: Sequence[str] | None, known: Sequence[str]) -> Array:
    """Convert a text column's cells to indices into the job's `known` category values.

    `cells` holds the values themselves if `own` is None. Otherwise it holds indices into `own`, the
    list of category values of the file that it was read from.
    """
    if own is None and cells.dtype == object:
        # An empty cell must not pass for a category called None or nan.
        gaps = [not isinstance(cell, str) and str(cell) in ("None", "nan") for cell in cells.flat]
        cells = np.where(np.reshape(gaps, cells.shape), "", cells)
    present, inverse = np.unique(cells.astype(str if own is None else int), return_inverse=True)
    if own is not None:
        texts = [own[code] for code in present]
    elif cells.dtype.kind == "f":
        texts = ["" if text == "nan" else text.removesuffix(".0") for text in present.tolist()]
    else:
        texts = present.tolist()
    codes: Array = _indices(f"In column {listed([name])}, the value", texts, known)[inverse]
    return codes


def _numbers(name: str, cells: Array, own: Sequence[str] | None) -> Array:
    problem = "text"
    if own is None:
        try:
            return cells.astype(np.float64)
        except (TypeError, ValueError) as error:
            problem = f"something else ({error})"
    raise InputError(f"Column {listed([name])} must hold numbers, but holds {problem}. Correct it.")


def _indices(subject: str, texts: Sequence[str], known: Sequence[str]) -> Array:
    place = places_in(known, texts)
    try:
        return np.fromiter(map(place.__getitem__, texts), np.int64, len(texts))
    except KeyError as error:
        raise InputError(
            f"{subject} {listed(error.args)} is unknown to the model, which has {listed(known)}. "
            "Correct it, or train a job that includes it."
        ) from None

"""`Analysis`: what a site sums over its rows, and how the centre steps from the totals."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
import numpy as np

from sedna_like.data import Schema
from sedna_like.errors import SetupError, printable
from sedna_like.loading import load_object
from sedna_like.storage.analysis_record import described
from sedna_like.weights.layout import Array

if TYPE_CHECKING:
    import pandas as pd

ANALYSES = {
    "describe": "Describe",
    "regression": "Regression",
    "cox": "Cox",
    "kaplan_meier": "KaplanMeier",
    "trees": "BoostedTrees",
}
"""Maps each value of the `analysis` setting to the name of its class in `sedna_like.analyses`."""

Sums = Array | tuple[Array, ...]
"""A site's answer to a request, or the total of all sites' answers: one array, or several."""


@dataclass(frozen=True, eq=False)
class SiteRows:
    """A site's rows as an analysis gets them, encoded by the job's schema. Do not change them."""

    x: Array
    """The inputs as float64, in their own units, with one column for each of `schema.inputs`. A
    text column is one-hot, and all zeros for a value that the schema lacks because it is rare. A
    gap in a column of numbers is NaN, if the analysis `takes_gaps`."""
    y: Array
    """The labels as finite float64, with one column for each of the analysis's `labels`. A text
    label is its index in `schema.classes`."""
    schema: Schema
    earlier: list[Any] = field(default_factory=list)
    """The requests that came before this one, oldest first. A restarted site is sent them again,
    so a request need only say what is new."""
    cache: dict[str, Any] = field(default_factory=dict)
    """Room for whatever saves work in the next request, such as binned rows. It may be empty at
    any request, and may be some requests behind, so the sums must not depend on it."""


@dataclass(frozen=True, eq=False)
class Result:
    """What an analysis has found. Nothing else of it is stored."""

    table: "pd.DataFrame"
    """The table of numbers that users see. Its index may have several levels."""
    notes: Mapping[str, float | str] = field(default_factory=dict)
    """Single findings that go with the table, such as a test's p-value."""
    tensors: Mapping[str, Array] = field(default_factory=dict)
    """The model's tensors by name, if the analysis is a model. Every site receives them."""


@dataclass(frozen=True)
class Analysis(ABC):
    """A computation in which sites sum over their rows, and the centre sees only the totals.

    A subclass is a frozen dataclass, whose fields are its settings. The aggregator runs `steps`,
    and each site runs `sums` for every request that `steps` yields. Both must be deterministic: a
    restarted aggregator asks the same requests again, and sites count only new ones.
    """

    Request: ClassVar[Any] = list[float]
    """The type of a request, as plain data: a dataclass, list, tuple or dict of finite numbers,
    text and bytes, or a union of tagged `msgspec.Struct`s. A site refuses anything else."""
    Result: ClassVar[type[Result]] = Result
    labels: ClassVar[tuple[str, ...]] = ()
    """What each column of the label stands for, such as ("time", "event")."""
    takes_gaps: ClassVar[bool] = False
    """Whether the inputs may have empty cells."""
    summed: ClassVar[str] = "what its sums() returns"
    """What a site sums over its rows, in words for the site's dry run."""

    @abstractmethod
    def max_queries(self, schema: Schema) -> int:
        """Return the most requests that `steps` can yield. A site answers no more than that."""

    @abstractmethod
    def zeros(self, request: Any, schema: Schema) -> Sums:
        """Return zeros with the shapes and dtypes of a site's answer to `request`.

        float64 is summed exactly across sites, in 80 bytes a number. An integer dtype takes only
        its own width and wraps around, so the total of all sites must fit it. Raise `ValueError`
        for a request that `steps` could not have made with these settings: a site then refuses it.
        """

    @abstractmethod
    def sums(self, rows: SiteRows, request: Any) -> Sums:
        """Return this site's answer to `request`: sums over its rows, shaped like `zeros`."""

    @abstractmethod
    def steps(self, schema: Schema, min_count: int) -> Generator[Any, Any, Any]:
        """Yield each request, receive the total of all sites' sums, and return a `Result`.

        `min_count` is the largest among the sites. The result must show nothing that rests on
        fewer rows. Raise `InputError` if the totals show that there is no valid result.
        """

    def evaluate(self, tensors: Mapping[str, Array], rows: SiteRows) -> Mapping[str, float]:
        """Return the metrics of the result's model on a site's validation rows.

        Only an analysis that is a model defines this. Values from `sedna_like.metrics` are pooled.
        """
        raise NotImplementedError

    @property
    def is_model(self) -> bool:
        """Whether the result has tensors, which sites evaluate."""
        return type(self).evaluate is not Analysis.evaluate


def name_of(analysis: Analysis) -> str:
    """Return the name under which a job records an analysis, such as "regression" or "KMeans"."""
    kind = type(analysis)
    is_built_in = kind.__module__.startswith(f"{__package__}.")
    names = {value: key for key, value in ANALYSES.items()} if is_built_in else {}
    return names.get(kind.__name__, kind.__name__)


def settings_of(analysis: Analysis) -> dict[str, Any]:
    """Return all of an analysis's settings, with its defaults, as JSON holds them."""
    given = {each.name: getattr(analysis, each.name) for each in fields(analysis) if each.init}
    try:
        settings: dict[str, Any] = msgspec.json.decode(encode_request(given))
    except TypeError as error:
        raise SetupError(
            f"The settings of {name_of(analysis)} must be plain values, which sites can compare."
        ) from error
    return settings


def in_words(analysis: Analysis) -> str:
    """Return an analysis's name and settings, such as "cox(ridge=0.1)"."""
    return described(name_of(analysis), settings_of(analysis))


def is_analysis(given: object) -> bool:
    """Return whether what a user has given in an estimator's place is an analysis, or its class."""
    return isinstance(given, Analysis) or (isinstance(given, type) and issubclass(given, Analysis))


def create_analysis(given: object, settings: Mapping[str, Any]) -> Analysis:
    """Create an analysis with its `settings`, from one of `ANALYSES`, file.py:Name or its class.

    An analysis that exists already is returned as it is, and takes no settings.
    """
    if isinstance(given, Analysis):
        if settings:
            raise SetupError(
                f"An analysis takes no hyperparameters. Give {', '.join(settings)} to "
                f"{type(given).__name__}(...) instead."
            )
        return given
    name, kind = getattr(given, "__name__", str(given)), given
    if isinstance(given, str) and name not in ANALYSES and ":" not in name:
        raise SetupError(
            f"There is no analysis {printable(name, 80)!r}. Choose from {', '.join(ANALYSES)}, or "
            "give your own as file.py:Name."
        )
    if isinstance(given, str):
        kind = load_object(f"{__package__}:{ANALYSES[name]}" if name in ANALYSES else name)
    if not (isinstance(kind, type) and issubclass(kind, Analysis)):
        raise SetupError(f"{name} is not an analysis. Derive it from sedna_like.analyses.Analysis.")
    known = [each.name for each in fields(kind) if each.init]
    if unknown := sorted(settings.keys() - set(known)):
        raise SetupError(
            f"The analysis {name} has no setting {printable(unknown[0], 80)!r}. It has "
            f"{', '.join(known) or 'none'}."
        )
    try:
        return kind(**settings)
    except TypeError as error:
        raise SetupError(f"Cannot create the analysis {name}: {error}. Check --param.") from error


def encode_request(request: Any) -> bytes:
    """Return a request as JSON. NumPy's arrays and numbers become lists and plain numbers."""
    return msgspec.json.encode(request, enc_hook=_plain, order="deterministic")


def decode_request(analysis: Analysis, content: bytes) -> Any:
    """Parse a request as the analysis's `Request` type. Raise `ValueError` if it is not one."""
    try:
        return msgspec.json.decode(content, type=analysis.Request)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(str(error)) from error


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} is not plain data.")

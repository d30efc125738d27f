"""Queries: what an aggregator asks its sites about their data, and how the answers combine.

Sums travel as wide fixed-point integers, so their total is exact. It is the same in any order,
through relays, and under masks.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import msgspec

from sedna_like.data import Schema
from sedna_like.data.schema.description import Description
from sedna_like.errors import SetupError
from sedna_like.weights.packing import Payload

Sums = tuple[int, ...]
"""A site's per-column counts and totals, as fixed-point integers in units of 2**-300."""

# SUM_BYTES fits the squares of float32 values, summed over more rows and sites than a job can have.
_ONE, SUM_BYTES = 2**300, 80
_LARGEST_VALUE, _MOST_ROWS = 2**128, 10**15

COLUMNS_PER_QUERY = 10_000
"""The most columns in one `ColumnQuery`, so that its answer fits in one message."""

MAX_REQUEST_BYTES = 2**20
"""The size limit of one request of an analysis, as JSON."""

Choice = TypeVar("Choice")


class Vote(NamedTuple, Generic[Choice]):
    """A data description or a model layout, with the number of sites that have it.

    The job takes the columns and the layout that most sites have. A relay sends one vote for each
    that occurs among its sites.
    """

    first_site: str
    """The name that sorts first among those sites. In a tie, the earlier name wins."""
    sites: int
    choice: Choice


class DescriptionQuery(msgspec.Struct, frozen=True, tag="description"):
    """A request for a description of a site's data, optionally with category and class names."""

    categories: bool
    classes: bool


class ColumnQuery(msgspec.Struct, frozen=True, omit_defaults=True, tag="columns"):
    """A request for each column's count and sum at a site, from which to standardise the data.

    With `means`, the sum is that of the squared differences from those means. `standardize` asks
    first without and then with the means, because a sum of plain squares would lose a small
    variance.
    """

    columns: tuple[str | int, ...]
    """The columns to summarise: their names, or their indices in an array without names."""
    means: tuple[float, ...] = ()
    schema: Schema | None = None
    """The job's data schema, which is sent only to a relay. It asks the sites that fit it."""

    def __post_init__(self) -> None:
        if len(self.means) not in (0, len(self.columns)):
            raise ValueError("it needs one mean for each column")

    @property
    def length(self) -> int:
        """How many numbers a site's answer to this query has: a count and a sum for each column."""
        return 2 * len(self.columns)

    def is_possible(self, sums: Sums) -> bool:
        """Return whether a site's column counts and sums are in the range that data can give."""
        low, high = (0, 4 * _LARGEST_VALUE**2) if self.means else (-_LARGEST_VALUE, _LARGEST_VALUE)
        return len(sums) == self.length and all(
            0 <= count <= _MOST_ROWS * _ONE and count * low <= total <= count * high
            for count, total in zip(sums[::2], sums[1::2], strict=True)
        )

    def answer(self, moments: Iterable[tuple[int, float, float]]) -> Sums:
        """Compute a site's answer to this query from each data column's (count, mean, variance).

        The answer has two fixed-point integers per column: its count, and its sum. If the query
        includes `means`, the sum is that of the squared differences from the column's given mean.
        """
        numbers: list[float] = []
        try:
            for index, (count, mean, variance) in enumerate(moments):
                value = variance + (mean - self.means[index]) ** 2 if self.means else mean
                numbers += count, count * value
            sums = tuple(round(number * _ONE) for number in numbers)
        except (ValueError, OverflowError):
            sums = ()
        if not self.is_possible(sums):
            raise SetupError(
                "The data cannot be standardised: each column needs a finite mean and a finite "
                "variance. Remove NaN and infinite values."
            )
        return sums

    @staticmethod
    def averages(sums: Sums) -> list[float]:
        """Return each column's mean or variance from its count and sum, or NaN for a count of 0."""
        numbers = as_floats(sums)
        pairs = zip(numbers[::2], numbers[1::2], strict=True)
        return [total / count if count else math.nan for count, total in pairs]


class MaskedQuery(msgspec.Struct, frozen=True, tag="masked"):
    """A request for column sums under secure aggregation, so only a group's total can be read.

    It is sent twice. Without `members`, a site answers with a new, signed public key. Given the
    signed keys of its group, it answers with its sums plus a mask for each other member.
    """

    query: ColumnQuery
    members: tuple[bytes, ...] = ()


class AnalysisTerms(msgspec.Struct, frozen=True):
    """The analysis that a site has named, and what the aggregator must know of the site for it."""

    name: str
    settings: dict[str, Any]
    min_count: Annotated[int, msgspec.Meta(ge=1, le=10**12)]
    tag: str
    """A random text that stays the same for as long as the site's rows do."""


class AnalysisQuery(msgspec.Struct, frozen=True, tag="analysis"):
    """A request to open an analysis, which makes a site forget its earlier requests and keys.

    Under masks it is sent twice, like a `MaskedQuery`, and the keys then serve every `SumsQuery`.
    """

    name: str
    settings: dict[str, Any]
    schema: Schema
    declares_categories: bool
    is_masked: bool
    members: tuple[bytes, ...] = ()


class SumsQuery(msgspec.Struct, frozen=True, tag="sums"):
    """An analysis's next requests, as JSON, and a request for a site's sums for the last one."""

    requests: Annotated[tuple[msgspec.Raw, ...], msgspec.Meta(min_length=1)]
    size: int = 0
    """The bytes that the sums take. It is 0 if they are not wanted, and the requests only bring a
    site up to date."""


Query = DescriptionQuery | ColumnQuery | MaskedQuery | AnalysisQuery | SumsQuery
Answer = Description | list[Vote[Description]] | Sums | bytes | Payload


@dataclass
class Poll:
    """One batch of queries to the sites about their data, with its deadline and answers so far."""

    number: int
    """The id of a batch of data queries. Sites echo it, so that stale answers are ignored."""
    queries: dict[str, Query]
    deadline: float
    answers: dict[str, Answer] = field(default_factory=dict)

    def query_for(self, name: str) -> Query | None:
        """Return the data query that the site `name` has yet to answer, or None."""
        return None if name in self.answers else self.queries.get(name)

    @property
    def is_for_masked_sums(self) -> bool:
        return any(isinstance(q, MaskedQuery) and q.members for q in self.queries.values())


def add_sums(answers: Iterable[Any], width: int = SUM_BYTES) -> Sums:
    """Add several sites' sums elementwise, as signed integers of `width` bytes that wrap around.

    The wraparound makes secure aggregation masks cancel, so the sums may be plain or masked.
    """
    parts = [unpack_sums(each, width) if isinstance(each, bytes) else each for each in answers]
    half = 2 ** (8 * width - 1)
    return tuple((sum(each) + half) % (2 * half) - half for each in zip(*parts, strict=True))


def as_floats(sums: Sums) -> list[float]:
    """Convert the fixed-point integers in `sums` to the nearest floating-point numbers."""
    return [number / _ONE for number in sums]


def pack_sums(sums: Sums, width: int = SUM_BYTES) -> bytes:
    return b"".join(number.to_bytes(width, "little", signed=True) for number in sums)


def unpack_sums(content: bytes, width: int = SUM_BYTES) -> Sums:
    parts = (content[start : start + width] for start in range(0, len(content), width))
    return tuple(int.from_bytes(part, "little", signed=True) for part in parts)

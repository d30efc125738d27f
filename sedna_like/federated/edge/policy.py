"""A site's policy, applied to its data: what the site may tell, and what it holds back."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from sedna_like.data import Schema
from sedna_like.data.names import key_of, listed
from sedna_like.data.partitioners import select_rows
from sedna_like.data.schema.description import Description, Statistics
from sedna_like.data.schema.encoding import conform
from sedna_like.data.schema.forms import as_table, numbers_in, text_labels, without_weights
from sedna_like.data.source import DataSource, InferredTexts, MeanFilledSource
from sedna_like.data.spellings import places_in
from sedna_like.errors import InputError, printable
from sedna_like.settings.policy import Kind, PolicySettings, is_protected, withheld_kinds

logger = logging.getLogger(__name__)

# A text column looks like an identity from this many values, with fewer rows than this for each.
_MANY_VALUES = _FEW_ROWS = 20


class SitePolicy:
    """Decides what may leave a site, and lets the site train on what it has held back."""

    def __init__(self, settings: PolicySettings, train_data: Any, valid_data: Any) -> None:
        self.settings = settings
        self.withheld = withheld_kinds(settings)
        train_data, valid_data = without_weights(train_data), without_weights(valid_data)
        self._sources = [data for data in (train_data, valid_data) if isinstance(data, DataSource)]
        self._overridden: set[str] = set()
        self.rows = len(train_data) if isinstance(train_data, DataSource) else None
        if settings.epsilon and isinstance(train_data, MeanFilledSource):
            raise InputError(
                "With missing=mean, one row changes every row that has a gap, and epsilon would "
                "not hold. Set `missing` to a number, or to drop."
            )

    def enter_masked_job(self) -> None:
        self.check_identities(in_protected_job=True)
        self.withheld = withheld_kinds(self.settings, is_masked=True)

    def allows(self, kind: Kind, rows: int | None) -> bool:
        """Say whether something of this kind, which rests on so many rows, may leave."""
        return kind not in self.withheld and (rows or 0) >= (self.settings.min_count or 0)

    def is_too_small(self, data: Any) -> bool:
        """Say whether `data` is known to have fewer rows than `min_count`."""
        data = without_weights(data)
        return isinstance(data, DataSource) and len(data) < (self.settings.min_count or 0)

    @property
    def allows_evaluation(self) -> bool:
        """Under differential privacy, even whether an evaluation fails could tell of a row."""
        return not (self.settings.epsilon and "metrics" in self.withheld)

    def permitted(self, description: Description) -> Description:
        """Return as much of the site's description as may leave."""
        statistics = description.statistics
        if statistics and not self.allows("statistics", self.rows):
            # Statistics of no rows, which add nothing when they are pooled.
            zeros = (0.0,) * len(statistics.mean)
            statistics = Statistics(0, zeros, zeros)
        return replace(
            description,
            labels=self._told(None, description.labels),
            categories={
                name: self._told(name, texts) for name, texts in description.categories.items()
            },
            statistics=statistics,
        )

    @cached_property
    def identities(self) -> list[str]:
        """The text columns that look like names or ids, and that nobody has called categories."""
        names = {}
        for source in self._sources:
            for name in as_table(source).categories:
                counts = self._counts[key_of(name)]
                if isinstance(source.categories.get(name, InferredTexts()), InferredTexts) and (
                    len(counts) >= _MANY_VALUES and counts.total() < _FEW_ROWS * len(counts)
                ):
                    names[key_of(name)] = name
        return list(names.values())

    def check_identities(self, *, in_protected_job: bool = False) -> None:
        """Warn of such columns. Under any protection, refuse them."""
        if not self.identities:
            return
        problem = (
            f"The text column {listed(self.identities)} looks like an identity: it has many "
            "values, with few rows each. Its values would leave this site as categories, for the "
            "aggregator, the store and all other sites. Leave it out with `ignore`, or, if they "
            "may be seen, name it in `categories`."
        )
        if in_protected_job or is_protected(self.settings):
            raise InputError(problem)
        logger.warning("%s", problem)

    def conform(self, data: Any, schema: Schema) -> Any:
        """Bring `data` to the job's schema, which may lack the texts that were held back.

        A row of such a class is left out. Such a category is read as none of the job's.
        """
        if not (isinstance(data, DataSource) and self._holds_back_texts):
            return conform(data, schema)
        data = self._with_known_classes(data, schema)
        wider = dict(schema.categories)
        for name, known in schema.categories.items():
            if not known and "categories" in self.withheld:
                raise InputError(
                    f"This site withholds the values of column {listed([name])}, and the job has "
                    "none. Declare them in the aggregator's --schema, or `ignore` the column."
                )
            if unknown := self._unknown(name, known):
                logger.warning(
                    "The job lacks %d values of column %s, which this site holds back. They are "
                    "read as none of the job's categories.",
                    len(unknown),
                    listed([name]),
                )
                wider[name] = (*known, *sorted(unknown))
        data = conform(data, replace(schema, categories=wider))
        if wider == schema.categories:
            return data
        kept = np.isin(data.columns, schema.inputs)
        return replace(data, x=data.x.compress(kept, axis=-1), columns=schema.inputs)

    def overriding(
        self, own: Mapping[str, Any], sent: Mapping[str, Any], is_masked: bool
    ) -> dict[str, Any]:
        """Return those of the aggregator's hyperparameters that the site accepts."""
        planned = {"batch_size", "epochs"} if self.settings.epsilon else set()
        locked = own.keys() if self.settings.lock_params else own.keys() & planned
        disputed = [name for name in sent if name in own and repr(own[name]) != repr(sent[name])]
        for name in sorted(set(disputed) - self._overridden):
            self._overridden.add(name)
            logger.warning(
                "This site keeps its %s, and ignores the aggregator's %s."
                if name in locked
                else "This site has set %s, but the aggregator overrides it with %s. To "
                "forbid that, set lock_params.",
                *(printable(f"{name}={values[name]!r}", 100) for values in (own, sent)),
            )
        # A site that alone ignored a learning rate of 0 would be all that is in its group's sum.
        if disputed and is_masked and self.settings.lock_params:
            raise InputError(
                f"The aggregator sets {printable(disputed[0], 80)}, which this site has locked to "
                "another value. In a masked job that could single out its update. Agree on one."
            )
        return {name: value for name, value in sent.items() if name not in locked}

    @property
    def _holds_back_texts(self) -> bool:
        return not self.allows("categories", 0)

    @cached_property
    def _counts(self) -> dict[str | None, Counter[str]]:
        """The rows that have each text, by the column's key. The label's is None."""
        counts: dict[str | None, Counter[str]] = {None: Counter()}
        # The larger count and not the sum, since the validation data may repeat training rows.
        for table in map(as_table, self._sources):
            counts[None] |= Counter(text_labels(table.y))
            numbers = numbers_in(table.x) if table.categories else None
            for name, texts in table.categories.items():
                assert numbers is not None and table.columns
                codes, rows = np.unique(numbers[..., table.columns.index(name)], return_counts=True)
                found = Counter({texts[int(c)]: int(n) for c, n in zip(codes, rows, strict=True)})
                counts[key_of(name)] = counts.get(key_of(name), Counter()) | found
        return counts

    def _told(self, column: str | None, texts: Iterable[str]) -> tuple[str, ...]:
        if not self._holds_back_texts:
            return tuple(texts)
        counts = self._counts[column and key_of(column)]
        return tuple(text for text in texts if self.allows("categories", counts[text]))

    def _unknown(self, column: str | None, known: Iterable[str]) -> set[str]:
        """Return the texts that were held back, and that the job has from nowhere else."""
        ours = self._counts.get(column and key_of(column), Counter()).keys()
        return {
            text for text in ours - places_in(known, ours).keys() if not self._told(column, [text])
        }

    def _with_known_classes(self, data: DataSource, schema: Schema) -> DataSource:
        unknown = self._unknown(None, schema.classes)
        rows = np.flatnonzero([label not in unknown for label in text_labels(data.y)])
        if not unknown or len(rows) == len(data):
            return data
        if not schema.classes:
            raise InputError(
                "This site holds back its classes, and the job has none. Give the aggregator "
                "the --classes that the sites have agreed on."
            )
        logger.warning(
            "Leaving out %d rows: this site holds back their classes, and the job lacks them. "
            "To use them, give the aggregator --classes.",
            len(data) - len(rows),
        )
        return select_rows(data, [rows])[0]

"""A site's data in a job: describe it to the aggregator, and encode it by the job's schema."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sedna_like.data import Schema
from sedna_like.data.names import key_of, listed, places_in
from sedna_like.data.partitioners import select_rows
from sedna_like.data.schema.agreement import mismatch
from sedna_like.data.schema.description import Description, describe
from sedna_like.data.schema.encoding import conform
from sedna_like.data.source import (
    DataSource,
    MeanFilledSource,
    as_source,
    as_table,
    beside_text,
    is_frame,
    numbers_in,
    text_labels,
    without_sample_weights,
)
from sedna_like.errors import SetupError
from sedna_like.federated.queries import ColumnQuery, DescriptionQuery, Sums
from sedna_like.federated.results import Result
from sedna_like.settings.policy import SitePolicy

logger = logging.getLogger(__name__)

_LABEL = None
"""The value that stands for the label column wherever a column name is expected, such as in a dict
of value counts by column."""


class SiteData:
    """A site's training and validation data, which answers the aggregator's queries about it.

    It counts the rows behind each category value, class and statistic, so that those which come
    from too few rows can be withheld for privacy.
    """

    def __init__(self, policy: SitePolicy, train_data: Any, valid_data: Any) -> None:
        self._policy = policy
        self._has_epsilon = bool(policy.settings.epsilon)
        self.trains = is_training_site(train_data, valid_data)
        if not self.trains and "metrics" in policy.withheld:
            raise SetupError(
                "This site has only validation data, but withholds its metrics, as it does with "
                "epsilon, whose noise covers only training. If its metrics may be seen, name them "
                "in `disclose` and not in `withhold`. Otherwise it has nothing to give the job."
            )
        if not policy.allows_evaluation:
            valid_data = None  # Not even whether the site can join may depend on these rows.
        self._given = as_source(train_data), as_source(valid_data)
        self._train, self._valid = (_table_in(data) for data in self._given)
        if self._has_epsilon and isinstance(self._train, MeanFilledSource):
            raise SetupError(
                "With missing=mean, one row changes every row that has a gap, and epsilon would "
                "not hold. Set `missing` to a number, or to drop."
            )
        self.rows = None if self._train is None else len(self._train)
        """The number of training rows, or None if the data is in a form that cannot be counted."""
        self.text = next((d.text for d in self._given if isinstance(d, DataSource)), ())
        """The names of the site's columns of free text, of which nothing is described."""
        self.has_few_valid_rows = not self.may_show_to_train(self._given[1])
        """Whether the validation data has too few rows for any metric of it to leave."""
        self.whole = describe(*self._given)
        """The full description of the site's data, with every category value and class name. It
        must not leave the site."""
        self._tables = [table for table in (self._train, self._valid) if table is not None]
        self._counts = _count_texts(self._tables)
        self.description = replace(
            self.whole,
            labels=self._permitted(_LABEL, self.whole.labels),
            categories={n: self._permitted(n, each) for n, each in self.whole.categories.items()},
        )
        """The description of the site's data, without the category values and class names that its
        privacy policy withholds."""
        self._hides_rows = False
        self.has_stand_ins = False
        """Whether the job lacks the class of every training row of a site with epsilon, so that
        `conformed` has returned rows with made-up labels, which must not be trained on."""

    def answer(self, query: DescriptionQuery | ColumnQuery) -> Description | Sums:
        """Answer the aggregator's query for a description or column sums of the site's data.

        Anything that the site's privacy policy withholds is left out.
        """
        if isinstance(query, DescriptionQuery):
            return self.description.with_texts(categories=query.categories, classes=query.classes)
        return query.answer(self.moments(query.columns))

    def moments(self, columns: Iterable[str | int]) -> list[tuple[int, float, float]]:
        """Return the count, mean and variance of each of `columns` in the site's training data.

        A column gives three zeros if the site's privacy policy forbids sending its statistics.
        """
        table = self._train
        if table is None or (numbers := numbers_in(table.x)) is None:
            raise SetupError(
                "The job standardises its inputs, but this site's are not a table or one array of "
                "numbers. Give it such data, or run the job without standardize."
            )
        places: dict[str | int, int] = {i: i for i in range(numbers.shape[-1])}
        if table.columns:
            places = {
                key_of(n): i for i, n in enumerate(table.columns) if n not in table.categories
            }
        fill_values = {key_of(name): value for name, value in table.fill_values.items()}
        moments = []
        for column in columns:
            key = key_of(column) if isinstance(column, str) else column
            cells = numbers[..., places[key]].ravel() if key in places else numbers[:0]
            rows = len(table) if len(cells) else 0
            if isinstance(key, str) and key in fill_values:
                # A mean rests only on the cells that were not empty.
                rows = int(np.count_nonzero(cells != cells.dtype.type(fill_values[key])))
            if len(cells) and self._policy.allows("statistics", rows):
                cells = cells.astype(np.float64)
                with np.errstate(invalid="ignore", over="ignore"):
                    moments.append((len(cells), float(cells.mean()), float(cells.var())))
            else:
                moments.append((0, 0.0, 0.0))
        return moments

    def check_form(self, schema: Schema) -> None:
        """Raise `SetupError` if the job's schema lacks columns, classes or categories of the site.

        With epsilon, the outcome follows from what the site tells the aggregator anyway.
        """
        if schema.columns and any(map(_has_unnamed_columns, self._given)):
            raise SetupError(
                "This site's columns have no names, so they cannot be matched to the job's, "
                f"{listed(schema.columns)}. Name them, as in DataSource(x, y, columns=...)."
            )
        self._check_texts(schema)

    def review(self, schema: Schema) -> None:
        """Check the job's schema against the site's data, and note what it leaves out.

        The schema may lack category values or classes that the site withheld for privacy. A missing
        category value is encoded as matching none of the job's categories. The rows of a missing
        class are dropped if the site has epsilon, sets its own `min_count` or withholds its
        categories. Otherwise a missing class raises `SetupError`.
        """
        self.check_form(schema)
        for name, known in schema.categories.items():
            if unknown := self._unknown(name, known):
                logger.warning(
                    "The job lacks %d values of column %s, which this site holds back. They are "
                    "read as none of the job's categories. To use them, declare them in --schema.",
                    *(len(unknown), listed([name])),
                )
        if unknown := self._unknown(_LABEL, schema.classes):
            logger.warning(
                "Leaving out the rows of %d classes that this site holds back and the job lacks. "
                "To use them, give the aggregator --classes.",
                len(unknown),
            )
        rows_by_class = self._counts[_LABEL]
        if self._has_epsilon:
            # Only the validation rows are reported on, and no training row may change that report.
            rows_by_class = Counter(text_labels(self._valid.y) if self._valid is not None else ())
        has_rare_class = any(rows < self._policy.floor for rows in rows_by_class.values())
        drops_rows = bool(_unknown(rows_by_class, schema.classes))
        self._hides_rows = drops_rows or (self._policy.is_strict and has_rare_class)

    def conformed(self, schema: Schema) -> tuple[Any, Any]:
        """Return the site's training and validation data, encoded by the job's schema."""
        self.review(schema)
        train_data, valid_data = self._given
        if self._has_epsilon:
            train_data = self._with_a_known_class(train_data, schema.classes)
        if not self.trains:
            valid_data = with_job_means(valid_data, schema)
        return conform_known(train_data, schema), conform_known(valid_data, schema)

    def _with_a_known_class(self, data: Any, classes: tuple[str, ...]) -> Any:
        """Return the training data, with made-up labels if the job lacks all of its classes.

        A backend builds and checks a model in other ways if it gets no rows. Its errors would then
        show whether the site has a row of one of the job's classes.
        """
        source = without_sample_weights(data)
        labels = text_labels(source.y) if isinstance(source, DataSource) else []
        self.has_stand_ins = bool(labels) and _unknown(labels, classes) == set(labels)
        if not self.has_stand_ins:
            return data
        relabelled = replace(source, y=[classes[0]] * len(source))
        return relabelled if source is data else (*relabelled, data[2])

    def check_declared(self, schema: Schema) -> None:
        """Raise `SetupError` if the site has a category value that the job's declared schema lacks.

        The check is skipped if the site has epsilon, sets its own `min_count` or withholds its
        categories, since the error would reveal to the aggregator that the site has such a value.
        """
        if not self._policy.is_strict:
            _check_fits(replace(self.description, categories=self.whole.categories), schema)

    def may_show_to_train(self, valid_data: Any) -> bool:
        """Return whether the validation data has enough rows to pass to the estimator's `train`.

        `train` could report validation metrics to the aggregator, and metrics from fewer rows than
        the site's `min_count` could reveal individual rows.
        """
        source = without_sample_weights(valid_data)
        return not isinstance(source, DataSource) or len(source) >= self._policy.floor

    def reported(self, result: Result, *, is_evaluation: bool = False) -> Result:
        """Return a training or evaluation result, adjusted to hide the sizes of withheld classes.

        A withheld class is one whose name the site keeps from the aggregator, and whose rows it may
        therefore drop. A site with such a class, or with epsilon, reports its total number of rows
        as the sample count. If it drops rows or has a rare class, it also omits the statistics from
        which its metrics were computed, such as confusion counts, which would show how many rows
        were used.
        """
        table = self._valid if is_evaluation else self._train
        hides_counts = self._has_epsilon or (self._policy.is_strict and self._held_back(_LABEL))
        if table is None or not hides_counts:
            return result
        if self._hides_rows:
            result = replace(result.permitted_by(self._policy), statistics={})
        return replace(result, samples=len(table))

    def _check_texts(self, schema: Schema) -> None:
        """Raise `SetupError` if the job's schema lacks classes or categories the site needs."""
        policy = self._policy
        _check_fits(self.description, schema)
        if (unknown := self._unknown(_LABEL, schema.classes)) and not self._policy.is_strict:
            raise SetupError(
                f"This site has a class with fewer than {policy.floor} rows, which it does not "
                "name, and the job lacks it. Give the aggregator all classes in `classes`, or set "
                "this site's min_count to 1.",
                private=f"The class is {listed(sorted(unknown))}.",
            )
        if unknown and not schema.classes:
            raise SetupError(
                "This site holds back its classes, and the job has none. Give the aggregator "
                "the --classes that the sites have agreed on."
            )
        may_lose_column = self._policy.is_strict and "categories" not in policy.withheld
        for name, known in schema.categories.items():
            if not known and self._held_back(name) and not may_lose_column:
                raise SetupError(
                    f"This site withholds the values of column {listed([name])}, and the job has "
                    "none. Declare them in the aggregator's --schema, or `ignore` the column. A "
                    f"value with fewer than {policy.floor} rows leaves only with a lower min_count."
                )

    def _permitted(self, column: str | None, texts: Iterable[str]) -> tuple[str, ...]:
        counts = self._counts.get(column and key_of(column), Counter())
        return tuple(text for text in texts if self._policy.allows("categories", counts[text]))

    def _held_back(self, column: str | None) -> bool:
        texts = self._counts.get(column and key_of(column), ())
        return len(self._permitted(column, texts)) < len(texts)

    def _unknown(self, column: str | None, known: Iterable[str]) -> set[str]:
        """Return the distinct values of a category or label column that are not in `known`."""
        return _unknown(self._counts.get(column and key_of(column), ()), known)


def is_training_site(train_data: Any, valid_data: Any) -> bool:
    """Return whether a site trains. With no data at all it does: its estimator reads its own."""
    return train_data is not None or valid_data is None


def with_job_means(data: Any, schema: Schema) -> Any:
    """Return validation data whose gaps hold the job's means, as in `predict`, and not its own."""
    if not isinstance(data, MeanFilledSource):
        return data
    if data.text and data.columns:
        return beside_text(data, lambda table: with_job_means(table, schema))
    means = dict(zip(map(key_of, schema.columns), schema.mean, strict=False))
    x = data.x.copy()
    for place, name in enumerate(data.columns or ()):
        if name not in data.fill_values:
            continue
        # Rows that were selected from the file no longer line up with its gaps.
        if key_of(name) not in means or len(data.gaps[name]) != len(data):
            raise SetupError(
                "This site only evaluates, so with missing=mean its gaps take the job's means. "
                "That needs a model that is trained with standardize, and a whole file as it was "
                "loaded. Otherwise set `missing` to a number, or to drop."
            )
        x[data.gaps[name], place] = means[key_of(name)]
    return replace(data, x=x)


def conform_known(data: Any, schema: Schema) -> Any:
    """Encode data by the job's schema, dropping the rows of classes that the schema lacks.

    A category value that the schema lacks is encoded as none of its categories.
    """
    source = without_sample_weights(data)
    if not isinstance(source, DataSource):
        return data
    labels, rest = text_labels(source.y), () if source is data else data[2:]
    if unknown := _unknown(labels, schema.classes):
        rows = np.flatnonzero([label not in unknown for label in labels])
        source, rest = select_rows(source, [rows])[0], [np.asarray(w)[rows] for w in rest]
    own = {key_of(name): texts for name, texts in as_table(source).categories.items()}
    wider = {
        name: (*known, *sorted(_unknown(own.get(key_of(name), ()), known)))
        for name, known in schema.categories.items()
    }
    source = conform(source, replace(schema, categories=wider))
    if wider != schema.categories:
        kept = np.isin(source.columns, schema.inputs)
        source = beside_text(
            source, lambda t: replace(t, x=t.x.compress(kept, axis=-1), columns=schema.inputs)
        )
    return (*source, *rest) if rest else source


def _check_fits(description: Description, schema: Schema) -> None:
    """Raise `SetupError` if the schema lacks any of a site's category values or class names.

    The missing values appear only in the site's own log.
    """
    if difference := mismatch(description, schema):
        lists = {key_of(name): known for name, known in schema.categories.items()}
        own = description.categories.items()
        columns = [name for name, texts in own if _unknown(texts, lists.get(key_of(name), ()))]
        subject = f"column {listed(columns)}" if columns else "label"
        raise SetupError(
            f"This site's {subject} has values that the job's schema lacks. Correct the data, "
            "or declare them in the aggregator's --schema or --classes.",
            private=f"In detail, {difference}.",
        )


def _has_unnamed_columns(data: Any) -> bool:
    """Return whether `data` lacks column names, as a plain array or a framework's dataset does.

    A path or a dict gives false: the estimator reads it, and must order the columns itself.
    """
    if (table := _table_in(data)) is not None:
        return not table.columns
    is_dataset = hasattr(data, "__getitem__") or hasattr(data, "__iter__")
    return is_dataset and not (isinstance(data, str | bytes | Mapping) or is_frame(data))


def _table_in(data: Any) -> DataSource | None:
    source = without_sample_weights(data)
    return as_table(source) if isinstance(source, DataSource) else None


def _unknown(texts: Iterable[str], known: Iterable[str]) -> set[str]:
    distinct = set(texts)
    return distinct - places_in(known, distinct).keys()


def _count_texts(tables: Iterable[DataSource]) -> dict[str | None, Counter[str]]:
    """Count the rows that have each category value or class label, by column."""
    counts: dict[str | None, Counter[str]] = {_LABEL: Counter()}
    # The larger count and not the sum, since the validation data may repeat training rows.
    for table in tables:
        counts[_LABEL] |= Counter(text_labels(table.y))
        numbers = numbers_in(table.x) if table.categories else None
        for name, texts in table.categories.items():
            assert numbers is not None and table.columns
            codes, rows = np.unique(numbers[..., table.columns.index(name)], return_counts=True)
            found = Counter({texts[int(c)]: int(n) for c, n in zip(codes, rows, strict=True)})
            counts[key_of(name)] = counts.get(key_of(name), Counter()) | found
    return counts

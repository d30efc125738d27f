"""A site's part in an analysis: check each query, count it, and answer with masked sums."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sedna_like.analyses.base import Analysis, SiteRows, decode_request, name_of, settings_of
from sedna_like.analyses.packed_sums import PackedSums
from sedna_like.analyses.rows import site_rows, source_of, table_of
from sedna_like.backend.protocol import Method, read_result
from sedna_like.data import Schema
from sedna_like.data.schema.agreement import agree
from sedna_like.data.schema.description import describe
from sedna_like.data.source import DataSource, text_labels
from sedna_like.errors import SetupError, blamed_on, printable
from sedna_like.federated.edge.allowance import Allowance
from sedna_like.federated.edge.outbound_table import Row, outbound_table
from sedna_like.federated.edge.site_data import SiteData
from sedna_like.federated.edge.site_record import identify, site_record
from sedna_like.federated.edge.state import state_folder
from sedna_like.federated.edge.trainer import LocalTrainer
from sedna_like.federated.masking.keys import labelled_sha256
from sedna_like.federated.masking.ring import mask_packed
from sedna_like.federated.masking.worker import QueryKeys
from sedna_like.federated.queries import (
    AnalysisQuery,
    AnalysisTerms,
    Answer,
    DescriptionQuery,
    Query,
    SumsQuery,
)
from sedna_like.federated.results import Result, result_problem
from sedna_like.settings.peers import WorkerSettings
from sedna_like.settings.policy import PolicySettings, SitePolicy
from sedna_like.storage.job_record import SiteRecord
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import ModelPacking, PackedModel, Payload

_TELL_THE_OWNER = "Tell the job's owner."


def dry_run_table(
    analysis: Analysis, settings: PolicySettings, train_data: Any, valid_data: Any
) -> list[Row]:
    """Return what a site would send in an analysis. Raise `SetupError` if it could not join."""
    policy = SitePolicy(settings)
    train, valid = _checked_tables(analysis, policy, train_data, valid_data)
    data = SiteData(policy, train, valid)
    return outbound_table(policy, data, evaluates=valid is not None, analysis=analysis)


class AnalysisTrainer(LocalTrainer):
    """Takes the place of a site's trainer in an analysis. It sums, and evaluates the result.

    The aggregator opens the analysis with all sites, and does so again whenever one has
    reconnected. They then agree on new keys, and are sent the earlier requests again.

    Args:
        is_counted: Whether queries are counted in the state folder. A simulation needs no count.
    """

    def __init__(
        self,
        analysis: Analysis,
        settings: WorkerSettings,
        train_data: Any,
        valid_data: Any,
        simulation_folder: Path | None = None,
        *,
        is_counted: bool = True,
    ) -> None:
        train, valid = _checked_tables(analysis, SitePolicy(settings), train_data, valid_data)
        for setting in ("backend", "output"):
            if getattr(settings, setting):
                raise SetupError(
                    f"An analysis takes no {setting}: the aggregator stores its result, and "
                    "`sedna-like export` saves a model. Leave it out."
                )
        super().__init__(None, settings, train, valid, {}, simulation_folder)
        self.analysis, self.code = analysis, identify(analysis)
        self.result_layout: Layout | None = None
        """The tensors of the analysis's result, once the aggregator has sent their layout."""
        self._train_table, self._valid_table = train, valid
        self._named = name_of(analysis), settings_of(analysis)
        self._allowance = None
        if is_counted:
            rows = _digest_of(valid if train is None else train)
            key = labelled_sha256("allowance", self._named, rows).hex()[:32]
            # No job's name starts with an underscore, so this is no job's folder.
            self._allowance = Allowance(state_folder(settings) / "_analyses" / key)
        tag = self._allowance.tag if self._allowance else ""
        self.terms = AnalysisTerms(*self._named, min_count=self.policy.floor, tag=tag)
        self._keys: QueryKeys | None = None
        self._rows: SiteRows | None = None
        self._is_open = self._is_masked = False
        self._digest = b""
        """The SHA-256 of the analysis, the schema and all requests since the opening, in order."""

    def answer_query(self, query: Query) -> Answer:
        """Answer a query of the site's own analysis. Raise `SetupError` for any other."""
        if isinstance(query, DescriptionQuery):
            return self.data.answer(query)
        with blamed_on("The analysis", "at a site"):
            if isinstance(query, AnalysisQuery) and self.trains:
                return self._open(query)
            if isinstance(query, SumsQuery) and self._is_open:
                return self._sums(query)
        raise SetupError(
            f"The aggregator's query is no step of this site's analysis. {_TELL_THE_OWNER}"
        )

    def _open(self, query: AnalysisQuery) -> bytes:
        """Start the analysis from its first request. Under masks, this takes two queries."""
        self._is_open, self._is_masked = False, query.is_masked
        if (query.name, query.settings) != self._named:
            raise SetupError(
                f"The aggregator asks for another analysis than this site has named. "
                f"{_TELL_THE_OWNER}"
            )
        if not query.is_masked and "statistics" not in self._settings.disclose:
            raise SetupError(
                "The aggregator asks for this site's sums without masks. If they may be seen, "
                "give the worker --disclose statistics."
            )
        if query.declares_categories:
            self.data.check_declared(query.schema)
        if self._rows is None or self._rows.schema != query.schema:
            self._rows = self._rows_of(self._train_table, query.schema)
        if not len(self._rows.x):
            # Its zeros would make the other sites' group smaller than it looks.
            raise SetupError("This site has no rows for the analysis. Run it without this site.")
        if not query.is_masked and not self.policy.allows("statistics", len(self._rows.x)):
            raise SetupError(
                f"This site has fewer than {self.policy.floor} rows, its min_count, so its sums "
                "leave only under masks. Run the analysis with three sites or more."
            )
        self._rows = replace(self._rows, earlier=[], cache={})
        self._digest = labelled_sha256("analysis", self._named, query.schema)
        if query.is_masked:
            self._keys = self._keys or QueryKeys(self._settings)
            if not query.members:
                return self._keys.state(self._digest)
            self._keys.agree(self._digest, query.members)
        self._is_open = True
        return b""

    def _sums(self, query: SumsQuery) -> Payload | bytes:
        """Note the query's requests, and return the sums for the last if they are wanted."""
        rows, analysis = self._rows, self.analysis
        assert rows is not None
        if len(rows.earlier) + len(query.requests) > analysis.max_queries(rows.schema):
            raise SetupError(
                f"The aggregator asks more queries than the analysis needs. {_TELL_THE_OWNER}"
            )
        for content in map(bytes, query.requests):
            try:
                request = decode_request(analysis, content)
                zeros = analysis.zeros(request, rows.schema)
            except ValueError as error:
                raise SetupError(
                    f"The aggregator's request is not one of this analysis. {_TELL_THE_OWNER}",
                    private=f"In detail: {printable(str(error))}",
                ) from None
            rows.earlier.append(request)
            # The masks follow from this digest. It never repeats under one key, and the masks of
            # sites that were sent different requests do not cancel.
            self._digest = labelled_sha256("request", self._digest, content)
        if not query.size:
            return b""
        if (packing := PackedSums(zeros)).size != query.size:
            raise SetupError(
                "The aggregator expects other sums than this site's analysis gives. Run the same "
                "code of the analysis on both."
            )
        keys = self._keys if self._is_masked else None
        if keys and self._allowance and "statistics" not in self._settings.disclose:
            self._allowance.check_group(keys.names)
        self._spend(self._digest, rows.schema)
        sums = packing.pack(analysis.sums(replace(rows, earlier=rows.earlier[:-1]), request))
        if keys:
            sums = mask_packed(packing, sums, self._digest, keys.added, keys.subtracted)
        return Payload.of(np.frombuffer(sums, np.uint8))

    def _spend(self, digest: bytes, schema: Schema) -> None:
        if self._allowance:
            limit = self.analysis.max_queries(schema) + self.analysis.is_model
            self._allowance.spend(digest, limit)

    def _rows_of(self, table: DataSource | None, schema: Schema) -> SiteRows:
        self.data.review(schema)
        return site_rows(self.analysis, table, schema)

    def record(self) -> SiteRecord:
        return site_record(
            self.code, self._settings, self.policy, {}, Method(""), trains=self.trains
        )

    def prepare(self, schema: Schema, seed: int, required: Sequence[str]) -> None:
        if self.result_layout is None:
            raise SetupError(f"The job is no analysis, but this site's is one. {_TELL_THE_OWNER}")
        self.site_state.check_writable()
        self._is_open, self._rows = False, None
        self.packings, self.schema = ModelPacking(self.result_layout), schema

    def evaluate(self, model: PackedModel, round: int) -> Result:
        """Evaluate the result's model. It counts as a query, since the aggregator chooses it."""
        if not self.evaluates:
            return super().evaluate(model, round)
        assert self.schema is not None
        rows, layout = self._rows_of(self._valid_table, self.schema), model.packings.layout
        weights = [
            hashlib.sha256(part.data.data).digest() for part in (model.changing, model.frozen)
        ]
        with blamed_on("The analysis", "in evaluate"):
            self._spend(labelled_sha256("model", self.schema, layout, weights), self.schema)
            tensors = dict(zip(layout.names, model.copy().weights(), strict=True))
            metrics, statistics = read_result(self.analysis.evaluate(tensors, rows), "evaluate")
        if problem := result_problem(len(rows.x), metrics):
            raise SetupError(f"The result of evaluate() cannot be used: {problem}.")
        return self.data.reported(Result(len(rows.x), metrics, statistics), is_evaluation=True)

    def _check_trains(self) -> None:
        raise SetupError(f"The aggregator asks for weights in an analysis. {_TELL_THE_OWNER}")

    def own_frozen(self) -> None:
        """An analysis's model has no frozen tensors."""

    def check_start(self, digests: tuple[str, str]) -> None:
        """An analysis starts from no model of the site's."""

    def check_evaluates_untrained(self) -> None:
        """An analysis's model has no part that stays at a site."""

    def finish(self, model: PackedModel, round: int) -> None:
        """The result is in the aggregator's store, and the site keeps nothing of it."""


def _checked_tables(
    analysis: Analysis, policy: SitePolicy, train_data: Any, valid_data: Any
) -> tuple[DataSource | None, DataSource | None]:
    """Return a site's tables, or raise `SetupError` if its policy or data rule out the analysis."""
    name = name_of(analysis)
    if policy.settings.epsilon:
        raise SetupError(
            "An analysis is exact and adds no noise, so a site with epsilon cannot take part in "
            "one. Leave out epsilon if totals of this site's rows may be seen."
        )
    if train_data is not None and "statistics" in policy.withheld:
        raise SetupError(
            "An analysis is made of statistics, which this site withholds. Leave them out of "
            "`withhold`. With three sites or more, they leave only under masks."
        )
    if valid_data is not None and not analysis.is_model:
        raise SetupError(f"The analysis {name} gives no model to evaluate. Leave out valid_data.")
    if train_data is None and valid_data is None:
        raise SetupError(f"The analysis {name} needs rows. Give train_data.")
    given = train_data, valid_data
    tables = [None if data is None else table_of(analysis, data) for data in given]
    # The data as it was given, in which text that looks like names or ids is still refused.
    own = agree({"": describe(*map(source_of, given))})
    for table in tables:
        if table is not None:
            site_rows(analysis, table, own)  # So that the site hears of a fault before it waits.
    return tables[0], tables[1]


def _digest_of(table: DataSource | None) -> bytes:
    """Return the SHA-256 of a table's names and cells, which no schema has a part in."""
    assert table is not None
    digest = hashlib.sha256(labelled_sha256("table", table.columns, dict(table.categories)))
    digest.update(np.ascontiguousarray(table.x, np.float64).data)
    if table.y is not None:
        labels = text_labels(table.y) or np.asarray(table.y, np.float64).tobytes()
        digest.update(labelled_sha256("labels", labels))
    return digest.digest()

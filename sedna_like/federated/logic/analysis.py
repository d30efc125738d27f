"""Round 0 of an analysis, in which all sites answer one query after another."""

from collections.abc import Collection

import msgspec

from sedna_like.analyses.base import Analysis, name_of, settings_of
from sedna_like.data import Schema
from sedna_like.data.schema.agreement import mismatch
from sedna_like.errors import InputError
from sedna_like.federated.logic.bootstrap import Bootstrap
from sedna_like.federated.logic.roster import Admission, Applicant, Member, exposed_evaluators
from sedna_like.federated.logic.rounds import Phase, format_reasons
from sedna_like.federated.logic.schema_polls import Polls
from sedna_like.federated.masking import split_into_groups
from sedna_like.federated.queries import (
    MAX_REQUEST_BYTES,
    AnalysisQuery,
    AnalysisTerms,
    Query,
    SumsQuery,
)
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.settings.policy import SMALLEST_GROUP
from sedna_like.storage.analysis_record import described
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import ModelPacking, Payload

_TOO_FEW = (
    f"fewer than {SMALLEST_GROUP} sites give rows to the analysis, so no mask can hide this site's "
    "sums. If they may be seen, give it --disclose statistics. Otherwise add sites."
)


def check_terms(terms: AnalysisTerms | None, analysis: object, *, is_relay: bool) -> None:
    """Raise `InputError` unless a worker has named the job's `analysis`, or neither has one."""
    if not isinstance(analysis, Analysis):
        if terms:
            raise InputError("it names an analysis, but the job trains a model. Give --estimator.")
        return
    if is_relay:
        raise InputError(
            "it is a relay, and an analysis masks each site's sums for the aggregator itself. Have "
            "the relay's sites connect to the aggregator."
        )
    name, settings = name_of(analysis), settings_of(analysis)
    if terms is None or (terms.name, terms.settings) != (name, settings):
        own = described(terms.name, terms.settings) if terms else "no analysis"
        raise InputError(
            f"it names {own}, but the job is {described(name, settings)}. Give both the same "
            "--analysis and --param."
        )


class AnalysisRound(Bootstrap):
    """Agrees on a schema, collects all sites' sums for each request, and then admits the sites.

    It takes turns with the aggregator's main loop. When `is_centres_turn`, that loop computes the
    analysis's next step from `answers`, and calls `ask` or `finish`. Nothing is stored until then,
    so a restarted aggregator asks the same requests again.
    """

    def __init__(
        self, admission: Admission, analysis: Analysis, settings: AggregatorSettings, now: float
    ) -> None:
        if admission.declared.mean:
            raise InputError(
                "An analysis takes columns in their own units, but schema has a scaling. Give a "
                "schema without one."
            )
        super().__init__(admission, None, settings, now)
        self.asks_for_weights = False
        self.schema: Schema | None = None
        """The agreed schema. Admission gets it only with the result, which ends the queries."""
        self.sites: dict[str, AnalysisTerms] = {}
        """The sites whose rows are summed. Once they have all opened the analysis, none changes."""
        self.requests: list[bytes] = []
        self.answers: list[Payload] = []
        """Each site's packed sums for the last request. It is empty before the first."""
        self.is_centres_turn = False
        self.farewells: dict[str, str] = {}
        """The reason for which each site has last left, or was refused."""
        self.analysis = analysis
        self._opened: dict[str, Applicant] = {}
        """The connections that have agreed on the keys in use, and know all earlier requests."""
        self._answer_size = 0
        self._layout: Layout | None = None

    def ask(self, request: bytes, answer_size: int) -> None:
        """Ask all sites the analysis's next request."""
        self.requests.append(request)
        self.answers, self._answer_size, self.is_centres_turn = [], answer_size, False

    def finish(self, layout: Layout, now: float) -> None:
        """End the queries. The sites are then admitted to a job whose model has this `layout`."""
        self.answers, self._layout, self.is_centres_turn = [], layout, False
        self._quorum_suffices_at = now + self._settings.round_timeout

    @property
    def phase(self) -> Phase:  # type: ignore[override]
        is_summing = self._layout is None and self.sites and not self.is_stuck
        return Phase.SUMMING if is_summing else Phase.JOINING

    def advance(self, now: float) -> bool:
        if self._layout:
            return super().advance(now)
        self._refuse_strangers()
        # Each run of the queries ends with an exchange, or with a refusal that needs another run.
        while not self.is_centres_turn and super()._poll(now):
            pass
        poll = self._admission.poll
        self.is_stuck = not self.is_centres_turn and (poll is None or now >= poll.deadline)
        return False

    def missing(self, now: float) -> dict[str, str]:
        if self._layout:
            return super().missing(now)
        admission, poll = self._admission, self._admission.poll
        gone = dict.fromkeys(self.sites, "disconnected")
        gone |= {name: f"left: {reason}" for name, reason in self.farewells.items()}
        silent = [name for name in poll.queries if poll.query_for(name)] if poll else []
        absent = {name: why for name, why in gone.items() if name not in admission.applicants}
        return dict.fromkeys(silent, "no answer yet") | absent

    def summary(self, missing: dict[str, str]) -> str:
        if self._layout or not self.sites:
            left = f" Missing{format_reasons(missing)}." if missing and not self._polls else ""
            return super().summary(missing) + left
        waiting = (
            f" It needs every site, and waits for{format_reasons(missing)}." if missing else ""
        )
        return f"The analysis is at query {len(self.requests)}.{waiting}"

    def _suffice(self, workers: Collection[Applicant | Member], now: float) -> bool:
        if self._layout:
            return super()._suffice(workers, now)
        trainers = sum(each.trains for each in workers)
        if self.sites:
            return trainers == len(self.sites)
        # No timeout lets fewer suffice, and so none drops a silent site that is connected either.
        return trainers > 0 and len(workers) >= max(
            self._settings.workers, len(self._admission.applicants)
        )

    def _fewest_trainers(self) -> int:
        return 1

    def _poll(self, now: float) -> bool:
        """Give admission the schema and the result's layout. Only a finished analysis gets here."""
        assert self._layout
        self._admission.schema, self._admission.packings = self.schema, ModelPacking(self._layout)
        return True

    def _refuse_strangers(self) -> None:
        """Refuse the sites whose rows would make one total of the analysis differ from the next."""
        for name, site in list(self._admission.applicants.items()):
            problem = None
            self.farewells.pop(name, None)
            if self._settings.workers < SMALLEST_GROUP and not self.sites and _needs_masks(site):
                problem = _TOO_FEW
            elif self.sites and site.trains != (name in self.sites):
                problem = "the analysis has begun with other sites, and needs the same to its end."
            elif self.sites and site.trains and site.terms != self.sites[name]:
                problem = (
                    "its rows, min_count or state folder have changed since the analysis began. "
                    "Put them back, or start the aggregator again, which begins anew."
                )
            if problem:
                self._admission.refuse(name, problem)

    def _questions(self, sites: dict[str, Applicant]) -> Polls:
        """Yield the queries up to the centre's next turn. In most runs, that is a single one."""
        sites = dict(sorted(sites.items()))
        if not self.sites:
            yield from super()._questions(sites)
            self.schema, self._admission.schema = self._admission.schema, None
            if self.schema is None or self._refuse_misfits(self.schema, sites):
                return
        if any(self._opened.get(name) is not site for name, site in sites.items()):
            self._opened = {}
            yield from self._open(sites)
            self._opened = sites
            self.sites = {name: site.terms for name, site in sites.items() if site.terms}
        if self.requests:
            query = SumsQuery((msgspec.Raw(self.requests[-1]),), self._answer_size)
            self.answers = list((yield dict.fromkeys(sites, query)).values())
        self.is_centres_turn = True

    def _refuse_misfits(self, schema: Schema, sites: dict[str, Applicant]) -> bool:
        """Refuse now whoever would be refused after all the work. Return whether there are any."""
        applicants = self._admission.applicants
        problems = exposed_evaluators(applicants) if self._settings.secure_aggregation else {}
        if len(sites) < SMALLEST_GROUP:
            problems |= {name: _TOO_FEW for name, site in sites.items() if _needs_masks(site)}
        for name, site in applicants.items():
            if difference := mismatch(site.description, schema):
                problems[name] = (
                    f"{difference}. Give every site the same columns and labels, which are those "
                    "of the job's --schema if it has one."
                )
        for name, problem in problems.items():
            self._admission.refuse(name, problem)
        return bool(problems)

    def _open(self, sites: dict[str, Applicant]) -> Polls:
        """Have the sites agree on keys for their masks, and tell them all but the last request."""
        assert self.schema is not None
        declares = bool(self._settings.schema and self._admission.declared.columns)
        is_masked = len(sites) >= SMALLEST_GROUP
        named = name_of(self.analysis), settings_of(self.analysis)
        opening = AnalysisQuery(*named, self.schema, declares, is_masked)
        statements = yield dict.fromkeys(sites, opening)
        if is_masked:
            queries: dict[str, Query] = {}
            for group in split_into_groups(list(sites)):
                members = tuple(statements[name] for name in group)
                queries |= dict.fromkeys(group, msgspec.structs.replace(opening, members=members))
            yield queries
        batch, size = [], 0
        for number, request in enumerate(self.requests[:-1], 1):
            batch.append(msgspec.Raw(request))
            size += len(request) + 1
            if size >= MAX_REQUEST_BYTES or number == len(self.requests) - 1:
                yield dict.fromkeys(sites, SumsQuery(tuple(batch)))
                batch, size = [], 0


def _needs_masks(site: Applicant) -> bool:
    return site.trains and "statistics" not in site.sharing.disclosed

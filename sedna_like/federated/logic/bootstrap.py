"""Round 0, in which the first workers settle the job's schema, layout and initial weights."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from sedna_like.data import Schema
from sedna_like.data.schema.agreement import agree, inherited
from sedna_like.data.schema.description import Description
from sedna_like.errors import InputError, JobError
from sedna_like.federated.logic.roster import Admission, Applicant, Responses
from sedna_like.federated.logic.rounds import Phase, Round, TaskKind, format_reasons
from sedna_like.settings.peers import AggregatorSettings, quorum_of
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import ModelPacking


@dataclass(frozen=True)
class InitialModel:
    """The form of a job's `initial_model`."""

    layout: Layout
    classes: tuple[str, ...]

    def grown_to(self, offered: Layout, classes: tuple[str, ...]) -> Layout:
        """Return its layout, with those axes of `offered` that are longer for appended classes."""
        old, tensors = len(self.classes), list(self.layout.tensors)
        if old and classes[:old] == self.classes:
            for index, (own, other) in enumerate(zip(tensors, offered.tensors, strict=False)):
                sizes = zip(own.shape, other.shape, strict=False)
                grown = {(before, after) for before, after in sizes if before != after}
                if len(own.shape) == len(other.shape) and grown == {(old, len(classes))}:
                    tensors[index] = replace(own, shape=other.shape)
        return replace(self.layout, tensors=tuple(tensors))


def owes_statistics(applicant: Applicant, declared: Schema, settings: AggregatorSettings) -> bool:
    """Say whether the schema needs statistics that this applicant has yet to give."""
    # Whether the scaling of initial_model applies is known only once the sites are.
    is_declared = settings.schema is not None and declared.mean
    return settings.standardize and not is_declared and applicant.description.statistics is None


def _check_all_declared(schema: Schema, declared: Schema) -> None:
    for part, name in {"classes": "classes", "categories": "categories", "mean": "scaling"}.items():
        if getattr(schema, part) and getattr(schema, part) != getattr(declared, part):
            raise InputError(
                f"With site_epsilon, the job's {name} cannot be taken from the sites, since no "
                "noise would hide them. Declare them in --schema."
            )


class Bootstrap(Round):
    """Agrees on the schema and the layout, and then asks one worker at a time for its weights.

    With an `initial` model, no worker is asked.
    """

    kind, phase = TaskKind.INITIALIZE, Phase.JOINING

    def __init__(
        self,
        admission: Admission,
        initial: InitialModel | None,
        settings: AggregatorSettings,
        now: float,
    ) -> None:
        super().__init__(0, admission.roster, settings, now)
        self._admission = admission
        self._initial = initial
        self._asks_for_weights = initial is None
        self._quorum_suffices_at = now + settings.round_timeout
        self._failed: dict[str, str] = {}
        """The workers that could not give initial weights, and why."""

    def advance(self, now: float) -> bool:
        admission, quorum = self._admission, quorum_of(self._settings)
        late, needed = now >= self._quorum_suffices_at, self._needed(now)
        if admission.schema is not None and not (
            admission.applicants or self._roster.remaining(now)
        ):
            self._start_again(now)
        while self._agree(needed):
            self.newly_tasked |= admission.applicants.keys()
            for name in list(admission.applicants):
                admission.review(name)
        # Counted first without a walk, since this runs each time that a worker joins.
        may_suffice = len(self._roster.members) >= needed
        enough = bool(self.responses.asked) or (
            may_suffice and len(self._roster.remaining(now)) >= needed
        )
        if enough and not self._asks_for_weights:
            self._ask_only(None, now)
            return True
        if self.responses.answers:
            self.responses.rejected = self._failed
            return True
        if enough and self.responses.is_settled_and_quiet(now):
            self._ask_next(now)
        self.is_stuck = not self.responses.asked and (
            enough or late or admission.count_connected() < quorum
        )
        return False

    def deadlines(self) -> list[float]:
        return [self._quorum_suffices_at, self.responses.deadline]

    def summary(self, missing: dict[str, str]) -> str:
        if self.responses.asked:
            return f"Waiting for the starting model{format_reasons(missing)}."
        joined = dict.fromkeys(self._admission.connected(), "connected")
        return (
            f"Waiting for {self._settings.workers} workers to join: "
            f"{len(joined)} so far{format_reasons(joined)}."
        )

    def _needed(self, now: float) -> int:
        is_late = now >= self._quorum_suffices_at
        return quorum_of(self._settings) if is_late else self._settings.workers

    def _described(self) -> dict[str, Description]:
        admission = self._admission
        return {
            name: applicant.description
            for name, applicant in admission.applicants.items()
            if not owes_statistics(applicant, admission.declared, self._settings)
        }

    def _start_again(self, now: float) -> None:
        """Forget the lost workers. Nothing is stored yet, so the next need not match them."""
        self._admission.schema = self._admission.packings = None
        self._roster.restore({}, now)
        self._failed.clear()
        self._ask_only(None, now)

    def _agree(self, needed: int) -> bool:
        """Fix the schema, or else the layout, if `needed` workers have given theirs."""
        admission, settings = self._admission, self._settings
        applicants = admission.applicants.items()
        if admission.schema is None:
            if len(applicants) < needed or len(described := self._described()) < needed:
                return False
            declared, standardize = admission.declared, settings.standardize
            if settings.schema is None:
                declared = inherited(
                    declared,
                    described.values(),
                    standardize=standardize,
                    keeps_classes=bool(settings.classes),
                )
            schema = agree(described, declared, standardize=standardize)
            if settings.site_epsilon:
                _check_all_declared(schema, admission.declared)
            admission.schema = schema
            return True
        if admission.packings is not None:
            return False
        offers = {name: a.layout for name, a in applicants if a.layout is not None}
        if len(offers) >= needed:
            admission.packings = ModelPacking(self._choose_layout(offers))
            return True
        return False

    def _ask_next(self, now: float) -> None:
        """Ask the first worker by name that has not failed for its weights, unless it is lost.

        If some workers have loaded a stored model, only they are asked.
        """
        roster, absent = self._roster, self.responses.absent(now)
        self._failed |= self.responses.rejected
        self._failed |= {name: why for name, why in absent.items() if not roster.absence(name, now)}
        candidates = {*roster.members, *roster.departures} - self._failed.keys()
        loaded = {name for name, member in roster.members.items() if member.has_loaded_model}
        if loaded and not (candidates := candidates & loaded):
            raise InputError(
                f"No worker that has loaded a stored model could give it as the starting model"
                f"{format_reasons(self._failed)}. A site with masks or epsilon never does. Give "
                "that model to the aggregator, as initial_model."
            )
        if not candidates:
            raise JobError(
                f"No worker could give a starting model{format_reasons(self._failed)}. "
                "Fix the estimator's first weights, or give initial_model."
            )
        self._ask_only(min(candidates & roster.remaining(now), default=None), now)

    def _ask_only(self, name: str | None, now: float) -> None:
        self.responses = Responses(self._roster, now, self._settings.round_timeout)
        self._ask([name] if name else [])

    def _choose_layout(self, offers: Mapping[str, Layout]) -> Layout:
        """Take the most common layout that fits the initial model. Ties go by name."""
        fitting = [offers[name] for name in sorted(offers) if not self._mismatch(offers[name])]
        if not fitting:
            first = min(offers)
            raise InputError(
                f"initial_model fits no worker's model. On '{first}', "
                f"{self._mismatch(offers[first])}. Give weights of the workers' model."
            )
        return Counter(fitting).most_common(1)[0][0]

    def _mismatch(self, layout: Layout) -> str | None:
        if self._initial is None:
            return None
        assert self._admission.schema is not None
        wanted = self._initial.grown_to(layout, self._admission.schema.classes)
        return layout.difference(wanted, "initial_model", roles=False)

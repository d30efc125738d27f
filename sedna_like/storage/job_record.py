"""The record of a job: what was predicted from what, by which code, under which protections.

It is stored as a log of changes beside the rounds, so that no manifest repeats the sites' facts.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import msgspec

Status = Literal["finished", "stopped early", "stopped", "not finished", "unknown"]

WITHHELD_VALUE = "withheld"
"""The text that stands in a record for a hyperparameter's value that stays at its site."""

_JOB_PROTECTIONS = ("secure_aggregation", "site_epsilon", "site_delta")
_SECRET_NAME = re.compile(
    r"secret|passw|credential|(^|[\W_])(token|(api)?keys?|(pin|salt|seed|id)s?)([\W\d_]|$)"
)
_WORD = re.compile(r"[\w-]{0,32}")


@dataclass(frozen=True, kw_only=True)
class SiteRecord:
    """What one site has said about its code and its settings. Nothing verifies it."""

    trains: bool = True
    """Whether the site trains. If not, it only evaluates."""
    estimator: str = ""
    """The name of the estimator's class or function."""
    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")] | None = None
    """The SHA-256 of the estimator's file, without the files that it imports. It is None if there
    is no such file, as for a class in a notebook or a bare Keras model."""
    versions: dict[str, str] = field(default_factory=dict)
    """The versions of sedna_like, Python, NumPy and the frameworks that the site has loaded."""
    protections: dict[str, bool | int | float | list[str]] = field(default_factory=dict)
    """The site's privacy settings that are in force, such as `min_count` and `epsilon`."""
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    """The values that the estimator gets in the round: its defaults, the site's own, and the
    aggregator's. A value that could be a path, a secret or a fact about rows is "withheld"."""
    locked: tuple[str, ...] = ()
    """The names of the hyperparameters that the aggregator cannot override."""
    takes_any: bool = False
    """Whether the estimator's `train` also takes hyperparameters that it does not name."""


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """What a job had run by one of its rounds, and how the job has ended. It holds plain values."""

    status: Status
    """How the whole job stood when this record was read: "finished" after all its rounds, "stopped
    early" by `patience`, "stopped" by a hub's admin, or "not finished" if it is running or was
    interrupted. It is "unknown" if an earlier release stored a job that `patience` may have
    stopped."""
    last_round: int
    """The job's last stored round, which may be later than the one that this record is of."""
    label: tuple[str, ...]
    """The names of the columns that the model predicts. Empty if the data does not name them."""
    inputs: tuple[str, ...]
    """The names of the columns that it predicts from. Empty for images and unnamed arrays."""
    versions: dict[str, str]
    """The aggregator's versions of sedna_like, Python and NumPy."""
    protections: dict[str, Any]
    """Those of `secure_aggregation`, `site_epsilon` and `site_delta` that the job has set."""
    initial_model: dict[str, str | int]
    """What identifies the job's `initial_model`, which a job with 0 rounds validates: the `job`,
    `job_id` and `round` of a checkpoint, or else a `sha256`, with `model` for a stored version."""
    sites: dict[str, SiteRecord]
    """Each site that had joined, by name, or as RELAY/SITE. Empty in an earlier release's store."""
    earlier: dict[str, tuple[SiteRecord, ...]]
    """For a site that was started again with other code or settings, its own before that, oldest
    first. Their hyperparameters are without the aggregator's."""
    code: dict[str, tuple[str, ...]]
    """The sites that have run each estimator, by "SHA256:NAME". With more than one entry, the
    sites' code differs. A site whose estimator has no file is in none."""


@dataclass(frozen=True, kw_only=True)
class RecordEntry:
    """One stored change to a job's record: sites that have joined or changed, or the job's end."""

    format_version: int = 2
    """The version of the JSON format in which a change to a job's record is stored. Version 2 added
    the end "stopped"."""
    job_id: str
    round: int
    """The first round to which the change applies. For the job's end, it is the last round."""
    generation: int = 0
    """That round's generation. The change is void once the round has been redone."""
    initial_model: dict[str, str | int] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    sites: tuple[tuple[str, SiteRecord], ...] = ()
    ended: Literal["finished", "stopped early", "stopped"] | None = None


@dataclass(frozen=True)
class RecordLog:
    """A job's stored entries in the order of writing, from which any round's record follows."""

    entries: tuple[RecordEntry, ...] = ()
    last_round: int = 0
    last_settings: Mapping[str, Any] = field(default_factory=dict)
    """The aggregator's settings in the job's last stored round."""

    @property
    def status(self) -> Status:
        if not self.entries:  # An earlier release has stored the job.
            if self.last_round == self.last_settings.get("rounds"):
                return "finished"
            return "unknown" if self.last_settings.get("patience") else "not finished"
        last = self.entries[-1]
        return last.ended if last.ended and last.round == self.last_round else "not finished"

    def record_of(
        self,
        round: int,
        schema: Mapping[str, Any],
        settings: Mapping[str, Any],
        sent: Mapping[str, Any],
    ) -> JobRecord:
        """Return the record of a round, given its schema, settings and `sent` hyperparameters."""
        versions: dict[str, str] = {}
        runs: dict[str, list[SiteRecord]] = {}
        for entry in (each for each in self.entries if each.round <= round):
            versions = entry.versions or versions
            for name, site in entry.sites:
                if site not in (known := runs.setdefault(name, []))[-1:]:
                    known.append(site)
        runs = dict(sorted(runs.items()))
        sent = {name: _shown(name, value) for name, value in sent.items()}
        return JobRecord(
            status=self.status,
            last_round=self.last_round,
            label=tuple(schema.get("label_columns", ())),
            inputs=tuple(schema.get("columns", ())),
            versions=versions,
            protections={name: settings[name] for name in _JOB_PROTECTIONS if settings.get(name)},
            initial_model=next((entry.initial_model for entry in self.entries), {}),
            sites={name: _overridden(each[-1], sent) for name, each in runs.items()},
            earlier={name: tuple(each[:-1]) for name, each in runs.items() if len(each) > 1},
            code=_sites_by_code((name, site) for name, each in runs.items() for site in each),
        )


def code_of(site: SiteRecord) -> str | None:
    """Return "SHA256:NAME" for a site's estimator, or None if that has no file."""
    return site.sha256 and f"{site.sha256}:{site.estimator}"


def is_secret_name(name: str) -> bool:
    """Return whether a hyperparameter's name suggests a secret or an identifier."""
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def _shown(name: str, value: Any) -> Any:
    """Return a hyperparameter of the aggregator's, without what could be a path or a secret.

    The job's store holds the value itself, but the record travels on with exported models.
    """
    if is_secret_name(name) or (isinstance(value, str) and not _WORD.fullmatch(value)):
        return WITHHELD_VALUE
    if isinstance(value, Mapping):
        has_plain_keys = all(_WORD.fullmatch(key.replace(".", "")) for key in value)
        return (
            {key: _shown(key, x) for key, x in value.items()} if has_plain_keys else WITHHELD_VALUE
        )
    return [_shown(name, each) for each in value] if isinstance(value, list | tuple) else value


def _sites_by_code(sites: Iterable[tuple[str, SiteRecord]]) -> dict[str, tuple[str, ...]]:
    """Group the sites' names by their code, with the largest group first."""
    groups: dict[str, dict[str, None]] = {}
    for name, site in sites:
        if code := code_of(site):
            groups.setdefault(code, {})[name] = None
    return {code: tuple(groups[code]) for code in sorted(groups, key=lambda c: -len(groups[c]))}


def _overridden(site: SiteRecord, sent: Mapping[str, Any]) -> SiteRecord:
    """Return a site's record with those of the aggregator's hyperparameters that it takes."""
    taken = {
        name: value
        for name, value in sent.items()
        if site.trains
        and name not in site.locked
        and (site.takes_any or name in site.hyperparameters)
    }
    return replace(site, hyperparameters=site.hyperparameters | taken) if taken else site

"""A hub's job as data: what an admin submits, the hub stores, and each site reads and approves.

A site does not trust the hub, so every check of a job's own contents is here, and runs whenever a
`Job` is built or decoded. A waiting site imports this module, so it imports only the settings.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Annotated, Any

import msgspec

from sedna_like.errors import InputError, printable
from sedna_like.settings.checks import check_count, check_name
from sedna_like.settings.peers import MAX_WORKERS, AggregatorSettings
from sedna_like.settings.policy import SMALLEST_GROUP, PolicySettings
from sedna_like.settings.reading import ReadingSettings

FORMAT_VERSION = 1
MAX_JOB_BYTES = 2**20
"""The most that an encoded job may take, with its estimator's source and its schema."""
MAX_MODEL_BYTES = 2**30
"""The most that the weights of a submitted initial model may take."""
MAX_PARAM_DEPTH = 4


def _types_of(settings: Any, names: str) -> dict[str, Any]:
    return {field.name: field.type for field in fields(settings) if field.name in names.split()}


ALLOWED = {
    "settings": _types_of(
        AggregatorSettings,
        """rounds workers quorum round_timeout lost_after forget_after give_up_after strategy seed
        classes standardize sample_size best_metric patience keep_last compression compression_step
        buffer_size max_staleness secure_aggregation secure_range site_epsilon site_delta""",
    ),
    "reading": _types_of(ReadingSettings, "label features ignore categories text"),
    "policy": _types_of(
        PolicySettings,
        "min_count withhold require_secure_aggregation min_peers epsilon gradient_clip",
    ),
}
"""The settings that a job may give, with their types, by the field of `Job` that holds them. A new
setting stays out until it is listed here, since it could be a path, an address or code."""

_NOT_A_JOBS = (
    "A hyperparameter goes under [param]. Stores, addresses, keys, hooks and the way that files "
    "are read are for the hub and each site to set."
)
_WORD = re.compile(r"[A-Za-z_]\w{0,99}", re.ASCII)
# With these, a terminal or an editor would show other code than Python runs.
_HIDING = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
_CODING = re.compile(r"[ \t\ufeff]*#.*?coding[:=][ \t]*([-\w.]+)", re.ASCII)


class _Record(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    """The base of a job's parts. Defaults are left out, so that a new field changes no digest."""


class Code(_Record, frozen=True, kw_only=True):
    """An estimator: the text of its one Python file, and the name that the file defines."""

    name: str
    source: str

    def __post_init__(self) -> None:
        if not self.name.isidentifier():
            raise InputError(f"'{printable(self.name, 80)}' cannot be the name of an estimator.")
        if hidden := _HIDING.search(self.source):
            line = self.source.count("\n", 0, hidden.start()) + 1
            raise InputError(
                f"Line {line} of the estimator has the character {hidden[0]!a}, which could hide "
                "code from the site that reads it. Remove it, or write it as an escape."
            )
        for text in self.source.split("\n", 2)[:2]:
            if (coding := _CODING.match(text)) and coding[1].lower() not in ("utf-8", "utf8"):
                raise InputError(
                    f"The estimator declares the encoding {printable(coding[1], 40)}, so Python "
                    "would run other text than a site reads. Save it as UTF-8, without that line."
                )


class ModelFile(_Record, frozen=True, kw_only=True):
    """An initial model whose weights were submitted with the job, and are kept at the hub."""

    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    size: int
    schema: dict[str, Any] = {}
    """The columns, classes and scaling with which the model was trained."""

    def __post_init__(self) -> None:
        check_count(self.size, "The size of initial_model in bytes", 1, MAX_MODEL_BYTES)


class Job(_Record, frozen=True, kw_only=True):
    """A study for a hub and its sites. It holds no path, address or import for either to follow."""

    format_version: int
    name: str
    data: str
    """The name of the data set that each site offers."""
    sites: tuple[str, ...]
    estimator: Code | None = None
    analysis: str | None = None
    """The name of a built-in analysis, which takes the estimator's place."""
    param: dict[str, Any] = {}
    """The estimator's hyperparameters, or the analysis's settings."""
    settings: dict[str, Any] = {}
    """The aggregator's settings."""
    strategy_param: dict[str, Any] = {}
    reading: dict[str, Any] = {}
    """The reading settings that choose among the columns that a site offers."""
    policy: dict[str, Any] = {}
    """The privacy settings that the job asks for. A site takes only those that tighten its own.
    `epsilon` is the job's share of a data set's budget."""
    schema: dict[str, Any] | None = None
    """The job's declared columns, categories, classes and scaling."""
    initial_model: ModelFile | str | None = None
    """The weights to start from: submitted ones, or an earlier job of the hub as JOB[@ROUND]."""

    def __post_init__(self) -> None:
        check_name(self.name, "job")
        check_name(self.data, "data set")
        check_count(len(self.sites), "The number of sites", 1, MAX_WORKERS)
        for site in self.sites:
            check_name(site, "site")
        if len(set(self.sites)) < len(self.sites):
            raise InputError("sites names a site twice. Name each once.")
        if (self.estimator is None) == (self.analysis is None):
            raise InputError("Give either an estimator, as file.py:Name, or an analysis.")
        if self.analysis and (self.strategy_param or "epsilon" in self.policy):
            raise InputError("An analysis is exact, so it takes no epsilon and no strategy_param.")
        if self.analysis and "workers" in self.settings:
            raise InputError(
                "An analysis needs all its sites, so it takes no workers. Choose them in `sites`."
            )
        for part, types in ALLOWED.items():
            _check_types(getattr(self, part), types)
        for setting, name in (
            ("analysis", self.analysis),
            ("strategy", self.settings.get("strategy")),
        ):
            if name is not None and not _WORD.fullmatch(name):
                raise InputError(
                    f"{setting} is '{printable(name, 80)}'. A job can name only a built-in one, "
                    "since a hub runs no code of a user's."
                )
        for setting in ("param", "strategy_param"):
            _check_parameters(getattr(self, setting), setting)
        if isinstance(self.initial_model, str):
            _check_earlier_job(self.initial_model)
        check_count(self.aggregator_settings().workers, "workers", 1, len(self.sites))
        # Each site has its own delta and ledger. These only let the other values be checked.
        budget: dict[str, Any] = {"delta": 1e-5, "ledger": "ledger"}
        ReadingSettings(**self.reading)
        PolicySettings(**self.policy, **(budget if "epsilon" in self.policy else {}))

    def aggregator_keywords(self) -> dict[str, Any]:
        """Return the job's settings as an aggregator's. By default, it waits for all its sites."""
        types = ALLOWED["settings"]
        given = {name: msgspec.convert(x, types[name]) for name, x in self.settings.items()}
        return {"job": self.name, "workers": len(self.sites)} | given

    def aggregator_settings(self) -> AggregatorSettings:
        """Return the job's settings, with placeholders for the files that the hub supplies."""
        keywords = self.aggregator_keywords()
        if self.analysis and keywords["workers"] >= SMALLEST_GROUP:
            keywords["secure_aggregation"] = True  # An analysis is masked wherever it can be.
        return AggregatorSettings(
            **keywords,
            analysis=self.analysis,
            privacy_key="key" if self.settings.get("site_epsilon") else None,
            initial_model="model" if self.initial_model else None,
        )

    def encode(self) -> bytes:
        """Return the one JSON text that stands for this job."""
        content = msgspec.json.encode(self, order="sorted")
        _check_size(content)
        return content

    @property
    def digest(self) -> str:
        """The SHA-256 of the whole job, by which a site approves it."""
        return hashlib.sha256(self.encode()).hexdigest()

    @classmethod
    def decode(cls, content: bytes) -> "Job":
        """Return the job that `encode` gave as `content`. Raise `InputError` for anything else."""
        _check_size(content)
        try:
            if (
                version := msgspec.json.decode(content, type=_Head).format_version
            ) != FORMAT_VERSION:
                raise InputError(
                    f"The job has format version {version}, but this release reads "
                    f"{FORMAT_VERSION}. Upgrade sedna_like, so that all run one release."
                )
            job = msgspec.json.decode(content, type=cls)
            # A repeated key, for one, would let two readers see two jobs under one digest.
            is_canonical = job.encode() == content
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise InputError(
                f"The job is malformed: {printable(str(error)).rstrip('.')}."
            ) from error
        if not is_canonical:
            raise InputError("The job is not in the form that `sedna-like jobs submit` sends.")
        return job


class _Head(msgspec.Struct):
    """The one field of a job that is read first, since a later format may differ in all others."""

    format_version: int


def _check_size(content: bytes) -> None:
    if len(content) > MAX_JOB_BYTES:
        raise InputError(
            f"The job takes {len(content):,} bytes, and the limit is {MAX_JOB_BYTES:,}. Keep data "
            "and weights out of the estimator's file, and give weights as initial_model."
        )


def _check_types(given: Mapping[str, Any], types: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name not in types:
            near = get_close_matches(
                name, [key for each in ALLOWED.values() for key in each], 1, 0.8
            )
            raise InputError(
                f"A job cannot set '{printable(name, 80)}'. "
                + (f"Did you mean {near[0]}?" if near else _NOT_A_JOBS)
            )
        try:
            msgspec.convert(value, types[name])
        except msgspec.ValidationError as error:
            raise InputError(f"{name} is {printable(repr(value), 80)}. {error}.") from error


def _check_parameters(parameters: Mapping[str, Any], setting: str) -> None:
    for name, value in parameters.items():
        if not (_WORD.fullmatch(name) and _is_plain(value, MAX_PARAM_DEPTH)):
            raise InputError(
                f"{setting} has {printable(f'{name}={value!r}', 80)}. Give a name such as "
                "epochs, and a finite number, a text, true, false, or a list or table of these."
            )


def _is_plain(value: object, depth: int) -> bool:
    """Return whether JSON and MessagePack both carry `value` unchanged."""
    if isinstance(value, dict):
        return all(type(key) is str for key in value) and _is_plain([*value.values()], depth)
    if isinstance(value, list):
        return depth > 0 and all(_is_plain(each, depth - 1) for each in value)
    if isinstance(value, int | float):
        return abs(value) < (2**63 if isinstance(value, int) else float("inf"))
    return value is None or isinstance(value, str)


def _check_earlier_job(reference: str) -> None:
    job, at, round = reference.partition("@")
    check_name(job, "job")
    if at and not re.fullmatch("best|last|[0-9]{1,8}", round):
        raise InputError(
            f"initial_model is '{printable(reference, 80)}'. After '@', give a round's number, "
            "best or last."
        )

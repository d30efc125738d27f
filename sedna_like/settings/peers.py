"""The settings of an aggregator, a worker, a relay and an inference server."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import combinations
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import xxhash

from sedna_like.errors import InputError
from sedna_like.settings.address import DEFAULT_ADDRESS, Address
from sedna_like.settings.checks import (
    check_budget,
    check_count,
    check_goal,
    check_name,
    check_seconds,
)
from sedna_like.settings.policy import SMALLEST_GROUP, PolicySettings, demands_masking

DEFAULT_STORE = "checkpoints"
DEFAULT_MODELS = "models"
DEFAULT_POLL_SECONDS = 10.0
DEFAULT_MAX_STALENESS = 100
DEFAULT_SECURE_RANGE = 8.0
CERTIFICATE_DAYS = 730
MAX_WORKERS = 10_000
MAX_ROUNDS = 10_000_000
CODECS = {
    "float16": "sedna_like.weights.codec:Float16Codec",
    "int8": "sedna_like.weights.codec:Int8Codec",
    "strong": "sedna_like.weights.strong:StrongCodec",
}
"""The values of `compression`, each with its codec's class, which is imported when first used."""

if TYPE_CHECKING:
    Compression = str
else:
    # The flags and the resource's schema take their choices from this type.
    Compression = Literal[*CODECS]


@dataclass(frozen=True, kw_only=True)
class _NetworkSettings:
    """The TLS and monitoring settings that every server and client has."""

    tls_dir: str | Path | None = None
    """A folder with ca.crt, tls.crt and tls.key, for mutual TLS."""
    insecure: bool = False
    """Allow unencrypted connections, without TLS, to or from other machines."""
    metrics_listen: str | None = None
    """HOST:PORT on which to serve Prometheus metrics."""

    def __post_init__(self) -> None:
        if self.metrics_listen is not None:
            Address.parse(self.metrics_listen, "metrics_listen")


@dataclass(frozen=True, kw_only=True)
class _PeerSettings(_NetworkSettings):
    """The settings that an aggregator and its workers both have."""

    job: str
    """The job's name. The aggregator and its workers give the same one."""
    give_up_after: float = 86_400
    """Seconds without progress, as when a peer or the store is down, after which the process gives
    up and exits with status 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_name(self.job, "job")
        check_seconds(self.give_up_after, "give_up_after")


@dataclass(frozen=True, kw_only=True)
class AggregatorSettings(_PeerSettings):
    """The settings of an aggregator."""

    store: str | Path = DEFAULT_STORE
    """Where each round's checkpoint is saved: a folder, file:// or s3://bucket/prefix."""
    listen: str = DEFAULT_ADDRESS
    """HOST:PORT on which workers connect."""
    rounds: int = 10
    """How many rounds to train. With 0, the workers only evaluate initial_model."""
    analysis: str | None = None
    """Compute an analysis from the totals of all sites' rows, in place of training: describe,
    regression, cox, kaplan_meier, trees, or file.py:Name. Its settings are given as
    hyperparameters, and every worker must name the same analysis with the same settings."""
    workers: int = 2
    """How many workers the first round waits for, including those that only evaluate."""
    quorum: int | None = None
    """The fewest worker updates that a round needs in order to finish. By default, it is a majority
    of `workers`, or of `sample_size` or `buffer_size` if set, not counting workers that have no
    samples or only evaluate. It does not shrink when workers disconnect."""
    round_timeout: float = 3_600
    """Seconds from the start of a round after which it stops waiting for slow workers, provided
    that it has its quorum of updates."""
    lost_after: float = 60
    """Seconds without a connection after which a worker is no longer waited for."""
    forget_after: float = 86_400
    """Seconds without a connection after which a worker is dropped from the job. It may rejoin."""
    strategy: str = "fedavg"
    """How updates are combined: fedavg, fedavgm, fedadam, fedyogi, fedadagrad, fedprox, median,
    trimmed_mean, or file.py:Name."""
    initial_model: str | Path | None = None
    """The model that the job starts from. Give a .safetensors or .keras file, STORE/JOB[@ROUND] for
    a round of another job in its checkpoint store, or MODELS/NAME[@VERSION] for a model in a model
    store. By default, the initial weights come from the worker whose name sorts first."""
    seed: int = 0
    """The random seed of the job, from which its random choices are derived."""
    schema: str | Path | None = None
    """Where the job's columns, categories, classes and scaling come from. Give a .toml file that
    declares them, or copy them from a model's file or from another job, as STORE/JOB (its
    checkpoint store and its name). By default they come from initial_model, or else from the sites'
    data."""
    classes: tuple[str, ...] = ()
    """The class names, in the order of the model's outputs. By default, all the class names that
    the sites report, sorted."""
    standardize: bool = False
    """Standardise each input column by its mean and standard deviation over all sites. To compute
    these, each site sends statistics of its own columns to the aggregator."""
    sample_size: int | None = None
    """How many workers train in each round, chosen at random. By default, all."""
    hyperparameters: str | None = None
    """A function from the round's number to hyperparameters for the workers, as file.py:Name."""
    after_round: str | None = None
    """A callback that is called with each finished round's Checkpoint, as file.py:Name."""
    best_metric: str | None = None
    """The evaluation metric that decides the best round, such as max:accuracy or min:loss."""
    patience: int | None = None
    """End the job early, after this many rounds in which best_metric has not improved."""
    keep_last: int | None = None
    """Keep the stored models of only this many latest rounds, and of the best round. By default,
    every round's model is kept."""
    compression: Compression | None = None
    """Lossy compression of the changes to the trainable weights. float16 and int8 compress only the
    workers' uploads. strong compresses uploads and downloads, to about two bits a weight."""
    compression_step: float = 1.0
    """The rounding step of strong compression, as a multiple of the root mean square of each
    tensor's change. A larger step sends fewer bytes and loses more precision."""
    buffer_size: int | None = None
    """Make rounds asynchronous: a round finishes once this many updates have arrived, and the
    updates of slower workers count in a later round. By default, a round waits for all workers."""
    max_staleness: int = DEFAULT_MAX_STALENESS
    """With buffer_size, drop an update if the model that it was trained from is more than this many
    rounds older than the current global model."""
    secure_aggregation: bool = False
    """Have workers mask their updates, metrics and column statistics, so that the aggregator can
    read only the sum of three or more workers', and never a single one's."""
    secure_range: float = DEFAULT_SECURE_RANGE
    """With secure_aggregation, the largest change that one site may make to any one trainable
    weight in a round. A site whose update exceeds it, after any clipping, reports an error."""
    site_epsilon: float | None = None
    """The epsilon of site-level differential privacy, which adds noise to each round to hide any
    one site's data. It needs site_delta, privacy_key and the strategy's clip_norm."""
    site_delta: float | None = None
    """The delta of site-level (epsilon, delta) differential privacy, which hides any one site's
    data. Keep it well below 1 / the number of workers, such as 1e-5."""
    privacy_key: str | Path | None = None
    """The file with the secret from which the noise of site-level privacy is derived. Keep it
    outside the store. It is made if it is absent."""

    def __post_init__(self) -> None:
        super().__post_init__()
        Address.parse(self.listen, "listen")
        check_count(self.rounds, "rounds", 0, MAX_ROUNDS)
        if self.analysis is not None:
            _check_analysis(self)
            object.__setattr__(self, "rounds", 0)  # Its result is stored as round 0.
        if self._only_validates and self.initial_model is None:
            raise InputError(
                "rounds is 0, so the job trains nothing. Give the model to evaluate as "
                "initial_model, or give 1 round or more."
            )
        if self.rounds == 0 and self.site_epsilon:
            raise InputError("site_epsilon has no effect with 0 rounds: it hides only training.")
        check_count(self.workers, "workers", 1, MAX_WORKERS)
        if self.sample_size is not None:
            check_count(self.sample_size, "sample_size", 1, self.workers)
        if self.buffer_size is not None:
            check_count(self.buffer_size, "buffer_size", 1, self.sample_size or self.workers)
        elif self.max_staleness != DEFAULT_MAX_STALENESS:
            raise InputError("max_staleness has no effect without buffer_size.")
        check_count(self.max_staleness, "max_staleness", 0, MAX_ROUNDS)
        if self.quorum is not None:
            check_count(
                self.quorum, "quorum", 1, self.buffer_size or self.sample_size or self.workers
            )
        check_seconds(self.round_timeout, "round_timeout")
        check_seconds(self.lost_after, "lost_after")
        check_seconds(self.forget_after, "forget_after")
        check_count(self.seed, "seed", 0, 2**63 - 1)
        if isinstance(self.classes, str) or not all(isinstance(c, str) for c in self.classes):
            raise InputError(f"classes is {self.classes!r}. Give a list of names.")
        for setting in ("patience", "keep_last"):
            if getattr(self, setting) is not None:
                check_count(getattr(self, setting), setting, 1, MAX_ROUNDS)
        if self.compression not in (None, *CODECS):
            choices = " or ".join(map(repr, CODECS))
            raise InputError(f"compression is {self.compression!r}. Give {choices}.")
        if not isinstance(self.compression_step, Real) or not 0.01 <= self.compression_step <= 100:
            raise InputError(
                f"compression_step is {self.compression_step!r}. Give a number from 0.01 to 100."
            )
        if self.compression_step != 1 and self.compression != "strong":
            raise InputError("compression_step has no effect unless compression is 'strong'.")
        if self.best_metric is not None or self.patience is not None:
            check_goal(self.best_metric, "best_metric")
        _check_masking(self)
        check_budget(self, "site_epsilon", "site_delta", "privacy_key")

    @property
    def _only_validates(self) -> bool:
        """Whether the job uses no training rows, and only evaluates `initial_model`."""
        return self.rounds == 0 and self.analysis is None


_NOT_FOR_ANALYSES = {
    "needs every site in every exchange": ("quorum", "sample_size", "buffer_size", "max_staleness"),
    "is exact, and adds no noise": ("site_epsilon", "site_delta", "privacy_key"),
    "takes columns in their own units": ("standardize",),
    "trains no weights in rounds": (
        *("rounds", "strategy", "initial_model", "seed", "best_metric", "patience", "keep_last"),
        *("compression", "compression_step", "secure_range"),
    ),
}
"""The aggregator's settings that an analysis refuses, by the reason."""


def _check_analysis(settings: AggregatorSettings) -> None:
    for reason, names in _NOT_FOR_ANALYSES.items():
        for name in names:
            value, default = getattr(settings, name), getattr(AggregatorSettings, name)
            is_default = value is default or (isinstance(value, Real | str) and value == default)
            if not is_default and (name, value) != ("rounds", 0):
                raise InputError(f"An analysis {reason}, so it takes no {name}. Leave it out.")


def for_training(settings: AggregatorSettings, trainers: int) -> AggregatorSettings:
    """Return the settings as they apply if only `trainers` of the job's `workers` train.

    Raise `InputError` if that is too few for the job's quorum, sample, buffer or masks.
    """
    if trainers == settings.workers or settings.rounds == 0:
        return settings
    try:
        return replace(settings, workers=trainers)
    except InputError as error:
        raise InputError(
            f"Of the job's {settings.workers} sites, {trainers} have training data, and only "
            f"those count here: {error}"
        ) from None


def _check_masking(settings: AggregatorSettings) -> None:
    limit = settings.secure_range
    if not isinstance(limit, Real) or not 1e-6 <= limit <= 1e9:
        raise InputError(f"secure_range is {limit!r}. Give a number from 1e-6 to 1e9.")
    if not settings.secure_aggregation and limit != DEFAULT_SECURE_RANGE:
        raise InputError("secure_range has no effect without secure_aggregation.")
    least = settings.quorum or settings.sample_size or settings.workers
    if settings.secure_aggregation and least < SMALLEST_GROUP:
        raise InputError(
            f"secure_aggregation needs {SMALLEST_GROUP} workers or more in each round, since of "
            "two each could work out the other's update. Raise workers, sample_size or quorum."
        )


class Feature(StrEnum):
    """An optional feature of a job, such as compression, that may be incompatible with others.

    Each value is the feature's name in error messages.
    """

    SECURE_AGGREGATION = "secure aggregation"
    SITE_PRIVACY = "site-level privacy"
    COMPRESSION = "compression"
    ASYNCHRONOUS = "asynchronous rounds"
    RELAY = "a relay"
    EACH_UPDATE = "a strategy that needs each update"
    CLIPPING = "clip_norm"


COMPATIBLE = {
    Feature.COMPRESSION: (Feature.ASYNCHRONOUS, Feature.RELAY, Feature.EACH_UPDATE),
    Feature.CLIPPING: (
        Feature.SECURE_AGGREGATION,
        Feature.SITE_PRIVACY,
        Feature.COMPRESSION,
        Feature.EACH_UPDATE,
    ),
}
"""The pairs of optional features, such as compression and asynchronous rounds, that one job may use
together. Each key may be combined with each feature in its value. Every other pair is refused."""


def are_compatible(one: Feature, other: Feature) -> bool:
    return other in COMPATIBLE.get(one, ()) or one in COMPATIBLE.get(other, ())


def check_compatible(features: Iterable[Feature]) -> None:
    """Raise `InputError` if one job cannot have all of these features together."""
    for one, other in combinations(sorted(set(features), key=list(Feature).index), 2):
        if not are_compatible(one, other):
            raise InputError(
                f"A job cannot have both {one} and {other}: each needs the updates in a form "
                "that the other does not give. Leave one of them out."
            )


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(PolicySettings, _PeerSettings):
    """The settings of a worker."""

    aggregator: str = DEFAULT_ADDRESS
    """HOST:PORT of the aggregator."""
    name: str | None = None
    """This site's name, which no other worker of the job has. By default, the name in its
    certificate, or else the host name."""
    backend: str | None = None
    """The framework backend that runs the model: torch, tensorflow, keras, numpy, or your own as
    file.py:Name. By default, it is detected from the estimator."""
    output: str | Path | None = None
    """Where to save the final model: a path or an s3:// URL. The model's columns, classes and
    scaling are written beside it, in a file with the same name plus .json."""
    state_dir: str | Path | None = None
    """The folder in which the worker saves what it needs after a restart: the layers that stay at
    this site, its optimiser state and its last update. By default, it is the user's state folder,
    such as ~/.local/state/sedna-like."""
    start_afresh: tuple[Literal["state", "ledger"], ...] = ()
    """What the worker may start again from scratch if it has been lost: its saved local state, or
    its privacy ledger. By default, such a loss stops the worker. Intact files are never
    discarded."""

    def __post_init__(self) -> None:
        _PeerSettings.__post_init__(self)
        PolicySettings.__post_init__(self)
        Address.parse(self.aggregator, "aggregator")
        if self.name is not None:
            check_name(self.name, "worker")
        afresh = self.start_afresh
        if not (isinstance(afresh, list | tuple) and {*map(str, afresh)} <= {"state", "ledger"}):
            raise InputError(f"start_afresh is {afresh!r}. Give a list of 'state' or 'ledger'.")
        if (self.peers or (demands_masking(self) and self.insecure)) and not self.tls_dir:
            raise InputError(
                "Without certificates, this site cannot tell its peers from members that the "
                "aggregator has made up. Give --tls-dir."
            )


@dataclass(frozen=True, kw_only=True)
class RelaySettings(_PeerSettings):
    """The settings of a relay, which aggregates nearby sites and joins the job as one worker.

    Its `tls_dir` is a worker's folder of certificates, for the connection to the aggregator.
    """

    aggregator: str = DEFAULT_ADDRESS
    """HOST:PORT of the aggregator."""
    name: str | None = None
    """The name under which the relay joins the job as a worker. By default, the name in its
    certificate, or else the host name."""
    listen: str
    """HOST:PORT on which the relay accepts its sites' connections."""
    listen_tls_dir: str | Path | None = None
    """The folder of certificates with which the relay serves its sites over mutual TLS. It must be
    issued as for an aggregator, since the relay is its sites' aggregator."""
    workers: int = 2
    """How many sites must connect to the relay before it begins work, also after a restart."""
    quorum: int | None = None
    """The fewest updates that the relay needs in a round. By default, a majority of `workers`."""
    round_timeout: float = 1_800
    """Seconds from the start of a round after which the relay stops waiting for slow sites. Keep it
    below the aggregator's round_timeout."""
    lost_after: float = 60
    """Seconds for which a site may be disconnected before the relay stops waiting for it."""


@dataclass(frozen=True, kw_only=True)
class HubSettings(_NetworkSettings):
    """The settings of a hub, which runs many jobs. Each job has its own aggregator."""

    store: str | Path = DEFAULT_STORE
    """Where the jobs and their rounds are saved: a folder, file:// or s3://bucket/prefix."""
    listen: str = DEFAULT_ADDRESS
    """HOST:PORT on which sites, their workers and admins connect."""
    http: str | None = None
    """HOST:PORT of a read-only console for a browser. On loopback it is plain HTTP, for every user
    of this machine. Beyond loopback it is HTTPS, and needs an admin's certificate."""
    max_jobs: int = 100
    """The most jobs that may be waiting or running at once. Further ones are refused."""
    privacy_keys: str | Path | None = None
    """A folder outside the store, for the secret of each job that has site_epsilon."""

    def __post_init__(self) -> None:
        super().__post_init__()
        Address.parse(self.listen, "listen")
        if self.http is not None:
            Address.parse(self.http, "http")
        check_count(self.max_jobs, "max_jobs", 1, 100_000)
        if "://" in str(self.privacy_keys):
            raise InputError("privacy_keys holds secrets, so it must be a folder on this machine.")


@dataclass(frozen=True, kw_only=True)
class ServerSettings(_NetworkSettings):
    """The settings of an inference server."""

    model: str | None = None
    """The model to serve. Give NAME@NUMBER for a version in the model store, a model's file, or
    STORE/JOB[@ROUND] for a round of a job in its checkpoint store. With NAME@ALIAS, the server
    switches versions whenever the alias is pointed at another one."""
    models: str | Path = DEFAULT_MODELS
    """The model store: a folder, file:// or s3://bucket/prefix."""
    share: tuple[str, ...] = ()
    """The name of a model in the model store that edge devices may download through this server.
    Give it once for each such model."""
    listen: str = "127.0.0.1:7364"
    """HOST:PORT on which the inference server accepts connections from edge devices."""
    http: str | None = None
    """HOST:PORT on which to answer over HTTP too, in the Open Inference Protocol (KServe's v2)."""
    max_batch: int = 64
    """The most rows in a batch that the server forms by joining waiting prediction requests. 1
    turns batching off."""
    max_queue: int = 128
    """How many prediction requests may wait for the model. Further ones are refused at once. All
    requests and their answers together may hold 4 MiB of memory for each of these."""
    poll_every: float = DEFAULT_POLL_SECONDS
    """Seconds between checks of whether the served model's alias points to another version."""
    job: str | None = None
    """Under TLS, accept only clients whose certificate was issued for the job of this name. By
    default, any certificate that the certificate authority signed is accepted."""

    def __post_init__(self) -> None:
        super().__post_init__()
        Address.parse(self.listen, "listen")
        if self.http is not None:
            Address.parse(self.http, "http")
        check_count(self.max_batch, "max_batch", 1, 1_000_000)
        check_count(self.max_queue, "max_queue", 1, 1_000_000)
        check_seconds(self.poll_every, "poll_every")
        if isinstance(self.share, str):
            raise InputError(f"share is {self.share!r}. Give a list of names, even for one.")
        for name in self.share:
            check_name(name, "model")
        if self.job is not None:
            check_name(self.job, "job")


def seed_for(seed: int, round: int, name: str) -> int:
    """Derive a worker's random seed for a round. It has 31 bits, which all frameworks accept."""
    return xxhash.xxh3_64_intdigest(f"{seed}/{round}/{name}".encode()) >> 33

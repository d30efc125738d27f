"""The FederatedLearningJob resource. scripts/generate_crd.py makes its schema from these types."""

import dataclasses
import posixpath
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from types import GenericAlias, NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from msgspec import Meta, field

from sedna_like.errors import InputError, printable
from sedna_like.k8s.objects import Object, overlay
from sedna_like.settings.address import Address
from sedna_like.settings.backend import BackendSettings
from sedna_like.settings.peers import AggregatorSettings, WorkerSettings, for_training
from sedna_like.settings.policy import PolicySettings
from sedna_like.settings.reading import ReadingSettings
from sedna_like.strategies.registry import create_strategy

GROUP = "sedna-like.io"
API_VERSION = f"{GROUP}/v1"
KIND = "FederatedLearningJob"
PLURAL = "federatedlearningjobs"

MAX_SITES = 1_000
SET_BY_MANIFESTS = frozenset(
    {"job", "tls_dir", "insecure", "metrics_listen"}
    | {"store", "listen", "workers"}
    | {"aggregator", "name", "state_dir"}
)
# Few jobs tune a device, and those can set the setting's variable in a template.
LEFT_TO_VARIABLES = frozenset(
    {"use_cuda", "memory_fraction", "tpu"}
    | {"intra_op_threads", "inter_op_threads", "log_device_placement"}
)

# With "-aggregator" it names a Service, which has at most 63 characters and starts with a letter.
JobName = Annotated[str, Meta(pattern="^[a-z]([-a-z0-9]*[a-z0-9])?$", max_length=52)]
_SiteName = Annotated[str, Meta(pattern="^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", max_length=63)]
_Reference = Annotated[str, Meta(pattern="^[-.a-z0-9]+$", max_length=253)]
_SiteReference = Annotated[str, Meta(pattern=r"^([-.a-z0-9]|\{site\})+$", max_length=253)]
_Text = Annotated[str, Meta(min_length=1, max_length=4096)]
_PythonObject = Annotated[str, Meta(pattern="^.+:[^:/.]+$", max_length=4096)]
_Bucket = Annotated[str, Meta(pattern="^s3://[^/]+(/.*)?$", max_length=1024)]
_Endpoint = Annotated[str, Meta(pattern="^https?://[^/@]+/?$", max_length=1024)]
_HostPort = Annotated[str, Meta(pattern="^[^/ ]+:[0-9]{1,5}$", max_length=260)]


class Section(
    msgspec.Struct, kw_only=True, rename="camel", forbid_unknown_fields=True, omit_defaults=True
):
    """The base class of the structs that describe parts of a FederatedLearningJob's spec.

    Their fields are written in camelCase, and an unknown field is an error.
    """


class Store(Section, kw_only=True):
    """The S3 bucket or the volume in which a job on Kubernetes keeps its checkpoints."""

    url: _Bucket | None = None
    """The S3 location of the job's checkpoints, as s3://bucket/prefix. The bucket must exist."""
    credentials_secret: _Reference | None = None
    """The name of a Secret with the AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for the S3 bucket.

    Each of the Secret's keys becomes an environment variable of the aggregator.
    """
    service_account: _Reference | None = None
    """The aggregator's ServiceAccount, whose role gives it access to the S3 bucket without keys."""
    endpoint: _Endpoint | None = None
    """The URL of the S3 server, if it is not Amazon's."""
    region: _Text | None = None
    """The region of the S3 bucket that holds the job's checkpoints."""
    claim: _Reference | None = None
    """A PersistentVolumeClaim to keep the job's checkpoints in, instead of an S3 bucket."""


class Outside(Section, kw_only=True):
    """How sites outside the cluster reach the aggregator."""

    address: _HostPort
    """HOST:PORT at which TCP from outside the cluster reaches the aggregator's Service."""
    service_type: Literal["LoadBalancer", "NodePort", "ClusterIP"] = "LoadBalancer"
    """The type of the Kubernetes Service that exposes the aggregator.

    A LoadBalancer or a NodePort Service is exposed on the port given in outside.address.
    """


class Pod(Section, kw_only=True):
    """The fields of a FederatedLearningJob that configure an aggregator's or a worker's pod."""

    image: _Text | None = None
    """The pod's container image. By default, the one that the operator was installed with."""
    config_map: _SiteReference | None = None
    """A ConfigMap whose files appear in the working directory, /code."""
    state_claim: _SiteReference | None = None
    """A PersistentVolumeClaim to mount at /state, for the files that must outlive the pod.

    These are a worker's state and ledger, and the aggregator's privacyKey.
    """
    template: Object = {}
    """A Kubernetes pod template that is merged over the pod that is generated for the job.

    To change the main container, give it the name aggregator or worker.
    """


class _Aggregator(Pod, kw_only=True):
    """The `spec.aggregator` section of a FederatedLearningJob, which configures the aggregator.

    Only some of its fields are declared here. `_with_settings` generates the others from the
    aggregator's command-line settings.
    """

    strategy_params: Object = {}
    """Keyword arguments for the aggregation strategy."""
    hyperparameters: Object = {}
    """Keyword arguments for the estimator's train(), which the aggregator sends to every site.

    Sites outside the cluster get them too.
    """
    hyperparameter_schedule: _PythonObject | None = None
    """A function, as file.py:Name, that returns each round's hyperparameters.

    It takes the round's number, and returns keyword arguments for the estimator's train(). Give it
    instead of fixed hyperparameters.
    """


class _Worker(Pod, kw_only=True):
    """The `spec.worker` section of a FederatedLearningJob, which configures the workers.

    Only some of its fields are declared here. `_with_settings` generates the others from the
    worker's command-line settings.
    """

    estimator: _PythonObject | None = None
    """The user's model class that the worker trains, as file.py:Name or package.module:Name."""
    train_data: Annotated[str, Meta(max_length=4096)] | None = None
    """The data to train on, such as /data/train.npz.

    A site without it only evaluates. To override that of spec.worker with none, give "".
    """
    valid_data: _Text | None = None
    """The data on which to evaluate each round's global model."""
    hyperparameters: Object = {}
    """Keyword arguments that the worker passes to its estimator's train() in each round."""
    node: _SiteReference | None = None
    """The Kubernetes node that must run the worker's pod, by its kubernetes.io/hostname label."""
    data_claim: _SiteReference | None = None
    """A PersistentVolumeClaim to mount at /data, read-only."""
    use_outside_address: bool | None = None
    """Whether the worker connects to the aggregator's external address, spec.outside.address.

    Use it on a node that cannot reach the cluster's DNS or Services.
    """


def settings_classes(section: type) -> tuple[type, ...]:
    """Return the dataclasses that define the command-line settings of an aggregator or a worker.

    `section` is the class of a part of a FederatedLearningJob's spec. For a part that configures
    neither an aggregator nor a worker, the result is empty.
    """
    if issubclass(section, _Aggregator):
        return (AggregatorSettings,)
    return (
        (WorkerSettings, ReadingSettings, BackendSettings) if issubclass(section, _Worker) else ()
    )


def _offered_settings(section: type) -> list[dataclasses.Field[Any]]:
    fields = (each for owner in settings_classes(section) for each in dataclasses.fields(owner))
    # The aggregator's setting called hyperparameters is the field hyperparameterSchedule.
    others = SET_BY_MANIFESTS | LEFT_TO_VARIABLES | {"hyperparameters"}
    return [each for each in fields if each.name not in others]


def _with_settings(base: type[Pod]) -> Any:
    """Return a subclass of `base` with an optional field for each of its command-line settings.

    `base` is the struct for `spec.aggregator` or `spec.worker` of a FederatedLearningJob. Each
    setting is thus defined only once, for both the command line and Kubernetes.
    """
    fields = [(each.name, _type_of(each) | None, None) for each in _offered_settings(base)]
    return msgspec.defstruct(base.__name__.lstrip("_"), fields, bases=(base,), kw_only=True)


def _type_of(setting: dataclasses.Field[Any]) -> Any:
    is_union = get_origin(setting.type) in (Union, UnionType)
    choices = get_args(setting.type) if is_union else [setting.type]
    kind = next(choice for choice in choices if choice not in (NoneType, Path))
    if get_origin(kind) is tuple and ... not in (items := get_args(kind)):
        # Kubernetes' schemas have lists, and no tuples.
        return Annotated[
            GenericAlias(list, items[0]), Meta(min_length=len(items), max_length=len(items))
        ]
    bounded: dict[Any, Any] = {
        int: Annotated[int, Meta(ge=0 if setting.default == 0 or setting.name == "rounds" else 1)],
        float: Annotated[float, Meta(ge=0) if setting.default == 0 else Meta(gt=0)],
        str: _Text,
    }
    return bounded.get(kind, kind)


if TYPE_CHECKING:
    Aggregator = _Aggregator
    Worker = _Worker
else:
    Aggregator = _with_settings(_Aggregator)
    Worker = _with_settings(_Worker)


class Site(Worker, kw_only=True):
    """One site of a FederatedLearningJob: its name, and its overrides of the worker settings."""

    name: _SiteName
    """The site's worker name, as it appears in checkpoints, metrics and its TLS certificate."""
    external: bool = False
    """Whether the site runs its own worker outside the Kubernetes cluster.

    Such a site is issued a TLS certificate, but no pod is created for it.
    """


class Spec(Section, kw_only=True):
    """The `spec` of a FederatedLearningJob on Kubernetes: its store, aggregator and sites."""

    store: Store
    """Where the job's checkpoints are kept. Deleting the FederatedLearningJob leaves them there."""
    aggregator: Aggregator = field(default_factory=Aggregator)
    """The aggregator's settings and pod. The number of workers is taken from the list of sites."""
    worker: Worker = field(default_factory=Worker)
    """The default worker settings for all of the job's sites. Each site may override them.

    In these defaults and in a site's own settings, the text {site} is replaced by the site's name.
    """
    sites: Annotated[list[Site], Meta(min_length=1, max_length=MAX_SITES)]
    """The job's sites. Each has a name, and may override any setting in spec.worker."""
    outside: Outside | None = None
    """The address and Service type by which sites outside the cluster reach the aggregator."""
    backoff_limit: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 6
    """How many times a failed pod is restarted. Evictions and other disruptions do not count."""
    log_format: Literal["text", "json"] = "text"
    """The format of the pods' logs: plain text, or one JSON object per line."""


@dataclass(frozen=True)
class FederatedJob:
    """A validated FederatedLearningJob, with the shared worker settings merged into each site."""

    name: str
    namespace: str | None
    spec: Spec

    @classmethod
    def parse(cls, resource: Object) -> "FederatedJob":
        """Validate a FederatedLearningJob that is given as JSON, and return it.

        This repeats the API server's checks, since `render` runs without one, and adds its own.
        """
        try:
            given = msgspec.convert(resource, _Resource)
        except msgspec.ValidationError as error:
            raise InputError(
                f"The {KIND} is not valid: {printable(str(error))}. "
                "See docs/reference/kubernetes.md."
            ) from None
        spec = given.spec
        spec.sites = [_completed(site, spec.worker) for site in spec.sites]
        job = cls(given.metadata.name, given.metadata.namespace, spec)
        job._check()
        return job

    @property
    def settings(self) -> AggregatorSettings:
        given = settings_in(self.spec.aggregator)
        return AggregatorSettings(job=self.name, workers=len(self.spec.sites), **given)

    def _check(self) -> None:
        spec, store = self.spec, self.spec.store
        if (store.url is None) == (store.claim is None):
            raise InputError("Give the store either a url or a claim.")
        if store.url and not (store.credentials_secret or store.service_account):
            raise InputError("A store with a url needs a credentialsSecret or a serviceAccount.")
        if "{site}" in f"{spec.aggregator.config_map} {spec.aggregator.state_claim}":
            raise InputError(
                "The aggregator is no site. Name its configMap and stateClaim without {site}."
            )
        _check_privacy_key(spec.aggregator, store)
        if spec.outside:
            Address.parse(spec.outside.address, "outside.address")
        [(name, count)] = Counter(site.name for site in spec.sites).most_common(1)
        if count > 1:
            raise InputError(f"{count} sites are named '{name}'. Give each its own name.")
        if spec.aggregator.hyperparameters and spec.aggregator.hyperparameter_schedule:
            raise InputError(
                "Give the aggregator either hyperparameters or a hyperparameterSchedule."
            )
        _check_keywords(spec.aggregator.hyperparameters | spec.aggregator.strategy_params)
        # A strategy of the user's own exists only in their image.
        if ":" not in (strategy := self.settings.strategy):
            create_strategy(strategy, spec.aggregator.strategy_params)
        for site in spec.sites:
            _check_site(site, spec.outside, self.settings.analysis)
            _check_state(site, is_masked=self.settings.secure_aggregation)
        # The resource need not say what data a site outside the cluster has.
        trainers = sum(
            bool(s.train_data) or (s.external and s.train_data is None) for s in spec.sites
        )
        for_training(self.settings, trainers)


def settings_in(section: Pod) -> Object:
    """Return the settings given in a job spec's aggregator or site `section`, keyed by name.

    They become the command-line flags of that pod. Settings that are not given are left out.
    """
    values = {each.name: getattr(section, each.name) for each in _offered_settings(type(section))}
    return {name: value for name, value in values.items() if value is not None}


class _Metadata(msgspec.Struct):
    """The name and namespace in a FederatedLearningJob's Kubernetes `metadata`."""

    name: JobName
    namespace: str | None = None


class _Resource(msgspec.Struct, rename="camel"):
    """A FederatedLearningJob as the user wrote it, before the checks that span several fields."""

    api_version: Literal["sedna-like.io/v1"]
    metadata: _Metadata
    spec: Spec


def _completed(site: Site, shared: Worker) -> Site:
    merged = msgspec.to_builtins(shared) | msgspec.to_builtins(site)
    merged["hyperparameters"] = shared.hyperparameters | site.hyperparameters
    merged["template"] = overlay(shared.template, site.template)
    text = msgspec.json.encode(merged).replace(b"{site}", site.name.encode())
    try:
        return msgspec.json.decode(text, type=Site)
    except msgspec.ValidationError as error:
        raise InputError(f"Site '{site.name}' is not valid: {error}. Shorten its name.") from None


def _check_site(site: Site, outside: Outside | None, analysis: str | None) -> None:
    if (site.external or site.use_outside_address) and outside is None:
        raise InputError(f"Site '{site.name}' joins from outside. Give outside.address.")
    if analysis:
        if not site.external and (site.estimator or not (site.train_data and site.state_claim)):
            raise InputError(
                f"In an analysis, site '{site.name}' needs trainData, no estimator, and a "
                "stateClaim, in which its count of answered queries outlives its pod."
            )
    elif not (site.external or (site.estimator and (site.train_data or site.valid_data))):
        raise InputError(
            f"Site '{site.name}' needs an estimator and trainData, or validData if it only "
            "evaluates. Give them there, or in worker."
        )
    if site.data_claim and site.data_claim == site.state_claim:
        raise InputError(
            f"Site '{site.name}' has one claim for its data, which is read-only, and its state. "
            "Give another stateClaim."
        )
    _check_keywords(site.hyperparameters)
    given = settings_in(site)
    try:
        for kind in (ReadingSettings, PolicySettings):
            names = given.keys() & {each.name for each in dataclasses.fields(kind)}
            kind(**{name: given[name] for name in names})
    except InputError as error:
        raise InputError(f"Site '{site.name}' is not valid: {error}") from None


def _check_state(site: Site, *, is_masked: bool) -> None:
    """Raise `InputError` if a site needs a persistent volume for its state, and has none.

    Secure aggregation and a privacy ledger both need one. Without it, a restarted pod would forget
    which secrets it has revealed, or how much privacy budget it has spent.
    """
    ledger = settings_in(site).get("ledger")
    if site.external or not (is_masked or ledger):
        return
    if not site.state_claim:
        raise InputError(
            f"Site '{site.name}' needs a stateClaim, in which its "
            f"{'ledger outlives' if ledger else 'seals of secureAggregation outlive'} its pod."
        )
    if ledger and not posixpath.normpath(ledger).startswith("/state/"):
        raise InputError(
            f"The ledger of site '{site.name}' is outside its stateClaim. Give /state/ledger."
        )


def _check_privacy_key(section: Pod, store: Store) -> None:
    """Raise `InputError` unless the aggregator's `privacy_key` is secret and outlives its pod."""
    if section.state_claim and section.state_claim == store.claim:
        raise InputError(
            "The aggregator's stateClaim is the store's claim, whose readers must not see a "
            "privacyKey. Give another stateClaim."
        )
    if not (key := settings_in(section).get("privacy_key")):
        return
    # Laid over an empty pod, a malformed template is refused with an explanation.
    empty = {"spec": {"containers": [{"name": "aggregator", "volumeMounts": []}]}}
    main = overlay(empty, section.template)["spec"]["containers"][0]
    folders = [mount.get("mountPath") for mount in main["volumeMounts"]]
    folders += ["/state"] if section.state_claim else []
    if not any(PurePosixPath(posixpath.normpath(key)).is_relative_to(str(f)) for f in folders):
        raise InputError(
            f"The privacyKey {printable(key, 80)} is on no volume that outlives the pod. Give the "
            "aggregator a stateClaim, and /state/privacy.key as its privacyKey."
        )


def _check_keywords(keywords: Object) -> None:
    for key in keywords:
        if not key.isidentifier():
            raise InputError(
                f"'{printable(key, 80)}' cannot be a parameter. "
                "Write a Python name, such as learning_rate."
            )

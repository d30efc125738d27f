"""The Kubernetes operator, which watches FederatedLearningJobs and runs a reconciler for each."""

import asyncio
import logging
import re
from contextlib import suppress
from typing import Any

import kopf
from kubernetes.client import ApiClient
from kubernetes.client.rest import should_bypass_proxies
from prometheus_client import CollectorRegistry

from sedna_like.errors import InputError, SednaLikeError, UnavailableError
from sedna_like.k8s.api import MANAGER, Api, ApiRefusedError, NotFoundError, load_configuration
from sedna_like.k8s.images import Images
from sedna_like.k8s.objects import Object
from sedna_like.k8s.reconciler import Reconciler
from sedna_like.k8s.resource import API_VERSION, KIND, PLURAL
from sedna_like.monitoring import serving_metrics
from sedna_like.settings.address import Address

logger = logging.getLogger(__name__)

ACTIVE_SECONDS = 2
IDLE_SECONDS = 10


def run_operator(namespace: str | None, images: Images, metrics_listen: str | None) -> None:
    """Run the Kubernetes operator until it is stopped, for one `namespace` or else for all."""
    # kopf would take a list or a wildcard as a pattern, and then watch nothing.
    if namespace is not None and not re.fullmatch("[-a-z0-9]+", namespace):
        raise InputError(f"namespace is {namespace!r}. Give one namespace, or none to serve all.")
    if metrics_listen is not None:
        Address.parse(metrics_listen, "metrics_listen")
    connection = ApiClient(load_configuration())
    _check_access(Api(connection, namespace))
    with serving_metrics(CollectorRegistry(), metrics_listen, None):
        try:
            _watch(connection, namespace, images)
        except kopf.LoginError as error:
            raise UnavailableError(
                "The API server no longer accepts the operator's credentials. "
                "Renew them, and start it again."
            ) from error
        except Exception as error:  # kopf keeps the classes of its other errors private
            raise UnavailableError(
                f"Cannot go on watching {PLURAL}: {error}. "
                "Check that the chart is installed, and start the operator again."
            ) from error


def _watch(connection: ApiClient, namespace: str | None, images: Images) -> None:
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(_login)
    # Not a kopf timer, whose finalizer would block a deletion while the operator is away.
    kopf.on.event(API_VERSION, PLURAL, registry=registry)(_Followers(connection, images).notice)
    settings = kopf.OperatorSettings()
    # Each of these would need rights beyond the chart's Role.
    settings.scanning.disabled = True
    settings.posting.enabled = False
    logger.info("Watching %s in %s.", PLURAL, f"'{namespace}'" if namespace else "all namespaces")
    kopf.run(
        registry=registry,
        settings=settings,
        standalone=True,
        # Or kopf looks up the user's name, and fails: a pod's user is only a number.
        identity=MANAGER,  # type: ignore[arg-type]
        clusterwide=namespace is None,
        namespaces=[namespace] if namespace else [],
    )


class _Followers:
    """The operator's background tasks, each of which keeps reconciling one FederatedLearningJob."""

    def __init__(self, connection: ApiClient, images: Images) -> None:
        self._connection = connection
        self._images = images
        self._following: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}

    async def notice(self, event: kopf.RawEvent, **_: Any) -> None:
        resource: Any = event["object"]
        metadata = resource["metadata"]
        if (uid := metadata["uid"]) not in self._following:
            edited = asyncio.Event()
            self._following[uid] = asyncio.create_task(self._follow(metadata, edited)), edited
        elif metadata["generation"] != resource.get("status", {}).get("observedGeneration"):
            self._following[uid][1].set()

    async def _follow(self, metadata: Object, edited: asyncio.Event) -> None:
        namespace, name, uid = metadata["namespace"], metadata["name"], metadata["uid"]
        reconciler = Reconciler(Api(self._connection, namespace), name, uid, self._images)
        # It polls, because a round's progress is in the metrics, which cannot be watched. That is
        # also how it ends: kopf does not report a deletion that falls between two watches.
        while not reconciler.is_deleted:
            edited.clear()
            try:
                is_active = await asyncio.to_thread(reconciler.reconcile)
            except Exception as error:
                is_ours = isinstance(error, SednaLikeError)
                logger.warning("%s/%s: %s", namespace, name, error, exc_info=not is_ours)
                is_active = is_ours
            with suppress(TimeoutError):
                async with asyncio.timeout(ACTIVE_SECONDS if is_active else IDLE_SECONDS):
                    await edited.wait()
        del self._following[uid]


def _check_access(api: Api) -> None:
    """Raise `InputError` unless the operator can list the cluster's FederatedLearningJobs.

    Listing fails if the custom resource is not installed, or if permission is denied. Without this
    check kopf, the operator framework, would wait for ever.
    """
    try:
        api.find(KIND, limit="1")
    except ApiRefusedError as error:
        remedy = (
            "Install the chart, which defines the resource."
            if isinstance(error, NotFoundError)
            else "Give --namespace, or use credentials with the rights of the chart's Role."
        )
        raise InputError(f"Cannot list {PLURAL}: {error}. {remedy}") from error


def _login(**_: Any) -> kopf.ConnectionInfo:
    """Return the Kubernetes cluster's address and credentials to kopf, the operator framework.

    kopf calls this again when the credentials expire. Its built-in login is not used, because that
    would prefer a pod's token to KUBECONFIG.
    """
    configuration = load_configuration()
    authorization = configuration.get_api_key_with_prefix("BearerToken") or ""
    scheme, _space, token = authorization.partition(" ")
    is_direct = should_bypass_proxies(configuration.host, configuration.no_proxy or "")
    return kopf.ConnectionInfo(
        server=configuration.host,
        ca_path=configuration.ssl_ca_cert,
        insecure=not configuration.verify_ssl,
        scheme=scheme or None,
        token=token or None,
        certificate_path=configuration.cert_file,
        private_key_path=configuration.key_file,
        proxy_url=None if is_direct else configuration.proxy,
    )

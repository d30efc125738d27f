"""A small client of the Kubernetes API server that sends and returns plain JSON."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import urllib3
from kubernetes import client, config

from sedna_like.errors import InputError, SednaLikeError, UnavailableError
from sedna_like.k8s.objects import Object
from sedna_like.k8s.resource import API_VERSION, KIND, PLURAL

TIMEOUT_SECONDS = 15
MANAGER = "sedna-like"

_PLACES = {
    KIND: (f"/apis/{API_VERSION}", PLURAL),
    "ConfigMap": ("/api/v1", "configmaps"),
    "Event": ("/api/v1", "events"),
    "Job": ("/apis/batch/v1", "jobs"),
    "NetworkPolicy": ("/apis/networking.k8s.io/v1", "networkpolicies"),
    "PersistentVolumeClaim": ("/api/v1", "persistentvolumeclaims"),
    "Pod": ("/api/v1", "pods"),
    "Secret": ("/api/v1", "secrets"),
    "Service": ("/api/v1", "services"),
}
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"


class ApiRefusedError(SednaLikeError):
    """The Kubernetes API server refused a request, so repeating it would not help."""


class NotFoundError(ApiRefusedError):
    """The Kubernetes API server answered 404: the requested object does not exist."""


def is_in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and not os.environ.get("KUBECONFIG")


def load_configuration() -> client.Configuration:
    configuration = client.Configuration()
    load: Any = config.load_incluster_config if is_in_pod() else config.load_kube_config
    try:
        load(client_configuration=configuration)
    except config.ConfigException as error:
        raise InputError(
            f"Cannot find a cluster: {str(error).rstrip('.')}. Set KUBECONFIG, or run in a pod."
        ) from error
    configuration.retries = 0
    return configuration


@dataclass(frozen=True)
class Api:
    """A client of the Kubernetes API server, for one namespace."""

    connection: client.ApiClient
    namespace: str | None
    """The Kubernetes namespace of all requests. None means all, which only `find` supports."""

    def get(self, kind: str, name: str, *, metadata_only: bool = False) -> Object | None:
        accept = _METADATA_ONLY if metadata_only else "application/json"
        try:
            return dict(json.loads(self._call("GET", kind, name, accept=accept)))
        except NotFoundError:
            return None

    def find(self, kind: str, **query: str) -> list[Object]:
        return list(json.loads(self._call("GET", kind, query=query))["items"])

    def create(self, body: Object) -> None:
        self._call("POST", body["kind"], body=body)

    def apply(self, body: Object, subresource: str = "") -> None:
        self._call(
            "PATCH",
            body["kind"],
            f"{body['metadata']['name']}/{subresource}",
            query={"fieldManager": MANAGER, "force": "true"},
            body=body,
            content_type="application/apply-patch+yaml",
        )

    def delete(self, kind: str, name: str) -> None:
        """Delete a Kubernetes object, if it exists, after the objects that it owns.

        The object stays until they have gone, so a replacement Job never runs beside the old pods.
        """
        with suppress(NotFoundError):
            self._call("DELETE", kind, name, query={"propagationPolicy": "Foreground"})

    def fetch_from_pod(self, pod: str, port: int, path: str) -> bytes:
        return self._call("GET", "Pod", f"{pod}:{port}/proxy{path}", accept="*/*")

    def _call(
        self,
        method: str,
        kind: str,
        name: str = "",
        *,
        query: dict[str, str] | None = None,
        body: Object | None = None,
        accept: str = "application/json",
        content_type: str = "application/json",
    ) -> bytes:
        root, plural = _PLACES[kind]
        scope = f"/namespaces/{self.namespace}" if self.namespace else ""
        request = self.connection.param_serialize(
            method,
            f"{root}{scope}/{plural}/{name}".rstrip("/"),
            query_params=list((query or {}).items()),
            header_params={"Accept": accept, "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        host = self.connection.configuration.host
        try:
            response: Any = self.connection.call_api(*request, _request_timeout=TIMEOUT_SECONDS)
            content: bytes = response.read()
        except (urllib3.exceptions.HTTPError, client.ApiException) as error:
            raise UnavailableError(f"Cannot reach the API server at {host}: {error}.") from error
        if response.status < 300:
            return content
        message = _message_in(content)
        # An apply that does not fit the object's schema is answered with 500.
        if response.status in (409, 429) or (response.status >= 500 and "typed" not in message):
            raise UnavailableError(f"The API server at {host} answers: {message}.")
        raise (NotFoundError if response.status == 404 else ApiRefusedError)(message)


def _message_in(content: bytes) -> str:
    """Return the error message in an API response, which is plain text if a proxy answered."""
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return content.decode(errors="replace").strip()

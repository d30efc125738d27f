"""Stands in for cluster DNS and kube-proxy: a Service's name leads to a ready pod on loopback."""

import re
import threading

from tests.support.proxy import Proxy
from tests.support.relay import Relay

LOAD_BALANCER = "federated.example.test"
"""The made-up host at which the LoadBalancer Service of a namespace is reached."""


class Services:
    def __init__(self, cluster, pods):
        self._cluster = cluster
        self._pods = pods
        self._relays = {}
        self._lock = threading.Lock()

    def proxy_url(self, namespace):
        """gRPC asks a proxy for a name, and so still checks that name against the certificate."""
        relay = self._relay(namespace, lambda: Proxy(_Routes(self, namespace)))
        return f"http://{relay.address}"

    def with_local_urls(self, namespace, text):
        """Replace http://SERVICE:PORT, for clients that use no proxy."""

        def local(match):
            relay = self._relay(
                (namespace, match[1]), lambda: _Forwarder(self, namespace, match[1])
            )
            return f"http://{relay.address}"

        return re.sub(r"http://([a-z][-a-z0-9]*:\d+)", local, text)

    def resolve(self, namespace, target):
        """Return the address of a ready pod behind HOST:PORT, or None."""
        host, _, port = target.rpartition(":")
        for service in self._cluster.call("GET", f"/api/v1/namespaces/{namespace}/services")[
            "items"
        ]:
            spec = service["spec"]
            is_outside = host == LOAD_BALANCER and spec["type"] == "LoadBalancer"
            targets = [each["targetPort"] for each in spec["ports"] if each["port"] == int(port)]
            if not targets or not (is_outside or host == service["metadata"]["name"]):
                continue
            for pod in list(self._pods.values()):
                is_selected = spec["selector"].items() <= pod.manifest["metadata"]["labels"].items()
                if pod.namespace == namespace and pod.is_ready and is_selected:
                    return pod.address(targets[0])
        return None

    def close(self):
        for relay in self._relays.values():
            relay.close()

    def _relay(self, key, create):
        with self._lock:
            if key not in self._relays:
                self._relays[key] = create()
            return self._relays[key]


class _Routes:
    def __init__(self, services, namespace):
        self.get = lambda target: services.resolve(namespace, target)

    def __contains__(self, target):
        return self.get(target) is not None


class _Forwarder(Relay):
    def __init__(self, services, namespace, target):
        self.destination = lambda _: services.resolve(namespace, target)
        super().__init__(target)

"""One cluster for all of these tests, with the chart installed as it comes."""

import signal
from contextlib import ExitStack

import pytest

from tests.support.cluster import CHART, Cluster
from tests.support.kubelet import Kubelet
from tests.support.resources import Namespace
from tests.support.waiting import wait_until


@pytest.fixture(scope="session")
def kubelet(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    with ExitStack() as stack:
        stack.callback(cluster.stop)
        cluster.start_api_server()
        cluster.helm("install", "sedna-like", CHART, "-n", cluster.new_namespace("sedna-like"))
        cluster.start_controllers()
        kubelet = Kubelet(cluster)
        stack.callback(kubelet.stop)
        [operator] = wait_until(lambda: kubelet.pods_of("sedna-like"), "the operator's pod")
        wait_until(lambda: operator.is_ready or len(operator.processes) > 1, "the operator")
        assert operator.is_ready, operator.log
        yield kubelet


@pytest.fixture(scope="session")
def cluster(kubelet):
    return kubelet.cluster


@pytest.fixture
def namespace(cluster, kubelet):
    namespace = Namespace(cluster, kubelet)
    yield namespace
    print(namespace.describe())
    namespace.kubectl("delete", "federatedlearningjobs,deployments,jobs", "--all", "--wait=false")


@pytest.fixture
def unserved(namespace, kubelet):
    """A namespace, while the cluster's own operator is paused."""
    [operator] = kubelet.pods_of("sedna-like")
    operator.signal(signal.SIGSTOP)
    yield namespace
    operator.signal(signal.SIGCONT)

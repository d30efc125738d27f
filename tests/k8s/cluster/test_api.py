"""What the operator assumes of the API server."""

import pytest
from kubernetes.client import ApiClient, Configuration
from kubernetes.config import new_client_from_config

from sedna_like.errors import UnavailableError
from sedna_like.k8s.api import Api
from sedna_like.k8s.images import Images
from sedna_like.k8s.names import JOB_LABEL
from sedna_like.k8s.objects import is_terminating
from sedna_like.k8s.reconciler import Reconciler
from tests.support.resources import resource
from tests.support.waiting import free_address, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]


@pytest.fixture
def api(cluster, unserved):
    return Api(new_client_from_config(str(cluster.kubeconfig)), unserved.name)


def reconciler_of(api, namespace, **worker):
    """Apply a job whose pods wait for their code, and so start no process."""
    absent = {"configMap": "absent"}
    namespace.apply(resource(["a"], aggregator=absent, worker=absent | worker))
    uid = namespace.get("federatedlearningjobs", "job")["metadata"]["uid"]
    return Reconciler(api, "job", uid, Images())


def test_deleting_a_job_waits_for_its_pod(api, unserved):
    lingering = {"metadata": {"finalizers": ["example.test/hold"]}}
    reconciler_of(api, unserved, template=lingering).reconcile()
    wait_until(lambda: unserved.get("jobs", "job-worker-a")["status"].get("active"), "its pod")
    api.delete("Job", "job-worker-a")
    wait_until(
        lambda: any(map(is_terminating, unserved.find("pods").values())), "the pod to be told"
    )
    assert "job-worker-a" in unserved.find("jobs")


def test_a_strangers_job_with_our_label_is_left_alone(api, unserved):
    pod = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "theirs"}]}
    metadata = {"name": "theirs", "labels": {JOB_LABEL: "job"}}
    spec = {"suspend": True, "template": {"spec": pod}}
    api.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})
    reconciler_of(api, unserved).reconcile()
    staying = [name for name, each in unserved.find("jobs").items() if not is_terminating(each)]
    assert staying == ["job-aggregator", "job-worker-a", "theirs"]


def test_deleting_what_has_just_gone_is_no_error(api):
    api.delete("PersistentVolumeClaim", "never-made")
    assert api.get("PersistentVolumeClaim", "never-made") is None


def test_a_conflict_and_a_server_that_is_away_are_not_blamed_on_the_spec(api):
    with pytest.raises(UnavailableError, match="already exists"):
        api.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "code"}})
    away = ApiClient(Configuration(host=f"https://{free_address()}", retries=0))
    with pytest.raises(UnavailableError, match="Cannot reach the API server"):
        Api(away, api.namespace).get("ConfigMap", "code")


def test_a_reconciler_leaves_a_successor_of_the_same_name_alone(api, unserved):
    reconciler = reconciler_of(api, unserved)
    unserved.kubectl("delete", "flj", "job")
    unserved.apply(resource())
    reconciler.reconcile()
    assert reconciler.is_deleted
    assert not unserved.find("secrets")

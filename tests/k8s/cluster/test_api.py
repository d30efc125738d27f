"""What the operator assumes of the API server."""

import pytest
from kubernetes.client import ApiClient, Configuration
from kubernetes.config import new_client_from_config

from sedna_like.errors import UnavailableError
from sedna_like.k8s.api import Api
from sedna_like.k8s.images import Images
from sedna_like.k8s.reconciler import Reconciler
from tests.support.resources import resource
from tests.support.waiting import free_address

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]


@pytest.fixture
def api(cluster, unserved):
    return Api(new_client_from_config(str(cluster.kubeconfig)), unserved.name)


def test_deleting_what_has_just_gone_is_no_error(api, unserved):
    api.delete("PersistentVolumeClaim", "never-made")
    assert api.get("PersistentVolumeClaim", "never-made") is None


def test_a_conflict_and_a_server_that_is_away_are_not_blamed_on_the_spec(api):
    with pytest.raises(UnavailableError, match="already exists"):
        api.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "code"}})
    away = ApiClient(Configuration(host=f"https://{free_address()}", retries=0))
    with pytest.raises(UnavailableError, match="Cannot reach the API server"):
        Api(away, api.namespace).get("ConfigMap", "code")


def test_a_reconciler_leaves_a_successor_of_the_same_name_alone(api, unserved):
    unserved.apply(resource())
    uid = unserved.get("federatedlearningjobs", "job")["metadata"]["uid"]
    unserved.kubectl("delete", "flj", "job")
    unserved.apply(resource())
    reconciler = Reconciler(api, "job", uid, Images())
    reconciler.reconcile()
    assert reconciler.is_deleted
    assert not unserved.find("secrets")

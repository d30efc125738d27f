"""What `kubectl apply` refuses, `render` refuses too."""

import pytest
import yaml

from sedna_like.errors import InputError
from sedna_like.k8s.resource import FederatedJob
from tests.support.resources import resource

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]

DRY_RUN = ("apply", "--dry-run=server", "-o", "yaml", "-f", "-")
MISTAKES = [
    (resource(aggregator={"runds": 3}), "runds"),
    (resource(aggregator={"rounds": "ten"}), "rounds"),
    (resource(aggregator={"rounds": 0}), "rounds"),
    (resource(aggregator={"roundTimeout": 0}), "roundTimeout"),
    (resource(aggregator={"quorum": 3}), "quorum"),
    (resource(aggregator={"strategy": "fedadma"}), "fedadam"),
    (resource(aggregator={"compression": "int4"}), "compression"),
    (resource(aggregator={"patience": 2}), "max:accuracy"),
    (resource(aggregator={"insecure": True}), "insecure"),
    (
        resource(aggregator={"hyperparameters": {"a": 1}, "hyperparameterSchedule": "a.py:b"}),
        "either hyperparameters",
    ),
    (resource(worker={"estimator": "model.py"}), "estimator"),
    (resource(worker={"estimator": None}), "estimator"),
    (resource(worker={"useOutsideAddress": True}), "outside.address"),
    (resource([{"name": "a", "dataclaim": "x"}]), "dataclaim"),
    (resource([{"name": "a", "external": True}]), "outside.address"),
    (resource(["Clinic_1"]), "name"),
    (resource(["a", "a"]), "name"),
    (resource([]), "sites"),
    (resource(name="1st"), "name"),
    (resource(name="x" * 53), "name"),
    (resource(store={"claim": "store-{site}"}), "claim"),
    (resource(store={}), "url or a claim"),
    (resource(store={"url": "s3://models"}), "credentialsSecret"),
    (resource(store={"url": "models", "credentialsSecret": "keys"}), "url"),
    (resource(outside={"address": "example.test"}), "address"),
]


@pytest.mark.parametrize(("mistaken", "word"), MISTAKES, ids=[word for _, word in MISTAKES])
def test_a_mistake_is_refused(cluster, mistaken, word):
    assert word in cluster.kubectl(*DRY_RUN, stdin=yaml.safe_dump(mistaken), succeeds=False)
    with pytest.raises(InputError, match=word):
        FederatedJob.parse(mistaken)


def test_defaults_are_filled_in_and_mean_what_their_absence_does(cluster):
    given = resource()
    del given["spec"]["aggregator"]
    stored = yaml.safe_load(cluster.kubectl(*DRY_RUN, stdin=yaml.safe_dump(given)))
    assert (stored["spec"]["aggregator"]["rounds"], stored["spec"]["backoffLimit"]) == (10, 6)
    with_defaults, without = FederatedJob.parse(stored), FederatedJob.parse(given)
    assert with_defaults.settings == without.settings
    assert with_defaults.spec.sites == without.spec.sites

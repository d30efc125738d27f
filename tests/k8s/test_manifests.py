import base64
import copy
import re

import pytest
from cryptography import x509

from sedna_like.cli.app import app
from sedna_like.cli.flags import parse_pairs
from sedna_like.errors import InputError
from sedna_like.k8s.images import Images
from sedna_like.k8s.keys import issue_keys
from sedna_like.k8s.manifests import manifests
from sedna_like.k8s.resource import (
    LEFT_TO_VARIABLES,
    SET_BY_MANIFESTS,
    Aggregator,
    FederatedJob,
    Worker,
)
from sedna_like.settings.address import Address
from sedna_like.settings.reading import ReadingSettings
from sedna_like.transport.certificates import hosts_of, name_of
from tests.support.processes import ROOT
from tests.support.resources import resource

BUCKET = {"url": "s3://models/fl", "credentialsSecret": "keys", "endpoint": "https://s3.test"}


def objects_of(given):
    job = FederatedJob.parse(given)
    found = manifests(job, issue_keys(job), Images())
    by_name = {f"{each['kind']}/{each['metadata']['name']}": each for each in found}
    assert len(by_name) == len(found)
    return by_name


def pod_of(objects, name):
    return objects[f"Job/{name}"]["spec"]["template"]["spec"]


def read_by_command(objects, name):
    given = pod_of(objects, name)["containers"][0]["args"]
    tokens = app.meta.parse_args([each.replace("$(POD_IP)", "fd00::7") for each in given])[1].args
    return app.parse_args(tokens)[1].kwargs


def sources_of(pod):
    return {volume["name"]: volume for volume in pod["volumes"]}


def test_the_same_arguments_give_the_same_objects_and_are_left_unchanged():
    given = resource(worker={"template": {"spec": {"containers": [{"name": "worker"}]}}})
    before, job = copy.deepcopy(given), FederatedJob.parse(given)
    keys = issue_keys(job)
    first = copy.deepcopy(manifests(job, keys, Images()))
    assert manifests(job, keys, Images()) == first
    assert (given, job) == (before, FederatedJob.parse(before))
    assert [each["kind"] for each in first] == [
        *["Secret"] * 4,
        "NetworkPolicy",
        "Service",
        *["Job"] * 3,
    ]


def test_a_pod_has_only_its_own_key_and_only_the_aggregator_has_the_stores():
    objects = objects_of(resource(store=BUCKET))
    for site in "ab":
        pod = pod_of(objects, f"job-worker-{site}")
        [secret] = [
            volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume
        ]
        certificate = base64.b64decode(objects[f"Secret/{secret}"]["data"]["tls.crt"])
        assert name_of(x509.load_pem_x509_certificate(certificate)) == site
        assert not re.search("keys|AWS_|s3:", str(pod))
    aggregator = pod_of(objects, "job-aggregator")
    assert aggregator["containers"][0]["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert not any("authority" in str(each) for name, each in objects.items() if "Job/" in name)


def test_a_pod_can_neither_change_its_image_nor_call_the_api_server():
    objects = objects_of(resource(["a"]))
    for pod in (pod_of(objects, "job-aggregator"), pod_of(objects, "job-worker-a")):
        assert pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"] is True
        assert pod["automountServiceAccountToken"] is False


def test_the_service_leads_to_this_jobs_aggregator_alone():
    objects = objects_of(resource()) | objects_of(resource(name="other"))
    selector = objects["Service/job-aggregator"]["spec"]["selector"].items()
    pods = {name: each["spec"]["template"] for name, each in objects.items() if "Job/" in name}
    selected = [name for name, pod in pods.items() if selector <= pod["metadata"]["labels"].items()]
    assert selected == ["Job/job-aggregator"]


def test_a_site_takes_what_is_shared_and_overrides_it():
    shared = {"node": "box-{site}", "stateClaim": "state", "hyperparameters": {"a": [1], "b": 2}}
    sites = ["x", {"name": "y", "node": "big", "image": "mine", "hyperparameters": {"a": [3]}}]
    objects = objects_of(resource(sites, worker=shared))
    x, y = pod_of(objects, "job-worker-x"), pod_of(objects, "job-worker-y")
    assert [pod["nodeSelector"]["kubernetes.io/hostname"] for pod in (x, y)] == ["box-x", "big"]
    assert [pod["containers"][0]["image"] for pod in (x, y)] == [Images().worker_image, "mine"]
    assert y["containers"][0]["args"][-2:] == ["--param=a=[3]", "--param=b=2"]
    assert sources_of(y)["data"]["persistentVolumeClaim"] == {"claimName": "data", "readOnly": True}
    assert sources_of(y)["state"]["persistentVolumeClaim"] == {"claimName": "state"}


def test_a_template_adds_to_the_pod_and_every_container_keeps_the_defaults():
    limits = {"nvidia.com/gpu": 1, "memory": "256Mi"}
    shared = {"tolerations": [{"key": "edge"}], "initContainers": [{"name": "fetch"}]}
    own = {
        "containers": [{"name": "worker", "resources": {"limits": limits}}],
        "volumes": [{"name": "data", "nfs": {"server": "nas", "path": "/"}}],
    }
    labels = {"labels": {"team": "x", "sedna-like.io/site": "another"}}
    site = {"name": "a", "template": {"metadata": labels, "spec": own}}
    objects = objects_of(resource([site], worker={"template": {"spec": shared}}))
    pod = pod_of(objects, "job-worker-a")
    [main], [fetch] = pod["containers"], pod["initContainers"]
    assert main["resources"] == {"requests": {"cpu": "500m", "memory": "256Mi"}, "limits": limits}
    assert (fetch["image"], fetch["securityContext"]) == (main["image"], main["securityContext"])
    assert set(fetch["resources"]["requests"]) == {"cpu", "memory"}
    assert [each["key"].split("/")[-1] for each in pod["tolerations"]] == [
        "unreachable",
        "not-ready",
        "edge",
    ]
    assert not any("tolerationSeconds" in each for each in pod["tolerations"])
    assert sources_of(pod)["data"] == own["volumes"][0]
    labels = objects["Job/job-worker-a"]["spec"]["template"]["metadata"]["labels"]
    assert (labels["team"], labels["sedna-like.io/site"]) == ("x", "a")


def test_a_label_may_have_the_name_of_a_list():
    words = {"env": "prod", "ports": "none"}
    template = {
        "metadata": {"labels": words, "annotations": words},
        "spec": {"nodeSelector": words},
    }
    objects = objects_of(resource(worker={"node": "box", "template": template}))
    pod = objects["Job/job-worker-a"]["spec"]["template"]
    assert pod["spec"]["nodeSelector"] == {"kubernetes.io/hostname": "box", **words}
    assert all(words.items() < pod["metadata"][key].items() for key in ("labels", "annotations"))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"containers": [{"name": "wroker"}]}, "name it 'worker'"),
        ({"containers": {"name": "worker"}}, "list of objects"),
        ({"containers": [{"image": "mine"}]}, "needs a name"),
        ({"containers": [{"name": "worker", "resources": {"limits": None}}]}, "must be an object"),
        (None, "must be an object"),
    ],
)
def test_a_mistaken_template_is_explained(spec, message):
    with pytest.raises(InputError, match=message):
        objects_of(resource(worker={"template": {"spec": spec}}))


def test_the_command_reads_back_what_the_resource_says():
    values = {"rate": 1e-3, "on": True, "text": "true", "layers": [1, {"a": None}], "x": "a b=c"}
    given = {"roundTimeout": 1.5, "keepLast": 2, "compression": "int8", "hyperparameters": values}
    given |= {"classes": ["-a b", "[1]"], "standardize": False}
    reading = {
        "label": "y",
        "ignore": ["id", "name"],
        "pixelRange": [-1, 1],
        "imageSize": [8, 9],
        "fineTuneFrom": "/data/base.keras",
    }
    objects = objects_of(resource(aggregator=given, worker={"hyperparameters": values, **reading}))
    read = {name: read_by_command(objects, name) for name in ("job-aggregator", "job-worker-a")}
    assert [parse_pairs(each["param"], "--param") for each in read.values()] == [values] * 2
    settings = read["job-aggregator"]["settings"]
    assert (settings.round_timeout, settings.keep_last, settings.compression) == (1.5, 2, "int8")
    assert (settings.listen, settings.workers, settings.insecure) == ("[fd00::7]:7363", 2, False)
    assert (settings.classes, settings.standardize) == (("-a b", "[1]"), False)
    assert read["job-worker-a"]["settings"].aggregator == "job-aggregator:7363"
    assert read["job-worker-a"]["backend_settings"].fine_tune_from == "/data/base.keras"
    assert read["job-worker-a"]["reading"] == ReadingSettings(
        label="y", ignore=("id", "name"), pixel_range=(-1, 1), image_size=(8, 9)
    )


def test_a_schedule_reaches_the_aggregator():
    objects = objects_of(resource(aggregator={"hyperparameterSchedule": "plan.py:decay"}))
    assert read_by_command(objects, "job-aggregator")["settings"].hyperparameters == "plan.py:decay"


def test_a_setting_without_a_field_is_left_to_its_variable(monkeypatch):
    monkeypatch.setenv("SEDNA_LIKE_INTRA_OP_THREADS", "2")
    read = read_by_command(objects_of(resource()), "job-worker-a")
    assert read["backend_settings"].intra_op_threads == 2


@pytest.mark.parametrize(("command", "section"), [("aggregator", Aggregator), ("worker", Worker)])
def test_the_resource_has_a_field_for_every_flag(command, section):
    arguments = app[command].assemble_argument_collection()
    flags = {each.name[2:].replace("-", "_") for each in arguments if each.name.startswith("--")}
    assert "give_up_after" in flags
    fields = set(section.__struct_fields__)
    assert flags - fields - SET_BY_MANIFESTS - LEFT_TO_VARIABLES <= {
        "analysis",  # Each worker gets the aggregator's.
        "param",
        "strategy_param",
        "dry_run",
    }


@pytest.mark.parametrize("operator_namespace", [None, "system"])
def test_the_metrics_port_admits_only_the_operator_and_labelled_namespaces(operator_namespace):
    job = FederatedJob.parse(resource(outside={"address": "192.0.2.7:30363"}))
    found = manifests(job, issue_keys(job), Images(), operator_namespace)
    [policy] = (each["spec"] for each in found if each["kind"] == "NetworkPolicy")
    [rule] = (each for each in policy["ingress"] if {"port": 7364} in each["ports"])
    labelled, *operators = rule["from"]
    assert labelled == {"namespaceSelector": {"matchLabels": {"sedna-like.io/metrics": "allowed"}}}
    assert len(operators) == bool(operator_namespace)
    chart = (ROOT / "deploy/helm/sedna-like/templates/operator.yaml").read_text()
    for peer in operators:
        assert peer["namespaceSelector"]["matchLabels"] == {"kubernetes.io/metadata.name": "system"}
        assert all(f"{k}: {v}\n" in chart for k, v in peer["podSelector"]["matchLabels"].items())


def test_the_training_port_is_open_to_strangers_only_with_an_outside_address():
    inside = objects_of(resource())
    training, _ = inside["NetworkPolicy/job"]["spec"]["ingress"]
    [peer] = training["from"]
    labels = inside["Job/job-worker-a"]["spec"]["template"]["metadata"]["labels"]
    assert peer["podSelector"]["matchLabels"].items() <= labels.items()
    outside = objects_of(
        resource(outside={"address": "192.0.2.7:30363", "serviceType": "NodePort"})
    )
    assert outside["NetworkPolicy/job"]["spec"]["ingress"][0] == {"ports": [{"port": 7363}]}
    [port] = outside["Service/job-aggregator"]["spec"]["ports"]
    assert (port["port"], port["nodePort"]) == (7363, 30363)


def test_long_names_stay_valid_and_distinct():
    objects = objects_of(resource(["s" * 62 + "1", "s" * 62 + "2"], name="j" * 52))
    names = [each["metadata"]["name"] for each in objects.values() if each["kind"] != "Secret"]
    assert len(names) == 5
    assert max(map(len, names)) == 63


def test_only_keys_that_no_longer_fit_are_issued_again():
    keys = issue_keys(FederatedJob.parse(resource()))

    def changed(given, without=None):
        new = issue_keys(
            FederatedJob.parse(given), lambda n: {} if n == without else keys.get(n, {})
        )
        return [name for name in new if new[name] != keys.get(name)]

    assert changed(resource()) == []
    assert changed(resource("abc")) == ["job-worker-c-tls"]
    assert changed(resource(outside={"address": "fl.example.test:443"})) == ["job-aggregator-tls"]
    assert changed(resource(), without="job-worker-a-tls") == ["job-worker-a-tls"]
    assert changed(resource(), without="job-authority") == list(keys)


@pytest.mark.parametrize("host", ["FL.example.test", "192.0.2.7", "[2001:DB8:0::7]"])
def test_a_certificate_for_an_outside_address_is_made_once(host):
    job = FederatedJob.parse(resource(outside={"address": f"{host}:443"}))
    keys = issue_keys(job)
    assert issue_keys(job, keys.get) == keys


def test_a_removed_site_is_revoked_for_good_and_gets_a_new_key_if_it_returns():
    def revoked(keys):
        listed = x509.load_pem_x509_crl(keys["job-aggregator-tls"]["ca.crl"])
        return [entry.serial_number for entry in listed]

    first = issue_keys(FederatedJob.parse(resource("ab")))
    serial = x509.load_pem_x509_certificate(first["job-worker-b-tls"]["tls.crt"]).serial_number
    second = first | issue_keys(FederatedJob.parse(resource("a")), first.get, removed=["b"])
    assert revoked(second) == [serial]
    third = issue_keys(FederatedJob.parse(resource("ab")), second.get)
    assert revoked(third) == [serial]
    assert [name for name in third if third[name] != second[name]] == ["job-worker-b-tls"]


def test_a_sidecar_ends_with_the_worker_and_its_exit_is_no_failure():
    spec = {"containers": [{"name": "logs", "image": "x"}], "initContainers": [{"name": "fetch"}]}
    objects = objects_of(resource(worker={"template": {"spec": spec}}))
    pod = pod_of(objects, "job-worker-a")
    assert [each["name"] for each in pod["containers"]] == ["worker"]
    assert [each.get("restartPolicy") for each in pod["initContainers"]] == [None, "Always"]
    rules = objects["Job/job-worker-a"]["spec"]["podFailurePolicy"]["rules"]
    counted = [rule["onExitCodes"]["containerName"] for rule in rules if rule["action"] == "Count"]
    assert counted == ["fetch", "worker"]


def test_workers_dial_a_certified_name_that_no_proxy_covers():
    given = resource()
    given["metadata"]["namespace"] = "team"
    objects = objects_of(given)
    address = read_by_command(objects, "job-worker-a")["settings"].aggregator
    assert address == "job-aggregator.team.svc:7363"
    certificate = base64.b64decode(objects["Secret/job-aggregator-tls"]["data"]["tls.crt"])
    assert "job-aggregator.team.svc" in hosts_of(x509.load_pem_x509_certificate(certificate))


def test_a_pod_that_is_not_told_its_address_listens_on_all():
    arguments = pod_of(objects_of(resource()), "job-worker-a")["containers"][0]["args"]
    [listen] = [each.partition("=")[2] for each in arguments if "$(POD_IP)" in each]
    assert Address.parse(listen.replace("$(POD_IP)", "")) == ("0.0.0.0", 7364)


def test_the_user_can_be_left_to_the_cluster():
    job = FederatedJob.parse(resource())
    assert "65532" in str(manifests(job, issue_keys(job), Images())[-1]["spec"])
    pod = manifests(job, issue_keys(job), Images(any_user=True))[-1]["spec"]["template"]["spec"]
    assert set(pod["securityContext"]) == {"runAsNonRoot", "seccompProfile"}


def test_a_workers_log_reaches_the_status_only_if_it_discloses_errors():
    for worker, policy in (({}, "File"), ({"disclose": ["errors"]}, "FallbackToLogsOnError")):
        pod = pod_of(objects_of(resource(worker=worker)), "job-worker-a")
        assert pod["containers"][0]["terminationMessagePolicy"] == policy


def test_a_site_without_training_data_only_evaluates():
    sites = ["a", "b", {"name": "c", "trainData": "", "validData": "/data/rows.npz"}]
    flags = " ".join(pod_of(objects_of(resource(sites)), "job-worker-c")["containers"][0]["args"])
    assert "--valid-data" in flags and "--train-data" not in flags
    with pytest.raises(InputError, match="2 have training data"):
        objects_of(resource(sites, aggregator={"quorum": 3}))
    validation = resource(sites[2:], aggregator={"rounds": 0, "initialModel": "/store/first"})
    assert "--rounds=0" in pod_of(objects_of(validation), "job-aggregator")["containers"][0]["args"]


def test_a_bucket_needs_no_keys_if_the_aggregator_has_a_role():
    objects = objects_of(resource(store={"url": "s3://models/fl", "serviceAccount": "writer"}))
    assert pod_of(objects, "job-aggregator")["serviceAccountName"] == "writer"
    assert "serviceAccountName" not in pod_of(objects, "job-worker-a")


def test_a_privacy_key_must_outlive_its_pod_and_lie_outside_the_store():
    def parse(key, **more):
        private = {"siteEpsilon": 8, "siteDelta": 1e-5, "privacyKey": key}
        return FederatedJob.parse(resource(aggregator=private | more))

    mounted = {"name": "aggregator", "volumeMounts": [{"name": "key", "mountPath": "/key"}]}
    assert parse("/key/secret", template={"spec": {"containers": [mounted]}})
    assert parse("/state/key", stateClaim="state")
    for key, claim in [("/state/key", None), ("key", "state"), ("/state/../tmp/key", "state")]:
        with pytest.raises(InputError, match="on no volume that outlives the pod"):
            parse(key, stateClaim=claim)
    with pytest.raises(InputError, match="Give another stateClaim"):
        parse("/state/key", stateClaim="store")


def test_each_site_gets_the_jobs_analysis_with_its_settings():
    aggregator = {"rounds": None, "analysis": "trees", "hyperparameters": {"depth": 2}}
    with pytest.raises(InputError, match="no estimator, and a stateClaim"):
        objects_of(resource(aggregator=aggregator, worker={"estimator": None}))
    worker = {"estimator": None, "stateClaim": "state-{site}"}
    objects = objects_of(resource(aggregator=aggregator, worker=worker))
    given = read_by_command(objects, "job-worker-a")
    assert (given["analysis"], parse_pairs(given["param"], "--param")) == ("trees", {"depth": 2})

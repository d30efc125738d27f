"""What the operator does as a job runs and is edited."""

import base64
import json
import sys

import pytest

from sedna_like import Checkpoints
from tests.support.cluster import CHART
from tests.support.proxy import Proxy
from tests.support.relay import Relay
from tests.support.resources import MODEL, held_from, resource
from tests.support.services import LOAD_BALANCER
from tests.support.waiting import free_address, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]


def test_an_evicted_aggregator_resumes_and_the_eviction_does_not_count(namespace):
    note = "$(POD_IP) $$ 'a' {b}=\n"
    sites = [{"name": "a", "hyperparameters": {"note": note}}, {"name": "b", **held_from(2)}]
    namespace.apply(resource(sites, backoffLimit=0, worker={"stateClaim": "state"}))
    namespace.wait_for(phase="Running", round=1, workers="2/2")
    wait_until(lambda: "Waiting for b." in namespace.status()["conditions"][0]["message"])
    namespace.pods("job-aggregator")[0].evict()
    wait_until(lambda: len(namespace.pods("job-aggregator")) == 2, "another aggregator")
    namespace.release()
    assert "Degraded" not in namespace.wait_for(phase="Succeeded", round=3)
    assert "Resuming after round 1" in namespace.pods("job-aggregator")[1].log
    assert Checkpoints(namespace.store, "job").load().weights[0].tolist() == [3, 3]
    assert f"note: {note!r}" in namespace.pods("job-worker-a")[0].log
    events = namespace.kubectl("events", "--for", "federatedlearningjob/job")
    assert "The model is in the claim 'store'" in events
    assert "The aggregator has lost a pod" in events
    assert "has failed" not in events


def test_a_masked_job_trains(namespace):
    masked = {"secureAggregation": True}
    namespace.apply(resource("abc", aggregator=masked, worker={"stateClaim": "state"}))
    namespace.wait_for(phase="Succeeded", round=3)
    assert Checkpoints(namespace.store, "job").load().weights[0] == pytest.approx([3, 3])
    manifest = max((namespace.store / "job/rounds").iterdir())
    assert json.loads(manifest.read_text())["format_version"] == 4


def test_an_edit_replaces_what_it_concerns_and_keeps_the_keys(namespace):
    namespace.apply(resource(["a", {"name": "b", **held_from(1)}, "c"]))
    namespace.wait_for(workers="3/3")
    jobs, secrets = namespace.find("jobs"), namespace.secrets()
    namespace.apply(resource(["a", "b"], aggregator={"lostAfter": 2}))
    namespace.wait_for(phase="Succeeded", round=3)
    now = namespace.find("jobs")
    assert sorted(now) == ["job-aggregator", "job-worker-a", "job-worker-b"]
    kept = [name for name in now if now[name]["metadata"]["uid"] == jobs[name]["metadata"]["uid"]]
    assert kept == ["job-worker-a"]
    del secrets["job-worker-c-tls"]
    now = namespace.secrets()
    assert now["job-authority"].pop("ca.crl") == now["job-aggregator-tls"].pop("ca.crl")
    assert now == secrets


def test_the_key_of_an_external_site_goes_with_the_site(namespace):
    def apply(*names):
        sites = [{"name": name, "external": True} for name in names]
        namespace.apply(resource(sites, outside={"address": "fl.example.test:443"}))
        namespace.wait_for(workers=f"0/{len(names)}")

    def keys():
        return [name for name in namespace.secrets() if "worker" in name]

    apply("a", "b")
    assert keys() == ["job-worker-a-tls", "job-worker-b-tls"]
    apply("a")
    wait_until(lambda: keys() == ["job-worker-a-tls"], "the key to go")


def test_a_finished_job_goes_on_with_more_rounds_though_a_worker_is_still_exiting(namespace):
    sites = ["a", {"name": "b", "estimator": "model.py:Lingering"}]
    namespace.apply(resource(sites))
    namespace.wait_for(phase="Succeeded", round=3)
    namespace.apply(resource(sites, aggregator={"rounds": 5}))
    namespace.wait_for(phase="Succeeded", round=5)
    assert Checkpoints(namespace.store, "job").load().workers == {"a": 3, "b": 3}


def test_a_deleted_certificate_is_issued_again_and_its_pod_replaced(namespace):
    namespace.apply(resource(["a", {"name": "b", **held_from(2)}]))
    namespace.wait_for(round=1)
    before = namespace.secrets()
    namespace.kubectl("delete", "secret", "job-worker-a-tls")
    # Any edit spares the wait for the next full pass.
    namespace.kubectl("patch", "flj", "job", "--type=merge", "-p", '{"spec": {"backoffLimit": 5}}')
    wait_until(lambda: len(namespace.pods("job-worker-a")) == 2, "another worker")
    namespace.release()
    namespace.wait_for(phase="Succeeded", round=3)
    now = namespace.secrets()
    assert [name for name in before if now[name] != before[name]] == ["job-worker-a-tls"]
    assert len(namespace.pods()) == 4


def test_a_worker_that_missed_the_end_is_stopped_later(namespace):
    sites = ["a", {"name": "late", "dataClaim": "never-made"}]
    namespace.apply(resource(sites, aggregator={"quorum": 1, "roundTimeout": 1}))
    conditions = namespace.wait_for(phase="Succeeded")["conditions"]
    assert "job-worker-late" in namespace.find("jobs")
    conditions[0]["lastTransitionTime"] = "2020-01-01T00:00:00Z"
    long_ago = json.dumps({"status": {"conditions": conditions}})
    wait_until(lambda: namespace.get("jobs", "job-worker-a")["status"].get("completionTime"))
    namespace.kubectl("patch", "flj", "job", "--subresource=status", "--type=merge", "-p", long_ago)
    wait_until(lambda: sorted(namespace.find("jobs")) == ["job-aggregator", "job-worker-a"])


def test_the_round_is_exact_after_an_early_stop(namespace):
    stopping = {"rounds": 50, "bestMetric": "min:loss", "patience": 2}
    namespace.apply(resource(["a"], aggregator=stopping, worker={"validData": "/data/rows.npz"}))
    status = namespace.wait_for(phase="Succeeded")
    assert 0 < status["round"] == Checkpoints(namespace.store, "job").rounds()[-1] < 50


def test_sites_join_through_the_outside_address(namespace, kubelet, command, tmp_path):
    address = f"{LOAD_BALANCER}:443"
    sites = [{"name": "edge", "useOutsideAddress": True}, {"name": "afar", "external": True}]
    namespace.apply(resource(sites, outside={"address": address}))
    namespace.wait_for(workers="1/2")
    assert sorted(namespace.find("jobs")) == ["job-aggregator", "job-worker-edge"]
    for name, content in namespace.get("secrets", "job-worker-afar-tls")["data"].items():
        (tmp_path / name).write_bytes(base64.b64decode(content))
    (tmp_path / "model.py").write_text(MODEL)
    command(
        *("worker", "--job", "job", "--name", "afar", "--aggregator", address, "--tls-dir", "."),
        *("--estimator", "model.py:Adder", "--train-data", namespace.data / "rows.npz"),
        env={"https_proxy": kubelet.services.proxy_url(namespace.name), "no_proxy": ""},
    ).wait()
    namespace.wait_for(phase="Succeeded")
    assert Checkpoints(namespace.store, "job").load().workers == {"afar": 3, "edge": 3}


def test_rendered_manifests_train_without_the_operator(namespace, command, tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(resource(["y", "1e3"])))
    namespace.kubectl("apply", "-f", "-", stdin=command("render", "job.yaml").wait())
    namespace.kubectl("wait", "--for=condition=Complete", "--timeout=100s", "job/job-aggregator")
    assert not namespace.find("federatedlearningjobs")
    assert Checkpoints(namespace.store, "job").load().workers == {"1e3": 3, "y": 3}


@pytest.fixture
def behind_a_proxy(cluster, tmp_path):
    """A kubeconfig whose server only its proxy can reach."""
    hidden = free_address()
    with Proxy({hidden: cluster.address}) as proxy:
        route = {"server": f"https://{hidden}", "proxy-url": f"http://{proxy.address}"}
        yield cluster.write_kubeconfig(tmp_path / "kubeconfig", cluster.token, route)


def test_an_operator_runs_from_a_kubeconfig_as_a_user_without_a_name(
    unserved, behind_a_proxy, start
):
    nameless = "import pwd; pwd.getpwuid = {}.__getitem__; import sedna_like.__main__"
    no_names = dict.fromkeys(("LOGNAME", "USER", "LNAME", "USERNAME"), "")
    operator = start(
        *(sys.executable, "-c", nameless, "operator", "--namespace", unserved.name),
        env={"KUBECONFIG": behind_a_proxy, "no_proxy": "", **no_names},
    )
    unserved.apply(resource([{"name": "a", **held_from(2)}]))
    unserved.wait_for(phase="Running", round=1, workers="1/1")
    operator.popen.terminate()
    assert "Traceback" not in operator.wait()
    # No finalizer waits for an operator to return.
    unserved.kubectl("delete", "federatedlearningjob", "job")
    wait_until(lambda: not unserved.find("jobs"), "the Jobs to go")


def test_an_operator_for_one_namespace_needs_only_its_role(unserved, cluster):
    namespace = unserved
    values = f"watchNamespace={namespace.name},images.registry=example.test/team,images.tag=7a"
    cluster.helm("install", "own", CHART, "-n", namespace.name, "--set", values)
    namespace.apply(resource(["a"]))
    namespace.wait_for(phase="Succeeded")
    [container] = namespace.pods("job-worker")[0].manifest["spec"]["containers"]
    assert container["image"] == "example.test/team/sedna-like-worker:7a"
    account = f"--as=system:serviceaccount:{namespace.name}:own-operator"
    for denied in (["list", "secrets"], ["create", "pods"], ["get", "secrets", "-n", "default"]):
        assert namespace.kubectl("auth", "can-i", account, *denied, succeeds=False) == "no\n"
    [operator] = namespace.pods("own-operator")
    cluster.helm("uninstall", "own", "-n", namespace.name)
    assert "Traceback" not in operator.processes[-1].wait()


def test_an_operator_watches_again_after_a_cut_and_stops_when_its_token_is_void(
    unserved, cluster, command, tmp_path
):
    namespace = unserved
    namespace.kubectl("create", "serviceaccount", "own")
    account = f"--serviceaccount={namespace.name}:own"
    namespace.kubectl("create", "rolebinding", "own", "--clusterrole=cluster-admin", account)
    token = namespace.kubectl("create", "token", "own").strip()
    with Relay(cluster.address) as relay:
        route = {"server": f"https://{relay.address}"}
        kubeconfig = cluster.write_kubeconfig(tmp_path / "kubeconfig", token, route)
        operator = command(
            "operator", "--namespace", namespace.name, env={"KUBECONFIG": kubeconfig}
        )
        for _ in range(2):
            namespace.apply(resource(["a"], aggregator={"configMap": "absent"}))
            namespace.wait_for(phase="Pending")
            namespace.kubectl("delete", "flj", "job")
            relay.cut()
        namespace.kubectl("delete", "serviceaccount", "own")
        # The API server remembers a good token for a while, and only a new watch presents it.
        review = {"spec": {"token": token}}
        reviews = "/apis/authentication.k8s.io/v1/tokenreviews"
        wait_until(lambda: not cluster.call("POST", reviews, review)["status"].get("authenticated"))
        relay.cut()
        assert "Renew them" in operator.wait(1).splitlines()[-1]


def test_an_operator_that_cannot_work_says_why(cluster, command, tmp_path):
    token = cluster.kubectl("create", "token", "default").strip()
    powerless = cluster.write_kubeconfig(tmp_path / "powerless", token)
    assert "rights of the chart's Role" in command("operator", env={"KUBECONFIG": powerless}).wait(
        2
    )
    assert "Set KUBECONFIG" in command("operator", env={"KUBECONFIG": tmp_path / "none"}).wait(2)
    several = command("operator", "--namespace=a,b", env={"KUBECONFIG": cluster.kubeconfig})
    assert "Give one namespace" in several.wait(2)
    taken = f"--metrics-listen={cluster.address}"
    assert "Give another" in command(
        "operator", taken, env={"KUBECONFIG": cluster.kubeconfig}
    ).wait(2)

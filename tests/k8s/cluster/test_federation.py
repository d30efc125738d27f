"""The chart's hub and site: the API server admits them, and their pods' commands work together."""

import re
import shutil

import pytest
import urllib3
import yaml

from tests.support import images
from tests.support.cluster import CHART
from tests.support.hubs import Federation
from tests.support.jobs import finish
from tests.support.processes import ROOT
from tests.support.sites import write_site
from tests.support.waiting import free_address, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]

HUB = {"enabled": True, "tlsSecret": "hub-tls", "claim": "store"}
SITE = {"enabled": True, "tlsSecret": "north-tls", "stateClaim": "state", "claim": "data"}


@pytest.fixture
def render(cluster, tmp_path):
    def render(succeeds=True, **values):
        path = tmp_path / "values.yaml"
        path.write_text(yaml.safe_dump(values | {"operator": {"enabled": False}}))
        return cluster.helm("template", "net", CHART, "--values", path, succeeds=succeeds)

    return render


def by_kind(text):
    return {(x["kind"], x["metadata"]["name"]): x for x in yaml.safe_load_all(text) if x}


@pytest.mark.parametrize("exposed", [False, True])
def test_a_restricted_namespace_admits_both_without_any_role(cluster, render, exposed):
    text = render(hub=HUB | {"exposeConsole": exposed}, site=SITE | {"config": 'hub = "a:1"\n'})
    objects, namespace = by_kind(text), cluster.new_namespace()
    assert {kind for kind, _ in objects} == {"Deployment", "Service", "NetworkPolicy", "ConfigMap"}
    assert len(objects["Service", "net-hub"]["spec"]["ports"]) == 1 + exposed
    assert ("--http=127.0.0.1:8080" in text) != exposed
    # Pod Security is enforced on pods, and not on the Deployments that make them.
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}}
        | {"spec": each["spec"]["template"]["spec"]}
        for (kind, name), each in objects.items()
        if kind == "Deployment"
    ]
    wait_until(
        lambda: cluster.call("GET", f"/api/v1/namespaces/{namespace}/serviceaccounts/default")
    )
    everything = yaml.safe_dump_all([*objects.values(), *pods])
    everything = everything.replace("namespace: default", f"namespace: {namespace}")
    create = "create", "-n", namespace, "--dry-run=server", "--warnings-as-errors", "-f-"
    assert cluster.kubectl(*create, stdin=everything).count("created") == 7


def test_the_chart_takes_the_manuals_values(render):
    manual = (ROOT / "docs/guides/run-a-hub-or-site-on-kubernetes.md").read_text()
    hub, site = map(yaml.safe_load, re.findall(r"```yaml\n(# \w+\.yaml.*?)```", manual, re.DOTALL))
    assert by_kind(render(**hub))["Service", "net-hub"]["spec"]["type"] == "LoadBalancer"
    assert ("Deployment", "net-site") in by_kind(render(**site))


def test_values_that_would_lose_state_or_admit_anyone_are_refused(render):
    assert "needs a tlsSecret" in render(False, hub=HUB | {"tlsSecret": ""})
    assert "needs a claim" in render(False, hub=HUB | {"claim": ""})
    assert "/data/store" not in render(hub=HUB | {"claim": "", "args": ["--store=s3://bucket"]})
    assert "stateClaim" in render(False, site=SITE | {"config": "#", "stateClaim": ""})


def test_the_hub_in_its_image_runs_a_job_and_is_scraped(render, start, tmp_path):
    net, http, metrics = Federation(tmp_path), free_address(), free_address()
    site = write_site(
        tmp_path / "site", f'hub = "{net.address}"\ntls_dir = "{net.tls_dir("west")}"'
    )
    config = (site.path / "site.toml").read_text()
    monitoring = {"prometheusOperator": True}
    objects = by_kind(render(hub=HUB, site=SITE | {"config": config}, monitoring=monitoring))
    assert objects["ConfigMap", "net-site"]["data"] == {"site.toml": config}
    pods = {
        name: objects["Deployment", f"net-{name}"]["spec"]["template"] for name in ("hub", "site")
    }
    [hub], [service] = (pod["spec"]["containers"] for pod in pods.values())
    assert hub["image"].startswith("sedna-like-aggregator:")
    assert {"name": "data", "mountPath": "/data", "readOnly": True} in service["volumeMounts"]

    python = images.environment(tmp_path / "image", images.installed_by("aggregator"))
    shutil.copytree(tmp_path / "certs/aggregator", tmp_path / "tls")
    ports = {"7363": net.address, "8080": http, "9090": metrics}
    flags = [re.sub(r"=.*:(\d+)", lambda m: f"={ports[m[1]]}", each) for each in hub["args"]]
    flags = [each.replace("=/", "=") for each in flags]
    start(python, "-m", "sedna_like", *hub["command"][1:], *flags).wait_for_line("is listening")
    start(*service["command"], cwd=tmp_path / service["workingDir"][1:])
    wait_until(lambda: [each.name for each in net.list().sites] == ["west"], "the site")
    try:
        net.open()
        scraped = urllib3.request("GET", f"http://{metrics}/metrics").data.decode()
        assert 'sedna_like_hub_job_state{federated_job="risk",state="running"} 1' in scraped
        finish(net.worker("north"), net.worker("south"))
    finally:
        net.close()
    assert b"Chart: step" in urllib3.request("GET", f"http://{http}/jobs/risk/report.html").data

    labels = pods["hub"]["metadata"]["labels"].items()
    assert objects["PodMonitor", "net-hub"]["spec"]["selector"]["matchLabels"].items() <= labels
    [by_hand] = yaml.safe_load((CHART / "monitoring/scrape.yaml").read_text())["scrape_configs"]
    [selector] = by_hand["kubernetes_sd_configs"][2]["selectors"]
    assert {tuple(each.split("=")) for each in selector["label"].split(",")} <= labels

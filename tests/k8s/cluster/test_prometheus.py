"""A real Prometheus, with the shipped configuration, scrapes a running job."""

import json
import re

import pytest
import urllib3
import yaml
from prometheus_client import generate_latest

from sedna_like.inference.prometheus import EdgeMetrics
from tests.support.cluster import CHART, tool
from tests.support.resources import held_from, resource
from tests.support.waiting import free_address, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]

MONITORING = CHART / "monitoring"


@pytest.fixture
def prometheus(cluster, start, tmp_path):
    settings = yaml.safe_load((MONITORING / "scrape.yaml").read_text())
    settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    settings["rule_files"] = [str(MONITORING / "alerts.yaml")]
    for discovery in settings["scrape_configs"][0]["kubernetes_sd_configs"]:
        discovery["kubeconfig_file"] = str(cluster.kubeconfig)
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(settings))
    address = free_address()
    server = start(tool("prometheus"), f"--web.listen-address={address}")
    server.wait_for_line("Server is ready")

    def query(expression):
        url = f"http://{address}/api/v1/query"
        answer = urllib3.request("GET", url, fields={"query": expression}).json()
        assert answer["status"] == "success", (expression, answer)
        return answer["data"]["result"]

    return query


def test_every_query_has_data_and_the_slow_site_is_named(namespace, prometheus):
    sites = ["quick", {"name": "slow", **held_from(3)}]
    namespace.apply(resource(sites, worker={"validData": "/data/rows.npz"}))
    namespace.wait_for(round=2)
    variables = {
        "$namespace": namespace.name,
        "$job": "job",
        "$__rate_interval": "1m",
        "$__range": "1m",
    }

    def ask(expression):
        return prometheus(re.sub(r"\$\w+", lambda match: variables[match[0]], expression))

    def workers(expression):
        return [series["metric"]["worker"] for series in ask(expression)]

    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    panels = {p["title"]: [target["expr"] for target in p["targets"]] for p in dashboard["panels"]}
    wait_until(lambda: workers(*panels["Waiting for"]) == ["slow"], "the slow site to show")
    wait_until(lambda: workers(*panels["Time awaited"])[:1] == ["slow"], "the slow site to lead")
    wait_until(lambda: sorted(workers(*panels["Sites: connection"])) == ["quick", "slow"])
    for expression in (expression for queries in panels.values() for expression in queries):
        wait_until(lambda: ask(expression), expression)  # noqa: B023
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert variables[f"${variable['name']}"] in [each["metric"][label] for each in ask(series)]

    # That the alerts fire is tested with promtool. Here, that they ask for what exists.
    for metric in set(re.findall(r"sedna_like_\w+", (MONITORING / "alerts.yaml").read_text())):
        if metric.startswith("sedna_like_edge_"):  # A job has no edge to scrape.
            assert f"# TYPE {metric} " in generate_latest(EdgeMetrics().registry).decode()
        elif not metric.startswith("sedna_like_hub_"):  # The hub's tests scrape a hub for these.
            assert ask(metric + '{namespace="$namespace", federated_job="$job"}'), metric
    assert not ask('ALERTS{namespace="$namespace"}')

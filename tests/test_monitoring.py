import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from datetime import datetime
from urllib.request import urlopen

import numpy as np
import pytest
import yaml
from prometheus_client import generate_latest

from sedna_like.cli.app import run
from sedna_like.federated.cloud.progress import AggregatorMetrics
from sedna_like.federated.edge.connection import WorkerMetrics
from sedna_like.inference.prometheus import EdgeMetrics, ServerMetrics
from sedna_like.monitoring import serving_metrics
from sedna_like.settings.address import Address
from tests.support.cluster import CHART, tool
from tests.support.processes import ROOT
from tests.support.waiting import free_address

JSON = ("--log-format", "json", "--outcome-file", "outcome.json")


def records(output):
    return [json.loads(line) for line in output.splitlines()]


def outcome(folder):
    return json.loads((folder / "outcome.json").read_text())


@pytest.mark.slow
def test_every_line_of_a_json_log_is_an_object(command, job, tmp_path):
    arguments = ("--job", "job", "--listen", job.address, "--workers", "1", "--rounds", "2")
    aggregator = command("aggregator", *arguments, *JSON)
    job.worker("a").result()
    [stored] = [each for each in records(aggregator.wait()) if "round 2 of 2" in each["message"]]
    assert (stored["level"], stored["logger"].split(".")[0]) == ("INFO", "sedna_like")
    assert datetime.fromisoformat(stored["time"]).tzinfo
    assert outcome(tmp_path) == {"format_version": 1, "error": None, "round": 2}


@pytest.mark.slow
def test_an_error_and_its_traceback_are_one_record(command, tmp_path):
    (tmp_path / "model.py").write_text(
        "import warnings; warnings.warn('old'); raise OSError('é' * 5000)"
    )
    np.savez(tmp_path / "rows.npz", x=np.zeros((1, 1)), y=np.zeros(1))
    worker = command(
        "worker", "--job=job", "--estimator=model.py:A", "--train-data=rows.npz", *JSON
    )
    warning, error = records(worker.wait(2))
    assert (warning["level"], error["level"]) == ("WARNING", "ERROR")
    assert 'model.py", line 1' in error["traceback"]
    assert outcome(tmp_path)["error"].startswith("Cannot load model.py:A")
    assert (tmp_path / "outcome.json").stat().st_size <= 4096


@pytest.mark.slow
def test_bad_usage_a_stop_and_a_crash_are_json_too(command, start):
    [usage] = records(command("aggregator", env={"SEDNA_LIKE_LOG_FORMAT": "json"}).wait(2))
    assert "--job" in usage["message"]
    aggregator = command("aggregator", "--job", "job", "--listen", free_address(), *JSON)
    aggregator.wait_for_line("is listening")
    aggregator.popen.send_signal(signal.SIGTERM)
    assert records(aggregator.wait(1))[-1]["message"].startswith("Stopped.")
    code = "from sedna_like.monitoring import log_as_json; log_as_json(); 1 / 0"
    [crash] = records(start(sys.executable, "-c", code).wait(1))
    assert "ZeroDivisionError" in crash["traceback"]


def test_an_outcome_that_cannot_be_written_leaves_the_exit_status_alone(tmp_path, caplog):
    assert run(["history", "--outcome-file", str(tmp_path / "no/such")]) == 2
    assert "Cannot write" in caplog.text


@pytest.mark.slow
def test_each_alert_fires_when_it_should_and_only_then(start):
    cases = ROOT / "tests/k8s/alerts_test.yaml"
    start(tool("promtool"), "test", "rules", cases).wait()
    [group] = yaml.safe_load((CHART / "monitoring/alerts.yaml").read_text())["groups"]
    suites = yaml.safe_load(cases.read_text())["tests"]
    tried = [case for suite in suites for case in suite["alert_rule_test"]]
    fired = {case["alertname"] for case in tried if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in group["rules"]}


@pytest.mark.slow
@pytest.mark.parametrize("metrics", [AggregatorMetrics, WorkerMetrics, EdgeMetrics, ServerMetrics])
def test_the_names_follow_the_conventions_of_prometheus(metrics):
    exposition = generate_latest(metrics().registry)
    subprocess.run([tool("promtool"), "check", "metrics"], input=exposition, check=True)


@pytest.mark.slow
def test_prometheus_accepts_the_manuals_configuration(start, tmp_path):
    guide = (ROOT / "docs/guides/monitor-a-job.md").read_text()
    [block] = re.findall(r"```yaml\n(.*?)```", guide, re.DOTALL)
    (tmp_path / "prometheus.yml").write_text(block)
    assert "SUCCESS" in start(tool("promtool"), "check", "config", "prometheus.yml").wait()


def test_the_manual_lists_every_metric():
    reference = (ROOT / "docs/reference/monitoring.md").read_text()
    listed = set(re.findall(r"`(\w+?)(?:_total)?[`{]", reference))
    registries = AggregatorMetrics().registry, WorkerMetrics().registry
    names = {family.name for registry in registries for family in registry.collect()}
    assert {name.removeprefix("sedna_like_") for name in names} <= listed


def test_callers_that_stall_or_send_endless_headers_make_way_for_a_scrape(monkeypatch, capsys):
    monkeypatch.setattr("sedna_like.monitoring._MOST_SCRAPERS", 2)
    address = free_address()
    with serving_metrics(ServerMetrics().registry, address, None), ExitStack() as stack:
        oldest, _, endless = (
            stack.enter_context(socket.create_connection(Address.parse(address), 60))
            for _ in range(3)
        )
        assert oldest.recv(1) == b""
        with suppress(ConnectionError):
            endless.sendall(b"GET / HTTP/1.1\r\n" + b"Name: %b\r\n" % (b"x" * 8000) * 9)
            assert endless.recv(1) == b""
        assert b"sedna_like_server_queued_requests" in urlopen(f"http://{address}/metrics").read()
    assert not capsys.readouterr().err

"""The files under deploy/ agree with the package, and with each other."""

import re
import shutil
import sys

import numpy as np
import pytest
import yaml

from sedna_like.k8s.images import Images
from sedna_like.k8s.resource import FederatedJob
from sedna_like.models import ModelStore
from tests.support import linear_models
from tests.support.cluster import CHART, tool
from tests.support.images import PROJECT, environment, listed_in, needed_by
from tests.support.processes import COMMAND, ROOT
from tests.support.resources import MODEL
from tests.support.waiting import free_address


def test_the_definition_is_up_to_date(start, tmp_path):
    start(sys.executable, ROOT / "scripts/generate_crd.py", "new.yaml").wait()
    [current] = (CHART / "crds").iterdir()
    assert (tmp_path / "new.yaml").read_text() == current.read_text(), "Run scripts/generate_crd.py"


def test_the_chart_and_the_images_have_the_packages_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == PROJECT["version"]
    for image in (Images().aggregator_image, Images().worker_image):
        assert image.split(":")[1] == PROJECT["version"]


def test_the_resources_in_the_manual_are_valid():
    pages = [*ROOT.glob("docs/**/*kubernetes.md"), *ROOT.glob("docs/guides/add-edge-nodes-*.md")]
    manual = "".join(page.read_text() for page in pages)
    blocks = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    documents = [document for block in blocks for document in yaml.safe_load_all(block)]
    [whole] = [each for each in documents if each.get("kind") == "FederatedLearningJob"]
    parts = [each for each in documents if not each.keys() & {"kind", "serve", "operator"}]
    assert {"outside", "worker"} <= {key for part in parts for key in part}
    for part in parts:
        spec = whole["spec"] | part | {"worker": whole["spec"]["worker"] | part.get("worker", {})}
        FederatedJob.parse(whole | {"spec": spec})


@pytest.mark.slow
def test_the_chart_can_ship_the_alerts_and_the_dashboard(start, tmp_path):
    values = "monitoring.prometheusOperator=true,monitoring.dashboard=true"
    helm = ["env", "-i", f"HOME={tmp_path}", tool("helm"), "template", CHART]
    by_kind = {
        each["kind"]: each for each in yaml.safe_load_all(start(*helm, "--set", values).wait())
    }
    files = {path.stem: path.read_text() for path in (CHART / "monitoring").iterdir()}
    assert by_kind["PrometheusRule"]["spec"] == yaml.safe_load(files["alerts"])
    assert by_kind["ConfigMap"]["data"] == {"sedna-like.json": files["dashboard"]}
    [endpoint] = by_kind["PodMonitor"]["spec"]["podMetricsEndpoints"]
    [by_hand] = yaml.safe_load(files["scrape"])["scrape_configs"]
    for rule in endpoint["relabelings"]:
        same = {"source_labels": rule["sourceLabels"], "target_label": rule["targetLabel"]}
        assert same in by_hand["relabel_configs"]
    assert "watchNamspace" in start(*helm, "--set", "watchNamspace=a").wait(1)


@pytest.mark.slow
def test_the_chart_can_leave_the_user_to_the_cluster(start, tmp_path):
    helm = ["env", "-i", f"HOME={tmp_path}", tool("helm"), "template", CHART]
    assert "runAsUser: 65532" in start(*helm).wait()
    rendered = start(*helm, "--set", "anyUser=true").wait()
    assert "runAsUser" not in rendered
    assert "--any-user" in rendered


@pytest.mark.slow
def test_a_job_runs_on_the_slim_requirements_alone(start, s3, tmp_path):
    requirements = listed_in("requirements-slim.txt")
    assert requirements <= set(PROJECT["dependencies"])
    assert "tensorflow" not in needed_by(requirements)
    python = environment(tmp_path / "slim", requirements)
    (tmp_path / "model.py").write_text(MODEL)
    np.savez(tmp_path / "rows.npz", x=np.zeros((2, 1)), y=np.zeros(2))
    address = free_address()

    def slim(*arguments):
        command = [python, "-m", "sedna_like", *arguments, "--job=job"]
        return start(*command, env={"SEDNA_LIKE_LOG_FORMAT": "json"})

    slim("certs", "--worker=a").wait()
    aggregator = slim(
        "aggregator",
        "--store",
        s3,
        "--listen",
        address,
        "--workers=1",
        "--tls-dir=certs/aggregator",
    )
    slim(
        "worker",
        "--aggregator",
        address,
        "--name=a",
        "--tls-dir=certs/workers/a",
        "--estimator=model.py:Adder",
        "--train-data=rows.npz",
    ).wait()
    aggregator.wait()
    assert "a 2" in slim("history", "--store", s3).wait()


@pytest.mark.slow
def test_the_chart_runs_a_server_and_a_retraining_as_it_is_told(start, tmp_path):
    helm = ["env", "-i", f"HOME={tmp_path}", tool("helm"), "template", CHART]
    assert "needs a tlsSecret" in start(*helm, "--set", "serve.enabled=true").wait(1)
    common = {"enabled": True, "claim": "models", "configMap": "code", "envSecret": "s3"}
    given = ["--models=models", "--model=m@production", "--estimator=model.py:Softmax"]
    values = {
        "serve": common | {"args": [*given, "--insecure"]},
        "incremental": common | {"args": [*given, "--new-data=rows.npz"]},
    }
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    by_name = {
        (each["kind"], each["metadata"]["name"].rpartition("-")[2]): each["spec"]
        for each in yaml.safe_load_all(start(*helm, "--values=values.yaml").wait())
        if "spec" in each
    }
    [server] = by_name["Deployment", "serve"]["template"]["spec"]["containers"]
    [step] = by_name["CronJob", "incremental"]["jobTemplate"]["spec"]["template"]["spec"][
        "containers"
    ]
    assert [mount["mountPath"] for mount in step["volumeMounts"]] == ["/tmp", "/code", "/data"]

    shutil.copy(linear_models.__file__, tmp_path / "model.py")
    ModelStore(tmp_path / "models").put("m", linear_models.Softmax(), alias="production")
    x = np.random.default_rng(0).normal(size=(200, 2))
    np.savez(tmp_path / "rows.npz", x=x, y=x.argmin(axis=1))
    assert "Promoted" in start(*COMMAND, *step["command"][1:], *step["args"]).wait()
    arguments = [re.sub(r"\[.*\]:\d+", free_address(), each) for each in server["args"]]
    start(*COMMAND, *server["command"][1:], *arguments).wait_for_line("Serving on")


@pytest.mark.slow
def test_the_charts_server_has_its_account_is_scraped_and_fits_a_mesh(start, tmp_path):
    helm = ["env", "-i", f"HOME={tmp_path}", tool("helm"), "template", CHART]
    values = "monitoring.prometheusOperator=true,serve.tlsSecret=tls"
    for name in ("serve", "incremental"):
        values += f",{name}.enabled=true,{name}.serviceAccount={name}-role"
    specs = {
        (each["kind"], each["metadata"]["name"].rpartition("-")[2]): each.get("spec")
        for each in yaml.safe_load_all(start(*helm, "--set", values).wait())
    }
    pod = specs["Deployment", "serve"]["template"]
    step = specs["CronJob", "incremental"]["jobTemplate"]["spec"]["template"]
    assert pod["spec"]["serviceAccountName"] == "serve-role"
    assert step["spec"]["serviceAccountName"] == "incremental-role"
    assert "preStop" in pod["spec"]["containers"][0]["lifecycle"]
    assert [port["appProtocol"] for port in specs["Service", "serve"]["ports"]] == ["tls", "https"]
    labels = pod["metadata"]["labels"].items()
    assert specs["PodMonitor", "serve"]["selector"]["matchLabels"].items() <= labels
    [by_hand] = yaml.safe_load((CHART / "monitoring/scrape.yaml").read_text())["scrape_configs"]
    [selector] = by_hand["kubernetes_sd_configs"][1]["selectors"]
    assert {tuple(each.split("=")) for each in selector["label"].split(",")} <= labels

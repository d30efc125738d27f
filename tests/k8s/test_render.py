import sys

import pytest
import yaml

from sedna_like.cli.app import run
from tests.support.processes import ROOT
from tests.support.resources import resource

EXAMPLE = ROOT / "deploy/examples/smartwatch.yaml"


@pytest.fixture
def render(tmp_path, capsys):
    def render(text, *flags, expected=0):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        assert run(["render", str(tmp_path / "job.yaml"), *flags]) == expected
        output = capsys.readouterr()
        return output.err if expected else list(yaml.safe_load_all(output.out))

    return render


def test_the_example_renders_with_its_other_documents(render):
    documents = render(EXAMPLE.read_text(), "--worker-image", "mine:1")
    assert documents[-1:] == list(yaml.safe_load_all(EXAMPLE.read_text()))[1:]
    pods = [each["spec"]["template"]["spec"] for each in documents if each["kind"] == "Job"]
    images = [pod["containers"][0]["image"] for pod in pods]
    assert images == ["sedna-like-aggregator:0.2.0", *["mine:1"] * 4]


def test_a_value_means_what_it_means_to_kubectl(render):
    text = yaml.safe_dump(resource(worker={"hyperparameters": "HERE"}))
    worker = render(text.replace("HERE", "{rate: 1e-3, since: 2030-01-01}"))[-1]
    arguments = worker["spec"]["template"]["spec"]["containers"][0]["args"]
    assert arguments[-2:] == ["--param=rate=0.001", "--param=since='2030-01-01'"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no document whose kind"),
        ("- 1", "no document whose kind"),
        ("a: [", "as YAML"),
        (b"\xff\x00\xfe", "line 1 is not utf-8"),
        ("a:\n  withhold: [categories]\n  withhold: []", "line 3 repeats the key 'withhold'"),
        ("kind: FederatedLearningJob", "apiVersion"),
        (yaml.safe_dump(resource(worker={"stateClaim": "data"})), "another stateClaim"),
        (yaml.safe_dump(resource("abc", aggregator={"secureAggregation": True})), "a stateClaim"),
        (yaml.safe_dump(resource(worker={"missing": "skip"})), "Site 'a' is not valid: missing"),
        (yaml.safe_dump(resource(aggregator={"configMap": "code-{site}"})), "is no site"),
        (yaml.safe_dump(resource(map(str, range(1001)))), "length <= 1000"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_explained(render, text, message):
    assert message in render(text, expected=2)


def test_without_the_extra_the_commands_say_how_to_install_it(start):
    code = "import sys; sys.modules.update(yaml=None, kopf=None); import sedna_like.__main__"
    for arguments in (["operator"], ["render", EXAMPLE]):
        assert "sedna-like[k8s]" in start(sys.executable, "-c", code, *arguments).wait(2)

"""Text jobs and their models as they are deployed: over sockets, at a standing site, and served."""

import json
from urllib.request import Request, urlopen

import numpy as np
import pytest

from sedna_like import Checkpoints, write_report
from sedna_like.cli.app import run
from sedna_like.data import Schema, load
from sedna_like.inference import InferenceClient, InferenceServer
from sedna_like.models import ModelStore
from tests.support.chaos_hub import ProcessFederation
from tests.support.documents import run_document
from tests.support.jobs import finish
from tests.support.relay import Relay
from tests.support.text_models import MOODS, reviews
from tests.support.waiting import free_address

pytestmark = pytest.mark.slow

PLANTED = "Quixley Zebulon was very poor today"


def write_reviews(path, seed=0):
    rows = [*zip(*reviews(60, seed), strict=True), *[(PLANTED, "bad")] * 12]
    path.write_text("\n".join(json.dumps({"zebulon_note": x, "mood": y}) for x, y in rows))
    return path


def files_in(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


class Tap(Relay):
    def __init__(self, target):
        self.heard = {"up": b"", "down": b""}
        super().__init__(target)

    def _counted(self, direction, piece):
        with self._lock:
            self.heard[direction] += piece
        return piece


def test_a_planted_sentence_is_found_nowhere_outside_its_site(mood, job, command, tmp_path, caplog):
    class Quoting(mood):
        def train(self, data, round_number):
            if round_number == 2:
                raise ValueError(f"Cannot read {data.x[-1]!r}.")
            return super().train(data)

    data = load(write_reviews(tmp_path / "site.jsonl"), text="zebulon_note", label="mood")
    settings = ["--store", job.store, "--listen", job.address, "--rounds", 2, "--quorum", 1]
    aggregator = command("aggregator", "--job", "job", *settings, "--debug")
    aggregator.wait_for_line("Waiting for")
    with Tap(job.address) as tap:
        job.workers_address = tap.address
        finish(job.worker("north", mood, data, data), job.worker("south", Quoting, data, data))
        log = aggregator.wait()
    write_report(job.store, "job", output=tmp_path / "report.html")
    outside = [tap.heard["up"], log.encode(), files_in(job.store)]
    outside.append((tmp_path / "report.html").read_bytes())
    assert PLANTED in caplog.text, "The site itself must be told."
    for place in outside:
        assert b"ValueError" in place, "The search must see what does leave."
        assert b"zebulon" not in place.lower()
        assert b"quixley" not in place.lower()


def test_standing_sites_fine_tune_a_classifier(bert, tmp_path):
    code = f"import sedna_like.text as t\nclass Model(t.TextClassifier): pretrained = {bert!r}\n"
    data = '[data.notes]\ntrain_data = "a.jsonl"\nvalid_data = "a.jsonl"\ntext = ["zebulon_note"]'
    federation = ProcessFederation(tmp_path, names=["north", "south"], data=data)
    for seed, site in enumerate(federation.sites.values()):
        write_reviews(site.path / "a.jsonl", seed)
    with federation:
        federation.submit("mood", code, data="notes", label="mood", rounds=2)
        federation.approve("mood")
        federation.wait_for_end("mood")
    last = Checkpoints(federation.store, "mood").load()
    assert (last.round, list(last.workers)) == (2, ["north", "south"])
    assert {"accuracy", "f1"} <= last.eval_metrics.keys()
    assert b"quixley" not in files_in(federation.store).lower()
    assert "quixley" not in federation.hub.output.lower()
    store = ModelStore(tmp_path / "models")
    store.put("mood", federation.sites["north"].job_folder("mood") / "output/model")
    x, y = load(tmp_path / "north/a.jsonl", text="zebulon_note", label="mood")
    guesses = np.array([*MOODS])[store.get("mood").predict(x).argmax(1)]
    assert np.mean(guesses == y) == pytest.approx(last.evaluations["north"].metrics["accuracy"])


def test_a_server_answers_raw_text(mood, tmp_path, capsys):
    model, texts = mood(), ["great", "the food was awful, señor " * 500, ""]
    model.schema = Schema(classes=tuple(MOODS))
    model.train(reviews(30))
    ModelStore(tmp_path).put("mood", model, alias="production")
    expected, http = pytest.approx(model.predict(texts), abs=1e-5), free_address()
    settings = {"model": "mood@production", "models": tmp_path, "listen": "127.0.0.1:0"}
    with InferenceServer(http=http, **settings).running() as address:
        with InferenceClient(address) as client:
            assert client.predict(texts) == expected
            assert client.predict(np.array(texts, object)) == expected
        (tmp_path / "new.csv").write_text("id,note\n1,great\n2,the food was awful\n")
        asked = ["predict", str(tmp_path / "new.csv"), "--text=note"]
        assert run([*asked, f"--server={address}"]) == 0
        served = capsys.readouterr().out
        assert run([*asked, "--model=mood", f"--models={tmp_path}"]) == 0
        assert served == capsys.readouterr().out != ""
        for shape in ([3], [3, 1]):
            tensor = {"name": "text", "shape": shape, "datatype": "BYTES", "data": texts}
            body = json.dumps({"inputs": [tensor]}).encode()
            reply = json.load(urlopen(Request(f"http://{http}/v2/models/mood/infer", body)))
            assert np.reshape(reply["outputs"][0]["data"], (3, 3)) == expected


def test_the_example(start, tmp_path):
    output = run_document("examples/text/README.md", start, tmp_path)
    assert Checkpoints(tmp_path / "checkpoints", "faults").load().eval_metrics["accuracy"] > 0.9
    assert "1    hydraulic" in output


def test_the_manual(start, tmp_path):
    output = run_document("docs/guides/fine-tune-a-language-model.md", start, tmp_path)
    assert "peft says electrical" in output
    run_document("docs/guides/use-a-hugging-face-trainer.md", start, tmp_path)
    trained = Checkpoints(tmp_path / "checkpoints", "trainer")
    tensors = zip(
        trained.load().names, trained.load(1).weights, trained.load(2).weights, strict=True
    )
    for name, before, after in tensors:
        assert np.array_equal(before, after) == ("lora_B" in name)

"""What a text job gives its users: a folder for plain peft, a stored model, and answers."""

import json
import shutil

import numpy as np
import pytest

from sedna_like import simulate
from sedna_like.cli.app import run
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.models import ModelStore, export
from tests.support.jobs import finish
from tests.support.text_models import MOODS, reviews, write_base

pytestmark = pytest.mark.slow

TEXTS = ["the food was great", "awful", "a very plain film today"]


def trained(estimator, folder, rounds=2):
    simulate(
        estimator,
        {"north": reviews(60), "south": reviews(60, 1)},
        job="job",
        store=folder / "store",
        rounds=rounds,
        output=folder / "adapter",
        hyperparameters=lambda _: {"learning_rate": 0.02},
    )
    model = estimator()
    model.schema = Schema(classes=tuple(MOODS))
    model.load(folder / "store/job")
    return model


def exported(estimator, folder, **options):
    return export(estimator, job="job", store=folder / "store", models=folder / "models", **options)


def test_plain_peft_loads_the_output_and_the_export(mood, tmp_path):
    import peft

    trained(mood, tmp_path, rounds=1)
    model = trained(mood, tmp_path)  # It must replace the first output.
    assert exported(mood, tmp_path, output=tmp_path / "export").format == "peft"
    for name in ("adapter", "export"):
        plain = peft.AutoPeftModelForSequenceClassification.from_pretrained(
            tmp_path / name, num_labels=3
        )
        logits = plain(**model.tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
        assert logits.softmax(1).detach().numpy() == pytest.approx(model.predict(TEXTS), abs=1e-5)
    for file in (tmp_path / "adapter").iterdir():
        assert file.read_bytes() == (tmp_path / "export" / file.name).read_bytes()
    assert len({file.stat().st_mode for file in (tmp_path / "adapter").iterdir()}) == 1


def test_plain_peft_loads_a_language_model(writer, tmp_path):
    import peft
    import torch

    model = trained(writer, tmp_path)
    exported(writer, tmp_path, output=tmp_path / "export")
    ids = torch.tensor([[2, *model.tokenizer(TEXTS[0]).input_ids, 2]])
    for name in ("adapter", "export"):
        plain = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / name)
        assert plain(ids, labels=ids).loss.item() == pytest.approx(model.predict(TEXTS)[0, 0], 1e-5)


def test_a_stored_classifier_answers_raw_text_without_its_estimator(mood, tmp_path, capsys):
    model, store = trained(mood, tmp_path), ModelStore(tmp_path / "models")
    exported(mood, tmp_path)
    store.put("job", tmp_path / "adapter")
    store.put("own", model)
    lines = [json.dumps({"id": n, "review": t, "mood": "good"}) for n, t in enumerate(TEXTS)]
    (file := tmp_path / "new.jsonl").write_text("\n".join(lines))
    expected = model.predict(TEXTS)
    for reference in ("models/job@1", "models/job@2", "models/own", "adapter"):
        given = ["--model", str(tmp_path / reference), "--text", "review", "--json"]
        capsys.readouterr()
        run(["predict", str(file), *given])
        answers = json.loads(capsys.readouterr().out)
        assert np.array([each["output"] for each in answers]) == pytest.approx(expected, abs=1e-5)
        assert [each["class"] for each in answers] == [[*MOODS][n] for n in expected.argmax(1)]
    run(["evaluate", str(file), "--label", "mood", *given])
    share = np.mean(expected.argmax(1) == 2)
    assert json.loads(capsys.readouterr().out)["metrics"]["accuracy"] == pytest.approx(share)


def test_an_adapter_is_refused_where_it_would_answer_wrongly(mood, tmp_path):
    trained(mood, tmp_path)
    other = write_base(tmp_path / "other", "bert", seed=1)
    for attributes, classes, message in [
        ({"pretrained": other}, MOODS, "another base"),
        ({"rank": 4}, MOODS, "its r is not"),
        ({}, reversed(MOODS), "its classes"),
    ]:
        estimator = type("Other", (mood,), attributes)()
        estimator.schema = Schema(classes=tuple(classes))
        with pytest.raises(InputError, match=message):
            estimator.load(tmp_path / "adapter")
    with pytest.raises(InputError, match="frozen"):
        exported(type("Other", (mood,), {"pretrained": other}), tmp_path)
    with pytest.raises(InputError, match="cannot become onnx"):
        exported(mood, tmp_path, format="onnx")
    store = ModelStore(tmp_path / "models")
    store.put("bare", shutil.copytree(tmp_path / "adapter", tmp_path / "bare"))
    with pytest.raises(InputError, match="lost its record"):
        store.get("bare")


def test_a_job_goes_on_from_an_adapter(mood, job, tmp_path):
    model = trained(mood, tmp_path / "first")
    start = {"fine_tune_from": tmp_path / "first/adapter"}
    finish(job.aggregator(workers=1, rounds=1), job.worker("north", mood, reviews(60), None, start))
    expected = model.predict(TEXTS)
    model.load(job.store / "job@0")
    assert (model.predict(TEXTS) == expected).all()

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from sedna_like import DataSource, SednaLikeError, simulate
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.models import export
from sedna_like.text import LanguageModel, TextClassifier
from tests.support.text_models import MOODS, reviews, write_base

pytestmark = pytest.mark.slow


def built(kind, **attributes):
    estimator = type(kind.__name__, (kind,), attributes)()
    estimator.schema = Schema(classes=tuple(MOODS))
    return estimator


@pytest.mark.parametrize("base", ["bert", "gpt2"])
def test_a_subclass_that_names_its_base_learns_and_pools_its_metrics(base, request, tmp_path):
    from sklearn.metrics import accuracy_score, f1_score

    class Mood(TextClassifier):
        pretrained = request.getfixturevalue(base)

    sites = [reviews(90, seed) for seed in range(2)]
    valid = [reviews(20, 2, (8, 1, 1)), reviews(70, 3, (1, 1, 8))]
    last = simulate(
        Mood,
        sites,
        valid,
        job="job",
        store=tmp_path,
        rounds=4,
        worker_settings={"min_count": 1},
        hyperparameters=lambda _: {"learning_rate": 0.01, "batch_size": 8, "epochs": 2},
    )
    model = built(Mood)
    model.load(tmp_path / "job")
    texts, labels = (np.concatenate(part) for part in zip(*valid, strict=True))
    guesses = np.array([*MOODS])[model.predict(texts).argmax(1)]
    assert last.eval_metrics["accuracy"] == pytest.approx(accuracy_score(labels, guesses))
    assert last.eval_metrics["f1"] == pytest.approx(f1_score(labels, guesses, average="macro"))
    assert last.eval_metrics["accuracy"] > 0.8
    assert all(any(part in n for part in ("lora_", "modules_to_save")) for n in last.names)


@pytest.mark.parametrize("masked", [False, True])
def test_a_language_models_loss_is_pooled_by_token(writer, tmp_path, masked):
    import torch

    sites = [["the food"] * 12, ["a very fine film today the phone was poor"] * 10, ["a"] * 11]
    data = [DataSource(texts) for texts in sites]
    last = simulate(
        writer, data, data, job="j", store=tmp_path, rounds=1, secure_aggregation=masked
    )
    estimator, total, tokens = writer(), 0, 0
    estimator.load(tmp_path / "j")
    estimator.model.eval()
    for texts in sites:
        ids = torch.tensor([[2, *estimator.tokenizer(texts[0]).input_ids, 2]])
        loss = estimator.model(input_ids=ids, labels=ids).loss.item()
        assert estimator.predict([texts[0], "the"])[0] == pytest.approx([loss], rel=1e-5)
        total += loss * len(texts) * (ids.shape[1] - 1)
        tokens += len(texts) * (ids.shape[1] - 1)
    assert last.eval_metrics["loss"] == pytest.approx(total / tokens, rel=1e-5)
    assert last.eval_metrics["perplexity"] == pytest.approx(math.exp(total / tokens), rel=1e-4)


def test_a_language_model_reads_all_of_a_long_text(writer):
    result = writer().evaluate(["the food " * 50, ""])
    assert result["num_samples"] == result["loss"].statistics.rows == 2
    assert result["loss"].statistics.sums[1] == pytest.approx(101 + 1)


def test_an_answer_does_not_depend_on_the_other_texts(mood):
    texts, model = ["the film was very poor today", "", "fine " * 10_000, "great"], built(mood)
    alone = np.concatenate([model.predict(text) for text in texts])
    assert model.predict(texts) == pytest.approx(alone, abs=1e-5)
    assert model.predict([]).shape == (0, 3)
    assert (model.predict([["a", "fine"]]) != model.predict([["a", "poor"]])).any()


def test_rows_of_no_weight_teach_nothing(mood):
    model, (x, y) = built(mood), reviews(8)
    before = model.get_weights()
    model.train((x, y, np.zeros(8)))
    assert all(map(np.array_equal, before, model.get_weights()))


def test_a_site_with_another_base_is_refused(mood, tmp_path):
    class Other(mood):
        pretrained = write_base(tmp_path / "other", "bert", seed=1)

    with pytest.raises(SednaLikeError, match="frozen"):
        simulate([mood, mood, Other], [reviews(60)] * 3, job="j", store=tmp_path, rounds=1)


@pytest.mark.parametrize("change", ["vocabulary", "rules"])
def test_another_tokenizer_is_refused_in_a_job_and_afterwards(mood, tmp_path, change):
    folder = shutil.copytree(mood.pretrained, tmp_path / "copy")
    copied = type("Copied", (mood,), {"pretrained": folder})
    where = {"job": "j", "store": tmp_path, "rounds": 1}
    simulate([mood, mood, copied], [reviews(60)] * 3, output=tmp_path / "adapter", **where)

    stored = json.loads((folder / "tokenizer.json").read_text())
    if change == "vocabulary":
        words = stored["model"]["vocab"]
        words["great"], words["awful"] = words["awful"], words["great"]
    else:
        stored["pre_tokenizer"] = {"type": "WhitespaceSplit"}
    (folder / "tokenizer.json").write_text(json.dumps(stored))

    with pytest.raises(SednaLikeError, match="the tokenizer gives other tokens"):
        simulate([mood, mood, copied], [reviews(60)] * 3, **where | {"job": "k"})
    with pytest.raises(InputError, match="tokenizer gives other tokens than in the job"):
        export(copied, job="j", store=tmp_path, models=tmp_path / "models")
    for saved in ("j", "adapter"):
        with pytest.raises(InputError, match="tokenizer"):
            built(copied).load(tmp_path / saved)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((np.zeros((2, 1)), [0, 1]), "Name their column with `text`"),
        ((["a", None], [0, 1]), "not all strings"),
        ((["a", "a"], [0, 3]), "one of the classes"),
        (["a", "a"], "one of the classes"),
        (([["a"] * 3], [0]), "reads at most 2"),
        (DataSource((["a"], np.ones((1, 1))), [0], columns=["age"], text=["a"]), "`ignore`"),
    ],
)
def test_unfit_data_is_refused(mood, data, message):
    with pytest.raises(InputError, match=message):
        built(mood).train(data)


def test_an_unfit_base_is_refused(bert, mood, tmp_path):
    import torch

    def copy(name, without):
        return shutil.copytree(bert, tmp_path / name, ignore=shutil.ignore_patterns(without))

    pickled = copy("pickled", "*.safetensors")
    torch.save({}, pickled / "pytorch_model.bin")
    coded = copy("coded", "config.json")
    (coded / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (coded / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}')
    deeper = copy("deeper", "config.json")
    config = Path(bert, "config.json").read_text()
    (deeper / "config.json").write_text(config.replace('_layers": 1', '_layers": 2'))
    for estimator, message in [
        (built(TextClassifier), "Set it in your subclass"),
        (built(mood, pretrained=pickled), "needs safetensors"),
        (built(mood, pretrained=coded), "without code of its own"),
        (built(mood, pretrained=copy("mute", "tokenizer*")), "no tokenizer"),
        (built(mood, pretrained=deeper), "lacks the weights"),
        (built(mood, pretrained=tmp_path / "none"), "not on this machine"),
        (built(mood, rank=0), "rank is 0"),
        (built(LanguageModel, pretrained=bert), "sees the tokens"),
        (mood(), "needs two classes"),
    ]:
        with pytest.raises(InputError, match=message):
            estimator.predict(["a"])
    assert not (tmp_path / "ran").exists()

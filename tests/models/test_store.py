import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from sedna_like import DataSource
from sedna_like import backend as backends
from sedna_like.backend import BackendBase
from sedna_like.catalog.model_files import unzip
from sedna_like.cli.app import run
from sedna_like.data import Schema
from sedna_like.errors import DamagedError, InputError
from sedna_like.models import Model, ModelStore
from sedna_like.models.formats import write_record
from sedna_like.storage.store import open_store
from tests.support.jobs import finish
from tests.support.keras_models import X, noisy
from tests.support.linear_models import Constant, Softmax

ROW = np.zeros((1, 2))


@pytest.fixture
def store(tmp_path):
    return ModelStore(tmp_path / "models")


def answer(store, reference):
    return store.get(reference, estimator=Constant).predict(ROW)[0].tolist()


def test_versions_and_aliases(location):
    store = ModelStore(location)
    first = store.put("m", Constant(1), metrics={"accuracy": np.float32(0.5)}, origin={"by": "me"})
    store.put("m", Constant(2), alias="production")
    store.put("m", Constant(3))
    store.put("other", Constant(4))
    assert store.resolve("m@1") == first
    assert (first.format, first.metrics, first.origin) == (
        "safetensors",
        {"accuracy": 0.5},
        {"by": "me"},
    )
    assert [answer(store, name) for name in ("m@1", "m@production", "m")] == [[1], [2], [3]]
    assert store.names() == ["m", "other"]
    assert [version.number for version in store.versions("m")] == [1, 2, 3]
    assert store.aliases("m") == {"production": 2}


def test_rollback_undoes_promotions_one_by_one(store):
    for value in (1, 2, 3):
        store.put("m", Constant(value), alias="production")
    store.promote("m@3")
    assert store.rollback("m").number == 2
    store.put("m", Constant(4), alias="production")
    assert [store.rollback("m").number for _ in range(2)] == [2, 1]
    with pytest.raises(InputError, match="no earlier version"):
        store.rollback("m")
    assert answer(store, "m@production") == [1]


def test_a_second_rollback_never_lands_on_what_was_just_rolled_back(store):
    for value in (1, 2, 3):
        store.put("m", Constant(value), alias="production")
    for number in (2, 3):
        store.promote(f"m@{number}")
    assert [store.rollback("m").number for _ in range(2)] == [2, 1]


def test_a_version_stays_rolled_back_after_other_promotions(store):
    for value in (1, 2, 3, 4):
        store.put("m", Constant(value))
    for number in (1, 2, 3, 2, 3):
        store.promote(f"m@{number}")
    store.rollback("m")
    store.promote("m@4")
    assert [store.rollback("m").number for _ in range(2)] == [2, 1]


def test_writers_at_once_lose_neither_a_version_nor_a_move(location):
    def put(value):
        return ModelStore(location).put("m", Constant(value), alias="production").number

    with ThreadPoolExecutor(6) as pool:
        numbers = list(pool.map(put, range(6)))
    store = ModelStore(location)
    assert [answer(store, f"m@{number}") for number in numbers] == [[v] for v in range(6)]
    visited = [store.resolve("m@production"), *(store.rollback("m") for _ in range(5))]
    assert sorted(version.number for version in visited) == [1, 2, 3, 4, 5, 6]


def test_a_repeated_put_adds_a_version_only_to_mend_damage(store, tmp_path):
    first = store.put("m", Constant(1))
    assert store.put("m", Constant(1)) == first
    (tmp_path / "models/m/files" / first.file).write_bytes(b"bad")
    with pytest.raises(DamagedError, match="m@1 does not match its digest"):
        store.get("m", estimator=Constant)
    assert store.put("m", Constant(1)).number == 2


class Own:
    factor = 1

    def predict(self, data):
        return data * self.factor

    def save(self, path):
        np.savez(path, factor=self.factor)

    def load(self, path):
        with np.load(path) as saved:
            self.factor = saved["factor"]


def test_an_estimator_with_its_own_format_even_through_a_folder(store, tmp_path):
    trained = Own()
    trained.factor = 7
    assert store.put("m", trained).format == "custom"
    store.download("m", tmp_path / "out")
    store.put("copy", tmp_path / "out")
    assert store.read("copy") == store.read("m")
    assert store.get("copy", estimator=Own).predict(np.ones(1)) == 7


def test_an_estimator_loads_in_its_backend_s_scope_as_a_graph_must(store):
    class Scoped(BackendBase):
        def scope(self):
            return np.errstate(all="raise")

    class Watching(Own):
        def load(self, path):
            self.mode = np.geterr()["divide"]

    store.put("m", Own())
    assert store.get("m", estimator=Scoped(Watching)).estimator.mode == "raise"


def test_the_schema_goes_with_the_model_even_through_a_file(store, tmp_path):
    estimator = Softmax()
    estimator.schema = Schema(columns=("a", "b"), classes=("cat", "dog"))
    store.download(store.put("m", estimator), tmp_path / "m.safetensors")
    store.put("copy", tmp_path / "m.safetensors")
    model = store.get("copy", estimator=Softmax)
    assert model.schema == model.estimator.schema == estimator.schema
    swapped = DataSource(np.array([[0.0, 9.0]]), columns=("b", "a"))
    assert model.predict(swapped).argmax() == 0


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda store: store.get("m"), "Give Softmax as the estimator"),
        (
            lambda store: store.get("m", estimator=lambda: Softmax(np.eye(3))),
            "does not fit Softmax",
        ),
        (lambda store: store.get("absent"), "no model 'absent' .* whose models are: m"),
        (lambda store: store.get("m@2"), "latest version is 1"),
        (lambda store: store.get("m@"), "cannot be the name"),
        (lambda store: store.rollback("m"), "no m@production"),
        (lambda store: store.put("../m", Softmax()), "cannot be the name"),
        (lambda store: store.put("m", Softmax), "Give an instance"),
        (lambda store: store.put("m", "absent.keras"), "no model at absent.keras"),
        (lambda store: store.put("m", __file__), "not a model"),
        (lambda store: store.put("m", Constant(1), alias="7"), "cannot be an alias"),
        (lambda store: store.put("m", Constant(1), metrics={"a": np.nan}), "finite"),
        (lambda store: store.put("m", Constant(1), origin={"a": object()}), "origin"),
        (lambda store: store.put("m", Constant(1), schema={"classes": 3}), "schema"),
        (lambda store: store.download("m", "m.keras"), r"End the name in \.safetensors"),
    ],
)
def test_bad_input_is_explained_and_stores_nothing(store, attempt, message):
    store.put("m", Softmax())
    with pytest.raises(InputError, match=message):
        attempt(store)
    assert len(store.versions("m")) == 1


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"format_version": 3}, InputError, "Upgrade"),
        ({"format": "onnx"}, InputError, "cannot run"),
        ({"file": "../../secret"}, DamagedError, "damaged"),
        ({"schema": {"classes": ["a", "a"]}}, DamagedError, "damaged"),
        ({"name": "../other"}, DamagedError, "damaged"),
    ],
)
def test_a_record_that_cannot_be_trusted(store, tmp_path, change, kind, message):
    store.put("m", Softmax())
    record = tmp_path / "models/m/versions/00000001.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(kind, match=message):
        store.get("m", estimator=Softmax)


def test_the_list_shows_a_metric_without_its_values_by_class(store, tmp_path, capsys):
    store.put("m", Constant(1), metrics={"recall": 0.5, "recall/0": 1.0, "recall/1": 0.0})
    assert run(["models", "list", f"--models={tmp_path}/models"]) == 0
    shown = capsys.readouterr().out
    assert "recall 0.5" in shown and "recall/" not in shown


def test_the_commands(store, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run(["models", "list"]) == 0
    assert "no models in the store 'models'" in capsys.readouterr().out
    store.put("m", Constant(1), alias="production")
    for line in (
        "get m@production m.safetensors",
        "put m m.safetensors --metric accuracy=0.9",
        "promote m@2",
        "promote m@2 --alias canary",
        "rollback m",
        "list",
    ):
        assert run(["models", *line.split()]) == 0
    assert "accuracy 0.9" in capsys.readouterr().out
    assert run(["models", "list", "m", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [row["aliases"] for row in listed] == [["production"], ["canary"]]
    assert "profile" not in listed[0]
    assert run(["models", "promote", "m@3"]) == 2


def test_a_damaged_record_hides_no_other_and_an_alias_can_be_moved_on(store, tmp_path, caplog):
    for value in (1, 2, 3):
        store.put("m", Constant(value), alias="production")
    store.promote("m@1", alias="canary")
    for key in ("versions/00000002", "aliases/production@00000003"):
        (tmp_path / f"models/m/{key}.json").write_text("{")
    assert [version.number for version in store.versions("m")] == [1, 3]
    assert store.aliases("m") == {"canary": 1}
    assert "00000002.json is damaged" in caplog.text
    with pytest.raises(DamagedError, match="Promote the version that you want"):
        store.resolve("m@production")
    store.promote("m@3")
    assert answer(store, "m@production") == [3]


def test_a_file_that_its_record_does_not_describe_is_refused(store, tmp_path):
    store.download(store.put("m", Constant(1)), tmp_path / "m.safetensors")
    (tmp_path / "m.safetensors").write_bytes(store.read(store.put("m", Constant(2))))
    with pytest.raises(InputError, match="describes another file"):
        store.put("copy", tmp_path / "m.safetensors")


def test_an_archive_that_would_swell_is_not_unpacked(tmp_path):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model", bytes(10**5))
    with pytest.raises(DamagedError, match="more than its own size"):
        unzip(content.getvalue(), tmp_path, "m@1")
    assert not list(tmp_path.iterdir())


def test_a_worker_s_output_keeps_its_classes_and_scaling(job, store, location, tmp_path, caplog):
    x = np.random.default_rng(0).normal(1000, 1, (50, 2))
    data, path = (x, np.where(x[:, 0] > 1000, "dog", "cat")), tmp_path / "m.safetensors"
    worker = job.worker("a", Softmax, data, settings={"output": f"{location}/{path.name}"})
    finish(job.aggregator(workers=1, standardize=True), worker)
    for name in (path.name, f"{path.name}.json"):
        open_store(tmp_path).put(name, [open_store(location).read(name).data])
    model = store.get(store.put("m", path), estimator=Softmax)
    assert np.mean(np.array(model.schema.classes)[model.predict(x).argmax(axis=1)] == data[1]) > 0.8
    assert "no class names" not in caplog.text
    (tmp_path / f"{path.name}.json").unlink()
    with pytest.raises(InputError, match="has lost its record"):
        store.put("m", path)
    assert store.put("m", path, schema=model.schema).digest == model.version.digest


def test_a_record_replaces_an_earlier_record_but_not_the_model(job, tmp_path):
    class InJson(Softmax):
        def save(self, path):
            Path(f"{path}.json").write_text(json.dumps(self.weight.tolist()))

    worker = job.worker("a", InJson, (np.eye(2), [0, 1]), settings={"output": tmp_path / "m"})
    trained = finish(worker, job.aggregator(workers=1))
    assert json.loads((tmp_path / "m.json").read_text()) == trained.weight.tolist()
    assert "schema" in json.loads((tmp_path / "m.record.json").read_text())
    for name in ("cat", "dog"):
        write_record(str(tmp_path / "other"), trained, Schema(classes=(name,)))
    assert json.loads((tmp_path / "other.json").read_text())["schema"]["classes"] == ["dog"]


@pytest.mark.slow
def test_a_keras_file_goes_back_into_an_estimator_that_only_holds_its_model(store, tmp_path):
    class Holder:
        def __init__(self):
            self.model = noisy()

        def predict(self, data):
            return 2 * self.model.predict_on_batch(data)

    backend = backends.KerasBackend(Holder)
    backend.set_weights([tensor + 1 for tensor in backend.get_weights()])
    write_record(backend.save(tmp_path / "m.keras"), backend.estimator, Schema())
    model = store.get(store.put("m", tmp_path / "m.keras"), estimator=Holder)
    np.testing.assert_array_equal(model.predict(X), backend.predict(X))


def test_a_backend_predicts_with_its_stored_model_unless_it_was_given_a_version(store, tmp_path):
    class Custom(BackendBase):
        pass

    base, newer = Own(), Own()
    base.factor, newer.factor = 3, 7
    base.save(tmp_path / "base.npz")
    store.put("m", newer)
    for kind in (BackendBase, Custom):
        alone, given = (kind(Own, fine_tune_from=tmp_path / "base.npz") for _ in range(2))
        assert Model(alone, Schema()).predict(np.ones(1)) == 3
        assert store.get("m", estimator=given).predict(np.ones(1)) == 7

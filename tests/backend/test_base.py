import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from sedna_like import EdgeWorker
from sedna_like.backend import BackendBase
from sedna_like.backend.selection import Configured, select_backend
from sedna_like.catalog import model_files
from sedna_like.catalog.references import open_model
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.settings.backend import BackendSettings
from sedna_like.storage.store import Store
from sedna_like.weights.layout import DTYPES
from tests.support.jobs import Adder, finish


@pytest.mark.parametrize(
    ("train", "received"),
    [
        (lambda _, data: (data,), ("t",)),
        (lambda _, data, other=None: (data, other), ("t", "v")),
        (lambda _, data, batch_size=8: (data, batch_size), ("t", 8)),
        (lambda _, data, epochs=None: (data, epochs), ("t", 2)),
        (lambda _, a, b, **rest: (a, b, rest), ("t", "v", {"epochs": 2, "seed": 7})),
    ],
)
def test_train_gets_what_its_signature_takes(train, received):
    backend = BackendBase(type("Custom", (), {"train": train}))
    assert backend.train("t", "v", epochs=2, seed=7) == received


@pytest.mark.parametrize("recipe", [Adder, Adder(), lambda: Adder()])
def test_a_class_an_instance_and_a_function_all_serve(recipe):
    backend = select_backend(recipe, None, Schema())
    assert isinstance(backend.estimator, Adder)


def test_an_unknown_backend_lists_the_known():
    with pytest.raises(InputError, match="keras"):
        select_backend(Adder, "jax", Schema())


def test_a_transposed_tensor_is_saved_unscrambled(tmp_path):
    weights = [np.arange(6.0).reshape(2, 3).T, np.array(4), np.ones(2, DTYPES["bfloat16"])]
    BackendBase(Adder(weights)).save(tmp_path / "model.safetensors")
    for read, saved in zip(
        open_model(tmp_path / "model.safetensors").weights().arrays, weights, strict=True
    ):
        np.testing.assert_array_equal(read, saved, strict=True)


def test_takes_counts_only_parameters_that_are_named():
    backend = BackendBase(type("Custom", (), {"train": lambda _, data, epochs=1, **rest: None}))
    assert [backend.methods.train.takes(name) for name in ("epochs", "proximal_mu", "rest")] == [
        1,
        0,
        0,
    ]


class Stored(Adder):
    """Has a format of its own, and changes its first tensor before it reads the second."""

    def __init__(self):
        super().__init__([np.zeros(3, np.float32), np.zeros(2, np.int32)])
        self.loads = 0

    def predict(self, data):
        return self.weights[0][0]

    def save(self, path):
        Path(path).write_text("\n".join(json.dumps(tensor.tolist()) for tensor in self.weights))

    def load(self, path):
        self.loads += 1
        for index, line in enumerate(Path(path).read_text().splitlines()):
            self.weights[index] = np.array(json.loads(line), self.weights[index].dtype)


def level(backend):
    return backend.estimator.weights[0][0]


def saved(location, value=5):
    backend = BackendBase(Stored)
    backend.set_weights([[value] * 3, [1, 2]])
    return backend.save(location)


def test_nested_lists_take_the_models_dtypes():
    backend = BackendBase(Stored)
    backend.set_weights([[0.5, 1, 2], [3.0, 4.0]])
    assert [(w.dtype, w.tolist()) for w in backend.get_weights()] == [
        (np.float32, [0.5, 1, 2]),
        (np.int32, [3, 4]),
    ]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ([], "1 tensors, but the model has 2"),
        ([[1, 2, 3]], r"tensor 1 has shape \(3,\)"),
        ([[1, [2]]], "different lengths"),
        ([["1", "2"]], "dtype"),
        ([[1, None]], "dtype"),
        ([[1, 2.5]], "cannot hold"),
        ([[1, 2**40]], "cannot hold"),
    ],
)
def test_one_bad_tensor_changes_none(rest, message):
    backend = BackendBase(Stored)
    with pytest.raises(InputError, match=message):
        backend.set_weights([[1, 1, 1], *rest])
    assert level(backend) == 0
    assert not backend.has_load


def test_setting_weights_neither_copies_nor_reads_them_again():
    reads = []

    class Counting(Adder):
        def get_weights(self):
            reads.append(1)
            return self.weights

    backend, weights = BackendBase(Counting), [np.ones(3, np.float32)]
    for _ in range(3):
        backend.set_weights(weights)
    assert backend.estimator.weights[0] is weights[0]
    assert len(reads) == 1


@pytest.mark.parametrize("name", ["model.txt", "model.safetensors"])
def test_training_starts_from_the_stored_model_once(location, name):
    backend = BackendBase(Stored, fine_tune_from=saved(f"{location}/{name}"))
    backend.train(None)
    backend.train(None)
    assert level(backend) == 7


def test_predict_loads_on_first_use_but_never_over_set_or_trained_weights(tmp_path):
    path = saved(tmp_path / "model.txt")
    lazy, given, trained = (BackendBase(Stored, False, fine_tune_from=path) for _ in range(3))
    given.set_weights([[9, 9, 9], [0, 0]])
    trained.train(None)
    for _ in range(2):
        assert [backend.predict(None) for backend in (lazy, given, trained)] == [5, 9, 1]
    assert [backend.estimator.loads for backend in (lazy, given, trained)] == [1, 0, 0]


@pytest.mark.parametrize("name", ["gone.keras", "gone.safetensors", "gone", "gone@3"])
def test_a_named_model_that_is_missing_is_an_error(location, name):
    with pytest.raises(InputError, match=f"no model at .*{name}"):
        BackendBase(Stored, fine_tune_from=f"{location}/{name}").train(None)
    with pytest.raises(InputError, match="no model at"):
        BackendBase(Stored, model_save_path=location, model_name=name).predict(None)


def test_a_save_path_that_is_a_file_names_that_model(tmp_path):
    path = tmp_path / "model.safetensors"
    with pytest.raises(InputError, match="no model at"):
        BackendBase(Stored, model_save_path=path).train(None)
    assert BackendBase(Stored, model_save_path=saved(path)).predict(None) == 5


def test_a_save_path_that_is_a_file_of_the_estimators_own_is_no_fresh_start(tmp_path):
    assert BackendBase(Stored, model_save_path=saved(tmp_path / "model.txt")).predict(None) == 5


def test_a_save_path_alone_names_no_model_until_one_is_saved(location):
    for expected in (1, 2):
        backend = BackendBase(Adder, model_save_path=location)
        backend.train(None)
        assert level(backend) == expected
        assert backend.save() == f"{location}/model.safetensors"


@pytest.mark.parametrize(
    ("content", "message"), [("[1, 1, 1]\n[1,", "damaged"), ("[1, 1]\n[1, 1]", "does not fit")]
)
def test_an_estimators_own_load_is_undone_if_it_fails(tmp_path, content, message):
    (tmp_path / "model.txt").write_text(content)
    backend = BackendBase(Stored)
    with pytest.raises(InputError, match=f"model.txt.* {message}"):
        backend.load(tmp_path / "model.txt")
    assert backend.get_weights()[0].tolist() == [0, 0, 0]


def test_weights_that_were_loaded_outlive_a_build_for_the_jobs_schema(tmp_path):
    backend = BackendBase(Stored)
    backend.load(saved(tmp_path / "model.txt"))
    backend.build(Schema(classes=("cat", "dog")))
    assert level(backend) == 5


def test_workers_supply_round_0_and_then_follow_the_aggregator(job, tmp_path):
    settings = {"fine_tune_from": saved(tmp_path / "base.txt")}
    last = finish(
        job.aggregator(rounds=2),
        job.worker("a", Stored, settings=settings),
        job.worker("b", Stored),
    )
    assert job.checkpoints.load(0).weights[0][0] == 5
    assert last.weights[0][0] == 7


def test_settings_for_a_backend_that_exists_are_refused():
    configured = Configured(BackendBase(Adder), BackendSettings(use_cuda=True))
    with pytest.raises(InputError, match="use_cuda"):
        select_backend(configured, None, Schema())


@pytest.mark.parametrize(
    "wrong",
    [{"memory_fraction": 70}, {"intra_op_threads": 0}, {"tpu": "my-tpu"}, {"tpu": ""}],
)
def test_a_bad_setting_is_refused_before_anything_is_contacted(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        EdgeWorker(Adder, job="job", name="a", **wrong)


def test_parse_kwargs_and_model_info():
    assert BackendBase.parse_kwargs(lambda a: 0, a=1, func=2) == {"a": 1}
    assert BackendBase.parse_kwargs(lambda **rest: 0, a=1) == {"a": 1}
    assert BackendBase(Adder).model_info("/models/a/m.h5", "/models", {"loss": 1}) == [
        {"format": "h5", "url": "a/m.h5", "metrics": {"loss": 1}}
    ]
    assert BackendBase(Adder).model_info("s3://bucket/m.PB", "/models") == [
        {"format": "pb", "url": "s3://bucket/m.PB", "metrics": None}
    ]


class InAFolder(Stored):
    """Saves a folder, one of whose files is named as the backend would name the whole."""

    def save(self, path):
        Path(path, "parts").mkdir(parents=True, exist_ok=True)
        Path(path, "model.json").write_text("{}")
        super().save(Path(path, "parts", "tensors"))

    def load(self, path):
        super().load(Path(path, "parts", "tensors"))


@pytest.mark.parametrize("name", ["/final", "/final/", "/"])
def test_a_model_that_is_a_folder_is_saved_and_loaded(location, name):
    for value in (5, 6):
        backend = BackendBase(InAFolder)
        backend.set_weights([[value] * 3, [1, 2]])
        where = backend.save(location + name)
        for given in (where, location + name):
            assert BackendBase(InAFolder, fine_tune_from=given).predict(None) == value


def test_a_backends_own_format_may_be_a_folder(location):
    class Folders(BackendBase):
        def defaults_for(self, estimator):
            writer = InAFolder()
            writer.weights, writer.suffixes = estimator.weights, (".parts",)
            return writer

    where = Folders(Adder([np.full(3, 4, np.float32), np.zeros(2, np.int32)])).save(f"{location}/")
    assert where == f"{location}/model.parts"
    assert BackendBase(InAFolder, fine_tune_from=where).predict(None) == 4


def test_a_folder_gives_the_model_that_it_holds(location):
    saved(f"{location}/")
    assert BackendBase(Stored, fine_tune_from=location).predict(None) == 5


@pytest.mark.slow
def test_a_save_that_writes_nothing_is_not_taken_for_an_upload(s3):
    with pytest.raises(InputError, match="wrote nothing"):
        BackendBase(type("Idle", (Adder,), {"save": lambda _, path: None})).save(f"{s3}/model")


def test_a_key_cannot_lead_a_download_out_of_its_folder(monkeypatch, tmp_path):
    bucket = Mock(spec=Store, **{"walk.return_value": ["model/../../out"], "keys.return_value": []})
    bucket.url.side_effect = "s3://bucket/{}".format
    monkeypatch.setattr(model_files, "split_location", lambda _: (bucket, "model"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(InputError, match="out of its folder"), model_files.fetched("s3://b/model"):
        pass
    assert not list(tmp_path.iterdir())


def test_a_number_that_would_become_infinite_is_refused():
    with pytest.raises(InputError, match="float32 cannot hold"):
        BackendBase(Stored).set_weights([[1e39, 0, 0], [0, 0]])


def test_state_is_copied_both_ways():
    class Counting:
        def get_state(self):
            return self.state

        def set_state(self, state):
            self.state = state

        def train(self, data):
            self.state["calls"] += 1

    backend, given = BackendBase(Counting), {"calls": np.zeros(1)}
    backend.set_state(given)
    taken = backend.get_state()
    backend.train(None)
    assert [state["calls"] for state in (given, taken, backend.get_state())] == [0, 0, 1]


@pytest.mark.parametrize(("size", "roles"), [(3, ["frozen"]), (2, None)])
def test_the_models_roles_hold_only_for_the_models_tensors(size, roles):
    class WithRoles(BackendBase):
        def defaults_for(self, estimator):
            return SimpleNamespace(
                get_weights=lambda: [np.ones(3)], weight_roles=lambda: ["frozen"]
            )

    estimator = SimpleNamespace(get_weights=lambda: [np.ones(size)])
    assert WithRoles(estimator).weight_roles() == roles


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("kind", ["file", "folder", "several files"])
def test_a_failure_in_the_estimators_own_save_keeps_the_earlier_model(tmp_path, kind, failure):
    names = {"file": ["m"], "folder": ["m/a", "m/b"], "several files": ["m.data", "m.index"]}[kind]

    def write(text, *more):
        for name in (*names, *more):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)

    def files():
        found = (path for path in tmp_path.rglob("*") if path.is_file())
        return {str(path.relative_to(tmp_path)): path.read_text() for path in found}

    def save(_, path):
        write("half", "m.part")
        raise failure

    write("earlier")
    with pytest.raises(failure):
        BackendBase(type("Failing", (Adder,), {"save": save}), model_name="m").save(tmp_path)
    assert files() == dict.fromkeys(names, "earlier")
    working = type("Working", (Adder,), {"save": lambda *_: write("later")})
    BackendBase(working, model_name="m").save(tmp_path)
    assert files() == dict.fromkeys(names, "later")


def test_a_failed_save_restores_its_own_backup_and_not_that_of_an_unfinished_save(tmp_path):
    def fail(_, path):
        raise OSError

    def save_and_meet_a_failure(_, path):
        for name in ("m", "m.csv"):
            (tmp_path / name).write_text("later")
        with pytest.raises(OSError):
            BackendBase(type("Failing", (Adder,), {"save": fail})).save(path)

    (tmp_path / "m").write_text("earlier")
    BackendBase(type("Slow", (Adder,), {"save": save_and_meet_a_failure})).save(tmp_path / "m")
    found = {each.name: each.read_text() for each in tmp_path.iterdir()}
    assert found == {"m": "later", "m.csv": "later"}


def test_a_failed_save_through_a_link_keeps_the_link_and_its_file(tmp_path):
    def save(_, path):
        link.write_text("half")
        raise OSError

    (file := tmp_path / "version-1").write_text("earlier")
    (link := tmp_path / "latest").symlink_to(file)
    with pytest.raises(OSError):
        BackendBase(type("Failing", (Adder,), {"save": save})).save(link)
    assert (link.resolve(), file.read_text()) == (file, "earlier")


def test_local_layers_that_cannot_be_applied_are_refused():
    with pytest.raises(InputError, match="local_layers cannot be applied"):
        BackendBase(type("Own", (Adder,), {"local_layers": ("head",)})).weight_roles()
    applied = {"local_layers": ("head",), "weight_roles": lambda _: ["local"]}
    assert BackendBase(type("Own", (Adder,), applied)).weight_roles() == ["local"]

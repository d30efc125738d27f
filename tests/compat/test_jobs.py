import json

import numpy as np
import pytest

from sedna_like.compat.algorithms import hard_example_mining as mining
from sedna_like.compat.algorithms.aggregation import AggClient, FedAvg
from sedna_like.compat.algorithms.aggregation.aggregation import BaseAggregation
from sedna_like.compat.backend import set_backend
from sedna_like.compat.common.class_factory import ClassFactory, ClassType
from sedna_like.compat.core.federated_learning import FederatedLearning
from sedna_like.compat.core.incremental_learning import IncrementalLearning
from sedna_like.compat.core.joint_inference import JointInference, _pack, _unpack
from sedna_like.compat.datasources import BaseDataSource
from sedna_like.compat.service.server import AggregationServer
from sedna_like.errors import InputError
from sedna_like.transport.certificate_folder import CertificateFolder
from tests.compat.scripts.interface import Detector
from tests.support.jobs import Job, Running, finish
from tests.support.waiting import free_address


def source(x, y=None):
    data = BaseDataSource()
    data.x, data.y = np.array(x), y
    return data


class Stepper:
    def __init__(self):
        self.weights = [np.zeros((2, 3), np.float32), np.zeros(1, np.int64), np.zeros(200_000)]

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights = weights

    def train(self, train_data, valid_data=None, **kwargs):
        assert kwargs == {"epochs": 1}
        ramps = (np.arange(w.size, dtype=w.dtype).reshape(w.shape) for w in self.weights)
        self.weights = [
            w + ramp * len(train_data) for w, ramp in zip(self.weights, ramps, strict=True)
        ]

    def evaluate(self, data):
        raise NotImplementedError


@ClassFactory.register(ClassType.FL_AGG, alias="Smallest")
class Smallest(BaseAggregation):
    def aggregate(self, clients):
        assert [w.shape for w in clients[0].weights] == [(2, 3), (1,), (200_000,)]
        return min(clients, key=lambda client: client.num_samples).weights


@pytest.mark.parametrize(("rule", "step"), [("FedAvg", 2.5), ("Smallest", 1)])
def test_a_federated_job_follows_the_servers_rule(env, tmp_path, caplog, rule, step):
    port = free_address().rpartition(":")[2]
    env(AGG_PORT=port, AGG_BIND_PORT=port, WORKER_NAME="", SEDNA_LIKE_STORE=tmp_path / "rounds")
    running = [Running(AggregationServer(rule, exit_round="2", participants_count=2).start)]
    for name, rows in (("a", 1), ("b", 3)):
        job = FederatedLearning(Stepper)
        own = {"WORKER_NAME": name, "MODEL_URL": str(tmp_path / name)}
        job.get_parameters = lambda key, default=None, own=own: own.get(key, default)
        running.append(Running(job.train, source(range(rows)), source([0]), epochs=1))
    last = finish(*running)
    assert last.weights[0].tolist() == (np.arange(6).reshape(2, 3) * 2 * step).tolist()
    np.testing.assert_equal(last.weights[2], np.arange(200_000) * 2 * step)
    np.testing.assert_equal(running[1].result().get_weights(), last.weights)
    assert (tmp_path / "a/model_finetune_.safetensors").is_file()
    assert (tmp_path / "rounds/sedna").is_dir()
    assert caplog.text.count("so it is not called again") == 2


def test_under_tls_a_worker_without_a_name_takes_its_certificate_s(env, tmp_path):
    CertificateFolder(tmp_path).add(job="job", hosts=["127.0.0.1"], workers=["north"], days=1)
    job = Job(tmp_path / "rounds")
    aggregator = job.aggregator(workers=1, tls_dir=tmp_path / "aggregator")
    env(JOB_NAME="job", AGG_PORT=job.address.rpartition(":")[2], MODEL_URL=tmp_path / "model")
    env(SEDNA_LIKE_TLS_DIR=tmp_path / "workers/north")
    FederatedLearning(Stepper).train(source([1]), epochs=1)
    assert aggregator.result().workers == {"north": 1}


def test_a_pair_counts_its_rows_and_a_list_of_settings_comes_from_a_variable(env, tmp_path):
    class Reporting(Stepper):
        def train(self, train_data, valid_data=None, **kwargs):
            return {"loss": 1.0}

    job = Job(tmp_path / "rounds")
    aggregator = job.aggregator(workers=1)
    env(JOB_NAME="job", AGG_PORT=job.address.rpartition(":")[2], MODEL_URL=tmp_path / "model")
    env(WORKER_NAME="north", SEDNA_LIKE_WITHHOLD="errors metrics")
    FederatedLearning(Reporting).train((np.zeros((5, 1)), np.zeros(5)))
    last = aggregator.result()
    assert (last.workers, last.train_metrics) == ({"north": 5}, {})


def test_our_variables_set_what_sedna_s_leave_open(env, tmp_path):
    address = free_address()
    env(SEDNA_LIKE_JOB="ours", SEDNA_LIKE_ROUNDS=5, MODEL_URL=tmp_path / "model")
    env(SEDNA_LIKE_LISTEN=address, SEDNA_LIKE_AGGREGATOR=address)
    server = Running(AggregationServer().start)
    FederatedLearning(Stepper).train(source([1]), epochs=1)
    assert server.result().round == 5
    assert (tmp_path / "model/checkpoints/ours").is_dir()


@pytest.mark.parametrize(
    ("name", "value", "arguments"),
    [
        ("SEDNA_LIKE_ROUNDS", 5, {"exit_round": 3}),
        ("SEDNA_LIKE_WORKERS", 5, {"participants_count": 3}),
        ("SEDNA_LIKE_LISTEN", "127.0.0.1:7001", {"http_port": 7002}),
        ("SEDNA_LIKE_STRATEGY", "median", {"aggregation": "Smallest"}),
    ],
)
def test_a_variable_that_contradicts_the_script_is_refused(env, name, value, arguments):
    env(**{name: value})
    with pytest.raises(InputError, match=f"Unset {name}, or make the two agree"):
        AggregationServer(**arguments)


def test_plaintext_stays_on_this_machine(env):
    env(AGG_IP="192.0.2.1")
    with pytest.raises(InputError, match="Set SEDNA_LIKE_TLS_DIR"):
        FederatedLearning(Stepper).train(source([1]))


def test_fedavg_by_hand():
    rule = FedAvg()
    layers = rule.aggregate([AggClient(1, [[[0, 4]], 8]), AggClient(3, [[[4, 0]], 0])])
    assert ([layer.tolist() for layer in layers], rule.total_size) == ([[[3, 1]], 2], 4)


def boxes(*scores):
    return np.array([[0, 0, 1, 1, score, 0] for score in scores])


@pytest.mark.parametrize(
    ("alias", "parameters", "hard", "easy"),
    [
        ("Threshold", {"threshold": "0.6"}, [boxes(0.3, 0.8)], [boxes(0.6), [], None, [[0, 0.1]]]),
        ("IBT", {"threshold_img": "0.5"}, [boxes(0.5, 0.9)], [boxes(0.1, 0.9, 0.9), boxes(0, 2)]),
        ("CrossEntropy", {}, [[0.5, 0.5, 0], np.array([[0.8, 0.2]])], [[0.9, 0.1], [1, 0], [0.5]]),
        ("CrossEntropy", {"threshold_cross_entropy": "0.6"}, [[0.9, 0.1]], [[], [2, 2]]),
        ("Random", {"random_ratio": "1"}, [None], []),
        ("Random", {"random_ratio": "0"}, [], [None]),
        ("CloudOnly", {"other": 1}, [None], []),
        ("EdgeOnly", {}, [], [None]),
    ],
)
def test_miners(alias, parameters, hard, easy):
    kind = ClassFactory.get_cls(ClassType.HEM, alias)
    assert kind is getattr(mining, f"{alias}Filter")
    assert list(map(kind(**parameters), hard + easy)) == [True] * len(hard) + [False] * len(easy)


def test_any_plain_value_travels_to_the_cloud():
    value = {"boxes": [np.eye(2, dtype=np.uint8), np.empty(0)], "p": np.float32(0.5), "n": "é"}
    assert _unpack(_pack(value)) == {"boxes": [[[1, 0], [0, 1]], []], "p": 0.5, "n": "é"}
    with pytest.raises(InputError, match="cannot travel"):
        _pack(object())


def test_a_missing_model_is_an_error(env):
    env(MODEL_URL="absent")
    with pytest.raises(FileExistsError, match="There is no model at absent/"):
        JointInference(Detector)
    with pytest.raises(FileExistsError):
        set_backend(Detector).predict([1])
    env(BASE_MODEL_URL="absent.pkl")
    with pytest.raises(FileExistsError, match=r"absent\.pkl"):
        IncrementalLearning(Detector).train(source([1]), step=1)


def test_a_model_may_be_a_name_that_only_the_estimator_knows(env):
    class Named:
        def load(self, **kwargs):
            self.name = kwargs["model_url"]

        def predict(self, anything):
            return self.name

    env(MODEL_URL="owner/model", MODEL_LOAD_MODE="hub")
    ClassFactory.register_cls(str.upper, ClassType.CALLBACK, "shout")
    answer = JointInference(Named).inference("text", post_process="shout", unused=1)
    assert answer == [False, "OWNER/MODEL", "owner/model", None]


def test_an_estimator_with_only_fit_is_trained(env):
    class Mean:
        def fit(self, x, y, sample_weight=None):
            self.mean = np.mean(y)

        def predict_proba(self, x):
            return [self.mean] * len(x)

    backend = set_backend(Mean)
    backend.train(source([1, 2], [0, 1]), epochs=3)
    assert backend.predict_proba([7]) == [0.5]
    assert set_backend(None) is None


def test_hot_update_swaps_the_model_and_survives_a_bad_one(env, tmp_path):
    env(MODEL_URL="1.txt", MODEL_HOT_UPDATE="true", MODEL_HOT_UPDATE_CONFIG="hot.json")
    env(MODEL_POLL_PERIOD_SECONDS=0)
    for name, content in (("1.txt", "0.25"), ("2.txt", "0.75"), ("3.txt", "damaged")):
        (tmp_path / name).write_text(content)
    job = IncrementalLearning(Detector, {"method": "Threshold", "param": {"threshold": "0.5"}})
    assert job.inference([1])[2] is True
    for time, path, score in (
        ("a", "2.txt", 0.75),
        ("a", "1.txt", 0.75),
        ("b", "3.txt", 0.75),
        ("c", "1.txt", 0.25),
    ):
        config = {"model_config": {"model_path": path, "model_update_time": time}}
        (tmp_path / "hot.json").write_text(json.dumps(config))
        assert job.inference([1])[0][0][4] == score


def test_hot_update_survives_whatever_the_scripts_load_raises(env, tmp_path):
    class Strict(Detector):
        def load(self, **options):
            if options["model_url"].endswith("2.txt"):
                raise RuntimeError("size mismatch")
            super().load(options["model_url"])

    env(MODEL_URL="1.txt", MODEL_HOT_UPDATE="true", MODEL_HOT_UPDATE_CONFIG="hot.json")
    for name in ("1.txt", "2.txt"):
        (tmp_path / name).write_text("0.25")
    config = {"model_config": {"model_path": "2.txt", "model_update_time": "a"}}
    (tmp_path / "hot.json").write_text(json.dumps(config))
    assert IncrementalLearning(Strict).inference([1])[0][0][4] == 0.25


@pytest.mark.slow
def test_a_bare_keras_model_trains_saves_and_loads(env, tmp_path):
    import keras

    def make():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    env(BACKEND_TYPE="tensorflow", MODEL_URL="out")
    backend = set_backend(make())
    assert backend.train(source([[1.0], [2.0]], np.array([2.0, 4.0])), epochs=2)["loss"] > 0
    assert backend.save() == "out/model_finetune_keras.keras"
    assert json.loads(json.dumps(backend.get_weights())) == backend.get_weights()
    rows = np.ones((1, 1))
    assert set_backend(make).predict(data=rows) == backend.predict(rows)


@pytest.mark.slow
def test_an_estimator_that_takes_a_session_runs_in_a_graph(env):
    import tensorflow as tf

    class Graph:
        def __init__(self, sess):
            self.sess, self.weight = sess, tf.compat.v1.get_variable("w", initializer=[1.0])
            self.step = self.weight.assign_add([1.0])

        def train(self, train_data):
            self.sess.run(self.step)

    env(BACKEND_TYPE="TENSORFLOW")
    with set_backend(Graph) as backend:
        backend.train(source([1]))
        assert backend.get_weights()[0].tolist() == [2]
        assert (backend.sess.graph, backend.model_name) == (
            backend.graph,
            "model_finetune_tensorflow.pb",
        )


def test_models_are_not_compared_by_an_estimator_that_cannot_load_them(env, tmp_path):
    class Fixed:
        def evaluate(self, data):
            return {"score": 1}

    class Reading:
        def evaluate(self, data, **options):
            return {"score": int((tmp_path / options["model_path"]).read_text())}

    for name in "12":
        (tmp_path / f"{name}.pb").write_text(name)
    env(MODEL_URL="1.pb")
    assert IncrementalLearning(Fixed).evaluate(source([1]))[0]["metrics"] == {"score": 1}
    for urls in ("2.pb", "1.pb;2.pb"):
        env(MODEL_URLS=urls)
        with pytest.raises(InputError, match=r"2\.pb in MODEL_URLS would get the metrics of"):
            IncrementalLearning(Fixed).evaluate(source([1]))
    reports = IncrementalLearning(Reading).evaluate(source([1]))
    assert [report["metrics"]["score"] for report in reports] == [1, 2]


def test_a_hot_update_is_not_claimed_by_an_estimator_that_cannot_load(env, tmp_path, caplog):
    class Fixed:
        def predict(self, data):
            return data

    env(MODEL_URL="1.pb", MODEL_HOT_UPDATE="true", MODEL_HOT_UPDATE_CONFIG="hot.json")
    for name in "12":
        (tmp_path / f"{name}.pb").write_text(name)
    config = {"model_config": {"model_path": "2.pb", "model_update_time": "a"}}
    (tmp_path / "hot.json").write_text(json.dumps(config))
    IncrementalLearning(Fixed).inference([1])
    assert "failed, so the old model serves" in caplog.text


def test_an_evaluation_that_has_worked_is_tried_again_after_a_failure(env, tmp_path):
    class Flaky(Stepper):
        def evaluate(self, data):
            if (steps := self.weights[0][0, 1]) == 2:
                raise OSError("the disk is busy")
            return {"steps": steps}

    port = free_address().rpartition(":")[2]
    env(AGG_PORT=port, AGG_BIND_PORT=port, SEDNA_LIKE_STORE=tmp_path / "rounds")
    server = Running(AggregationServer(exit_round=3).start)
    worker = Running(FederatedLearning(Flaky).train, source([0]), source([0, 1, 2]), epochs=1)
    assert finish(server, worker).eval_metrics == {"steps": 3}

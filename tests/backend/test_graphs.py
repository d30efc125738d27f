"""Estimators in a graph and a session: TensorFlow 1's style, and tf_keras."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from sedna_like import Checkpoints
from sedna_like import backend as backends
from sedna_like.backend.selection import select_backend
from sedna_like.data import DataSource, Schema
from sedna_like.errors import InputError
from tests.support.documents import run_document
from tests.support.jobs import finish
from tests.support.keras_models import X, Y, loss_of, noisy, same

pytestmark = pytest.mark.slow


class Linear:
    width = 3

    def __init__(self, sess):
        import tensorflow.compat.v1 as v1

        self.sess = sess
        self.x, self.y = v1.placeholder("float32", (None, 4), "x"), v1.placeholder("float32")
        zero = v1.zeros(1)
        hidden = self.x @ v1.get_variable("base", (4, self.width), trainable=False)
        self.outputs = hidden @ v1.get_variable("head", (self.width, 1))
        self.outputs += v1.Variable(zero, name="bias")
        seen = v1.Variable(zero, trainable=False, name="seen")
        noise = v1.random.Generator.from_seed(1).normal((), stddev=0.1)
        self.loss = v1.reduce_mean((self.outputs - self.y) ** 2)
        step = v1.train.AdamOptimizer(0.1).minimize(
            self.loss * (1 + noise), v1.train.get_or_create_global_step()
        )
        self.step = v1.group(step, seen.assign_add([1]))

    def train(self, data):
        x, y = data
        for _ in range(5):
            self.sess.run(self.step, {self.x: x, self.y: y})

    def evaluate(self, data):
        x, y = data
        return {"loss": self.loss.eval({self.x: x, self.y: y})}

    def predict(self, x):
        return self.sess.run(self.outputs, {self.x: x})


@pytest.fixture
def trained():
    with backends.TFBackend(Linear) as backend:
        backend.train((X, Y))
        yield backend


def test_the_weights_are_the_models_and_the_rest_is_state(trained):
    assert [tensor.shape for tensor in trained.get_weights()] == [(4, 3), (3, 1), (1,), (1,)]
    assert trained.weight_roles() == ["frozen", "trainable", "trainable", "statistic"]
    state = trained.get_state()
    assert {"beta1_power", "head/Adam", "global_step"} <= state.keys()
    assert state["global_step"] == 5


def test_nothing_grows_the_graph(trained, tmp_path):
    trained.graph.finalize()
    weights = [np.full_like(tensor, i) for i, tensor in enumerate(trained.get_weights())]
    trained.set_weights([tensor.tolist() for tensor in weights])
    trained.set_state(trained.get_state())
    for name in ("m.ckpt", "m.pb"):
        trained.load(trained.save(tmp_path / name))
    assert same(trained.get_weights(), weights)


def test_backends_and_eager_keras_share_a_process_and_any_thread(tf, trained):
    before, eager = trained.get_weights(), backends.KerasBackend(noisy)
    others = [backends.TFBackend(Linear) for _ in range(2)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda backend: backend.train((X, Y)), [*others, eager]))
    assert all(same(backend.get_weights(), before) for backend in (trained, *others))
    assert len({backend.graph for backend in (trained, *others)}) == 3
    assert tf.executing_eagerly()
    assert not tf.compat.v1.get_default_graph().get_operations()


def test_closing_frees_the_session():
    with backends.TFBackend(Linear) as backend:
        loss = backend.estimator.loss
    with pytest.raises(RuntimeError, match="closed Session"):
        backend.sess.run(loss)
    with pytest.raises(InputError, match="closed"):
        backend.predict(X)


def test_training_after_a_restore_is_bit_identical(trained, location):
    restored = backends.TFBackend(Linear)
    restored.load(trained.save(location, "m.ckpt"))
    for backend in (trained, restored):
        backend.train((X, Y))
    assert same(restored.get_weights(), trained.get_weights())


def test_checkpoints_are_those_of_a_saver(tf, trained, tmp_path):
    with trained.scope():
        tf.compat.v1.train.Saver().save(trained.sess, str(tmp_path / "saver/model"), 5)
    tuned = backends.TFBackend(Linear, fine_tune_from=tmp_path / "saver")
    assert loss_of(tuned) == loss_of(trained)
    assert tuned.get_state()["global_step"] == 0
    with tuned.scope():
        tf.compat.v1.train.Saver().restore(tuned.sess, trained.save(tmp_path / "m.ckpt"))
    assert tuned.get_state()["global_step"] == 5


def test_a_frozen_graph_loads_into_the_estimator_or_predicts_alone(trained, tmp_path):
    alone = backends.TFBackend(None)
    for name in ("first.pb", "second.pb"):
        trained.train((X, Y))
        path = trained.save(tmp_path / name)
        alone.load(path)
        np.testing.assert_array_equal(alone.predict(X), trained.predict(X))
    np.testing.assert_array_equal(alone.predict({"x": X}), trained.predict(X))
    assert loss_of(backends.TFBackend(Linear, fine_tune_from=path)) == loss_of(trained)
    assert [entry["format"] for entry in trained.model_info(path)] == ["pb", "ckpt"]


def test_a_frozen_graph_that_reads_files_needs_to_be_asked_for(tf, tmp_path):
    (tmp_path / "note").write_text("hello")
    with tf.Graph().as_default() as graph:
        tf.io.read_file(tf.compat.v1.placeholder("string", ()))
    (tmp_path / "m.pb").write_bytes(graph.as_graph_def().SerializeToString())
    backend = backends.TFBackend(None)
    with pytest.raises(InputError, match=r"ReadFile.*safe_mode=False"):
        backend.load(tmp_path / "m.pb")
    backend.load(tmp_path / "m.pb", safe_mode=False)
    assert backend.predict(str(tmp_path / "note")) == b"hello"


@pytest.mark.parametrize("operation", ["Abort", "CacheDataset", "GenerateVocabRemapping"])
def test_a_frozen_graph_is_not_trusted_just_for_being_stateless(tf, tmp_path, operation):
    definition = tf.compat.v1.GraphDef()
    definition.node.add(name="node", op=operation)
    (tmp_path / "m.pb").write_bytes(definition.SerializeToString())
    with pytest.raises(InputError, match=f"{operation}.*safe_mode=False"):
        backends.TFBackend(None).load(tmp_path / "m.pb")


@pytest.mark.parametrize("fault", ["truncated", "foreign", "empty", "wider"])
@pytest.mark.parametrize("name", ["m.ckpt", "m.pb"])
def test_a_bad_file_is_explained_and_changes_nothing(trained, tmp_path, name, fault):
    recipe = type("Other", (Linear,), {"width": 5 if fault == "wider" else 3})
    path = backends.TFBackend(recipe).save(tmp_path / name)
    file = max(tmp_path.iterdir(), key=lambda each: "data" in each.name)
    content = file.read_bytes()
    damaged = {"truncated": content[: len(content) // 2], "foreign": b"a,b\n" * 99, "empty": b""}
    file.write_bytes(damaged.get(fault, content))
    before = [*trained.get_weights(), *trained.get_state().values()]
    with pytest.raises(InputError, match=name):
        trained.load(path)
    assert same([*trained.get_weights(), *trained.get_state().values()], before)


def test_an_estimator_that_the_backend_cannot_reach_is_explained(tf):
    class OwnSession(Linear):
        def __init__(self):
            super().__init__(tf.compat.v1.Session())

    with pytest.raises(InputError, match="session of its own"):
        backends.TFBackend(OwnSession).build()
    with pytest.raises(InputError, match="KerasBackend"):
        backends.TFBackend(noisy()).build()


def test_a_session_in_the_constructor_or_in_build_chooses_the_backend():
    late = type("Late", (), {"build": Linear.__init__, "width": 3})
    for recipe in (Linear, late):
        with select_backend(recipe, None, Schema()) as backend:
            assert len(backend.get_weights()) == 4


def test_the_example(start, tmp_path):
    output = run_document("examples/graph_mode/README.md", start, tmp_path)
    accuracy = Checkpoints(tmp_path / "checkpoints", "graph").load().eval_metrics["accuracy"]
    assert accuracy > 0.6
    assert re.search(r"has seen: (\S+)", output)[1] == f"{accuracy:.3f}"
    assert "cannot be set" not in output


def legacy_model(optimizer="adam"):
    import tf_keras

    layers = tf_keras.layers
    model = tf_keras.Sequential(
        [
            layers.Dense(3, input_shape=(4,), trainable=False),
            layers.BatchNormalization(),
            layers.Dense(1),
        ]
    )
    model.compile(optimizer, "mse", metrics=["mae", tf_keras.metrics.RootMeanSquaredError()])
    return model


@pytest.mark.parametrize("given", ["function", "instance", "holder"])
def test_a_tf_keras_model_trains_in_a_graph_of_its_own(job, given):
    import tf_keras

    eager = legacy_model()
    first_weights = eager.get_weights()
    recipe = {
        "function": legacy_model,
        "instance": eager,
        "holder": lambda: SimpleNamespace(model=legacy_model(tf_keras.optimizers.Adam(0.002))),
    }[given]
    backend = backends.KerasBackend(recipe)
    assert loss_of(backend) > 0
    last = finish(
        job.aggregator(workers=1), job.worker("a", backend, (X, Y), (X, Y), batch_size=50)
    )
    assert backend.estimator.model.weights[0].graph is backend.graph is backend.sess.graph
    kinds = ["frozen", "trainable", "statistic", "trainable"]
    assert backend.weight_roles() == [kind for kind in kinds for _ in range(2)]
    assert last.train_metrics["loss"] < job.checkpoints.load(1).train_metrics["loss"]
    assert same(backend.get_weights(), last.weights)
    if given == "instance":
        assert same(job.checkpoints.load(0).weights, first_weights)


def test_a_tf_keras_optimizer_does_not_lose_its_settings_silently():
    import tf_keras

    with pytest.raises(InputError, match="weight_decay"):
        backends.KerasBackend(legacy_model(tf_keras.optimizers.Adam(weight_decay=0.1))).build()


def test_a_tf_keras_model_is_saved_and_restored(tmp_path):
    first, second = backends.KerasBackend(legacy_model), backends.KerasBackend(legacy_model)
    for name in ("m.h5", "m.pb", "m.ckpt"):
        first.train(DataSource(X, Y), seed=1)
        second.load(first.save(tmp_path / name))
        np.testing.assert_array_equal(second.predict(X), first.predict(X))
    assert first.train((X, Y), seed=2) == second.train((X, Y), seed=2)
    assert same(first.get_weights(), second.get_weights())

    eager = legacy_model()
    weights = eager.get_weights()
    eager.save_weights(tmp_path / "objects.ckpt")
    second.load_weights(tmp_path / "objects.ckpt")
    assert same(second.get_weights(), weights)
    assert second.predict(X).shape == (50, 1)

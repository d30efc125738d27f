"""Keras models in files: fine-tuning, exact restore, and files that must be refused."""

import shutil
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from sedna_like import backend as backends
from sedna_like.catalog.model_files import published
from sedna_like.errors import InputError
from tests.support.jobs import finish
from tests.support.keras_models import X, Y, estimator_class, loss_of, noisy, same

pytestmark = pytest.mark.slow

NAMES = ["m.keras", "m.weights.h5", "m.h5", "m.ckpt", "m.safetensors"]


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A folder of files that Keras and TensorFlow wrote themselves, and the model's loss."""
    import tensorflow as tf

    folder, model = tmp_path_factory.mktemp("pretrained"), noisy("rmsprop")
    model.fit(X, Y, epochs=3, verbose=0)
    model.save(folder / "m.keras")
    model.save(folder / "m.h5")
    model.save_weights(folder / "m.weights.h5")
    tf.train.Checkpoint(model).write(folder / "m.ckpt")
    tf.train.CheckpointManager(tf.train.Checkpoint(net=model), folder / "managed", 1).save()
    backends.KerasBackend(model).save(folder / "m.safetensors")
    return folder, model.evaluate(X, Y, verbose=0)


@pytest.fixture(scope="module")
def trained():
    backend = backends.KerasBackend(estimator_class(noisy, keep_optimizer=True))
    backend.train((X, Y))
    return backend


def whole_state(backend):
    model = backend.estimator.model
    return [variable.numpy() for variable in model.variables + model.optimizer.variables]


def dense(*units, optimizer="adam"):
    import keras

    model = keras.Sequential([keras.Input((4,)), *map(keras.layers.Dense, units)])
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize("name", [*NAMES, "managed"])
def test_fine_tuning_starts_at_the_stored_loss(pretrained, name):
    folder, loss = pretrained
    backend = backends.KerasBackend(noisy, fine_tune_from=folder / name)
    assert loss_of(backend) == pytest.approx(loss, rel=1e-6)
    assert int(backend.estimator.model.optimizer.iterations) == 0


@pytest.mark.parametrize("name", NAMES)
def test_each_format_goes_through_s3(trained, s3, name):
    backend = backends.KerasBackend(noisy, fine_tune_from=trained.save(s3, name))
    assert same(backend.get_weights(), trained.get_weights())


def test_a_job_starts_from_a_keras_file_and_the_next_from_its_round(job, location, pretrained):
    folder, loss = pretrained
    job = type(job)(location)
    backend = backends.KerasBackend(noisy, fine_tune_from=folder / "m.keras")
    finish(job.aggregator(workers=1), job.worker("a", backend, (X, Y), (X, Y)))
    start, first = job.checkpoints.load(0), job.checkpoints.load(1)
    backend.set_weights(start.weights)
    assert loss_of(backend) == pytest.approx(loss, rel=1e-6)

    tuned = backends.KerasBackend(noisy, fine_tune_from=f"{location}/job@1")
    assert loss_of(tuned) == pytest.approx(first.eval_metrics["loss"], rel=1e-6)

    second = type(job)(location, "second")
    finish(
        second.aggregator(workers=1, rounds=1, initial_model=f"{location}/job@1"),
        second.worker("a", tuned, (X, Y), learning_rate=0),
    )
    assert same(second.checkpoints.load(1).weights[:2], first.weights[:2])


def test_a_model_without_an_input_shape_is_built_before_it_loads(keras, tmp_path):
    def build():
        return keras.Sequential([keras.layers.Dense(2)])

    stored = dense(2)
    stored.save(tmp_path / "m.keras")
    backend = backends.KerasBackend(build, fine_tune_from=tmp_path / "m.keras")
    np.testing.assert_allclose(backend.predict(X, batch_size=16), stored(X), atol=1e-6)


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.ckpt"])
def test_the_epoch_after_a_restore_is_bit_identical(keras, tmp_path, name):
    def build():
        optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 20))
        return noisy(keras.optimizers.LossScaleOptimizer(optimizer, 2.0, dynamic_growth_steps=3))

    recipe = estimator_class(build, keep_optimizer=True)
    first, second = backends.KerasBackend(recipe), backends.KerasBackend(recipe)
    first.train((X, Y), batch_size=10, seed=3)
    second.load(first.save(tmp_path / name))
    assert same(whole_state(first), whole_state(second))
    assert float(second.estimator.model.optimizer.dynamic_scale) == 4
    assert first.train((X, Y), batch_size=10) == second.train((X, Y), batch_size=10)
    assert same(whole_state(first), whole_state(second))


def test_an_estimator_that_calls_fit_is_restored_exactly_too(keras, tmp_path):
    class Fitting:
        def __init__(self):
            self.model = noisy()

        def train(self, data):
            return self.model.fit(*data, shuffle=False, verbose=0).history

    first, second = backends.KerasBackend(Fitting), backends.KerasBackend(Fitting)
    first.train((X, Y))
    second.load(first.save(tmp_path / "m.keras"))
    assert same(keras.saving.load_model(tmp_path / "m.keras").get_weights(), first.get_weights())
    assert first.train((X, Y)) == second.train((X, Y))
    assert same(whole_state(first), whole_state(second))


def test_the_keras_layers_of_a_module_are_among_its_weights(keras, tf, tmp_path):
    class Module(tf.Module):
        def __init__(self):
            self.scale, self.parts = tf.Variable(2.0), [keras.layers.Dense(1)]
            self(X)

        def __call__(self, x):
            return self.parts[0](x) * self.scale

    first, second = backends.KerasBackend(Module), backends.KerasBackend(Module)
    assert first.methods.weight_names() == ["scale", "parts.0.weights.0", "parts.0.weights.1"]
    first.set_weights([3, [[1]] * 4, [0]])
    second.load(first.save(tmp_path / "m.ckpt"))
    np.testing.assert_allclose(second.predict(X), 3 * Y, atol=1e-5)


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
@pytest.mark.parametrize(("kind", "options"), [("BatchNormalization", {}), ("Dense", {"units": 4})])
def test_an_h5_file_is_not_scrambled_by_freezing(tmp_path, library, kind, options):
    keras = import_module(library)

    def build(frozen):
        parts = [getattr(keras.layers, kind)(**options) for _ in range(2)]
        base = keras.Sequential([keras.Input((4,)), *parts])
        parts[0].trainable = not frozen
        return keras.Sequential([keras.Input((4,)), base])

    stored, path = build(frozen=False), tmp_path / "m.h5"
    stored.set_weights([tensor + index for index, tensor in enumerate(stored.get_weights())])
    weights = stored.get_weights()
    stored.save(path)
    alike, frozen = (
        backends.KerasBackend(partial(build, each), fine_tune_from=path) for each in (False, True)
    )
    assert same(alike.get_weights(), weights)
    with pytest.raises(InputError, match=r"m\.h5 was saved with other layers .* frozen"):
        frozen.get_weights()


def test_a_loaded_optimizer_is_not_taken_for_a_fresh_one(trained, tmp_path):
    backend = backends.KerasBackend(noisy)
    backend.load(trained.save(tmp_path / "m.keras"))
    backend.train((X, Y), batch_size=50)
    assert int(backend.estimator.model.optimizer.iterations) == 1


@pytest.mark.parametrize("method", ["load", "load_weights"])
@pytest.mark.parametrize("fault", ["truncated", "foreign", "empty", "wider", "deeper"])
@pytest.mark.parametrize("name", NAMES)
def test_a_bad_file_is_explained_and_changes_nothing(tmp_path, name, fault, method):
    # The first layer always fits, so a loader that stops half-way would have changed it.
    units = {"wider": (3, 2), "deeper": (3, 1, 1)}.get(fault, (3, 1))
    path = backends.KerasBackend(dense(*units)).save(tmp_path / name)
    file = max(tmp_path.iterdir(), key=lambda each: "data" in each.name)
    content = file.read_bytes()
    damaged = {"truncated": content[: len(content) // 2], "foreign": b"a,b\n" * 99, "empty": b""}
    file.write_bytes(damaged.get(fault, content))
    backend = backends.KerasBackend(dense(3, 1))
    backend.estimator.model.optimizer.build(backend.estimator.model.trainable_variables)
    before = whole_state(backend)
    with pytest.raises(InputError, match=name):
        getattr(backend, method)(path)
    assert same(whole_state(backend), before)
    assert not backend.has_load


def test_a_file_of_an_unknown_kind_is_refused(trained, pretrained, tmp_path):
    shutil.copy(pretrained[0] / "m.keras", tmp_path / "m.pkl")
    with pytest.raises(InputError, match=r"m\.pkl.*no \.keras file"):
        trained.load(tmp_path / "m.pkl")
    with pytest.raises(InputError, match=r"ends in \.keras"):
        trained.save(tmp_path / "m.pkl")


@pytest.mark.filterwarnings("ignore:.*lambda")
@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_code_in_a_file_is_never_run(keras, tmp_path, name):
    def build(function):
        return keras.Sequential([keras.Input((4,)), keras.layers.Dense(1), function])

    marker = tmp_path / "ran"
    marking = keras.layers.Lambda(
        lambda x, path: (open(path, "w").close(), x)[1],  # noqa: PTH123
        arguments={"path": str(marker)},
    )
    stored = build(marking)
    stored.save(tmp_path / name)
    marker.unlink()
    backend = backends.KerasBackend(build(keras.layers.Lambda(lambda x: x)))
    backend.load(tmp_path / name)
    backend.predict(X)
    assert same(backend.get_weights(), stored.get_weights())
    assert not marker.exists()


def test_a_save_that_fails_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "m.keras"
    path.write_text("earlier")
    with pytest.raises(KeyboardInterrupt), published(str(path)) as draft:
        Path(draft).write_text("half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        ("m.keras", "earlier")
    ]


def test_normalization_follows_weights_that_are_set_or_loaded(keras, tmp_path):
    def adapted(data):
        layer = keras.layers.Normalization()
        layer.adapt(data)
        model = keras.Sequential([keras.Input((4,)), layer, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return backends.KerasBackend(model)

    def results(backend):
        return loss_of(backend), backend.predict(X).tolist()

    first, second = adapted(X), adapted(X * 3 + 1)
    path, expected = second.save(tmp_path / "m.keras"), results(second)
    second.set_weights(first.get_weights())
    assert results(second) == results(first)
    second.load_weights(path)
    assert results(second) == expected


def test_what_a_layer_stores_beside_its_weights_is_no_misfit(keras, tmp_path):
    def build():
        counts = keras.layers.IntegerLookup(
            vocabulary=[1, 2], idf_weights=[0.5, 2.0], output_mode="tf_idf"
        )
        return keras.Sequential([keras.Input((4,), dtype="int64"), counts, keras.layers.Dense(1)])

    stored = build()
    stored.save(tmp_path / "m.keras")
    backend = backends.KerasBackend(build, fine_tune_from=tmp_path / "m.keras")
    assert same(backend.get_weights(), stored.get_weights())


def test_the_estimator_that_a_worker_returns_is_as_careful_as_its_backend(trained, tmp_path):
    estimator = estimator_class(noisy)()
    before = estimator.get_weights()
    with pytest.raises(InputError, match="tensor 'dense_1/bias' has shape"):
        estimator.set_weights([*trained.get_weights()[:-1], np.ones(9)])
    with pytest.raises(InputError, match="no model at"):
        estimator.load(tmp_path / "m.keras")
    with pytest.raises(InputError, match=r"ends in \.keras"):
        estimator.save(tmp_path / "m.pkl")
    assert same(estimator.get_weights(), before)
    trained.estimator.save(tmp_path / "new/m.safetensors")
    estimator.load(tmp_path / "new/m.safetensors")
    assert same(estimator.get_weights(), trained.get_weights())


def test_seeds_of_a_newer_format_are_refused_but_the_weights_load(trained, tmp_path):
    import h5py

    path, backend = trained.save(tmp_path / "m.weights.h5"), backends.KerasBackend(noisy)
    with h5py.File(path, "a") as file:
        file.attrs["sedna_like_seeds"] = '{"format_version": 2}'
    before = backend.get_weights()
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        backend.load(path)
    assert same(backend.get_weights(), before)
    backend.load_weights(path)
    assert same(backend.get_weights(), trained.get_weights())

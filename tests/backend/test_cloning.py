import numpy as np
import pytest

from sedna_like import backend as backends
from sedna_like.errors import InputError
from tests.support.keras_models import X, Y, noisy, same

pytestmark = pytest.mark.slow

SCALE = 3.0


def clone_of(model, **options):
    return backends.clone_and_build_model(model, **options)


def subclass(keras, with_config):
    class Net(keras.Model):
        def __init__(self, units=3, scale=1.0, **options):
            super().__init__(**options)
            self.units, self.scaled = units, lambda x: x * scale
            self.hidden, self.head = keras.layers.Dense(units), keras.layers.Dense(1)

        def call(self, x):
            return self.scaled(self.head(self.hidden(x)))

    class Described(Net):
        def get_config(self):
            return {"units": self.units, "scale": self.scaled(1.0)}

    return Described if with_config else Net


def built(model):
    model(X)
    return model


def make(keras, kind):
    layers, x = keras.layers, keras.Input((4,))
    if kind == "sequential":
        return keras.Sequential([x, layers.Dense(3), layers.Dropout(0.1), layers.Dense(1)])
    if kind == "deferred":
        return built(keras.Sequential([layers.Dense(3), layers.Dense(1)]))
    if kind == "lambda":
        return keras.Model(x, layers.Dense(1)(layers.Lambda(lambda x: x * SCALE)(x)))
    if kind == "wrapped lambda":
        scaled = [layers.Lambda(lambda x: x * SCALE) for _ in range(2)]
        steps = [layers.TimeDistributed(part) for part in (scaled[0], layers.Dense(3))]
        head = [layers.Flatten(), layers.Pipeline([scaled[1]]), layers.Dense(1)]
        return keras.Sequential([x, layers.Reshape((2, 2)), *steps, *head])
    if kind == "nested":
        shared = layers.Dense(4)
        base = keras.Sequential([keras.Input((4,)), shared, layers.BatchNormalization()])
        base.trainable = False
        return keras.Model(x, subclass(keras, True)(5)(shared(base(x)) + x))
    if kind == "defaults":
        return built(subclass(keras, False)())
    return built(subclass(keras, True)(5, 2.0))


@pytest.mark.parametrize(
    "kind", ["sequential", "deferred", "lambda", "wrapped lambda", "nested", "defaults", "config"]
)
def test_a_clone_computes_the_same_but_shares_nothing(keras, kind):
    model = make(keras, kind)
    metric = keras.metrics.MeanAbsoluteError(name="error")
    model.compile(keras.optimizers.SGD(0.02, 0.5), lambda y, p: (y - p) ** 2, metrics=[metric])
    before, clone = model.get_weights(), clone_of(model)
    assert type(clone) is type(model)
    assert not same(clone.get_weights(), before)
    assert len(clone.trainable_weights) == len(model.trainable_weights)
    assert clone.optimizer.get_config() == model.optimizer.get_config()
    clone.set_weights(before)
    np.testing.assert_array_equal(clone(X), model(X))
    assert clone.train_on_batch(X, Y, return_dict=True)["error"] > 0
    assert same(model.get_weights(), before)
    assert (int(model.optimizer.iterations), float(metric.result())) == (0, 0)


def test_several_inputs_and_outputs_on_given_tensors(keras):
    inputs = {name: keras.Input((4,), name=name) for name in "ab"}
    total = inputs["a"] - inputs["b"]
    model = keras.Model(inputs, [keras.layers.Dense(1, name=name)(total) for name in "pq"])
    model.compile("sgd", ["mse", "mae"], loss_weights=[1, 0.25], metrics=[["mae"], ["mse"]])
    given = {name: keras.Input((4,), name=name) for name in "ab"}
    clone = clone_of(model, input_tensors=given)
    assert clone.input["b"] is given["b"]
    clone.set_weights(model.get_weights())
    batch = {"a": X, "b": -X}, [Y, Y]
    assert clone.test_on_batch(*batch, return_dict=True) == model.test_on_batch(
        *batch, return_dict=True
    )
    with pytest.raises(InputError, match="Give 2"):
        clone_of(model, input_tensors=given["a"])


def test_a_wrapped_metric_and_a_lambda_keep_their_arguments(keras):
    repeated = keras.layers.Lambda(
        lambda x, times: keras.ops.tile(x, (1, times)), (8,), arguments={"times": 2}
    )
    model = keras.Sequential([keras.Input((4,)), repeated, keras.layers.Dense(1)])
    metric = keras.metrics.MeanMetricWrapper(lambda y, _, level: y * 0 + level, "level", level=7)
    model.compile("sgd", "mse", metrics=[metric])
    assert clone_of(model).test_on_batch(X, Y, return_dict=True)["level"] == 7
    assert float(metric.result()) == 0


def test_custom_objects(keras):
    def doubled(x):
        return 2 * x

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, doubled)])
    with pytest.raises(InputError, match="custom_objects"):
        clone_of(model, compile_clone=False)
    clone = clone_of(model, custom_objects={"doubled": doubled}, compile_clone=False)
    assert clone.layers[0].activation is doubled


def test_compiling_needs_a_compiled_model(keras):
    with pytest.raises(InputError, match="compile_clone=False"):
        clone_of(make(keras, "sequential"))
    model = noisy()
    assert not clone_of(model, compile_clone=False).compiled
    assert model.compiled


def test_the_optimizer_keeps_its_settings_and_loss_scaling(keras):
    inner = keras.optimizers.AdamW(0.02, weight_decay=0.3, clipnorm=2.0)
    model = noisy(keras.optimizers.LossScaleOptimizer(inner, 8.0, dynamic_growth_steps=7))
    inner.exclude_from_weight_decay([model.weights[0]], ["bias"])
    model.train_on_batch(X, Y)
    clone = clone_of(model)
    assert clone.optimizer.get_config() == model.optimizer.get_config()
    assert int(clone.optimizer.iterations) == 0
    clone.optimizer.build(clone.trainable_variables)
    decayed = map(clone.optimizer.inner_optimizer._use_weight_decay, clone.weights[:3])
    assert list(decayed) == [False, False, True]

    steps = keras.Variable(12, dtype="int32")
    changed = clone_of(model, optimizer_iterations=steps, optimizer_config={"learning_rate": 0.5})
    optimizer = changed.optimizer
    assert (int(optimizer.iterations), float(optimizer.learning_rate)) == (12, 0.5)
    assert (optimizer.initial_scale, optimizer.inner_optimizer.weight_decay) == (8, 0.3)


@pytest.mark.parametrize("name", ["SGD", "DistributedOptimizer", "Wrapped"])
def test_a_distributed_wrapper_is_rebuilt_from_its_base(keras, name):
    def __init__(self, compression, config):
        keras.optimizers.SGD.__init__(self, **config)

    wrapper = type(name, (keras.optimizers.SGD,), {"__init__": __init__})
    clone = clone_of(noisy(wrapper("fp16", {"learning_rate": 0.25, "momentum": 0.5})))
    assert type(clone.optimizer) is keras.optimizers.SGD
    assert (float(clone.optimizer.learning_rate), clone.optimizer.momentum) == (0.25, 0.5)


def test_a_users_own_optimizer_keeps_its_class(keras):
    class Lazy(keras.optimizers.SGD):
        pass

    assert type(clone_of(noisy(Lazy())).optimizer) is Lazy


@pytest.mark.parametrize("arguments", [{"units": 5}, {"scale": 2.0}])
def test_a_subclass_that_would_fall_back_to_its_defaults_raises(keras, arguments):
    model = built(subclass(keras, False)(**arguments))
    with pytest.raises(InputError, match=r"get_config.*in_place_reset"):
        clone_of(model, compile_clone=False)


def test_a_functional_subclass_keeps_its_methods(keras):
    class Custom(keras.Model):
        def __init__(self, **options):
            x = keras.Input((4,))
            super().__init__(x, keras.layers.Dense(1)(x), **options)

    assert type(clone_of(Custom(), compile_clone=False)) is Custom


def test_a_reset_in_place_can_be_undone(keras):
    model = subclass(keras, False)(units=5)
    model.compile("adam", "mse", metrics=["mae"])
    model.train_on_batch(X, Y)
    weights, optimizer, metrics = model.get_weights(), model.optimizer, model.get_metrics_result()
    for _ in range(2):
        assert clone_of(model, in_place_reset=True) is model
        assert not np.array_equal(model.get_weights()[0], weights[0])
        assert not model.hidden.bias.numpy().any()
        assert int(model.optimizer.iterations) == 0
        model.train_on_batch(X, Y)
    backends.in_place_subclassed_model_state_restoration(model)
    assert same(model.get_weights(), weights)
    assert model.optimizer is optimizer
    assert model.get_metrics_result() == metrics
    model.train_on_batch(X, Y)
    assert int(optimizer.iterations) == 2


def test_a_reset_keeps_all_that_compile_replaces(keras):
    from sedna_like.backend.keras.cloning import _SET_BY_COMPILE

    model = make(keras, "sequential")
    before = dict(vars(model))
    model.compile("sgd", "mse", metrics=["mae"], run_eagerly=True, steps_per_execution=2)
    replaced = {name for name, value in vars(model).items() if before.get(name) is not value}
    assert replaced - {"stop_training"} <= set(_SET_BY_COMPILE)


@pytest.mark.parametrize("kind", ["int", "tf_idf", "Discretization", "Normalization"])
def test_what_adapt_has_learnt_is_copied(keras, tf, kind):
    layers = keras.layers
    if kind in ("int", "tf_idf"):
        rows, entry = tf.constant(["a b b", "b c a"]), keras.Input((), dtype="string")
        layer = layers.TextVectorization(output_mode=kind)
    else:
        rows, entry = X * 9 + 5, keras.Input((4,))
        layer = (
            layers.Normalization() if kind == "Normalization" else layers.Discretization(num_bins=3)
        )
    layer.adapt(rows)
    model = keras.Sequential([entry, layer])
    np.testing.assert_array_equal(clone_of(model, compile_clone=False)(rows), model(rows))


@pytest.mark.parametrize(
    ("options", "steps"), [({}, 4), ({"gradient_accumulation_steps": 2}, 2), (None, 4)]
)
def test_a_given_variable_counts_the_steps_of_the_clone(keras, tf, options, steps):
    optimizer = keras.optimizers.SGD(**options or {})
    model = noisy(keras.optimizers.LossScaleOptimizer(optimizer) if options is None else optimizer)
    counter = tf.Variable(5, dtype=tf.int64) if options else keras.Variable(5, dtype="int32")
    clone = clone_of(model, optimizer_iterations=counter)
    for _ in range(4):
        clone.train_on_batch(X, Y)
    assert int(counter.numpy()) == int(clone.optimizer.iterations.numpy()) == 5 + steps
    assert int(model.optimizer.iterations) == 0


@pytest.mark.parametrize("kind", ["optimiser", "scaler", "metric"])
def test_a_compiled_subclass_keeps_its_class_and_settings_or_is_refused(keras, kind):
    base, *arguments = {
        "optimiser": (keras.optimizers.SGD,),
        "scaler": (keras.optimizers.LossScaleOptimizer, keras.optimizers.SGD()),
        "metric": (keras.metrics.MeanAbsoluteError,),
    }[kind]

    class Own(base):
        def __init__(self, *arguments, level=1, **options):
            super().__init__(*arguments, **options)
            self.level = level

    class Described(Own):
        def get_config(self):
            return super().get_config() | {"level": self.level}

    def cloned(part):
        model = make(keras, "sequential")
        model.compile(
            loss="mse", **{"metrics": [part]} if kind == "metric" else {"optimizer": part}
        )
        clone = clone_of(model)
        return clone._compile_config.config["metrics"][0] if kind == "metric" else clone.optimizer

    kept = cloned(Described(*arguments, level=7))
    assert (type(kept), kept.level) == (Described, 7)
    with pytest.raises(InputError, match=r"Own cannot.*level would be 1, not 7"):
        cloned(Own(*arguments, level=7))


def test_a_list_of_one_input_stands_for_that_input(keras):
    clone = clone_of(make(keras, "config"), input_tensors=[keras.Input((4,))], compile_clone=False)
    assert clone(X).shape == (50, 1)

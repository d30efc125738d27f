import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("present", "visible", "expected"), [([], [], True), ([0], [0], True), ([0], [], False)]
)
def test_a_hidden_gpu_does_not_turn_xla_on(keras, tf, monkeypatch, present, visible, expected):
    from sedna_like.backend.keras.steps import Steps

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=True)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: present)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: visible)
    assert Steps(model, model.train_step)._one.function._jit_compile is expected

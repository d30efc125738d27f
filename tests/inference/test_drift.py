import math
import threading
from types import SimpleNamespace
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from sedna_like.catalog.versions import Profile
from sedna_like.data import ImageFormat, Schema
from sedna_like.inference import JointInference
from sedna_like.models import ModelStore
from sedna_like.models.outputs import Classes
from sedna_like.models.profiles import features_for, input_drift
from tests.support.linear_models import EASY, HARD, Constant, Held, Softmax
from tests.support.waiting import free_address, wait_until

PETS = ("cat", "dog")


def scrape(address):
    page = urlopen(f"http://{address}/metrics").read().decode()
    return {
        " ".join([each.name.removeprefix("sedna_like_edge_"), *each.labels.values()]): each.value
        for family in text_string_to_metric_families(page)
        for each in family.samples
    }


def test_a_table_that_moves_shows_in_inputs_and_classes(opened, tmp_path):
    store, address = ModelStore(tmp_path), free_address()
    schema = Schema(columns=("a", "b"), classes=PETS, mean=(10, 0), deviation=(2, 1))
    rows = np.array([[8.0, 0], [12, 0]] * 100)
    assert store.put("m", Softmax(), schema=schema, data=rows).profile.shares == (0.5, 0.5)
    edge = opened(JointInference(store.get("m", estimator=Softmax), metrics_listen=address))
    edge.predict(rows[:99])
    assert math.isnan(edge.drift)
    edge.predict(rows)
    assert (edge.drift, scrape(address)["prediction_drift"]) == (0, 0)
    edge.predict([[-1e3, 0]])
    assert edge.drift < 0.1
    edge.predict(rows + np.array([6, 0]))
    now = scrape(address)
    assert (now["input_drift"], now["prediction_drift"]) == (3, 0.5)
    assert (now["class_rows_total cat"], now["class_rows_total dog"]) == (349, 151)


def test_darker_frames_drift_and_others_do_not(tmp_path):
    def frames(count, light=1.0):
        lamps = random.uniform(130, 190, (count, 1, 1, 1))
        return np.uint8(light * (lamps + random.normal(0, 9, (count, 12, 12, 3))))

    random, store = np.random.default_rng(0), ModelStore(tmp_path)
    schema = Schema(images=ImageFormat((8, 8, 3), (0, 1)))
    store.put("m", Constant(1, 0), schema=schema, data=frames(300))
    edge = JointInference(store.get("m", estimator=Constant))
    for _ in range(10):
        edge.predict(frames(100))
        assert edge.drift < 0.4
    edge.predict(frames(200, light=0.7))
    assert edge.drift > 2


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    ("shape", "later"), [((6, 40), 40), ((6, 40), 46), ((64, 4), 4), ((3, 20, 200), 150)]
)
def test_one_channel_that_moves_shows_at_either_end(tmp_path, axis, shape, later):
    def rows(length, shift=0.0):
        x = random.normal(size=(200, *shape[:-1], length))
        x[:, 0] *= 1000  # This channel would drown the others in any feature that mixes them.
        x[:, 1] += shift
        return np.moveaxis(x, 1, axis)

    random, store = np.random.default_rng(0), ModelStore(tmp_path)
    store.put("m", Constant(1, 0), data=rows(shape[-1]))
    edge = JointInference(store.get("m", estimator=Constant))
    edge.predict(rows(later))
    assert edge.drift < 0.5
    edge.predict(rows(later, shift=1 if later > 4 else 3))  # The mean of 4 steps varies more.
    assert edge.drift > 4


def test_a_profile_of_the_last_axis_alone_is_measured_along_it():
    rows = np.tile([1.0, 2, 3], (100, 2, 1))
    profile = Profile(mean=(1, 2, 1, 0, 0, 0), deviation=(1, 1, 1, 0, 0, 0), shares=())
    assert input_drift(profile, features_for(profile, rows)) == 2


def test_an_audit_counts_disagreement_and_changes_no_answer(serve, opened):
    address, cloud = free_address(), serve(Constant(0, 1))
    options = {"miner": lambda outputs: outputs.max(axis=1) < 0.9, "timeout": 60}
    edge = opened(JointInference(Softmax, cloud=cloud, audit=1, metrics_listen=address, **options))
    result = edge.predict([EASY, HARD, EASY[::-1], EASY])
    assert result.source.tolist() == ["edge", "cloud", "edge", "edge"]
    wait_until(lambda: scrape(address)["audited_rows_total disagreed"] == 2)
    assert scrape(address)["audited_rows_total agreed"] == 1


def test_an_audit_judges_the_frames_as_they_were_given(serve, opened, tmp_path):
    def lit(inputs):
        return np.eye(2)[(inputs.mean(axis=(1, 2, 3)) > 0.5) * 1]

    schema, address = Schema(classes=PETS, images=ImageFormat((2, 2, 1), (0, 1))), free_address()
    model, reused = SimpleNamespace(schema=schema, predict=lit), threading.Event()
    cloud = serve(SimpleNamespace(schema=schema, predict=lambda x: reused.wait(60) and lit(x)))
    edge = opened(JointInference(model, cloud=cloud, audit=1, metrics_listen=address, timeout=60))
    buffer, image = np.zeros((6, 6), np.uint8), Image.new("L", (4, 4))
    latest, gone = tmp_path / "latest.png", tmp_path / "gone.png"
    image.save(latest), image.save(gone)
    edge.predict([buffer])  # The next audit waits behind this one.
    edge.predict([latest, gone, image, buffer])
    Image.new("L", (4, 4), 255).save(latest), gone.unlink(), image.close(), buffer.fill(255)
    reused.set()
    wait_until(lambda: scrape(address)["audited_rows_total agreed"] == 5)


def test_a_late_audit_does_not_keep_hard_rows_from_the_cloud(serve, opened, caplog):
    address, cloud = free_address(), Held()
    edge = opened(
        JointInference(Softmax, cloud=serve(cloud), audit=1, metrics_listen=address, timeout=0.2)
    )
    edge.predict([EASY])
    try:
        wait_until(lambda: "not answered in time" in caplog.text)
        assert scrape(address)["cloud_up"] == 1
    finally:
        cloud.released.set()


def test_an_audit_sends_about_its_share(serve, opened):
    address, cloud = free_address(), serve(Softmax)
    edge = opened(
        JointInference(Softmax, cloud=cloud, audit=0.1, metrics_listen=address, timeout=60)
    )
    edge.predict([EASY] * 10_000)
    assert 800 < wait_until(lambda: scrape(address)["audited_rows_total agreed"]) < 1200


@pytest.mark.parametrize(
    ("predict", "names", "expected"),
    [
        (lambda x: 1 / (1 + np.exp(-x)), PETS, [0, 1, 1]),
        (lambda x: x, PETS, [0, 1, 1]),
        (lambda x: np.c_[-x, x], PETS, [0, 1, 1]),
        (lambda x: x > 0, PETS, [0, 1, 1]),
        (lambda x: np.where(x[:, 0] > 1, "fox", "dog"), PETS, [1, 1, -1]),
        (lambda x: np.ceil(x), (*PETS, "fox"), [0, 1, -1]),
        (lambda x: x, (), [-1, -1, -1]),
    ],
    ids=["probability", "logit", "scores", "bool", "names", "numbers", "regression"],
)
def test_a_rows_class_does_not_depend_on_its_neighbours(predict, names, expected):
    def numbers(rows):
        outputs = predict(rows)
        return Classes.of(predict, Schema(classes=names), rows, outputs).numbers(outputs).tolist()

    rows = np.array([[-0.3], [0.3], [4.0]])
    assert numbers(rows) == [numbers(row[None])[0] for row in rows] == expected

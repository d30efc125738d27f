import numpy as np
import pytest

from sedna_like import Checkpoints, metrics, simulate
from sedna_like.cli.app import run
from sedna_like.data import load
from sedna_like.errors import InputError
from sedna_like.simulation.baselines import _joined
from tests.report.test_page import Page
from tests.support.jobs import Adder, rows


class Approaching(Adder):
    """Moves a `rate` of the way to its rows' mean in each round."""

    def train(self, data, valid_data=None, rate=1.0):
        if len(data):
            self.weights[0] += rate * (data.x.mean() - self.weights[0])

    def evaluate(self, data):
        return {"error": metrics.mean(abs(data.x - self.weights[0][0]))}


TRAIN = {"a": rows(1, 0.0), "b": rows(3, 16.0)}
SETTINGS = {
    "worker_settings": {"min_count": 1},
    "job": "j",
    "rounds": 2,
    "hyperparameters": {"rate": 0.5},
    "baselines": True,
}


def errors(checkpoint):
    return {m: [own["error"] for own in by.values()] for m, by in checkpoint.baselines.items()}


def test_each_site_is_compared_on_its_own_rows_after_the_same_effort(tmp_path):
    valid = {"a": rows(1, 8.0), "b": rows(1, 16.0)}
    last = simulate(Approaching, TRAIN, valid, store=tmp_path, **SETTINGS)
    # Two half steps reach three quarters of the mean: 0 and 12 alone, and 9 together.
    assert errors(last) == {"alone": [8, 4], "federated": [1, 7], "pooled": [1, 7]}
    assert Checkpoints(tmp_path, "j").load().baselines == last.baselines
    assert (
        simulate(Approaching, TRAIN, valid, store=tmp_path, **SETTINGS).baselines == last.baselines
    )
    assert run(["report", "--job=j", f"--store={tmp_path}", f"--output={tmp_path}/r.html"]) == 0
    page = Page((tmp_path / "r.html").read_text())
    assert ["a", "8", "1", "1", "Yes, by 7"] in page.rows
    assert ["b", "4", "7", "7", "No, by 3"] in page.rows


def test_one_validation_set_judges_every_site_from_the_initial_model(tmp_path):
    start = [np.full(3, 16, np.float32)]
    last = simulate(Approaching, TRAIN, rows(1), store=tmp_path, initial_model=start, **SETTINGS)
    assert errors(last) == {"alone": [4, 16], "federated": [13, 13], "pooled": [13, 13]}


class Personal(Approaching):
    def get_weights(self):
        return [np.ones(2), self.weights[0]]

    def set_weights(self, weights):
        own, self.weights[0] = weights
        assert own.tolist() == [1, 1]

    def weight_roles(self):
        return ["local", "trainable"]


def test_an_initial_model_leaves_the_local_tensors_as_they_are_built(tmp_path):
    start = [np.full(3, 16, np.float32)]
    last = simulate(Personal, TRAIN, rows(1), store=tmp_path, initial_model=start, **SETTINGS)
    assert errors(last)["alone"] == [4, 16]


def test_a_site_is_not_given_the_score_of_another_sites_local_tensors(tmp_path, caplog):
    last = simulate(Personal, TRAIN, rows(1), store=tmp_path, **SETTINGS)
    assert list(last.baselines["federated"]) == ["a"]
    assert "only 'a' has a federated score" in caplog.text


def test_rows_that_cannot_be_joined_still_train_alone(tmp_path, caplog):
    class OfSets(Approaching):
        def train(self, data, rate):
            return {"num_samples": len(data)}

    last = simulate(OfSets, [{1}, {2}], rows(1), store=tmp_path, **SETTINGS)
    assert list(last.baselines) == ["alone", "federated"]
    assert "A set cannot be joined" in caplog.text


def test_baselines_without_validation_data_are_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="Give valid_data"):
        simulate(Approaching, TRAIN, store=tmp_path, **SETTINGS)
    assert not list(tmp_path.iterdir())


def test_a_site_without_rows_is_not_trained_or_judged(tmp_path):
    valid = {"a": rows(0), "b": rows(1, 16.0), "c": rows(1, 9.0)}
    last = simulate(Approaching, TRAIN | {"c": rows(0)}, valid, store=tmp_path, **SETTINGS)
    assert errors(last) == {"alone": [4], "federated": [7, 0], "pooled": [7, 0]}


def test_the_command_prints_the_comparison(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, (x, y) in TRAIN.items():
        np.savez(name, x=x, y=y)
    data = "--train-data", "a.npz", "b.npz", "--valid-data", "a.npz", "b.npz", "--label=y"
    job = "--job=j", "--rounds=2", "--param=rate=0.5", f"--estimator={__name__}:Approaching"
    assert run(["simulate", *job, *data, "--baselines", "--min-count=1"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["b", "error", "4", "7", "7"]


@pytest.mark.slow
def test_one_keras_site_alone_is_the_job_itself(tmp_path):
    from sedna_like.demo.model import Exercise
    from sedna_like.demo.smartwatch import windows

    settings = {"job": "j", "store": tmp_path, "rounds": 2, "baselines": True}
    last = simulate(Exercise, {"a": windows([1])}, windows([9]), **settings)
    assert last.baselines["alone"] == last.baselines["pooled"] == last.baselines["federated"]


def test_images_of_the_same_name_stay_apart_when_sites_are_joined(tmp_path):
    pillow = pytest.importorskip("PIL.Image")

    def site(shade):
        (folder := tmp_path / str(shade)).mkdir()
        pillow.new("L", (1, 1), shade).save(folder / "1.png")
        return load(folder, image_size=(1, 1), channels=1, pixel_range=(0, 255)).x

    assert _joined([site(3), site(7)])[:].ravel() == pytest.approx([3, 7])


def test_a_job_without_evaluation_metrics_says_that_it_has_no_baselines(tmp_path, caplog):
    withheld = {"worker_settings": {"withhold": ("metrics",)}}
    assert not simulate(Approaching, TRAIN, TRAIN, store=tmp_path, **SETTINGS | withheld).baselines
    assert "There are no baselines" in caplog.text

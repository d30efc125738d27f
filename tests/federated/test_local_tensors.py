"""Local tensors stay at their site, and count there."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from sedna_like import simulate
from sedna_like.backend.tensors import LocalTensors
from sedna_like.errors import InputError, JobError
from tests.support.jobs import Adder, Job, finish, rows


class Headed(Adder):
    """Its head lies between two shared tensors."""

    def __init__(self, width=2, level=100.0):
        super().__init__([np.zeros(3), np.full(width, level), np.zeros(1)])

    def weight_roles(self):
        return ["trainable", "local", "trainable"]

    def evaluate(self, data):
        return {"head": float(self.weights[1][0])}


def test_they_differ_in_shape_are_evaluated_and_reach_only_the_output(job, tmp_path):
    output = tmp_path / "a.safetensors"
    aggregator = job.aggregator(rounds=3)
    a = job.worker("a", Headed(2), valid=rows(1), settings={"output": output}, step=1)
    b = job.worker("b", Headed(5), step=3)
    last = finish(aggregator, a, b)
    assert [tensor.tolist() for tensor in last.weights] == [[6, 6, 6], [6]]
    assert b.result().weights[1].tolist() == [109] * 5
    assert [tensor[0] for _, tensor in sorted(load_file(output).items())] == [6, 103, 6]
    heads = [job.checkpoints.load(round).eval_metrics["head"] for round in range(4)]
    assert heads == [100, 101, 102, 103]
    stored = [load_file(path) for path in tmp_path.glob("store/job/objects/*")]
    assert max(tensor.max() for file in stored for tensor in file.values()) == 6


def run(job, rounds, estimator=Headed):
    aggregator = job.aggregator(workers=1, rounds=rounds, lost_after=2)
    worker = job.worker("a", estimator, valid=rows(1))
    return finish(worker, aggregator)


def test_they_survive_a_restart(job):
    run(job, 2)
    assert run(job, 2).weights[1][0] == 102
    assert run(job, 4).weights[1][0] == 104


def test_a_site_that_is_a_round_ahead_of_the_store_goes_back_to_the_earlier_ones(job, tmp_path):
    run(job, 2)
    for pattern in ("rounds/*2-000.json", "evaluations/*[12]-000.json"):
        for lost in (tmp_path / "store/job").glob(pattern):
            lost.unlink()
    assert run(job, 3).weights[1][0] == 103
    assert job.checkpoints.load(1).eval_metrics["head"] == 101


def test_a_round_that_is_not_finite_leaves_them_as_they_were(job):
    class Diverging(Headed):
        def train(self, data, valid_data=None, round_number=None):
            super().train(data)
            self.weights[1] *= np.nan if round_number == 2 else 1

    aggregator = job.aggregator(rounds=3, quorum=1)
    assert (
        finish(job.worker("a", Diverging), job.worker("b", Headed), aggregator).weights[1][0] == 102
    )


def test_a_changed_head_is_refused_with_the_remedy(job):
    run(job, 1)
    aggregator = job.aggregator(workers=1, rounds=1, lost_after=1)
    with pytest.raises(
        InputError, match=r"no local tensor 1 of the shape \(7,\).*start-afresh state"
    ):
        job.worker("a", Headed(7)).result()
    aggregator.result()


def test_errors_name_a_local_tensor():
    tensors = LocalTensors(["trainable", "local"], ["body.bias", "head.bias"])
    tensors.local([np.zeros(1), np.zeros(1)])
    with pytest.raises(InputError, match=r"local tensor 'head\.bias' is not finite"):
        tensors.local([np.zeros(1), np.full(1, np.nan)])
    with pytest.raises(InputError, match=r"no local tensor 'head\.bias' of the shape \(1,\)"):
        tensors.joined([np.zeros(1)], {})


def test_a_model_must_share_something(job):
    class Private(Adder):
        def weight_roles(self):
            return ["local"]

    aggregator = job.aggregator(workers=1, give_up_after=1)
    with pytest.raises(InputError, match="Every tensor is local"):
        job.worker("a", Private).result()
    with pytest.raises(JobError):
        aggregator.result()


def keras_estimator(names):
    import keras

    from sedna_like import KerasEstimator

    class Net(KerasEstimator):
        local_layers = names

        def build(self):
            layers = [keras.layers.BatchNormalization(), keras.layers.Dense(1, name="head")]
            model = keras.Sequential([keras.Input((1,)), *layers])
            model.compile(keras.optimizers.SGD(0.25), "mse")
            return model

    return Net


@pytest.mark.slow
def test_keras_layers_are_named_by_class_name_or_tensor():
    def local(*names):
        return [role == "local" for role in keras_estimator(names)().weight_roles()]

    assert local("BatchNormalization") == [True] * 4 + [False] * 2
    assert local("head") == [False] * 4 + [True] * 2
    assert local("head/bias") == [False] * 5 + [True]
    with pytest.raises(InputError, match=r"local_layers names 'heda'.*'head'"):
        local("heda")
    with pytest.raises(InputError, match="Give a tuple of names"):
        keras_estimator("head")().weight_roles()


@pytest.mark.slow
def test_simulated_keras_sites_that_share_a_model_keep_their_own(tmp_path):
    parts = [(np.zeros((4, 1)), np.full((4, 1), level)) for level in (5.0, -5.0)]
    estimator = keras_estimator(("head/bias",))
    last = simulate(
        estimator, parts, valid_data=parts, job="j", rounds=10, store=tmp_path, processes=1
    )
    assert last.eval_metrics["loss"] < 0.01


def test_a_rerun_under_another_name_does_not_replace_the_trained_output(job, tmp_path):
    settings = {"output": tmp_path / "model.safetensors"}
    finish(job.aggregator(workers=1), job.worker("a", Headed, settings=settings))
    aggregator = job.aggregator(workers=1, lost_after=2)
    with pytest.raises(InputError, match=r"untrained local layers.*--name"):
        job.worker("b", Headed, settings=settings).result()
    assert load_file(settings["output"])["00001"][0] == 102
    finish(aggregator)


def test_a_round_as_fine_tune_from_has_no_local_tensors_and_is_not_ignored(job, tmp_path):
    earlier = Job(tmp_path / "earlier")
    finish(earlier.aggregator(workers=1), earlier.worker("a", Headed))
    aggregator = job.aggregator(workers=1, initial_model=[np.zeros(3), np.zeros(1)])
    with pytest.raises(InputError, match="other weights than this site's fine_tune_from"):
        job.worker("a", Headed, settings={"fine_tune_from": f"{earlier.store}/job"}).result()
    finish(aggregator, job.worker("a", Headed))

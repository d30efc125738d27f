"""An update that is finite but absurd cannot end a job."""

import numpy as np
import pytest

from sedna_like import Aggregator
from sedna_like.errors import InputError
from sedna_like.federated.logic.rounds import quorum_of
from sedna_like.strategies import Clipped, TrimmedMean
from tests.support.jobs import Adder, finish


class Spiking(Adder):
    def train(self, data, round_number):
        super().train(data)
        if round_number == 2:
            self.weights[0][0] = np.finfo(self.weights[0].dtype).max


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("strategy", ["fedavg", "fedavgm", "fedyogi"])
def test_an_outsized_weight_is_left_out_of_the_mean(any_job, caplog, strategy, dtype):
    workers = (
        any_job.worker("a", Adder([np.zeros(2, dtype)])),
        any_job.worker("b", Spiking([np.zeros(2, dtype)])),
    )
    spiked, calm = finish(any_job.aggregator(rounds=4, strategy=strategy), *workers).weights[0]
    assert spiked == calm > 0
    assert caplog.text.count("has weights beyond") == caplog.text.count("'b' has weights") == 1


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_step_past_the_largest_number_stops_there(job, caplog, dtype):
    aggregator = job.aggregator(workers=1, rounds=4, strategy="fedavgm")
    last = finish(aggregator, job.worker("a", Spiking([np.zeros(2, dtype)])))
    assert last.weights[0][0] == np.finfo(dtype).max
    assert "held at its limit" in caplog.text


@pytest.mark.parametrize("strategy", ["trimmed_mean", Clipped(TrimmedMean(), 1e6)])
def test_trimmed_mean_withstands_one_bad_site_of_three(job, strategy):
    steps = {"a": 1, "b": 1, "c": 1_000}
    workers = [job.worker(name, step=step) for name, step in steps.items()]
    last = finish(job.aggregator(workers=3, rounds=1, strategy=strategy), *workers)
    assert last.weights[0].tolist() == [1, 1, 1]


def test_its_default_quorum_leaves_something_to_trim():
    assert quorum_of(Aggregator(job="j", workers=3, strategy=TrimmedMean())) == 3
    assert quorum_of(Aggregator(job="j", workers=3, strategy=TrimmedMean(fraction=0))) == 2


@pytest.mark.parametrize("size", [{"workers": 2}, {"quorum": 2}, {"sample_size": 2}])
def test_it_is_refused_if_a_round_may_have_too_few_updates(tmp_path, size):
    settings = {"workers": 5, "store": tmp_path, "listen": "127.0.0.1:0"} | size
    with pytest.raises(InputError, match="trimmed_mean needs 3 updates or more"):
        Aggregator(job="j", strategy="trimmed_mean", **settings).run()

"""A site does not download a frozen base that it has. With `upload_frozen` off, it never moves."""

from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file

from sedna_like.backend import BackendBase
from sedna_like.errors import EstimatorError, InputError, JobError
from sedna_like.federated.edge.site_model import SiteModel
from tests.support.jobs import Adder, Job, finish, rows
from tests.support.relay import DOWN, UP, Relay

BASE = 100_000


class Tuned(Adder):
    """Its frozen base lies between two trainable tensors."""

    upload_frozen = False

    def __init__(self, base=7.0):
        super().__init__([np.zeros(3), np.full(BASE, base), np.zeros(1)])

    def weight_roles(self):
        return ["trainable", "frozen", "trainable"]

    def train(self, data, valid_data=None, step=1):
        self.weights[0] += step
        self.weights[2] += self.weights[1][0]


class Uploaded(Tuned):
    upload_frozen = True


def values(weights):
    return [float(tensor[0]) for tensor in weights]


def run(job, estimator=Tuned, **settings):
    return finish(job.aggregator(workers=1, **settings), job.worker("a", estimator))


def test_it_crosses_no_link_and_is_not_stored_but_is_in_the_output(any_job, tmp_path):
    output, aggregator = tmp_path / "a.safetensors", any_job.aggregator()
    with Relay(any_job.workers_address) as link:
        settings = {"aggregator": link.address}
        a = any_job.worker("a", Tuned, valid=rows(1), settings=settings | {"output": output})
        last = finish(aggregator, a, any_job.worker("b", Tuned, settings=settings, step=3))
    assert (values(last.weights), last.names) == ([4, 14], ["0", "1"])
    assert values(any_job.checkpoints.load().weights) == [4, 14]
    assert values(tensor for _, tensor in sorted(load_file(output).items())) == [4, 7, 14]
    assert link.carried[UP] + link.carried[DOWN] < BASE
    assert sum(path.stat().st_size for path in any_job.store.rglob("*.*")) < BASE


@pytest.mark.parametrize(("base", "downloads"), [(7.0, 0), (8.0, 1)])
def test_an_uploaded_one_is_downloaded_only_by_a_site_that_has_another(job, base, downloads):
    with Relay(job.address) as link:
        b = job.worker("b", partial(Uploaded, base), settings={"aggregator": link.address})
        final = finish(b, job.aggregator(), job.worker("a", Uploaded))
    assert values(final.weights) == [2, 7, 14]
    assert link.carried[DOWN] // (8 * BASE) == downloads


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        (partial(Tuned, 8.0), "the frozen tensor 1 has other values than in the job's model"),
        (Uploaded, "it has upload_frozen = True, but the job's model has False"),
    ],
)
@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_site_with_another_is_refused(any_job, odd, reason, is_resumed):
    if is_resumed:
        run(any_job, rounds=1)
    aggregator = any_job.aggregator(rounds=3, workers=3, quorum=3)
    others = [any_job.worker(name, Tuned) for name in "bc"]
    with pytest.raises(InputError, match=reason):
        any_job.worker("a", odd).result()
    assert values(finish(aggregator, *others, any_job.worker("a", Tuned)).weights) == [3, 21]


def test_an_initial_model_may_be_whole_or_lack_it(job, tmp_path):
    first = run(job)
    whole = [first.weights[0], np.full(BASE, 7.0), first.weights[1]]
    for number, start in enumerate([first, str(job.store / "job"), first.weights, whole]):
        later = Job(tmp_path / f"later{number}")
        assert values(run(later, initial_model=start, rounds=1).weights) == [3, 21]
        assert values(run(later, initial_model=start, rounds=2).weights) == [4, 28]
    whole[1][-1] = 8
    with pytest.raises(InputError, match="another model than initial_model: the frozen tensor 1"):
        later.aggregator(initial_model=whole, rounds=3).result()


def test_an_initial_model_for_another_base_is_refused(job, tmp_path):
    first, other = run(job), "the frozen tensor 1 has other values than in initial_model"
    for start, estimator, reason in [
        (first, partial(Tuned, 8.0), other),
        (Tuned(8.0).weights, Tuned, other),
        (first, Uploaded, "tensor 1 must be sent, but initial_model is from a job with upload_"),
    ]:
        later = Job(tmp_path / "later")
        worker = later.worker("a", estimator)
        with pytest.raises(InputError, match=reason):
            later.aggregator(workers=1, initial_model=start).result()
        with pytest.raises((InputError, JobError)):
            worker.result()


def test_fine_tune_from_a_round_checks_the_base(job, tmp_path):
    run(job)
    later, settings = Job(tmp_path / "later"), {"fine_tune_from": str(job.store / "job")}
    aggregator = later.aggregator(workers=1, rounds=1)
    with pytest.raises(InputError, match="does not fit the model: the frozen tensor 1 has other"):
        later.worker("a", partial(Tuned, 8.0), settings=settings).result()
    last = finish(aggregator, later.worker("a", Tuned, settings=settings))
    assert values(last.weights) == [3, 21]


def test_a_site_that_changes_it_sends_nothing_more(job):
    class Thawing(Tuned):
        def train(self, data, valid_data=None):
            self.weights[1][-1] = 8

    aggregator = job.aggregator(rounds=4, quorum=1)
    a, b = job.worker("a", Tuned), job.worker("b", Thawing, valid=rows(1))
    with pytest.raises(EstimatorError, match="has changed the frozen tensor 1"):
        b.result()
    assert values(finish(aggregator, a).weights) == [4, 28]
    assert not job.checkpoints.load(1).eval_metrics


@pytest.mark.parametrize(
    "feature", [{"secure_aggregation": True}, {"compression": "strong"}, {"strategy": "fedadam"}]
)
def test_a_job_ends_as_it_would_with_the_base_uploaded(tmp_path, feature):
    def last_round(estimator):
        job = Job(tmp_path / estimator.__name__)
        aggregator = job.aggregator(workers=3, **feature)
        return finish(aggregator, *[job.worker(name, estimator) for name in "abc"])

    head, _, bias = last_round(Uploaded).weights
    np.testing.assert_equal(last_round(Tuned).weights, [head, bias])


def test_a_masked_site_sends_no_digest_of_a_model_that_it_has_loaded(job, tmp_path):
    run(job)
    later = Job(tmp_path / "later")
    aggregator = later.aggregator(workers=3, secure_aggregation=True)
    loading = later.worker("a", Tuned, settings={"fine_tune_from": str(job.store / "job")})
    others = [later.worker(name, Tuned) for name in "bc"]
    with pytest.raises(InputError, match="their digests leave without masks or noise"):
        loading.result()
    finish(aggregator, later.worker("a", Tuned), *others)


def test_a_masked_site_whose_model_has_learnt_downloads_even_a_base_that_it_has(job):
    class Learnt(Uploaded):
        _has_learnt = True

    aggregator = job.aggregator(workers=3, secure_aggregation=True)
    with Relay(job.address) as link:
        c = job.worker("c", Learnt, settings={"aggregator": link.address})
        finish(aggregator, job.worker("a", Uploaded), job.worker("b", Uploaded), c)
    assert link.carried[DOWN] > 8 * BASE


def test_no_output_is_written_with_a_base_that_the_last_evaluation_has_changed(job, tmp_path):
    class Careless(Tuned):
        def evaluate(self, data):
            self.weights[1][-1] += self.weights[0][0]

    output, aggregator = tmp_path / "a.safetensors", job.aggregator(workers=1, rounds=1)
    with pytest.raises(InputError, match="has changed the frozen tensor 1"):
        job.worker("a", Careless, valid=rows(1), settings={"output": output}).result()
    aggregator.result()
    assert not output.exists()


def test_an_estimator_that_keeps_its_arrays_cannot_change_the_global_model():
    class Keeping(Uploaded):
        def set_weights(self, weights):
            self.weights = weights

    site = SiteModel(backend := BackendBase(Keeping), (), trims_heap=False)
    site.restore(model := site.packed(), {})
    backend.train(None)
    assert (values(model.weights()), values(site.weights())) == ([0, 7, 0], [1, 7, 7])

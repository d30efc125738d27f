"""A site with epsilon, and an aggregator that chooses its schema and its tasks to find one row."""

from contextlib import contextmanager

import numpy as np
import pytest

from sedna_like import metrics
from sedna_like.data import DataSource, Schema
from sedna_like.errors import EstimatorError, InputError, SetupError
from sedna_like.federated.edge.trainer import LocalTrainer, TrainRequest
from sedna_like.privacy.ledger import LedgerError, read_ledger
from sedna_like.settings.peers import WorkerSettings
from tests.support.private_models import BACKEND, Mean

GUESS = Schema(classes=("hiv", "measles"))


@pytest.fixture
def started(tmp_path):
    """Start a site's trainer with its ledger held, as a worker does."""

    @contextmanager
    def started(data, valid=None, estimator=Mean, *, ledger="ledger", parameters=None, **more):
        settings = {"job": "job", "name": "a", "state_dir": tmp_path / f"{ledger}-state"}
        settings |= {"epsilon": 3, "delta": 1e-5, "ledger": tmp_path / ledger, "backend": BACKEND}
        given = WorkerSettings(**settings | more)
        trainer = LocalTrainer(estimator, given, data, valid, parameters or {})
        with trainer.budget.held(trainer.data.rows):
            yield trainer

    return started


def joined(trainer, schema):
    """Join a job, and return the site's first weights as its model."""
    trainer.prepare(schema, 0, [])
    trainer.enter("id", 0, 0)
    return trainer._model.packed()


def train(trainer, model, **hyperparameters):
    terms = {"job_id": "id", "round": 1, "last_round": 10, "seed": 0, "compression": ""}
    return trainer.train(TrainRequest(model=model, hyperparameters=hyperparameters, **terms))


def patients(*last):
    """Return 20 rows, all with flu but the last ones."""
    return np.ones((20, 1), "f4"), np.array(["flu"] * (20 - len(last)) + list(last))


def charges(trainer):
    return len(trainer.budget.ledger.charges())


def test_a_site_that_does_not_evaluate_refuses_to_and_never_reads_its_validation_rows(started):
    unusable = DataSource(np.full((2, 3), np.nan), np.arange(2), columns=("a", "b", "c"))
    for valid in (patients("hiv"), unusable, None):
        with started(patients(), valid) as trainer:
            model = joined(trainer, GUESS)
            with pytest.raises(SetupError, match="does not evaluate"):
                trainer.evaluate(model, 1)


class Counting(Mean):
    def evaluate(self, data):
        if (data.x > 1).any():
            raise ValueError("a chosen row")
        return {"num_samples": len(data) - 1, "level": metrics.mean(np.ones(len(data)))}


def test_a_disclosed_evaluation_counts_all_rows_and_does_not_fail(started, caplog):
    x, y = patients(*["hiv"] * 5)
    for valid in (patients(), (x, y), (2 * x, y)):
        with started(patients(), valid, Counting, disclose=["metrics"]) as trainer:
            result = trainer.evaluate(joined(trainer, GUESS), 1)
        assert (result.samples, result.statistics) == (20, {})
    assert "a chosen row" in caplog.text


def test_a_disclosed_evaluation_tells_nothing_of_the_training_rows(started):
    results = []
    for data in (patients(), patients("hiv")):
        with started(data, patients(), Counting, disclose=["metrics"]) as trainer:
            results.append(trainer.evaluate(joined(trainer, Schema(classes=("flu",))), 1))
    assert results[0] == results[1] and list(results[0].statistics) == ["level"]


def test_a_round_that_fails_after_its_steps_is_charged(started):
    class Overflowing(Mean):
        def get_state(self):
            if not np.isfinite(self.momentum).all():
                raise OverflowError
            return super().get_state()

    with started(patients(), None, Overflowing) as trainer, np.errstate(all="ignore"):
        model = joined(trainer, GUESS)
        for count, momentum in enumerate((1e30, 2e30, 3e30), 1):
            with pytest.raises(EstimatorError, match="OverflowError"):
                train(trainer, model, momentum=momentum, epochs=4)
            assert charges(trainer) == count
        with pytest.raises(InputError, match="learning_rate is -1"):
            train(trainer, model, learning_rate=-1)
        assert charges(trainer) == 3


def test_rows_of_a_class_that_the_job_lacks_are_not_trained_on(started):
    x, y = patients()
    with started((1e6 * x, y), epsilon=50) as trainer:
        train(trainer, joined(trainer, GUESS), epochs=4)
        assert abs(trainer.backend.estimator.weights[0]) < 1  # With them, it would be 4.


def torch_classifier():
    import torch

    from sedna_like import TorchEstimator

    class Classifier(TorchEstimator):
        def build(self):
            return torch.nn.Linear(1, 2)

        def loss(self, output, target):
            return torch.nn.functional.cross_entropy(output, target)

    return Classifier


def keras_classifier():
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, "softmax")])
    loss = keras.losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
    model.compile("sgd", loss)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [torch_classifier, keras_classifier])
def test_class_weights_that_the_loss_cannot_take_do_not_show_a_row(started, estimator):
    outcomes = []
    for last in ("hiv", "flu"):
        with started(patients(last), None, estimator(), ledger=last, backend=None) as trainer:
            model = joined(trainer, GUESS)
            try:
                outcome = train(trainer, model, class_weight={"hiv": 2.0}, epochs=9).result
            except InputError as refusal:
                outcome = str(refusal)
            outcomes.append((outcome, charges(trainer)))
    assert outcomes[0] == outcomes[1]


@pytest.mark.slow
def test_a_sites_own_class_weights_are_tried_when_it_joins(started):
    own = {"backend": None, "parameters": {"class_weight": {"hiv": 2}}}
    with started(patients("hiv"), None, keras_classifier(), **own) as trainer:
        with pytest.raises(InputError, match="mean_with_sample_weight"):
            joined(trainer, GUESS)
        assert charges(trainer) == 0


def at_most(age):
    """Return a schema by whose scaling any greater age overflows."""
    return Schema(mean=(0,), deviation=(age / float(np.finfo("f4").max),))


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("first", [103, 104])
def test_a_job_takes_only_its_first_schema_whether_or_not_the_rows_fit_it(started, first):
    ages = np.array([[50.0], [103.5]]), np.zeros(2)
    for _ in range(2):
        with started(ages) as trainer:
            if first < 103.5:
                with pytest.raises(InputError, match="NaN or infinite"):
                    trainer.prepare(at_most(first), 0, [])
            else:
                trainer.prepare(at_most(first), 0, [])
            for other in (102, 105):
                with pytest.raises(LedgerError, match=r"in its scaling.* new --job name") as caught:
                    trainer.prepare(at_most(other), 0, [])
                assert "new name" in caught.value.shareable
    with started(ages, job="renamed") as trainer:
        trainer.prepare(at_most(105), 0, [])


def test_a_schema_that_is_refused_without_reading_a_row_is_not_pinned(started, tmp_path):
    with started(patients()) as trainer:
        with pytest.raises(InputError, match="Give the aggregator the --classes"):
            trainer.prepare(Schema(), 0, [])
        assert read_ledger(tmp_path / "ledger").pins == {}
        trainer.prepare(GUESS, 0, [])


def test_a_site_that_discloses_its_categories_does_not_show_a_rare_one_by_a_refusal(started):
    x, y = patients("hiv")
    x[:-1] = 0
    data = DataSource(x, y, columns=("ward",), categories={"ward": ("east", "attic")})
    schema = Schema(columns=("ward",), categories={"ward": ("east",)}, classes=("flu",))
    with started(data, disclose=["categories"]) as trainer:
        trainer.data.check_declared(schema)
        assert train(trainer, joined(trainer, schema)).result.samples == 20


@pytest.mark.slow
def test_the_rows_are_tried_on_the_model_of_the_jobs_first_seed_only(started):
    def first_weights(seed, job="job"):
        with started(patients("hiv"), None, torch_classifier(), backend=None, job=job) as trainer:
            trainer.prepare(GUESS, seed, [])
            return trainer.initial_weights().payload.digest

    assert first_weights(1) == first_weights(2) != first_weights(2, "renamed")

"""Jobs that go well."""

import asyncio
import threading

import numpy as np
import pytest
import safetensors.numpy
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from sedna_like import Aggregator, DataSource, EdgeWorker
from sedna_like.catalog.references import open_model
from tests.support.jobs import Adder, Job, Running, finish, rows
from tests.support.waiting import free_address, wait_until


class Fixed(Adder):
    """Answers with the same weights, whatever it was given."""

    def __init__(self, scale, count):
        self._answer = [
            np.array([1, 2], np.float16) * scale,
            np.array(count, np.int64),
            (np.arange(6, dtype=np.float32).reshape(2, 3) * scale).T,
        ]
        super().__init__([np.zeros_like(tensor) for tensor in self._answer])

    def train(self, data):
        self.weights = self._answer


def test_the_checkpoint_is_the_mean_worked_out_by_hand(location):
    job = Job(location)
    finish(
        job.aggregator(rounds=1, workers=3),
        job.worker("a", Fixed(1, 7), rows(1)),
        job.worker("b", Fixed(5, 3), rows(3)),
        job.worker("empty", Fixed(np.nan, 99), rows(0)),
    )
    stored = job.checkpoints.load()
    expected = [
        np.array([4, 8], np.float16),
        np.array(7, np.int64),
        np.array([[0, 12], [4, 16], [8, 20]], np.float32),
    ]
    for tensor, by_hand in zip(stored.weights, expected, strict=True):
        np.testing.assert_array_equal(tensor, by_hand, strict=True)
    assert stored.workers == {"a": 1, "b": 3, "empty": 0}
    assert job.checkpoints.rounds() == [0, 1]


def test_every_round_is_evaluated_and_every_site_ends_with_the_model(job, tmp_path):
    output, seen = tmp_path / "out/final.safetensors", []
    aggregator = job.aggregator(after_round=seen.append)
    first = job.worker("a", data=rows(3), valid=rows(1, 40), settings={"output": output})
    second = job.worker("b", data=rows(1), valid=rows(3, 0), step=5)
    last = finish(aggregator, first, second)
    assert (last.round, last.train_metrics, last.eval_metrics) == (2, {"step": 2}, {"level": 14})
    assert [job.checkpoints.load(r).eval_metrics["level"] for r in range(3)] == [10, 12, 14]
    assert [checkpoint.eval_metrics["level"] for checkpoint in seen] == [10, 12, 14]
    for weights in (
        first.result().weights,
        second.result().weights,
        open_model(output).weights().arrays,
    ):
        assert weights[0].tolist() == [4, 4, 4]


def test_a_model_larger_than_a_grpc_message_just_works(job):
    start = np.arange(3_000_000, dtype=np.float32)
    workers = [job.worker(name, Adder([start.copy()])) for name in "ab"]
    np.testing.assert_array_equal(finish(job.aggregator(), *workers).weights[0], start + 2)
    for stored in (job.store / "job/objects").glob("00000002-*"):
        np.testing.assert_array_equal(safetensors.numpy.load_file(stored)["00000"], start + 2)


def test_either_side_may_start_first_and_says_what_it_waits_for(job, caplog):
    early = job.worker("a")
    wait_until(lambda: "the connection was refused" in caplog.text)
    aggregator = job.aggregator()
    wait_until(lambda: "Waiting for 2 workers to join: 1 so far" in caplog.text)
    assert finish(aggregator, early, job.worker("b")).round == 2


def test_a_restarted_aggregator_goes_on_from_the_last_round(location):
    job = Job(location)
    finish(job.aggregator(workers=1), job.worker("a"))
    estimator = Adder()
    last = finish(job.aggregator(workers=1, rounds=4), job.worker("a", estimator))
    assert estimator.rounds_trained == [3, 4]
    assert last.weights[0].tolist() == [4, 4, 4]


def test_a_finished_job_serves_its_final_model_again(job):
    finish(job.aggregator(workers=1), job.worker("a", valid=rows(1)))
    estimator = Adder()
    last = finish(job.aggregator(workers=1, lost_after=3), job.worker("new", estimator))
    assert (last.round, last.eval_metrics) == (2, {"level": 2})
    assert (estimator.rounds_trained, estimator.weights[0].tolist()) == ([], [2, 2, 2])


def test_the_first_worker_by_name_gives_the_starting_model_unless_it_is_not_finite(job):
    starts = {"c": 30, "a": np.nan, "b": 20}
    workers = [job.worker(name, Adder([np.array([float(v)])])) for name, v in starts.items()]
    assert finish(job.aggregator(workers=3, rounds=1), *workers).weights[0] == 21
    assert job.checkpoints.load(0).rejected == {"a": "tensor 0 holds NaN or infinity"}


def test_a_job_starts_from_arrays_or_from_another_jobs_round(job):
    start = [np.full(3, 10, np.float32)]
    finish(job.aggregator(workers=1, initial_model=start), job.worker("a"))
    second = Job(job.store, "second")
    aggregator = second.aggregator(workers=1, initial_model=f"{job.store}/job@1")
    assert finish(aggregator, second.worker("a")).weights[0].tolist() == [13, 13, 13]


def test_seeds_differ_by_round_and_worker_and_repeat_with_the_jobs_seed(tmp_path):
    def seeds(job_name, seed):
        job, seen = Job(tmp_path, job_name), []

        class Spy(Adder):
            def train(self, data, seed):
                seen.append(seed)

        finish(job.aggregator(seed=seed), job.worker("a", Spy), job.worker("b", Spy))
        return set(seen)

    first = seeds("first", 1)
    assert len(first) == 4
    assert seeds("again", 1) == first
    assert seeds("other", 2).isdisjoint(first)


def test_only_scalar_metrics_count_and_of_a_list_the_last(job):
    class Chatty(Adder):
        def train(self, data):
            odd = {"text": "7", "matrix": np.eye(2), "nan": np.nan, "none": None}
            return {"loss": [9, np.float32(2)], "num_samples": 5, **odd}

    last = finish(job.aggregator(workers=1), job.worker("a", Chatty, iter([])))
    assert (last.train_metrics, last.workers) == ({"loss": 2}, {"a": 5})


def test_sites_adopt_one_column_order_and_one_numbering_of_labels(job):
    class Spy(Adder):
        def __init__(self, schema):
            super().__init__()
            self.schema = schema

        def train(self, data):
            self.seen = data.x.tolist(), data.y.tolist()

    first = job.worker(
        "a", Spy, DataSource(np.array([[1, 2]]), np.array(["dog"]), columns=("p", "q"))
    )
    second = job.worker(
        "b", Spy, DataSource(np.array([[4, 3]]), np.array(["cat"]), columns=("q", "p"))
    )
    finish(job.aggregator(), first, second)
    assert (first.result().seen, second.result().seen) == (([[1, 2]], [1]), ([[3, 4]], [0]))
    assert second.result().schema.classes == ("cat", "dog")


@pytest.mark.parametrize("standardize", [False, True])
def test_large_raw_columns_draw_a_hint(job, caplog, standardize):
    data = DataSource(np.array([[1.0], [-4254.0]]), np.zeros(2), columns=["area"])
    finish(job.aggregator(workers=1, standardize=standardize), job.worker("a", data=data))
    assert ("values up to 4254" in caplog.text) != standardize


@pytest.mark.parametrize(
    "x", [np.array([[True]]), np.uint8([[1]]), np.array([["a"]]), np.array([[1], [None]])]
)
def test_columns_of_any_other_kind_pass_without_that_hint(job, caplog, x):
    data = DataSource(x, np.zeros(len(x)), columns=["flag"])
    finish(job.worker("a", data=data), job.aggregator(workers=1))
    assert "values up to" not in caplog.text


def test_a_subclass_of_the_worker_may_have_its_own_constructor(job):
    class Clinic(EdgeWorker):
        def __init__(self, name):
            super().__init__(Adder, job=job.name, aggregator=job.address, name=name)

    estimator = finish(Running(Clinic("a").run, rows(1)), job.aggregator(workers=1))
    assert estimator.rounds_trained == [1, 2]


def test_run_works_inside_a_running_event_loop(job):
    async def notebook_cell():
        return Aggregator(job="job", store=job.store, listen=job.address, workers=1).run()

    worker = job.worker("a")
    assert asyncio.run(notebook_cell()).round == 10
    assert worker.result().weights[0][0] == 10


def test_metrics_follow_the_job(job):
    address, release = free_address(), threading.Event()

    class Held(Adder):
        def train(self, data, round_number):
            assert round_number == 1 or release.wait(120)
            return {"loss": 0.5}

    def scrape():
        text = urllib3.request("GET", f"http://{address}/metrics", retries=50).data.decode()
        families = text_string_to_metric_families(text)
        found = (sample for family in families for sample in family.samples)
        return {(s.name.removeprefix("sedna_like_"), *s.labels.values()): s.value for s in found}

    running = job.aggregator(metrics_listen=address), job.worker("a"), job.worker("b", Held)
    wait_until(lambda: job.checkpoints.rounds() == [0, 1])
    wait_until(lambda: scrape()["updates_accepted_total",] == 3)
    wait_until(lambda: scrape()["workers_awaited",] == 1)
    values = scrape()
    release.set()
    finish(*running)
    assert values["round",] == 1
    assert values["workers_connected",] == 2
    assert values["received_bytes_total",] == 4 * 12
    assert values["sent_bytes_total",] == 3 * 12  # the starting model does not go back
    assert values["updates_rejected_total", "not_finite"] == 0
    assert values["checkpoint_duration_seconds_count",] == 2
    assert values["phase_seconds_total", "storing"] > 0
    assert values["model_metric", "mean_of_sites", "loss", "train"] == pytest.approx(0.5)


def test_output_can_be_in_any_store(job, location):
    output = f"{location}/final.safetensors"
    finish(job.aggregator(workers=1), job.worker("a", settings={"output": output}))
    assert open_model(output).weights().arrays[0].tolist() == [2, 2, 2]

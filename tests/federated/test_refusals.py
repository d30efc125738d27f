"""Bad input is reported before any training, and nothing is lost."""

import socket

import numpy as np
import pytest

from sedna_like import Aggregator, Checkpoints, EdgeWorker
from sedna_like.errors import EstimatorError, InputError, JobError, UnavailableError
from sedna_like.federated.edge import connection
from tests.federated.test_relays import relay
from tests.support.jobs import Adder, Job, finish
from tests.support.waiting import free_address, is_listening, wait_until


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wide():
    return Adder([np.zeros(4, np.float32)])


def test_another_layout_is_refused_by_name_and_the_job_goes_on(job):
    running = job.aggregator(workers=3), job.worker("b"), job.worker("c")
    with pytest.raises(
        InputError, match=r"'a' cannot join job 'job': tensor 0 has shape \(4,\), but"
    ):
        job.worker("a", wide).result()
    assert list(finish(*running, job.worker("d")).workers) == ["b", "c", "d"]


def test_a_different_model_under_a_used_job_name_overwrites_nothing(job):
    finish(job.aggregator(workers=1), job.worker("a"))
    before = files_of(job.store)
    with pytest.raises(InputError, match="started from another model"):
        job.aggregator(rounds=3, initial_model=[np.ones(3, np.float32)]).result()
    aggregator = job.aggregator(workers=1, rounds=3, give_up_after=0.2)
    with pytest.raises(InputError, match="another --job or --store"):
        job.worker("a", wide).result()
    with pytest.raises(JobError, match=r"a \(left: tensor 0 has shape"):
        aggregator.result()
    assert files_of(job.store) == before


def test_an_initial_model_that_does_not_fit_ends_both_sides(job):
    aggregator = job.aggregator(workers=1, initial_model=[np.zeros(9, np.float32)])
    with pytest.raises(JobError, match="initial_model fits no worker"):
        job.worker("a").result()
    with pytest.raises(InputError, match=r"shape \(3,\), but initial_model has \(9,\)"):
        aggregator.result()


def test_another_protocol_version_or_job_is_told_so(job, monkeypatch):
    aggregator = job.aggregator(workers=1)
    ours = connection.PROTOCOL_VERSION
    for theirs, older in (ours - 1, "this worker"), (ours + 1, "the aggregator"):
        refusal = f"version {theirs}, but the aggregator speaks {ours}. Upgrade .* on {older}"
        with monkeypatch.context() as patch:
            patch.setattr(connection, "PROTOCOL_VERSION", theirs)
            with pytest.raises(InputError, match=refusal):
                job.worker("a").result()
    assert job.checkpoints.rounds() == []
    with pytest.raises(InputError, match="it asks for job 'other'"):
        job.worker("a", settings={"job": "other"}).result()
    finish(aggregator, job.worker("a"))


def test_a_port_in_use_is_reported_even_if_grpc_holds_it(job):
    first = job.aggregator(workers=1)
    wait_until(lambda: is_listening(job.address))
    with pytest.raises(InputError, match=r"Cannot listen on .*in use"):
        job.aggregator().result()
    finish(first, job.worker("a"))


def test_a_metrics_port_in_use_is_reported(job):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="in use"):
        job.aggregator(metrics_listen=f"127.0.0.1:{taken.getsockname()[1]}").result()


@pytest.mark.parametrize("name", ["../up", "a/b", "..", "", "a\\b", "a\n", "x" * 64])
def test_a_name_cannot_escape_the_store(name):
    for make in (
        lambda: Aggregator(job=name),
        lambda: Checkpoints("store", name),
        lambda: EdgeWorker(Adder, job="job", name=name),
    ):
        with pytest.raises(InputError, match="cannot be the name"):
            make()


@pytest.mark.parametrize(
    "setting", [{"rounds": 0}, {"quorum": 3}, {"lost_after": float("nan")}, {"listen": "7363"}]
)
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(InputError, match=f"^{next(iter(setting))} is"):
        Aggregator(job="job", **setting)


def test_a_store_that_cannot_be_written_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Give a folder that this user can write"):
        Job(tmp_path / "file/store").aggregator().result()


@pytest.mark.slow
def test_faults_of_s3_are_reported_with_their_remedy(s3, monkeypatch):
    with pytest.raises(InputError, match=r"NoSuchBucket.*Create the bucket"):
        Job("s3://no-such-bucket").aggregator().result()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(InputError, match="Check AWS_ACCESS_KEY_ID") as raised:
        Job(s3).aggregator().result()
    assert "not-the-secret" not in str(raised.value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{free_address()}")
    with pytest.raises(UnavailableError, match=r"refused.*Check AWS_ENDPOINT_URL"):
        Job(s3).aggregator(give_up_after=0.2).result()


def test_a_worker_that_cannot_do_its_part_says_so_before_training(job, tmp_path):
    aggregator = job.aggregator(workers=1)
    with pytest.raises(InputError, match=r"has no save\(path\)"):
        job.worker("a", settings={"output": tmp_path / "model.bin"}).result()
    with pytest.raises(EstimatorError, match="ZeroDivisionError while it was built"):
        job.worker("a", lambda: 1 / 0).result()
    assert job.checkpoints.rounds() == []
    finish(aggregator, job.worker("a"))


def test_data_without_a_sample_count_is_explained(job):
    aggregator = job.aggregator(workers=1)
    with pytest.raises(EstimatorError, match="as num_samples"):
        job.worker("a", data=[1, 2, 3]).result()
    finish(aggregator, job.worker("a"))


def test_the_same_shapes_with_another_role_are_refused(job):
    class Frozen(Adder):
        def weight_roles(self):
            return ["frozen"]

    aggregator = job.aggregator(workers=1, initial_model=[np.zeros(3, np.float32)], rounds=1)
    finish(aggregator, job.worker("a"))
    aggregator = job.aggregator(workers=1)
    with pytest.raises(InputError, match="role frozen, but the job's model has trainable"):
        job.worker("b", Frozen).result()
    finish(aggregator, job.worker("a"))


def test_a_relay_refuses_a_site_of_another_protocol_version(job, monkeypatch):
    aggregator = job.aggregator(workers=1)
    started, plant = relay(job, "plant", 1)
    with monkeypatch.context() as patch:
        patch.setattr(connection, "PROTOCOL_VERSION", 1)
        with pytest.raises(InputError, match=r"protocol version 1.*Upgrade .* on this worker"):
            plant.worker("a").result()
    finish(aggregator, started, plant.worker("a"))


def test_a_relay_does_not_hide_unknown_roles_from_a_server_optimiser(job):
    class WithoutRoles(Adder):
        weight_roles = None

    aggregator = job.aggregator(workers=1, strategy="fedavgm")
    started, plant = relay(job, "plant", 1)
    with pytest.raises(InputError, match=r"'a' cannot join.*weight_roles"):
        plant.worker("a", WithoutRoles).result()
    finish(aggregator, started, plant.worker("b"))

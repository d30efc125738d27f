"""A hub runs jobs side by side, and keeps each one's state through stops, failures and restarts."""

import re
import threading
from urllib.request import urlopen

import numpy as np
import pytest
import safetensors.numpy

from sedna_like.errors import InputError, JobError, UnavailableError
from sedna_like.transport.v1 import hub_pb2 as pb
from tests.support.cluster import CHART
from tests.support.hubs import SITES, Federation
from tests.support.jobs import Adder, finish, rows
from tests.support.waiting import PATIENCE_SECONDS, free_address, wait_until

PAIR = SITES[:2]


@pytest.fixture
def gate():
    """An estimator that waits in round 2 until `gate.open.set()`."""

    class Gated(Adder):
        open = threading.Event()

        def train(self, data, valid_data=None, step=1, round_number=None):
            if round_number == 2:
                self.open.wait(PATIENCE_SECONDS)
            return super().train(data, valid_data, step, round_number)

    yield Gated
    Gated.open.set()


def held_in_round_2(net, gate, job="risk", **keys):
    sites = net.open(job, rounds=3, **keys).sites
    workers = [net.worker(name, job, gate) for name in sites]
    wait_until(lambda: net.show(job).round == 1)
    return workers


def test_two_jobs_run_at_once_behind_one_port(net, gate):
    held = held_in_round_2(net, gate, "slow")
    net.open("quick", param={"step": 5})
    assert finish(*(net.worker(name, "quick") for name in PAIR)).weights[0][0] == 10
    assert net.wait_for("quick", "finished").summary == "Finished after round 2 of 2."
    assert net.show("slow").state == "running"
    gate.open.set()
    assert finish(*held).weights[0][0] == 3
    assert net.checkpoint("slow").record.status == "finished"


def test_a_job_waits_for_every_approval_without_giving_up(net):
    net.submit(give_up_after=0.001, round_timeout=0.001)
    net.site("north").decide("risk")
    net.site("south").decide("risk", "pending")
    job = wait_until(lambda: (now := net.show()).participants[1].state == "pending" and now)
    with pytest.raises(JobError, match="Too few of its sites have approved"):
        net.worker("north").result()
    assert net.show().state == "waiting" and not net.site("north").due()
    assert job.summary == "Waiting for south, which has not approved the job yet."
    assert "sedna-like site approve risk" in job.next_step


def test_an_approval_of_other_contents_does_not_count(net):
    net.submit(sites=["north"])
    net.site("north").decide("risk", digest="0" * 64)
    wait_until(lambda: "another job under this name" in net.show().summary)
    assert net.show().state == "waiting"


def test_all_sites_get_due_jobs_in_one_order_which_outlasts_a_restart(net):
    net.submit("first")
    net.open("second")
    net.open("first")
    wait_until(lambda: [net.site(name).due() for name in PAIR] == [["second", "first"]] * 2)
    net.restart()
    assert net.site("south").due() == ["second", "first"]


def test_a_site_that_is_busy_elsewhere_is_waited_for_beyond_the_timeouts(net):
    net.open(sites=SITES, round_timeout=5, quorum=1)
    early = [net.worker(name) for name in PAIR]
    wait_until(lambda: [x.site for x in net.show().participants if x.is_awaited] == ["west"])
    assert not (net.store / "risk").exists()  # No aggregator has started, so no clock has.
    finish(net.worker("west"), *early)
    assert set(net.checkpoint().workers) == set(SITES)


def test_a_stopped_job_releases_its_workers_and_its_record_says_so(net, gate):
    workers = held_in_round_2(net, gate)
    assert net.stop().summary == "Stopped by lead after round 1 of 3."
    gate.open.set()
    for worker in workers:
        with pytest.raises(JobError, match="stopped by the hub's admin"):
            worker.result()
    wait_until(lambda: net.site("north").jobs["risk"].state == pb.ListedJob.STOPPED)
    net.restart()
    assert (net.show().state, net.checkpoint().record.status) == ("stopped", "stopped")
    with pytest.raises(JobError, match="admin has stopped it"):
        net.worker("north").result()
    with pytest.raises(InputError, match="stays stopped"):
        net.submit(rounds=3)


def test_a_restarted_hub_resumes_from_the_store_alone(net, gate, location):
    net.store = location
    net.restart()
    workers = held_in_round_2(net, gate)
    net.submit("later")
    net.restart()
    assert {job.name: job.state for job in net.list().jobs} == {
        "risk": "running",
        "later": "waiting",
    }
    assert [(x.name, x.is_online, x.data[0].name) for x in net.list().sites] == [
        (name, False, "heart") for name in PAIR
    ]
    gate.open.set()
    assert finish(*workers).weights[0][0] == 3
    net.wait_for("risk", "finished")


def test_a_finished_job_serves_its_model_to_a_worker_that_missed_it(net):
    net.open()
    finish(*map(net.worker, PAIR))
    net.wait_for("risk", "finished")
    net.restart()
    assert net.worker("south").result().weights[0][0] == 2
    assert net.stop().state == "finished"


def test_a_job_that_ended_just_before_a_kill_is_finished_with_no_worker(net):
    net.open()
    finish(*map(net.worker, PAIR))
    net.wait_for("risk", "finished")
    net.close()
    max(net.store.glob("_hub/events/*")).unlink()
    assert net.start().show().state == "finished"


def test_a_job_that_gives_up_fails_alone_and_resumes_when_submitted_again(net, gate):
    class Broken(Adder):
        def train(self, data, valid_data=None, step=1, round_number=None):
            if round_number == 2:
                raise KeyError("disk")
            return super().train(data, valid_data, step, round_number)

    others = held_in_round_2(net, gate, "other")
    net.open(give_up_after=3)
    healthy, broken = net.worker("north"), net.worker("south", estimator=Broken)
    failed = net.wait_for("risk", "failed")
    assert "gave up" in failed.summary and "Submit the job again" in failed.summary
    with pytest.raises(JobError, match="has failed at the hub"):
        healthy.result()
    assert broken.future.exception(PATIENCE_SECONDS)
    gate.open.set()
    finish(*others)
    net.wait_for("other", "finished")
    net.restart()
    assert net.show().state == "failed"
    net.open(give_up_after=3)
    assert finish(*map(net.worker, PAIR)).weights[0][0] == 2


def test_a_job_pauses_without_its_quorum_and_goes_on_once_approved_again(net, gate):
    workers = held_in_round_2(net, gate)
    net.site("south").decide("risk", "withdrawn", "ethics review")
    paused = net.wait_for("risk", "waiting")
    assert paused.summary == "Waiting for south, which has withdrawn: ethics review."
    gate.open.set()
    for worker in workers:
        with pytest.raises(JobError, match="too few sites"):
            worker.result()
    net.site("south").decide("risk")
    net.wait_for("risk", "running")
    assert finish(*map(net.worker, PAIR)).weights[0][0] == 3


@pytest.mark.parametrize("damaged", ["events/bad.00000001.json", "jobs/{digest}.json"])
def test_a_damaged_record_fails_only_its_own_job(net, damaged):
    digest = net.open("bad").digest
    net.open("good")
    net.close()
    (net.store / "_hub" / damaged.format(digest=digest)).write_text("{")
    net.start()
    assert net.show("bad").state == "failed" and "damaged" in net.show("bad").summary
    assert net.show("good").state == "running"
    assert net.open("bad").digest == digest


def test_a_second_hub_on_the_store_cannot_change_a_job(net):
    net.submit()
    (net.folder / "second").mkdir()
    second = Federation(net.folder / "second")
    try:
        second.start(store=net.store)
        net.stop()
        with pytest.raises(InputError, match="Another hub"):
            second.stop()
    finally:
        second.close()


def test_a_job_starts_from_a_submitted_file_or_from_an_earlier_job(net):
    path = net.folder / "start.safetensors"
    safetensors.numpy.save_file({"0": np.full(200_000, 7, np.float32)}, path)
    wide = lambda: Adder([np.zeros(200_000, np.float32)])  # noqa: E731
    net.open("one", initial_model=path, sites=["north"])
    path.unlink()
    with pytest.raises(InputError, match="'one', which is running"):
        net.submit("two", initial_model="one")
    assert net.worker("north", "one", wide).result().weights[0][-1] == 9
    net.wait_for("one", "finished")
    with pytest.raises(InputError, match="no round 5"):
        net.submit("two", initial_model="one@5")
    net.open("two", initial_model="one@1", sites=["north"])
    assert net.worker("north", "two", wide).result().weights[0][-1] == 10
    assert net.checkpoint("two").record.initial_model["job"] == "one"


def test_a_federations_certificates_sign_the_masks(net):
    net.open(sites=SITES, secure_aggregation=True)
    workers = [net.worker(name, require_secure_aggregation=True) for name in SITES]
    assert finish(*workers).weights[0][0] == pytest.approx(2, abs=1e-4)


@pytest.mark.slow
def test_site_level_privacy_needs_the_hubs_own_folder_of_keys(net):
    private = {"site_epsilon": 5, "site_delta": 1e-5, "strategy_param": {"clip_norm": 1}}
    with pytest.raises(InputError, match="--privacy-keys"):
        net.submit(**private)
    net.restart(privacy_keys=net.folder / "keys")
    net.open(**private)
    finish(*(net.worker(name, data=rows(2)) for name in PAIR))
    assert net.checkpoint().site_privacy.epsilon == pytest.approx(5, rel=0.02)
    assert (net.folder / "keys/risk.key").exists()


def test_one_endpoint_has_each_jobs_metrics_and_the_log_names_the_job(unstarted, gate, caplog):
    caplog.set_level("INFO", "sedna_like")
    net = unstarted.start(metrics_listen=(address := free_address()))
    workers = [*held_in_round_2(net, gate, "a"), *held_in_round_2(net, gate, "b")]
    net.submit("c")
    with urlopen(f"http://{address}/metrics") as answer:
        lines = answer.read().decode().splitlines()
    assert {
        'sedna_like_round{federated_job="a"} 1.0',
        'sedna_like_workers_connected{federated_job="b"} 2.0',
        'sedna_like_hub_jobs{state="running"} 2.0',
        'sedna_like_hub_job_state{federated_job="c",state="waiting"} 1.0',
        'sedna_like_hub_site_online{site="north"} 1.0',
    } <= set(lines)
    assert lines.count("# TYPE sedna_like_round gauge") == 1
    alerts = (CHART / "monitoring/alerts.yaml").read_text()
    types = {f"# TYPE {name} gauge" for name in re.findall(r"sedna_like_hub_\w+", alerts)}
    assert types and types <= set(lines)
    assert "[b] Stored round 1 of 3" in caplog.text
    gate.open.set()
    finish(*workers)


def test_a_job_that_is_stopped_at_full_speed_stores_nothing_after_its_end(net):
    net.open(rounds=100_000)
    workers = [net.worker(name, valid=rows(1)) for name in PAIR]
    wait_until(lambda: (net.show().round or 0) >= 3)
    stopped = net.stop()
    assert all(isinstance(x.future.exception(PATIENCE_SECONDS), JobError) for x in workers)
    last = net.checkpoint()
    assert (last.round, last.record.status) == (stopped.round, "stopped")


def test_a_stop_that_cannot_be_stored_is_not_announced(net, gate, monkeypatch):
    def away(*_):
        raise UnavailableError("The store is away.")

    workers = held_in_round_2(net, gate)
    with monkeypatch.context() as patch:
        patch.setattr("sedna_like.hub.store.HubStore.add_event", away)
        with pytest.raises(UnavailableError, match="The store is away"):
            net.stop()
    gate.open.set()
    assert finish(*workers).weights[0][0] == 3
    net.wait_for("risk", "finished")
    assert net.checkpoint().record.status == "finished"


def test_an_unexpected_error_in_one_aggregator_fails_only_its_job(net, gate, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    others = held_in_round_2(net, gate, "other")
    monkeypatch.setattr("sedna_like.hub.hosted.aggregator_of", exhausted)
    net.open()
    for worker in [net.worker(name) for name in PAIR]:
        with pytest.raises(JobError, match="has failed at the hub"):
            worker.result()
    assert "MemoryError" in net.show().summary
    gate.open.set()
    assert finish(*others).weights[0][0] == 3

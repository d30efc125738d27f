"""No round is announced before it is durable, and damage destroys nothing further."""

import asyncio
import json
import resource
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sedna_like.errors import DamagedError, InputError, JobError, UnavailableError
from sedna_like.federated.cloud.progress import AggregatorMetrics
from sedna_like.federated.cloud.store import RetryingStore
from sedna_like.federated.status import read_status
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.storage import records
from sedna_like.storage.checkpoints import read_history
from sedna_like.storage.round_store import RoundStore
from sedna_like.storage.store import open_store
from tests.support.jobs import Adder, Job, finish, rows
from tests.support.relay import Relay
from tests.support.waiting import PATIENCE_SECONDS, wait_until


def objects(job, round=None):
    return sorted((job.store / "job/objects").glob("*" if round is None else f"{round:08d}-*"))


def run(job, **settings):
    return finish(job.aggregator(workers=1, **settings), job.worker("a", valid=rows(1)))


@pytest.mark.parametrize("damage", ["flip", "header", "truncate", "delete", "manifest", "schema"])
def test_damage_is_named_and_the_round_is_redone_in_a_new_generation(job, caplog, damage):
    run(job)
    (path,) = objects(job, 2)
    if damage in ("manifest", "schema"):
        path = job.store / "job/rounds/00000002-000.json"
    content = path.read_bytes()
    spoiled = {
        "flip": content[:-1] + bytes([content[-1] ^ 1]),
        "header": content.replace(b"F32", b"I32"),
        "schema": content.replace(b'"columns":[]', b'"columns":5'),
    }.get(damage, content[:-9])
    path.unlink() if damage == "delete" else path.write_bytes(spoiled)
    if damage != "schema":
        with pytest.raises(DamagedError, match=path.name):
            job.checkpoints.load()
    assert run(job, rounds=3).weights[0][0] == 3
    assert "Looking for an earlier round" in caplog.text
    assert (job.store / "job/rounds/00000002-001.json").exists()
    assert damage == "delete" or path.read_bytes() == spoiled
    assert job.checkpoints.load(2).eval_metrics == {"level": 2}


def test_a_newer_format_is_not_taken_for_damage(job):
    run(job)
    path = job.store / "job/rounds/00000002-000.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade sedna_like"):
        job.aggregator(rounds=3).result()


def test_a_manifest_round_trips_and_any_edit_gives_one_of_our_errors(job):
    run(job)
    content = (job.store / "job/rounds/00000002-000.json").read_bytes()
    assert records.encode(records.decode(content, records.Manifest, "url")) == content

    @given(st.integers(0, len(content)), st.binary(max_size=3), st.integers(0, 3))
    def edited(position, inserted, removed):
        changed = content[:position] + inserted + content[position + removed :]
        try:
            manifest = records.decode(changed, records.Manifest, "url")
        except (DamagedError, InputError) as error:
            assert "url" in str(error)
        else:
            assert records.decode(records.encode(manifest), records.Manifest, "url") == manifest

    edited()


def test_keep_last_bounds_the_objects_and_keeps_frozen_tensors_and_the_audit_trail(location):
    class HalfFrozen(Adder):
        def __init__(self):
            super().__init__([np.zeros(3), np.full(2, 7.0)])

        def weight_roles(self):
            return ["trainable", "frozen"]

    job = Job(location)
    aggregator = job.aggregator(workers=1, rounds=6, keep_last=2, strategy="fedavgm")
    finish(aggregator, job.worker("a", HalfFrozen, valid=rows(1)))
    assert job.checkpoints.rounds() == [5, 6]
    assert len(open_store(job.store).keys("job/objects")) == 1 + 2 * 2
    assert job.checkpoints.load(5).weights[1].tolist() == [7, 7]
    assert [bool(entry.eval_metrics) for entry in read_history(location, "job")] == [True] * 7


def test_orphans_of_a_crash_are_cleared_and_other_files_are_not(job):
    run(job)
    left = ["objects/00000003-000-abc.safetensors", "rounds/00000003-000.json.abc.draft"]
    for name in (*left, "objects/notes.txt"):
        (job.store / "job" / name).write_text("half")
    run(job, rounds=3)
    assert not any((job.store / "job" / name).exists() for name in left)
    assert (len(objects(job)), job.checkpoints.rounds()) == (5, [0, 1, 2, 3])


def test_a_second_aggregator_loses_the_race_and_stops(location, caplog):
    first, second = Job(location), Job(location)
    run(first, rounds=1)
    loser = second.aggregator(workers=1, rounds=2)
    wait_until(lambda: f"listening on {second.address}" in caplog.text)
    finish(first.aggregator(workers=1, rounds=2), first.worker("a"))
    worker = second.worker("a", step=100, settings={"give_up_after": 1})
    with pytest.raises(JobError, match="Another aggregator is running job 'job'"):
        loser.result()
    with pytest.raises(JobError, match="has round 1"):
        worker.result()
    assert first.checkpoints.load().weights[0][0] == 2
    assert len(open_store(first.store).keys("job/objects")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("returns", [True, False])
def test_a_round_waits_for_a_store_that_is_down(minio, s3, monkeypatch, caplog, returns):
    down = threading.Event()

    class Cutting(Adder):
        def train(self, data, round_number):
            if round_number == 2:
                relay.target = None
                relay.cut()
                down.set()
            super().train(data, round_number=round_number)

    job, estimator = Job(s3), Cutting([np.zeros(3_000_000, np.float32)])
    with Relay(minio.address) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{relay.address}")
        aggregator = job.aggregator(workers=1, rounds=3, give_up_after=100 if returns else 2)
        worker = job.worker("a", estimator)
        assert down.wait(PATIENCE_SECONDS)
        wait_until(lambda: "that the server is up. Waiting" in caplog.text)
        if not returns:
            with pytest.raises(UnavailableError, match="Gave up after 2 s"):
                aggregator.result()
        assert (estimator.rounds_trained, job.checkpoints.rounds()) == ([1, 2], [0, 1])
        relay.target = minio.address
        aggregator = aggregator if returns else job.aggregator(workers=1, rounds=3)
        finish(aggregator, worker)
    assert (job.checkpoints.load().weights[0][-1], estimator.rounds_trained) == (3, [1, 2, 3])


@pytest.mark.slow
def test_a_round_waits_for_a_store_that_is_full(job, command):
    aggregator = command(
        "aggregator",
        "--job=job",
        "--workers=1",
        "--rounds=2",
        "--store",
        job.store,
        "--listen",
        job.address,
    )
    aggregator.wait_for_line("listening")
    unlimited = resource.prlimit(aggregator.popen.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(aggregator.popen.pid, resource.RLIMIT_FSIZE, (10**6, unlimited[1]))
    worker = job.worker("a", Adder([np.zeros(10**6)]))
    aggregator.wait_for_line("Check its disk and free space")
    assert job.checkpoints.rounds() == []
    resource.prlimit(aggregator.popen.pid, resource.RLIMIT_FSIZE, unlimited)
    aggregator.wait()
    assert (worker.result().weights[0][0], len(objects(job))) == (2, 3)


def test_no_round_is_announced_before_its_manifest_exists(job, monkeypatch):
    commit, in_progress = RoundStore.commit, []

    def watched(round_store, manifest):
        in_progress.append(read_status(job.address).round)
        commit(round_store, manifest)

    monkeypatch.setattr(RoundStore, "commit", watched)
    finish(job.aggregator(workers=1, rounds=3), job.worker("a"))
    assert in_progress == [0, 1, 2, 3]


def test_a_stored_update_is_not_sent_for_a_round_that_now_has_another_base(job, tmp_path):
    remembering = {"state_dir": tmp_path / "state"}
    finish(job.aggregator(workers=1), job.worker("a", settings=remembering))
    for manifest in job.store.glob("job/rounds/0000000[12]-*"):
        manifest.unlink()
    impatient = {"workers": 1, "lost_after": 0.05}
    finish(job.aggregator(rounds=1, **impatient), job.worker("b", step=10))
    last = finish(job.aggregator(**impatient), job.worker("a", settings=remembering))
    assert last.weights[0][0] == 10 + 1


def test_a_stop_is_not_lost_when_the_store_answers_at_the_same_moment(tmp_path):
    settings = AggregatorSettings(job="job", store=tmp_path, rounds=1)

    async def stop_as_it_answers():
        answer = asyncio.get_running_loop().create_future()
        call = asyncio.create_task(
            RetryingStore(settings, AggregatorMetrics()).with_timeout(answer)
        )
        await asyncio.sleep(0)
        answer.set_result(None)
        call.cancel()
        await asyncio.wait([call])
        return call.cancelled()

    assert asyncio.run(stop_as_it_answers())

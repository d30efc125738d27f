"""A site's state survives a restart without any setting, and its loss stops the worker."""

import shutil

import pytest
from safetensors.numpy import load_file

from sedna_like import simulate
from sedna_like.errors import InputError
from tests.federated.test_bad_workers import Counting
from tests.support.jobs import Adder, Job, finish, rows


def level_after(job, rounds, estimator=Counting, **settings):
    worker = job.worker("a", estimator, settings=settings)
    return finish(job.aggregator(workers=1, rounds=rounds), worker).weights[0][0]


def test_jobs_of_one_name_each_keep_their_state_in_the_default_folder(tmp_path, default_state_dir):
    first, second = Job(tmp_path / "first"), Job(tmp_path / "second")
    assert level_after(first, 2) == 1 + 2
    assert level_after(second, 1) == 1
    assert level_after(first, 3) == 1 + 2 + 3
    assert len(list(default_state_dir.glob("job/a@*.safetensors"))) == 2


def test_a_site_without_state_needs_no_writable_home(job, tmp_path, monkeypatch):
    (home := tmp_path / "not-a-folder").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    aggregator = job.aggregator(workers=1)
    with pytest.raises(InputError, match="--state-dir cannot be written"):
        job.worker("a", estimator := Counting()).result()
    assert estimator.count == 0
    assert finish(aggregator, job.worker("a", Adder)).round == 2


@pytest.mark.parametrize("loss", ["is missing", "is damaged", "is from round 1"])
def test_lost_state_stops_the_worker_until_it_starts_afresh(job, default_state_dir, loss):
    level_after(job, 1)
    (saved,) = default_state_dir.glob("job/a@*")
    older = saved.read_bytes()
    level_after(job, 2)
    if loss == "is missing":
        saved.unlink()
    else:
        saved.write_bytes(older if "round" in loss else saved.read_bytes()[:-1] + b"!")
    aggregator = job.aggregator(workers=1, rounds=3)
    with pytest.raises(InputError, match=f"{loss}.*--start-afresh state"):
        job.worker("a", Counting).result()
    worker = job.worker("a", Counting, settings={"start_afresh": ["state"]})
    assert finish(aggregator, worker).weights[0][0] == 1 + 2 + (2 if "round" in loss else 1)
    assert level_after(job, 4) > 4  # The new state is accepted without the setting.


def test_starting_afresh_discards_nothing_that_is_intact(job):
    level_after(job, 2)
    assert level_after(job, 3, start_afresh=["state"]) == 1 + 2 + 3


def test_the_loss_is_noticed_after_the_site_has_been_away(job, default_state_dir):
    finish(job.aggregator(rounds=1), job.worker("a", Counting), job.worker("b"))
    alone = {"quorum": 1, "lost_after": 0.2, "forget_after": 0.2}
    finish(job.aggregator(rounds=4, **alone), job.worker("b"))
    shutil.rmtree(default_state_dir)
    aggregator = job.aggregator(rounds=5, **alone)
    with pytest.raises(InputError, match="saved its state in round 1"):
        job.worker("a", Counting).result()
    finish(aggregator, job.worker("b"))


def test_a_lost_copy_of_an_update_is_only_trained_again(job, tmp_path):
    level_after(job, 1, Adder, state_dir=tmp_path / "state")
    (saved,) = tmp_path.glob("state/job/a@*")
    saved.write_bytes(b"damaged")
    assert level_after(job, 2, Adder, state_dir=tmp_path / "state") == 2


def test_a_simulation_keeps_its_state_beside_the_store(tmp_path, default_state_dir):
    options = {"job": "job", "store": tmp_path / "store", "output": tmp_path / "m.safetensors"}
    simulate(Counting, [rows(1)], rounds=2, **options)
    assert simulate(Counting, [rows(1)], rounds=3, **options).weights[0][0] == 1 + 2 + 3
    assert not default_state_dir.exists()
    shutil.rmtree(tmp_path / "store-state")
    with pytest.raises(InputError, match="is missing"):
        simulate(Counting, [rows(1)], rounds=3, **options)
    assert [each[0] for each in load_file(options["output"]).values()] == [6]

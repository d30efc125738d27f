"""Stored seals, ledgers, charges, rosters, records and local tensors open in later releases."""

import shutil

import pytest

from sedna_like import Checkpoints, SednaLikeError
from sedna_like.privacy.ledger import read_ledger
from tests.compatibility.test_stored import assert_same
from tests.compatibility.write_features import STORED_FEATURES, OwnBase, run_job

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("feature", sorted(each.name for each in STORED_FEATURES.iterdir()))
def test_a_job_that_lost_its_last_manifest_ends_with_the_stored_bytes(feature, tmp_path):
    stored = shutil.copytree(STORED_FEATURES / feature, tmp_path / feature)
    expected = Checkpoints(stored / "jobs", "job").load()
    for record in stored.glob("jobs/job/[re]*/00000002-000.json"):
        record.unlink()
    assert Checkpoints(stored / "jobs", "job").rounds() == [0, 1]
    redone = run_job(feature, stored)
    assert (redone.round, redone.workers) == (2, expected.workers)
    weights = list(expected.weights)
    if redone.settings["secure_aggregation"]:
        # These jobs were stored while masks held counters at 0. Now the redone round advances it.
        (counter,) = (index for index, each in enumerate(weights) if each.dtype.kind == "i")
        weights[counter] = weights[counter] + 2
    assert_same(redone.weights, weights)


@pytest.mark.parametrize(
    ("feature", "lost", "message"),
    [
        ("recorded-state", "state/job/worker-2@*", "saved its state in round 1"),
        ("recorded-budget", "worker-2.ledger", "but the ledger .* shows 0"),
    ],
)
def test_a_stored_job_knows_what_its_sites_must_still_have(feature, lost, message, tmp_path):
    stored = shutil.copytree(STORED_FEATURES / feature, tmp_path / feature)
    (file,) = stored.glob(lost)
    for each in (file, *stored.glob("jobs/job/[re]*/00000002-000.json")):
        each.unlink()
    with pytest.raises(SednaLikeError, match=message):
        run_job(feature, stored)


def test_a_stored_record_says_what_was_run():
    record = Checkpoints(STORED_FEATURES / "job-record/jobs", "job").load().record
    assert (record.status, record.last_round) == ("finished", 2)
    assert [site.trains for site in record.sites.values()] == [False, True, True, True]
    assert list(record.code.values()) == [tuple(record.sites)]
    assert (record.versions["sedna_like"], list(record.initial_model)) == ("0.2.0", ["sha256"])
    site = record.sites["worker-1"]
    assert (site.estimator, site.hyperparameters["step"]) == ("EveryRole", 1)
    assert site.protections["min_count"] == 3


def test_a_record_of_a_newer_release_is_refused(tmp_path):
    stored = shutil.copytree(STORED_FEATURES / "job-record/jobs", tmp_path / "jobs")
    (stored / "job/record/00000002.json").write_text('{"format_version": 3}')
    with pytest.raises(SednaLikeError, match="Upgrade sedna_like"):
        Checkpoints(stored, "job").load()


def test_a_stored_job_refuses_another_frozen_base(tmp_path, monkeypatch):
    stored = shutil.copytree(STORED_FEATURES / "frozen-base", tmp_path / "stored")
    assert len(Checkpoints(stored / "jobs", "job").load().weights) == 3
    (stored / "jobs/job/rounds/00000002-000.json").unlink()
    monkeypatch.setattr(OwnBase, "get_weights", lambda self: [*self.weights[:3], -self.weights[3]])
    with pytest.raises(SednaLikeError, match="the frozen tensor 3 has other values"):
        run_job("frozen-base", stored)


def test_a_ledger_has_what_was_spent():
    ledger = read_ledger(min(STORED_FEATURES.glob("record-level/*.ledger")))
    assert (ledger.epsilon, ledger.delta) == pytest.approx((8, 1e-5), rel=0.01)


@pytest.mark.parametrize("feature", ["recorded-budget", "pinned-schema"])
def test_a_ledgers_last_round_is_trained_again_for_free(feature, tmp_path):
    stored = shutil.copytree(STORED_FEATURES / feature, tmp_path / feature)
    before = read_ledger(stored / "worker-1.ledger")
    for each in (*stored.glob("jobs/job/[re]*/00000002-000.json"), *stored.glob("state/job/*")):
        each.unlink()
    run_job(feature, stored)
    after = read_ledger(stored / "worker-1.ledger")
    assert (after.secret, after.accounts) == (before.secret, before.accounts)
    assert list(after.pins) == ["job"] and before.pins in ({}, after.pins)

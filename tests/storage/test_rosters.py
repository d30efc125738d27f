"""A manifest's size follows its sample, and the roster can still be read whole."""

from dataclasses import replace

from sedna_like import simulate
from sedna_like.storage.checkpoints import read_history
from sedna_like.storage.records import Enrolment
from sedna_like.storage.round_store import RosterWriter, RoundStore, read_roster
from sedna_like.storage.store import open_store
from tests.support.jobs import Adder, rows


def run(store, job, rounds, workers=150):
    simulate(Adder, [rows(1)] * workers, job=job, store=store, rounds=rounds, sample_size=3)
    return RoundStore(open_store(store), job)


def test_a_large_roster_is_stored_once_and_resumes_to_the_same_samples(tmp_path):
    store = run(tmp_path, "calm", 4)
    later = store.manifest(2, 0)
    assert (later.format_version, later.enrolled, len(read_roster(store, later))) == (4, {}, 150)
    run(tmp_path, "resumed", 2)
    run(tmp_path, "resumed", 4)
    calm, resumed = ([e.workers for e in read_history(tmp_path, j)] for j in ("calm", "resumed"))
    assert calm == resumed


def test_a_small_roster_is_stored_whole(tmp_path):
    later = run(tmp_path, "job", 2, workers=9).manifest(2, 0)
    assert (later.roster_base, len(later.enrolled)) == (None, 9)


def test_comings_and_goings_are_stored_until_they_are_many(tmp_path):
    store, writer = run(tmp_path, "job", 1), RosterWriter()
    first = writer.shortened(store.manifest(0, 0))
    roster = dict(list(first.enrolled.items())[1:])
    roster |= {"new": Enrolment(True), "worker-009": Enrolment(False, "it was stopped")}
    amended = writer.shortened(replace(first, round=1, enrolled=roster))
    assert (len(amended.enrolled), read_roster(store, amended)) == (2, roster)
    roster = {f"other-{number}": Enrolment(False) for number in range(150)}
    assert writer.shortened(replace(first, round=2, enrolled=roster)).enrolled == roster

"""Only some features go together, and the user's code stays off the network's thread."""

import threading
from itertools import combinations

import pytest

from sedna_like.errors import InputError
from sedna_like.settings.peers import Feature, are_compatible, check_compatible
from sedna_like.strategies import FedAdam
from tests.support.jobs import finish


def test_only_the_listed_pairs_of_features_go_together():
    assert sum(are_compatible(*pair) for pair in combinations(Feature, 2)) == 7
    check_compatible([Feature.CLIPPING, Feature.EACH_UPDATE, Feature.COMPRESSION])
    with pytest.raises(InputError, match="both secure aggregation and compression"):
        check_compatible([Feature.COMPRESSION, Feature.CLIPPING, Feature.SECURE_AGGREGATION])


def test_no_code_of_the_user_s_runs_on_the_event_loop(job):
    threads = {}

    def note(what, result):
        threads.setdefault(what, set()).add(threading.current_thread().name)
        return result

    class Own(FedAdam):
        slots = property(lambda _: note("slots", 2))

        def hyperparameters(self):
            return note("hyperparameters", {})

        def combine(self, block):
            return note("combine", block.mean())

    hooks = {
        "hyperparameters": lambda _: note("schedule", {}),
        "after_round": lambda _: note("hook", 0),
    }
    for rounds in (2, 3):
        finish(job.aggregator(workers=1, rounds=rounds, strategy=Own(), **hooks), job.worker("a"))
    assert len(threads) == 5
    assert [what for what, names in threads.items() if "sedna-like" in names] == []

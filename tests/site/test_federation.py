"""A real hub and real sites, each a process, over mutual TLS."""

from itertools import accumulate

import numpy as np
import pandas as pd
import pytest

from sedna_like import Checkpoints
from sedna_like.hub import show_job, stop_job
from sedna_like.privacy.ledger import read_ledger
from sedna_like.site.folder import is_locked
from tests.support.chaos_hub import STUDIES, ProcessFederation, code_of

pytestmark = pytest.mark.slow

GATED = """\
import os, time
from tests.support.chaos_site import Carrying


class Model(Carrying):
    def train(self, data, seed, round_number, gate=".", proximal_mu=0):
        while round_number == 3 and not os.path.exists(gate):
            time.sleep(0.05)
        return super().train(data, seed)
"""
TORCH = """\
import torch
from sedna_like import TorchEstimator


class Model(TorchEstimator):
    def loss(self, output, target):
        return torch.nn.functional.cross_entropy(output, target)

    def build(self):
        return torch.nn.Linear(2, 2)
"""


def most_at_once(site):
    steps = {"started": 1, "exited": -1, "ended": -1}
    return max(accumulate(steps.get(line["event"], 0) for line in site.audited()))


def test_three_studies_end_with_the_bytes_of_a_calm_run_after_the_hub_and_a_site_die(tmp_path):
    studies = STUDIES | {"third": {"strategy": "median", "features": ["age"]}}

    gate = tmp_path / "gate"

    def begin(prefix):
        for job, keys in studies.items():
            federation.submit(prefix + job, GATED, **keys, rounds=5, param={"gate": gate})
        for index, site in enumerate(federation.sites.values()):  # Each in an order of its own.
            for job in [*studies, *studies][index : index + len(studies)]:
                site.accept(prefix + job)

    def outputs(job):
        folders = [site.job_folder(job) / "output" for site in federation.sites.values()]
        return {(folder / "model.safetensors").read_bytes() for folder in folders}

    def rounds():
        return sorted(map(federation.last_round, studies))

    with ProcessFederation(tmp_path) as federation:
        begin("")
        federation.wait_until(lambda: rounds() == [-1, 2, 2], "two studies at once, and one queued")
        federation.hub.kill()
        federation.services["south"].kill()
        gate.touch()
        federation.start_hub()
        federation.start_site("south")
        for job in studies:
            federation.wait_for_end(job)
        begin("calm-")
        for job in studies:
            federation.wait_for_end(f"calm-{job}")
            assert federation.digests(job) == federation.digests(f"calm-{job}")
            assert len(set(federation.digests(job))) == 6
            assert len(outputs(job) | outputs(f"calm-{job}")) == 1
        assert most_at_once(federation.sites["north"]) == 2


def test_analyses_equal_those_of_the_pooled_rows_without_the_ignored_column(tmp_path):
    with ProcessFederation(tmp_path, data='valid_data = "heart.csv"\nlabel = "ill"') as federation:
        federation.submit("means", analysis="describe", label=[])
        federation.submit("line", analysis="regression", param={"family": "gaussian"})
        for job in ("means", "line"):
            federation.approve(job)
        for job in ("means", "line"):
            federation.wait_for_end(job)
    pooled = pd.concat(pd.read_csv(site.path / "heart.csv") for site in federation.sites.values())
    means, line = (Checkpoints(federation.store, job).load() for job in ("means", "line"))
    assert means.table["mean"].to_dict() == pytest.approx(
        pooled.drop(columns="id").mean().to_dict()
    )
    inputs = np.c_[np.ones(len(pooled)), pooled[["age", "pulse"]]]
    assert [*line.table["coef"]] == pytest.approx(np.linalg.lstsq(inputs, pooled["ill"])[0])
    assert line.eval_metrics


def test_the_terms_let_an_honest_hub_use_each_feature(tmp_path):
    (schema := tmp_path / "schema.toml").write_text(
        'columns = ["pulse", "age"]\n[scaling]\nage = {mean = 1, deviation = 2}'
    )
    early = {"best_metric": "max:level", "patience": 1, "rounds": 4}
    studies = {
        "base": {"schema": schema, "strategy": "fedprox", "strategy_param": {"mu": 0.1}, **early},
        "onward": {"initial_model": "base", "compression": "int8", "seed": 7, "categories": "ill"},
        "validate": {"initial_model": "base", "rounds": 0},
        "buffered": {"buffer_size": 2, "quorum": 2, "rounds": 4},
        "sampled": {"sample_size": 2, "quorum": 2, "min_count": 5},
        "clipped": {
            "secure_aggregation": True,
            "secure_range": 4,
            "strategy_param": {"clip_norm": 2},
        },
    }
    with ProcessFederation(tmp_path, data='valid_data = "heart.csv"') as federation:
        for job, keys in studies.items():
            federation.submit(job, GATED, **{"rounds": 2} | keys)
            federation.approve(job)
            federation.wait_for_end(job)


def test_a_job_fine_tunes_a_base_that_the_site_has_installed(tmp_path):
    from tests.support.text_models import write_base

    base = write_base(tmp_path / "bert", "bert")
    code = f"from sedna_like import text\nclass Model(text.TextClassifier): pretrained = '{base}'"
    notes = '[data.notes]\ntrain_data = "notes.csv"\ntext = "note"\nignore = "id"'
    federation = ProcessFederation(tmp_path, names=["north"], data=notes)
    site = federation.sites["north"]
    rows = (f"{i},a private note {i},{['no', 'yes'][i % 2]}\n" for i in range(20))
    (site.path / "notes.csv").write_text("id,note,ill\n" + "".join(rows))
    with federation:
        federation.submit("mood", code, data="notes", rounds=1)
        site.accept("mood")
        federation.wait_for_end("mood")
    assert list((site.job_folder("mood") / "output").iterdir())
    assert "private note" not in str(site.audited("mood") + site.audited())


def test_a_stopped_job_loses_its_worker_and_its_approval(tmp_path):
    with ProcessFederation(tmp_path, names=["north"]) as federation:
        site = federation.sites["north"]
        federation.submit("risk", code_of("Noisy"), rounds=10**6, keep_last=1, param={"pause": 0.2})
        site.accept("risk")
        federation.wait_until(lambda: federation.last_round("risk") >= 1, "a round")
        stop_job("risk", **federation.admin)
        site.wait_for("risk", "stopped")
        federation.wait_until(lambda: not is_locked(site.worker_lock("risk")), "the worker's end")
        assert site.command("approve", "risk") == 2


def test_jobs_on_one_budget_take_turns_and_spend_only_their_shares(tmp_path):
    shares = {"first": 1, "second": 3}
    with ProcessFederation(
        tmp_path, names=["north"], data="epsilon = 8\ndelta = 1e-5"
    ) as federation:
        site = federation.sites["north"]
        for job, share in shares.items():
            federation.submit(job, TORCH, rounds=2, epsilon=share, param={"batch_size": 10})
            site.accept(job)
        for job in shares:
            federation.wait_for_end(job)
            assert show_job(job, **federation.admin).round == 2
        ledger = read_ledger(site.path / "ledgers" / "heart.ledger")
        for job, share in shares.items():
            assert 0.95 * share < ledger.spent_by(job).epsilon <= share
        assert most_at_once(site) == 1

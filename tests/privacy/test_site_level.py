"""Jobs whose aggregator has a site_epsilon."""

import json
import shutil

import numpy as np
import pytest

from sedna_like import Checkpoints, read_status, simulate
from sedna_like.cli.app import run as cli
from sedna_like.data import DataSource
from sedna_like.errors import DamagedError, EstimatorError, InputError, JobError
from sedna_like.privacy.accounting import noise_for
from sedna_like.privacy.site_level import ClippedSum
from sedna_like.storage.checkpoints import read_history
from sedna_like.storage.round_store import RoundStore
from sedna_like.strategies import Clipped, FedAvg, FedAvgM, Median
from sedna_like.strategies.strategy import WeightedUpdate
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import Packing
from tests.support.jobs import finish, rows
from tests.support.waiting import wait_until

SIZE = 10_000


class Pushing:
    """Moves its first weight, a statistic and a counter by the value of its rows."""

    def __init__(self):
        self.weights = [np.zeros(SIZE), np.zeros(1), np.full(500, 0.01), np.zeros(1, int)]

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights = weights

    def weight_roles(self):
        return ["trainable", "statistic", "statistic", "integer"]

    def train(self, data):
        for index, factor in ((0, 3), (1, 4), (3, 1)):
            self.weights[index][0] += factor * int(data.x[0, 0])
        return {"own": 0.123456}

    def evaluate(self, data):
        return {"level": float(data.x.mean())}


@pytest.fixture
def run(tmp_path, monkeypatch):
    # A deployed aggregator cannot know that a site's rows have changed, and must be safe anyway.
    monkeypatch.setattr("sedna_like.simulation.job.check_stored_job", lambda *_: None)

    def run(parts=None, valid=None, **settings):
        defaults = {
            "job": "job",
            "store": tmp_path / "store",
            "rounds": 3,
            "strategy": Clipped(FedAvg(), 10),
            "site_epsilon": 8,
            "site_delta": 1e-5,
            "privacy_key": tmp_path / "key",
        }
        return simulate(
            Pushing, parts or [rows(1, 1), rows(777, 100)], valid, **defaults | settings
        )

    return run


def undo_after(store, round):
    """Leave what a kill just before the next manifest would."""
    for path in (*store.glob("job/rounds/*"), *store.glob("job/evaluations/*")):
        if int(path.name[:8]) > round:
            path.unlink()


def test_whole_changes_are_clipped_and_count_equally(run):
    trainable, statistic, _, counter = run(site_epsilon=1e5, rounds=1).weights
    # The changes (3, 4) and (300, 400), of which the second is shortened to (6, 8).
    assert (trainable[0], statistic[0]) == pytest.approx((4.5, 6), abs=4 * trainable[1:].std())
    assert trainable[1:].std() == pytest.approx(0.1 * 10 / 2, rel=0.03) and counter == 0


def test_the_noise_has_its_closed_form_and_leaves_a_variance_positive(run, tmp_path):
    trainable, _, variance, _ = run(strategy=Clipped(FedAvgM(momentum=0), 10)).weights
    assert trainable[1:].std() == pytest.approx(noise_for(8, 1, 3, 1e-5) * 3**0.5 * 5, rel=0.03)
    assert variance.min() > 0
    spent = [entry.site_privacy.epsilon for entry in read_history(tmp_path / "store", "job")]
    assert spent == sorted(set(spent)) and spent[0] == 0 and 7.99 < spent[-1] <= 8


@pytest.mark.parametrize(
    ("name", "is_learnt"),
    [
        ("norm.running_var", True),
        ("norm/moving_variance", True),
        ("norm.weights.2", True),
        ("", True),
        ("attention.mask", False),
        ("normalization/mean", False),
    ],
)
def test_a_statistic_is_learnt_or_kept_constant_by_its_name(name, is_learnt, caplog):
    before, after = [np.array([-np.inf]), np.zeros(1)], [np.array([-np.inf]), np.ones(1)]
    packing = Packing(Layout.of(before, ["statistic"] * 2, names=["mask", name]))
    base, trained = (packing.pack(weights).data for weights in (before, after))
    update = WeightedUpdate(1, lambda place: place.view(trained))
    (total,) = ClippedSum.of(packing, base, {"site": update}, 10).totals.values()
    assert total.tolist() == [0, is_learnt]
    assert ("has changed" not in caplog.text) == is_learnt and "'mask'" not in caplog.text


def test_no_site_is_evaluated_unless_it_discloses_metrics(run, tmp_path):
    valid = [rows(9, 641.375)] * 2  # Above 60, so that no timestamp holds it.
    assert run(valid=valid).eval_metrics == {}
    assert not any("641.375" in each.read_text() for each in tmp_path.glob("store/**/*.json"))
    with pytest.raises(InputError, match="best_metric needs its evaluations"):
        run(valid=valid, job="best", best_metric="max:level")


def test_a_delta_that_would_allow_giving_a_site_away_is_refused(run):
    with pytest.raises(InputError, match=r"site_delta is 0\.09, which with 20 sites"):
        run([rows(1)] * 20, site_delta=0.09)


def test_the_store_has_no_sites_counts_metrics_or_digests(run, tmp_path):
    disclosed = {"worker_settings": {"disclose": ["metrics"], "min_count": 1}}
    last = run(valid=[rows(1, 1), rows(777, 779)], best_metric="max:level", **disclosed)
    assert (last.train_metrics, last.eval_metrics) == ({}, {"level": 778})
    for entry in read_history(tmp_path / "store", "job"):
        for each in (*entry.updates.values(), *entry.evaluations.values()):
            assert (each.metrics, each.digest, each.uploaded_bytes, each.seconds) == (
                {},
                None,
                0,
                0,
            )
            assert each.samples <= 1


def test_the_key_decides_the_noise_and_the_seed_does_not(run, tmp_path):
    first, again = run().weights[0], run(job="again", seed=5).weights[0]
    other = run(job="other", privacy_key=tmp_path / "other").weights[0]
    assert (first == again).all() and (first != other).all()


@pytest.mark.usefixtures("resumes_as_deployed")
def test_a_round_that_is_redone_is_free_only_with_the_same_sum(run, tmp_path):
    store, calm = tmp_path / "store", run()
    undo_after(store, 1)
    assert run().weights[0].tobytes() == calm.weights[0].tobytes()
    assert len(list(store.glob("job/privacy/*"))) == 3
    undo_after(store, 2)
    with pytest.raises(JobError, match="does not cover round 3"):
        run([rows(1, 2), rows(777, 100)])
    assert Checkpoints(store, "job").load().round == 2


@pytest.mark.usefixtures("resumes_as_deployed")
def test_a_sum_is_charged_before_it_is_stored_and_the_rest_get_more_noise(run, tmp_path):
    def killed(_, key, *rest):
        if key.startswith("objects/00000002"):
            raise JobError("killed")
        put(_, key, *rest)

    put = RoundStore.put
    with pytest.MonkeyPatch.context() as patch, pytest.raises(JobError, match="killed"):
        patch.setattr(RoundStore, "put", killed)
        run()
    run([rows(1, 2), rows(777, 100)])
    models = [Checkpoints(tmp_path / "store", "job").load(r).weights[0][1:] for r in range(4)]
    first, *rest = np.diff(models, axis=0).std(axis=1)
    assert rest == pytest.approx([first * 2**0.5] * 2, rel=0.04)
    assert 7.99 < read_history(tmp_path / "store", "job")[-1].site_privacy.epsilon <= 8


def test_a_redone_round_is_charged_even_if_the_missing_site_had_changed_nothing(run, tmp_path):
    run([rows(1, 1), rows(1, 0)], rounds=1)
    undo_after(tmp_path / "store", -1)
    with pytest.raises(JobError, match="does not cover round 1"):
        run([rows(1, 1)], rounds=1)


def test_a_charge_without_a_stored_round_is_shown_as_spent(run, tmp_path, capsys):
    run()
    undo_after(tmp_path / "store", 1)
    assert cli(["privacy", "spent", "--job=job", f"--store={tmp_path / 'store'}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["epsilon"] == pytest.approx(8, abs=0.01)


def test_other_sites_are_not_told_a_sites_error(job, tmp_path):
    class Quoting(Pushing):
        def train(self, data):
            raise KeyError("MARKER")

    def summary():
        return read_status(job.address).summary

    privacy = {"site_epsilon": 8, "site_delta": 1e-5, "privacy_key": tmp_path / "key"}
    aggregator = job.aggregator(quorum=2, strategy=Clipped(FedAvg(), 10), **privacy)
    good = job.worker("good", Pushing)
    with pytest.raises(EstimatorError, match="MARKER"):
        job.worker("bad", Quoting).result()
    wait_until(lambda: "bad (" in summary())
    assert "MARKER" not in summary() and "withheld" in summary()
    assert finish(aggregator, good, job.worker("bad", Pushing)).round == 2


def test_a_job_keeps_its_privacy(run, tmp_path):
    run()
    off = dict.fromkeys(("site_epsilon", "site_delta", "privacy_key"))
    for weaker in (off, {"site_epsilon": 9}, {"site_delta": 1e-3}):
        with pytest.raises(InputError, match="was started with site_epsilon 8"):
            run(**weaker)
    with pytest.raises(JobError, match="does not cover round 4"):
        run(rounds=4)
    shutil.rmtree(tmp_path / "store/job/privacy")
    with pytest.raises(DamagedError, match="lacks a stored round's charge"):
        run(rounds=4)


def test_what_would_leak_is_refused(run, tmp_path):
    (tmp_path / "short").write_text("password\n")
    labelled = [DataSource(np.ones((2, 1)), np.array(["yes", "no"]))]
    for settings, message in [
        ({"strategy": "fedavg"}, "clip_norm"),
        ({"strategy": Clipped(Median(), 1)}, "cannot have both"),
        ({"compression": "int8"}, "cannot have both"),
        ({"privacy_key": tmp_path / "store/key"}, "in the store"),
        ({"privacy_key": tmp_path / "short"}, "could be guessed"),
        ({"site_delta": None}, "Give site_delta too"),
        ({"standardize": True}, "scaling cannot be taken from the sites"),
        ({"parts": labelled}, "classes cannot be taken from the sites"),
    ]:
        with pytest.raises(InputError, match=message):
            run(**settings)
    assert run(labelled, classes=["no", "yes"]).round == 3

"""A masked job gets its pooled metrics, and its aggregator sees no single site's."""

import logging
import re
import struct
from datetime import UTC, datetime

import msgspec
import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

from sedna_like import Checkpoints, metrics, simulate
from sedna_like.cli.commands.history import history
from sedna_like.data import Schema
from sedna_like.data.schema.description import Description
from sedna_like.errors import InputError
from sedna_like.federated.cloud import service
from sedna_like.federated.logic.roster import Applicant
from sedna_like.federated.logic.state import JobState
from sedna_like.federated.masking import MAX_STATEMENT_BYTES
from sedna_like.federated.masking.metric_sums import (
    NUMBER_BYTES,
    MetricLayout,
    StatedMetrics,
)
from sedna_like.federated.masking.worker import Masker
from sedna_like.federated.queries import pack_sums
from sedna_like.federated.results import Result
from sedna_like.metrics.statistics import Metric, Statistics
from sedna_like.report.page import render
from sedna_like.report.summary import JobSummary
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.settings.policy import PolicySettings, SitePolicy
from sedna_like.storage.best import BestRound
from sedna_like.storage.checkpoints import read_history
from sedna_like.storage.records import Contribution, Enrolment, EvaluationRecord
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import ModelPacking
from tests.support.jobs import Adder, finish, rows

DISCLOSES = {"disclose": ["metrics", "histograms"]}


def patients(seed, count):
    """Return scores and labels. Sites differ in how many are ill, so a mean of AUCs is far off."""
    dice = np.random.default_rng(seed)
    ill = (dice.random(count) < 0.1 + 0.2 * seed).astype(int)
    return 1 / (1 + np.exp(2 - seed - ill - dice.normal(size=count)))[:, None], ill


SITES = {name: patients(seed, 60 + 37 * seed) for seed, name in enumerate("abcd")}


def together(names):
    return tuple(map(np.concatenate, zip(*(SITES[name] for name in names), strict=True)))


POOLED = together(SITES)


def scores(x, y):
    return {
        "auc": metrics.roc_auc(y, x[:, 0]),
        "recall": metrics.recall(y, x[:, 0]),
        "accuracy": metrics.accuracy(y, x[:, 0]),
        "tiny": metrics.rmse(y * 1e-9, x[:, 0] * 1e-9),
        "huge": metrics.r2(y * 1e12, x[:, 0] * 1e12),
        "bare": float(x.mean()),
    }


class Scoring(Adder):
    def train(self, data):
        super().train(data)
        return scores(data.x, data.y)

    def evaluate(self, data):
        return scores(data.x, data.y)


def start(job, names="abcd", evaluating="abcd", settings_by_site=(), **settings):
    options = {"workers": len(names), "rounds": 1, "secure_aggregation": True} | settings
    aggregator, by_site = job.aggregator(**options), dict(settings_by_site)
    return aggregator, *(site(job, name, name in evaluating, by_site.get(name)) for name in names)


def site(job, name, evaluates=True, settings=None):
    settings = {"min_count": None} | (settings or {})
    return job.worker(name, Scoring, SITES[name], SITES[name] if evaluates else None, settings)


def assert_pooled(found, data=POOLED):
    expected = scores(*data)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-9)


def test_the_metrics_are_those_of_all_rows_together(job):
    last = finish(*start(job))
    assert_pooled(last.eval_metrics)
    assert_pooled(last.train_metrics)
    assert last.eval_means_of_sites == last.train_means_of_sites == ("bare",)
    expected = confusion_matrix(POOLED[1], POOLED[0][:, 0] > 0.5)
    assert last.statistics["recall"].table.reshape(2, 2).tolist() == expected.tolist()
    assert last.site_eval_metrics == {name: {} for name in SITES} and not last.worst_sites


def test_no_value_of_a_site_is_on_the_wire_in_the_store_or_in_the_log(
    job, tmp_path, monkeypatch, caplog
):
    def found(**settings):
        del wire[:]
        caplog.clear()
        store = tmp_path / str(len(settings))
        finish(*start(job, store=store, **settings))
        stored = [path.read_bytes() for path in store.rglob("*") if path.is_file()]
        seen, count = b"".join([*wire, *stored, caplog.text.encode()]), 0
        for data in SITES.values():
            own = scores(*data)
            numbers = [own["auc"], own["bare"], own["huge"], own["tiny"].statistics.sums[0]]
            for number in map(float, numbers):
                fixed = pack_sums([round(number * 2**128)], NUMBER_BYTES)
                forms = struct.pack("<d", number), repr(number)[:12].encode(), fixed
                count += any(form in seen for form in forms)
        return count

    wire, parse = [], service.parse
    monkeypatch.setattr(service, "parse", lambda kind, raw: wire.append(raw) or parse(kind, raw))
    caplog.set_level(logging.DEBUG, "sedna_like")
    assert found(secure_aggregation=False) == 16
    assert found() == 0
    messages = [pb.WorkerMessage.FromString(raw) for raw in wire]
    reports = [report for each in messages for report in (each.offer, each.evaluation)]
    assert not any(report.metrics or report.statistics for report in reports)
    masked = [report.masking.metric_sums for report in reports if report.masking.metric_sums]
    assert len(masked) == 3 * len(SITES) and not any(bytes(8) in each for each in masked)


def test_a_site_that_discloses_is_shown_and_counted_once(job):
    last = finish(*start(job, settings_by_site={"a": {"disclose": ["metrics"]}}))
    assert_pooled(last.eval_metrics)
    assert [name for name, own in last.site_eval_metrics.items() if own] == ["a"]
    assert_pooled(last.site_eval_metrics["a"], SITES["a"])


def test_a_site_that_keeps_its_histograms_makes_the_auc_a_masked_mean_of_sites(job):
    last = finish(*start(job, settings_by_site={"a": {"min_count": 2}}))
    own = [(scores(*data)["auc"], len(data[1])) for data in SITES.values()]
    values, weights = zip(*own, strict=True)
    assert last.eval_metrics["auc"] == pytest.approx(np.average(values, weights=weights))
    assert "auc" in last.eval_means_of_sites and "huge" not in last.eval_means_of_sites


@pytest.mark.parametrize(
    ("evaluating", "others", "cause"),
    [
        ("ab", {"b": DISCLOSES}, "fewer than 3 of the job's sites give"),
        ("abc", {"b": DISCLOSES, "c": {"withhold": ["metrics"]}}, "fewer than 3"),
        ("abc", {"b": DISCLOSES, "c": DISCLOSES}, "the other sites that evaluate disclose"),
    ],
)
def test_a_site_whose_metrics_no_sum_can_hide_is_refused_until_it_discloses_them(
    job, evaluating, others, cause
):
    aggregator, exposed, *rest = start(job, "abc", evaluating, others)
    with pytest.raises(InputError, match=f"{cause}.* --disclose metrics"):
        exposed.result()
    assert job.checkpoints.rounds() == []
    last = finish(aggregator, site(job, "a", settings=DISCLOSES), *rest)
    shown = [name for name in evaluating if "withhold" not in others.get(name, ())]
    assert_pooled(last.eval_metrics, together(shown))


def test_a_site_cannot_be_worked_out_from_a_total_and_the_values_of_the_others(job):
    shown = {name: {"disclose": ["metrics"]} for name in "ab"}
    last = finish(*start(job, "abc", "ab", shown))
    assert last.train_metrics["accuracy"] == pytest.approx(scores(*together("ab"))["accuracy"])
    assert last.updates["c"].masked == ()


def test_sites_that_disclose_are_evaluated_although_too_few_for_their_min_peers(job):
    strict = {name: DISCLOSES | {"min_peers": 3} for name in SITES}
    last = finish(*start(job, "abcd", "abc", strict))
    assert_pooled(last.eval_metrics, together("abc"))


def test_a_worker_at_work_is_not_refused_by_a_restarted_aggregator():
    def is_refused(is_at_work):
        settings = AggregatorSettings(job="job", workers=3, secure_aggregation=True)
        state, layout = JobState(settings, 0, None), Layout.of(Adder().weights)
        enrolled = {"a": Enrolment(True), "b": Enrolment(True), "c": Enrolment(False)}
        state.resume(Schema(), ModelPacking(layout), enrolled, 0)
        state.connect("a", Applicant("run", True, Description(), is_at_work=is_at_work))
        state.offer_layout("a", layout)
        return bool(state.refusal_of("a"))

    assert is_refused(is_at_work=False) and not is_refused(is_at_work=True)


@pytest.mark.parametrize(
    ("last_rows", "settings"), [(2, {}), (9, {"min_count": 10}), (50, {"min_peers": 3})]
)
def test_a_simulation_discloses_if_the_sites_settings_leave_too_few_for_a_sum(
    tmp_path, last_rows, settings
):
    valid = {"a": SITES["a"], "b": SITES["b"], "c": tuple(part[:last_rows] for part in SITES["c"])}
    options = {"rounds": 1, "secure_aggregation": True, "worker_settings": settings}
    last = simulate(Scoring, SITES, valid, job="job", store=tmp_path, **options)
    assert last.site_eval_metrics["a"]["bare"] == pytest.approx(SITES["a"][0].mean())


def test_history_and_report_say_which_sites_values_are_masked(job, capsys):
    finish(*start(job, settings_by_site=dict.fromkeys("ab", DISCLOSES)))
    history(job=job.name, store=str(job.store))
    printed = capsys.readouterr().out
    assert re.search(r"^c +masked +masked *$", printed, re.MULTILINE)
    page = render([JobSummary(job.name, read_history(job.store, job.name))])
    assert "sites that disclose it" in page and "Range of the sites<" not in page
    assert ">masked<" in page


@pytest.mark.parametrize("evaluating", ["a", "ab", "abc", "abcd"])
def test_a_simulation_discloses_only_where_too_few_sites_evaluate(tmp_path, evaluating):
    valid = {name: SITES[name] for name in evaluating}
    last = simulate(
        Scoring, SITES, valid, job="job", store=tmp_path, rounds=1, secure_aggregation=True
    )
    assert_pooled(last.train_metrics)
    assert_pooled(last.eval_metrics, together(valid))
    shown = "".join(name for name, own in last.site_train_metrics.items() if own)
    assert shown == (evaluating if len(evaluating) < 3 else "")


def test_baselines_compare_the_models_at_each_site_of_a_masked_simulation(tmp_path):
    options = {"store": tmp_path, "rounds": 1, "secure_aggregation": True, "baselines": True}
    last = simulate(Scoring, SITES, SITES, job="job", **options)
    assert_pooled(last.baselines["federated"]["c"], SITES["c"])


@pytest.mark.parametrize("stage", [pb.Masking.MASK, pb.Masking.UNMASK], ids=["mask", "unmask"])
def test_an_evaluation_goes_on_without_a_site_that_leaves_unless_its_group_is_sealed(
    job, monkeypatch, stage
):
    def answer(self, task, request):
        step = self._settings.name, task.kind, task.round, task.masking.stage
        if step == ("d", pb.Task.EVALUATE, 1, stage):
            raise KeyboardInterrupt
        return honest(self, task, request)

    honest = Masker.answer
    monkeypatch.setattr(Masker, "answer", answer)
    *staying, leaving = start(job)
    with pytest.raises(KeyboardInterrupt):
        leaving.result()
    found = finish(*staying).eval_metrics
    if stage == pb.Masking.UNMASK:
        assert found == {}
    else:
        assert_pooled(found, together("abc"))


def test_a_round_does_not_become_the_best_because_a_hard_site_is_missing(tmp_path):
    class Peaking(Adder):
        def evaluate(self, data):
            round, is_hard = self.weights[0][0], data.x.mean() < 0
            if is_hard and round > 2.5:
                raise RuntimeError("away")
            return {"score": float(data.x.mean() - abs(round - 1))}

    sites = {name: rows(5) for name in "abc"} | {"hard": rows(5, -100)}
    options = {"rounds": 3, "quorum": 3, "best_metric": "max:score", "secure_aggregation": True}
    last = simulate(Peaking, sites, sites, job="job", store=tmp_path, **options)
    assert last.eval_metrics["score"] == pytest.approx(-2)
    assert Checkpoints(tmp_path, "job").load("best").round == 1


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([("abc", 0.9), ("abc", 0.2), ("abcd", 0.95), ("abcd", 0.99)], 0),
        ([("abc", 0.5), ("abc", 0.6), ("abcd", 0.3), ("abcd", 0.4)], 3),
        ([("abcd", 0.9), ("abcd", 0.5), *[("abc", 0.95)] * 4, ("abcd", 0.1)], 0),
        ([("abcd", 0.5), *[("abc", 0.2)] * 3, ("abc", 0.3)], 4),
    ],
)
def test_only_gains_on_the_same_sites_make_a_masked_round_the_best(history, expected):
    best = BestRound("max:auc")
    for round, (names, value) in enumerate(history):
        answers = dict.fromkeys(names, Contribution(9, masked=("auc",)))
        fields = {"rejected": {}, "absent": {}, "statistics": {}, "closed_at": None}
        best.consider(
            EvaluationRecord(round=round, participants=answers, metrics={"auc": value}, **fields)
        )
    assert best.round == expected


def test_a_site_whose_min_peers_the_evaluating_sites_cannot_meet_is_refused(job):
    aggregator, choosy, *rest = start(job, "abcd", "abc", {"a": {"min_peers": 3}})
    with pytest.raises(InputError, match="fewer than 4 of the job's sites give"):
        choosy.result()
    assert finish(aggregator, site(job, "a"), *rest).eval_metrics


def test_a_site_with_too_few_validation_rows_hides_no_other_sites_metrics(job):
    aggregator = job.aggregator(workers=3, rounds=1, secure_aggregation=True)
    few = tuple(part[:2] for part in SITES["c"])
    rest = [site(job, "b", settings=DISCLOSES)]
    rest.append(job.worker("c", Adder, SITES["c"], few, {"min_count": None}))
    with pytest.raises(InputError, match="fewer than 3 of the job's sites give"):
        site(job, "a").result()
    assert finish(aggregator, site(job, "a", settings=DISCLOSES), *rest).eval_metrics


def test_a_missing_site_is_noticed_if_the_best_round_goes_by_the_value_of_one_class():
    def record(round, value, names):
        sites = dict.fromkeys(names, Contribution(5, masked=("recall",)))
        values = {"recall": value, "recall/1": value}
        rest = {"closed_at": datetime.now(UTC), "rejected": {}, "absent": {}, "statistics": {}}
        return EvaluationRecord(round=round, participants=sites, metrics=values, **rest)

    best = BestRound("max:recall/1")
    best.consider(record(0, 0.5, "abcd"))
    assert best.consider(record(1, 0.9, "abc")) == "it has no recall/1 from d"


def stated(result, **settings):
    return StatedMetrics.of(result, SitePolicy(PolicySettings(**settings)))


def result_of(**values):
    sums = {name: each.statistics for name, each in values.items() if hasattr(each, "statistics")}
    return Result(10, {name: float(each) for name, each in values.items()}, sums)


@pytest.mark.parametrize(
    ("third", "settings", "is_summed"),
    [
        (metrics.mean([1, 2, 3]), {}, True),
        (metrics.mean([1, 2, 3]), {"disclose": ["metrics"]}, True),
        (metrics.mean([1, 2, 3]), {"min_peers": 3}, False),
        (metrics.mean([1, 2, 3]), {"withhold": ["metrics"]}, False),
        (metrics.mean([1, 2]), {}, False),
        (metrics.mean([]), {}, False),
        (float("nan"), {}, False),
        (1e300, {}, False),
    ],
)
def test_a_metric_is_summed_only_if_enough_sites_add_rows_to_it(third, settings, is_summed):
    two = [stated(result_of(subgroup=metrics.mean([4, 5, 6])))] * 2
    layout = MetricLayout([*two, stated(result_of(subgroup=third), **settings)])
    assert list(layout.forms) == ["subgroup"] * is_summed


def test_a_metric_is_not_summed_if_all_parts_but_one_are_disclosed():
    result = result_of(**scores(*SITES["a"]))
    values, everything = stated(result, disclose=["metrics"]), stated(result, **DISCLOSES)
    assert not MetricLayout([everything, everything, stated(result)]).forms
    assert "auc" not in MetricLayout([everything, everything, values]).forms
    assert "auc" in MetricLayout([everything, values, values]).forms
    assert not MetricLayout([values, values, stated(result)]).forms


def test_a_metric_with_too_many_class_weights_for_a_statement_is_a_mean_of_sites():
    def f_score(classes):
        table, weights = np.ones((2, 2, classes)), (1.0,) * classes
        return Metric.of(Statistics.of("f_score", table, class_weights=weights))

    own = stated(result_of(many=f_score(10_000), few=f_score(1_000)))
    assert len(msgspec.json.encode(own)) < MAX_STATEMENT_BYTES
    assert own.forms["few"] and own.forms["many"] is None


@pytest.mark.parametrize("damage", [lambda sums: sums[:-1], lambda sums: b"\x07" + sums[1:]])
def test_a_corrupted_total_is_no_result(damage):
    result = result_of(loss=0.5)
    layout = MetricLayout([stated(result)] * 3)
    sums = pack_sums(layout.sums(result, stated(result)), NUMBER_BYTES)
    assert layout.total([sums] * 3, [], 30).metrics == {"loss": 0.5}
    assert layout.total([sums, sums, damage(sums)], [], 30) is None

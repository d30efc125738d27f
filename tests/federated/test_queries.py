"""What a job asks its first sites, and the exact sums from which it takes its scaling."""

import json
import math

import numpy as np
import pandas as pd
import pytest

from sedna_like import simulate
from sedna_like.data import DataSource, Schema
from sedna_like.errors import InputError
from sedna_like.federated.cloud import service
from sedna_like.federated.logic import schema_polls
from sedna_like.federated.masking.worker import QueryMasker
from sedna_like.federated.messages import answer_from, answer_message
from sedna_like.federated.queries import ColumnQuery, add_sums, as_floats, unpack_sums
from sedna_like.settings.peers import WorkerSettings
from sedna_like.transport.v1 import federation_pb2 as pb
from tests.support.jobs import Adder, finish
from tests.support.schemas import answer_queries, joined, settled, site_data
from tests.support.tls import Folders


def ward(*names, labels=None):
    return DataSource(pd.DataFrame({"ward": names}), labels or ["ill"] * len(names))


def unlike_columns(seed, rows):
    x = np.random.default_rng(seed).normal([1.7e9, -3e-9, 0], [40, 1e-10, 1e30], (rows, 3))
    return DataSource(x, np.zeros(rows))


def pooled_by_hand(sites):
    """The means and deviations that the first release stored, to the last bit."""
    total, means, deviations = sum(map(len, sites)), [], []
    for columns in zip(*(site.x.T.copy() for site in sites), strict=True):
        mean = math.fsum(len(own) * float(own.mean()) for own in columns) / total
        spreads = (len(x) * (float(x.var()) + (float(x.mean()) - mean) ** 2) for x in columns)
        means.append(mean)
        deviations.append(math.sqrt(math.fsum(spreads) / total))
    return tuple(means), tuple(deviations)


SITES = {"a": unlike_columns(1, 3), "b": unlike_columns(2, 1000), "c": unlike_columns(3, 77)}


@pytest.mark.parametrize("columns_per_query", [2, 10_000])
def test_the_scaling_is_that_of_exact_sums(monkeypatch, columns_per_query):
    monkeypatch.setattr(schema_polls, "COLUMNS_PER_QUERY", columns_per_query)
    schema = settled(SITES, standardize=True)
    assert (schema.mean, schema.deviation) == pooled_by_hand(SITES.values())


def test_sums_add_up_alike_however_they_are_grouped():
    query = ColumnQuery((0,))
    a, b, c = (query.answer([(1, value, 0.0)]) for value in (1e30, 1e-30, -1e30))
    assert (
        as_floats(add_sums([add_sums([a, b]), c])) == as_floats(add_sums([a, c, b])) == [3, 1e-30]
    )


@pytest.mark.parametrize(
    ("declared", "categories", "classes"),
    [
        (None, ("icu",), ("ill",)),
        (Schema(classes=("ill",)), ("icu",), ()),
        (Schema(columns=("ward",), categories={"ward": ("icu",)}), (), ("ill",)),
    ],
)
def test_a_site_is_asked_only_for_what_the_job_does_not_declare(declared, categories, classes):
    sites = {"a": site_data(ward("icu"))}
    [(_, told)] = answer_queries(joined(sites, declared), sites)["a"]
    assert (told.categories["ward"], told.labels) == (categories, classes)


def test_a_site_is_asked_nothing_if_all_is_declared():
    sites = {"a": site_data(ward("icu"))}
    declared = Schema(columns=("ward",), categories={"ward": ("icu",)}, classes=("ill",))
    assert answer_queries(joined(sites, declared), sites) == {"a": []}


def test_a_site_checks_its_values_against_a_declared_schema_and_names_none(job, tmp_path):
    log, schema = tmp_path / "audit.jsonl", Schema(columns=("ward",), categories={"ward": ("icu",)})
    aggregator = job.aggregator(workers=1, schema=schema, classes=["ill"])
    with pytest.raises(InputError, match="holds 'forensic'"):
        job.worker("b", data=ward("forensic"), settings={"audit_log": log}).result()
    assert "column 'ward' has values that the job's schema lacks" in log.read_text()
    assert "forensic" not in log.read_text()
    finish(aggregator, job.worker("a", data=ward("icu")))


@pytest.mark.parametrize("has_left", [True, False])
def test_the_queries_begin_again_without_a_site_that_leaves_or_is_silent(has_left):
    sites = {name: site_data(data) for name, data in SITES.items()}
    state = joined(sites, standardize=True, round_timeout=10)
    del sites["c"]
    answer_queries(state, sites)
    assert state.schema is None and "c (no answer yet)" in state.status(0).summary
    if has_left:
        state.disconnect("c", 1)
    answer_queries(state, sites, now=10)
    assert (state.schema.mean, state.schema.deviation) == pooled_by_hand([SITES["a"], SITES["b"]])


@pytest.mark.parametrize(
    ("means", "sums"),
    [((), (1,)), ((), (-1, 0)), ((), (0, 1)), ((), (1, 2**200)), ((0.0,), (1, -1))],
)
def test_sums_that_no_rows_could_give_are_refused(means, sums):
    with pytest.raises(InputError, match="malformed"):
        answer_from(answer_message(1, sums), ColumnQuery((0,), means))


@pytest.mark.parametrize("is_signed", [False, True])
def test_a_masked_job_gets_the_same_scaling_and_no_sites_own_sums(
    job, tmp_path, monkeypatch, is_signed
):
    wire, parse = [], service.parse
    monkeypatch.setattr(service, "parse", lambda kind, raw: wire.append(raw) or parse(kind, raw))
    certs = Folders(tmp_path / "certs") if is_signed else None
    tls = {"tls_dir": certs.aggregator("127.0.0.1")} if certs else {}
    aggregator = job.aggregator(
        workers=3, rounds=1, standardize=True, secure_aggregation=True, **tls
    )
    workers = [
        job.worker(name, data=data, settings={"tls_dir": certs and certs.worker(name)})
        for name, data in SITES.items()
    ]
    stored = finish(aggregator, *workers)._schema
    assert (stored["mean"], stored["deviation"]) == pooled_by_hand(SITES.values())
    answers = [m.answer for m in map(pb.WorkerMessage.FromString, wire) if m.HasField("answer")]
    assert {answer.WhichOneof("content") for answer in answers} == {"masked"}
    masked = [unpack_sums(each.masked) for each in answers if len(each.masked) == 6 * 80]
    assert len(masked) == 6 and all(abs(count) > 2**500 for sums in masked for count in sums)


def scaled_under_masks(job, data, **settings_by_site):
    aggregator = job.aggregator(
        workers=len(data), rounds=1, standardize=True, secure_aggregation=True
    )
    workers = [job.worker(n, data=data[n], settings=settings_by_site.get(n)) for n in data]
    stored = finish(aggregator, *workers)._schema
    return stored["mean"], stored["deviation"]


WITHHOLDS = {"withhold": ["statistics"]}


def test_sites_that_require_masks_give_masked_statistics_and_one_that_withholds_is_not_asked(job):
    data, demands = SITES | {"d": unlike_columns(4, 5)}, {"require_secure_aggregation": True}
    found = scaled_under_masks(job, data, **dict.fromkeys("abc", demands), d=WITHHOLDS)
    assert found == pooled_by_hand(SITES.values())


def test_too_few_sites_to_hide_their_statistics_are_not_asked_for_them(job):
    with pytest.raises(InputError, match="fewer than 3 sites give column statistics"):
        scaled_under_masks(job, SITES, a={"disclose": ["statistics"]}, c=WITHHOLDS)


def test_too_few_sites_for_a_masked_sum_may_disclose_their_statistics(job):
    found = scaled_under_masks(job, SITES, a={"disclose": ["statistics"]}, b=WITHHOLDS, c=WITHHOLDS)
    assert found == pooled_by_hand([SITES["a"]])


def masked_job(data, **settings):
    """Return a masked job that needs three of these sites, and each site's `QueryMasker`."""
    plain = {name: site_data(each) for name, each in data.items()}
    sites = {
        name: QueryMasker(WorkerSettings(job="job", name=name, **settings), plain[name].answer)
        for name in data
    }
    terms = {"standardize": True, "secure_aggregation": True, "quorum": 3, "round_timeout": 10}
    return joined(plain, **terms), sites


def answer_once(state, sites):
    state.advance(0)
    for name, site in sites.items():
        [task] = state.tasks_for(name)
        state.take_answer(name, site.answer(state.open_query(name, task.round)))


def test_a_site_sends_nothing_to_a_group_that_it_refuses():
    with pytest.raises(InputError, match="has 3 members, and this site needs from 4"):
        answer_queries(*masked_job(SITES, min_peers=3))


def test_a_site_masks_its_sums_only_once_with_each_key():
    state, sites = masked_job(SITES)
    query, _ = answer_queries(state, sites)["a"][-1]
    with pytest.raises(InputError, match="without a new key"):
        sites["a"].answer(query)


@pytest.mark.parametrize("early", ["d", "abcd"])
def test_a_masked_total_is_not_asked_for_again_without_a_site_that_has_left(early):
    data = SITES | {"d": unlike_columns(4, 5)}
    state, sites = masked_job(data)
    answer_once(state, sites)
    answer_once(state, {name: sites[name] for name in early})
    state.advance(0)
    state.disconnect("d", 1)
    del sites["d"]
    answer_queries(state, sites, now=1)
    asked = answer_queries(state, sites, now=10)
    assert asked["a"] and all(masked.query.means for masked, _ in asked["a"])
    assert state.schema.mean == pooled_by_hand(data.values())[0]


def test_a_site_whose_masked_sums_are_late_is_refused_before_the_others_are_asked_again():
    state, sites = masked_job(SITES | {"d": unlike_columns(4, 5)})
    answer_once(state, sites)
    del sites["d"]
    answer_once(state, sites)
    answer_queries(state, sites, now=10)
    assert "too late" in state.refusal_of("d")
    assert (state.schema.mean, state.schema.deviation) == pooled_by_hand(SITES.values())


def test_a_site_that_requires_masks_gives_its_sums_to_one_group_only():
    state, sites = masked_job(SITES | {"d": unlike_columns(4, 5)}, require_secure_aggregation=True)
    answer_queries(state, sites)
    without_d, _ = masked_job(SITES)
    del sites["d"]
    with pytest.raises(InputError, match="statistics again, with other sites"):
        answer_queries(without_d, sites)


def test_the_audit_log_shows_the_sums_as_numbers(tmp_path):
    log, data = tmp_path / "audit.jsonl", (np.array([[1.0], [2], [6]]), np.zeros(3))
    options = {"store": tmp_path, "rounds": 1, "worker_settings": {"audit_log": log}}
    simulate(Adder, [data], job="job", standardize=True, **options)
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    assert [each["answer"]["sums"] for each in entries if "answer" in each] == [[3, 9], [3, 14]]


def test_more_sites_than_one_group_holds_are_masked_in_several():
    data = {f"site{number:02}": unlike_columns(number, 3) for number in range(35)}
    state, sites = masked_job(data)
    asked = answer_queries(state, sites)
    assert {len(each[-1][0].members) for each in asked.values()} == {17, 18}
    assert (state.schema.mean, state.schema.deviation) == pooled_by_hand(data.values())


def test_a_resumed_job_refuses_a_site_with_another_label_column(job):
    def labelled(name):
        return DataSource(pd.DataFrame({"age": [1.0]}), pd.Series([0], name=name))

    finish(job.aggregator(workers=1, rounds=1), job.worker("a", data=labelled("died")))
    aggregator = job.aggregator(workers=1, rounds=2)
    with pytest.raises(InputError, match="label is the column 'survived', but the job's is 'died'"):
        job.worker("b", data=labelled("survived")).result()
    finish(aggregator, job.worker("a", data=labelled("died")))

"""What a site answers in an analysis, and what it refuses, whatever an aggregator asks."""

import shutil

import msgspec
import numpy as np
import pandas as pd
import pytest

from sedna_like.analyses.base import name_of, settings_of
from sedna_like.analyses.packed_sums import PackedSums
from sedna_like.data import Schema
from sedna_like.errors import InputError, SetupError
from sedna_like.federated.edge.analysis import AnalysisTrainer, dry_run_table
from sedna_like.federated.edge.outbound_table import dry_run_lines
from sedna_like.federated.queries import AnalysisQuery, ColumnQuery, MaskedQuery, SumsQuery
from sedna_like.settings.peers import WorkerSettings
from sedna_like.settings.policy import PolicySettings
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import PackedModel
from tests.support.analyses import SITES, Ladder, Mean, table

SCHEMA, LADDER = Schema(columns=("age",)), Ladder()
PACKING = PackedSums(LADDER.zeros(0, SCHEMA))
DISCLOSING = {"disclose": ("statistics",)}


def site(name="a", data=None, analysis=LADDER, valid=None, job="job", **settings):
    given = WorkerSettings(job=job, name=name, **settings)
    return AnalysisTrainer(analysis, given, SITES[name] if data is None else data, valid)


def opening(analysis=LADDER, is_masked=True, schema=SCHEMA):
    return AnalysisQuery(name_of(analysis), settings_of(analysis), schema, False, is_masked)


def opened(*sites):
    members = tuple(each.answer_query(opening()) for each in sites)
    for each in sites:
        each.answer_query(msgspec.structs.replace(opening(), members=members))
    return sites


def alone(**settings):
    one = site(**DISCLOSING | settings)
    one.answer_query(opening(is_masked=False))
    return one


def ask(one, *requests, size=PACKING.size):
    raw = tuple(msgspec.Raw(msgspec.json.encode(each)) for each in requests)
    answer = one.answer_query(SumsQuery(raw, size))
    return answer and answer.data.tobytes()


def total_of(answers):
    total = PACKING.unpack(PACKING.add(answers))
    return total and float(total[0])


def test_only_the_total_of_all_sites_can_be_read():
    answers = [ask(each, 1) for each in opened(*map(site, "abc"))]
    assert total_of(answers) == 130
    assert [total_of(answers[:1]), total_of(answers[1:])] == [None, None]


def test_no_mask_is_used_twice():
    sites = opened(*map(site, "abc"))
    first, second = ask(sites[0], 0), ask(sites[0], 0)  # The sums are the same.
    again = ask(opened(*sites)[0], 0)
    assert len({first[:16], second[:16], again[:16]}) == 3


def test_masks_do_not_cancel_between_sites_that_were_asked_different_things():
    a, b, c = opened(*map(site, "abc"))
    assert total_of([ask(a, 1), ask(b, 1), ask(c, 2)]) is None
    assert total_of([ask(each, 0) for each in (a, b, c)]) is None


def test_a_restarted_site_answers_from_the_earlier_requests():
    one = alone()
    assert ask(one, 1, 6, size=0) == b""
    assert total_of([ask(one, 5)]) == 6 + 3 * 12


def test_sums_leave_unmasked_only_if_the_site_discloses_them():
    with pytest.raises(SetupError, match="without masks"):
        site().answer_query(opening(is_masked=False))
    with pytest.raises(SetupError, match="fewer than 4 rows"):
        alone(min_count=4)
    with pytest.raises(SetupError, match="The group has 2 members"):
        opened(site("a"), site("b"))
    assert total_of([ask(alone(), 0)]) == 6


def test_no_sums_leave_before_the_keys_are_agreed():
    (one, *_) = opened(*map(site, "abc"))
    one.answer_query(opening())
    with pytest.raises(SetupError, match="no step of this site's analysis"):
        ask(one, 1)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (opening(Ladder(rungs=4)), "another analysis"),
        (opening(Mean()), "another analysis"),
        (ColumnQuery(("age",)), "no step"),
        (MaskedQuery(ColumnQuery(("age",))), "no step"),
        (SumsQuery((msgspec.Raw(b'"1"'),), PACKING.size), "not one of this analysis"),
        (SumsQuery((msgspec.Raw(b"-1"), msgspec.Raw(b"1")), PACKING.size), "not one of this"),
        (SumsQuery((msgspec.Raw(b"1"),) * 4, PACKING.size), "more queries than"),
        (SumsQuery((msgspec.Raw(b"1"),), 8), "expects other sums"),
    ],
)
def test_a_site_answers_only_its_own_analysis(query, message):
    with pytest.raises(SetupError, match=message):
        alone().answer_query(query)


def test_a_site_gives_no_weights_and_joins_no_training():
    with pytest.raises(SetupError, match="The job is no analysis"):
        site().prepare(SCHEMA, 0, [])
    with pytest.raises(SetupError, match="asks for weights"):
        site().train(None)


def test_only_new_queries_count_and_neither_a_restart_nor_a_new_job_renews_them(default_state_dir):
    for job in ("first", "first", "second"):
        one = alone(job=job)
        for request in (1, 6, 5):
            ask(one, request)
    with pytest.raises(SetupError, match="answered the 3 distinct queries") as refusal:
        ask(alone(job="third"), 5)  # It was answered before, but after other requests.
    (folder,) = (default_state_dir / "_analyses").iterdir()
    assert str(folder) in str(refusal.value)
    assert str(folder) not in refusal.value.shareable
    shutil.rmtree(folder)
    assert ask(alone(job="third"), 5)


def test_another_schema_gets_no_more_queries():
    class Growing(Ladder):
        def max_queries(self, schema):
            return 1 + len(schema.classes)

    def ask_with(classes):
        one = site(analysis=Growing(), **DISCLOSING)
        one.answer_query(opening(Growing(), False, Schema(columns=("age",), classes=classes)))
        return ask(one, 1)

    assert ask_with(())
    with pytest.raises(SetupError, match="answered the 1 distinct"):
        ask_with(("p", "q"))


def test_a_count_that_a_crash_has_cut_short_costs_nothing(default_state_dir):
    ask(alone(), 1)
    (counted,) = default_state_dir.glob("_analyses/*/queries")
    counted.write_bytes(counted.read_bytes() + b"half a digest")
    for request in (1, 2, 3, 2):
        ask(alone(), request)
    with pytest.raises(SetupError, match="answered the 3 distinct"):
        ask(alone(), 4)


def test_nothing_is_answered_if_it_cannot_be_counted(default_state_dir):
    one = alone()
    (counted,) = default_state_dir.glob("_analyses/*/queries")
    counted.unlink()
    with pytest.raises(InputError, match="Cannot count the analysis's queries"):
        ask(one, 1)


def test_a_site_keeps_to_its_first_group_also_in_another_job():
    ask(opened(*map(site, "abc"))[0], 1)
    larger = opened(*(site(name, SITES.get(name, table(7)), job="new") for name in "abcd"))
    with pytest.raises(SetupError, match=r"together with a, b, c\..* the sums of d,"):
        ask(larger[0], 1)


def test_the_tag_changes_with_the_rows_and_is_random(tmp_path):
    tag = site().terms.tag
    assert site(job="other").terms.tag == tag
    assert site(data=table(1, 2, 4)).terms.tag != tag
    assert site(state_dir=tmp_path).terms.tag != tag


def test_the_models_that_a_site_evaluates_are_counted():
    data = table(1, 2, 3), np.array([1.0, 1.0, 1.0])
    one = site(data=data, analysis=Mean(), valid=data)
    one.result_layout = Layout.of([np.zeros(())], names=["mean"])
    one.prepare(SCHEMA, 0, [])

    def rmse_of(mean):
        return one.evaluate(PackedModel.of(one.packings, [np.array(mean)]), 0).metrics["rmse"]

    assert [rmse_of(3.0), rmse_of(0.0), rmse_of(3.0)] == [2, 1, 2]
    with pytest.raises(SetupError, match="answered the 2 distinct"):
        rmse_of(5.0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"epsilon": 1, "delta": 1e-5, "ledger": "l", **DISCLOSING}, "a site with epsilon cannot"),
        ({"withhold": ["statistics"]}, "which this site withholds"),
        ({"output": "model.safetensors"}, "takes no output"),
        ({"valid": table(1)}, "no model to evaluate"),
        ({"data": (table(1), [1])}, "takes no label"),
        ({"data": table(1, np.nan)}, "empty or infinite cells in 'age'"),
        ({"data": pd.DataFrame({"name": [f"Ann {i}" for i in range(50)]})}, "The column 'name'"),
    ],
)
def test_a_site_that_cannot_take_part_hears_so_before_it_connects(given, message):
    with pytest.raises(InputError, match=message):
        site(**given)


def test_a_site_stops_if_the_declared_categories_lack_one_of_its_values():
    one = site(data=table(1, 2, 3, 4).assign(ward=["x", "x", "x", "y"]))
    schema = Schema(columns=("age", "ward"), categories={"ward": ("x",)})
    assert one.answer_query(opening(schema=schema))
    with pytest.raises(SetupError, match="'ward'"):
        one.answer_query(msgspec.structs.replace(opening(schema=schema), declares_categories=True))


def test_a_site_without_rows_does_not_pad_a_group():
    with pytest.raises(SetupError, match="no rows"):
        site(data=table()).answer_query(opening())


def test_the_dry_run_has_the_sums_and_nothing_of_training():
    def lines(**settings):
        rows = dry_run_table(LADDER, PolicySettings(**settings), SITES["a"], None)
        return " ".join(" ".join(dry_run_lines(rows)).split())

    assert "Ladder(rungs=3, width=1)" in lines()
    assert "sums over its rows, masked: what its sums() returns, for at most 3 distinct" in lines()
    assert "this site's own sums" in lines(**DISCLOSING)
    for absent in ("this site's own sums", "trained weights", "In each round", "standardize"):
        assert absent not in lines()

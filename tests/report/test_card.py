from dataclasses import replace

import numpy as np
import pytest

from sedna_like import Checkpoints, DataSource, metrics, simulate
from sedna_like.metrics.reporting import with_interval
from sedna_like.report.page import render, write_report
from sedna_like.report.summary import JobSummary
from sedna_like.storage.records import Spent
from sedna_like.strategies.registry import create_strategy
from tests.federated.test_relays import relay
from tests.metrics.test_intervals import Given, hospitals
from tests.report.test_page import MARKUP, Page
from tests.support.jobs import Adder, Job, finish


def page_of(store, estimator=Given, train=None, valid=None, **settings):
    train = train or hospitals()
    simulate(estimator, train, valid or train, job="j", store=store, **{"rounds": 2} | settings)
    write_report(store, "j", output=store / "report.html")
    return Page((store / "report.html").read_text(encoding="utf-8"))


def page_after(job, *running):
    finish(*running)
    return Page(render([JobSummary.read(job.store, job.name)]))


def workers(job, names, **settings):
    sites = hospitals()
    return [job.worker(name, Given, sites[name], sites[name], settings) for name in names]


def test_the_card_comes_first_and_says_what_was_run_and_how_well(tmp_path):
    page = page_of(tmp_path)
    last = Checkpoints(tmp_path, "j").load()
    card = page.text.partition("\nTraining\n")[0]
    assert f"Finished. Round 2 of 2 closed on {last.closed_at:%Y-%m-%d at %H:%M} UTC" in card
    assert f"All sites: Given, SHA-256 {last.record.sites['a'].sha256[:12]}" in card
    assert "No secure aggregation. No differential privacy.\nAll sites: minimum count 3" in card
    assert "same code" not in card
    name, value, sites = page.rows[1]
    assert (name, value) == ("auc", with_interval(last.eval_metrics["auc"], last.intervals["auc"]))
    assert sites.endswith("worst at c")
    own = with_interval(last.site_eval_metrics["a"]["auc"], last.evaluations["a"].intervals["auc"])
    starts = [row[:5] for row in page.rows]
    assert ["a", "Trained", "200", "200", own] in starts
    assert ["All 3 sites", "", "600", "600", value] in starts
    assert page.captions[:3] == ["ROC curve", "Calibration", "Scores"]
    assert not {"auc", "recall"} & {*page.captions}  # They share the chart of scores.


def test_users_text_stays_text_in_the_card(tmp_path):
    class Marked(Given):
        def evaluate(self, data):
            return {MARKUP: super().evaluate(data)["auc"]}

    names = np.array([f"no {MARKUP}", f"yes {MARKUP}"])
    sites = {
        site: DataSource(x, names[y], columns=[f"x {MARKUP}"], label_columns=[f"y {MARKUP}"])
        for site, (x, y) in hospitals().items()
    }
    page = page_of(tmp_path, Marked, sites, best_metric=f"max:{MARKUP}")
    assert f"y {MARKUP} (no {MARKUP}, yes {MARKUP})" in page.text
    assert f"1 column: x {MARKUP}" in page.text and f"the best {MARKUP} on" in page.text
    assert page.rows[1][0] == MARKUP
    assert "script" not in page.tags
    assert all(link.startswith("data:") for link in page.links)


def test_the_card_shows_the_best_round_with_its_curves(tmp_path):
    class Peaking(Given):
        round = 0

        def train(self, data, round_number):
            self.round = round_number
            super().train(data)

        def evaluate(self, data):
            return super().evaluate(data) | {"loss": abs(self.round - 1)}

    page = page_of(tmp_path, Peaking, rounds=3, best_metric="min:loss")
    assert "Results of round 1\n" in page.text and "Round 3 of 3" in page.text
    assert ["loss", "0 (mean of sites)", "0 to 0"] in page.rows
    assert "Calibration" in page.captions


def test_a_site_with_other_code_is_named(tmp_path):
    class Other(Given):
        pass

    page = page_of(tmp_path, {"a": Given, "b": Given, "c": Other})
    assert "\na, b: Given, SHA-256 " in page.text and "\nc: Other, SHA-256 " in page.text
    assert "The sites did not all run the same code." in page.text


def test_a_site_that_only_validated_is_shown_as_such(tmp_path):
    train = hospitals()
    page = page_of(tmp_path, train=train, valid={"c": train.pop("c")})
    assert ["c", "Only validated", "", "200"] in [row[:4] for row in page.rows]


def test_a_job_of_no_rounds_shows_how_a_given_model_does(tmp_path):
    sites, model = hospitals(), Given().get_weights()
    simulate(Given, {}, sites, job="j", store=tmp_path, rounds=0, initial_model=model)
    page = Page(render([JobSummary.read(tmp_path, "j")]))
    assert "It only validates a given model." in page.text and "worst at c" in page.text
    assert [row[1] for row in page.rows if row[0] in sites] == ["Only validated"] * 3


def test_a_masked_job_shows_pooled_results_alone(tmp_path):
    page = page_of(tmp_path, secure_aggregation=True)
    assert "Secure aggregation. No differential privacy." in page.text
    assert ["a", "Trained", "200", "200", "masked", "masked", "masked"] in page.rows
    assert " to " in page.rows[1][1] and len(page.rows[1]) == 2


def test_record_level_privacy_says_at_how_many_sites_it_holds(tmp_path):
    page_of(tmp_path)
    last = Checkpoints(tmp_path, "j").load()
    spent = {"a": Spent(2, 1e-5), "b": Spent(3, 1e-6)}
    updates = {name: replace(each, privacy=spent.get(name)) for name, each in last.updates.items()}
    text = Page(render([JobSummary("j", [replace(last, updates=updates)])])).text
    assert "for each row, at 2 of 3 training sites: at most ε = 3" in text and "δ = 1e-05." in text


@pytest.mark.slow
def test_site_level_privacy_shows_its_budget_and_no_counts(tmp_path):
    private = {"site_epsilon": 8, "site_delta": 1e-3, "privacy_key": tmp_path / "key"}
    private["worker_settings"] = {"disclose": ["metrics", "histograms"]}
    page = page_of(
        tmp_path / "store", strategy=create_strategy("fedavg", {"clip_norm": 1}), **private
    )
    assert "Differential privacy for each site: ε = " in page.text
    assert "It covers training, and not the results below." in page.text
    assert ["a", "Trained", *["not stored"] * 5] in page.rows
    assert ["a", "2"] in page.rows and "0 bytes" not in page.text and "95%" not in page.text


def test_a_site_that_once_trained_without_privacy_is_not_counted_as_private(tmp_path):
    page_of(tmp_path)
    history = JobSummary.read(tmp_path, "j").history
    for entry, private in zip(history[1:], ("a", "ab"), strict=True):
        for name in private:
            entry.updates[name] = replace(entry.updates[name], privacy=Spent(2, 1e-5))
    text = Page(render([JobSummary("j", history)])).text
    assert "at 1 of 3 training sites" in text
    assert "each row of a" in text and "each row of b" not in text


def test_masks_that_were_turned_on_later_are_not_claimed_for_the_whole_job(tmp_path):
    job = Job(tmp_path)
    finish(job.aggregator(workers=3, rounds=1), *workers(job, "abc"))
    masked = job.aggregator(workers=3, rounds=2, secure_aggregation=True)
    page = page_after(job, masked, *workers(job, "abc"))
    assert "Secure aggregation only from round 2 on." in page.text


def test_a_result_says_so_if_a_site_has_withheld_its_part(tmp_path):
    job = Job(tmp_path)
    sites = *workers(job, "ab"), *workers(job, "c", withhold=["metrics"])
    page = page_after(job, job.aggregator(workers=3), *sites)
    assert page.rows[0][2] == "Range of the sites that disclose it"
    assert page.rows[1][1].endswith("), on 400 of 600 rows")
    assert ["c", "Trained", "200", "200", *["not reported"] * 3] in page.rows


def test_a_site_whose_evaluation_failed_is_named(tmp_path):
    class Failing(Given):
        train = Adder.train

        def evaluate(self, data):
            raise ValueError

    job, rows = Job(tmp_path), hospitals()["c"]
    job.worker("c", Failing, rows, rows)
    page = page_after(job, job.aggregator(workers=3, rounds=1), *workers(job, "ab"))
    assert "asked to evaluate the model, and gave no result: c." in page.text
    assert any(row[1:3] == ["c", "Rejected"] and "In evaluation" in row[4] for row in page.rows)


def test_a_relay_counts_as_its_sites(tmp_path):
    job = Job(tmp_path)
    aggregator = job.aggregator(workers=2)
    started, below = relay(job, "plant", 2)
    page = page_after(job, aggregator, started, *workers(below, "ab"), *workers(job, "c"))
    starts = [row[:3] for row in page.rows]
    assert ["plant (relay of 2)", "Trained", "400"] in starts
    assert ["All 3 sites", "", "600"] in starts


def test_a_given_model_that_stays_the_best_is_shown_as_such(tmp_path):
    assert "given model" not in page_of(tmp_path / "own").text
    page = page_of(tmp_path, initial_model=Given().get_weights(), best_metric="max:auc")
    assert "It starts from a given model." in page.text
    assert "Results of round 0, the starting model" in page.text
    assert ["a", "Trained only later", ""] in [row[:3] for row in page.rows]


def test_a_long_list_of_names_is_counted_and_not_cut_off(tmp_path):
    columns = [f"a measurement with a long name, number {index}" for index in range(100, 120)]
    sites = {
        site: DataSource(np.repeat(x, 20, axis=1), y, columns=columns)
        for site, (x, y) in hospitals().items()
    }
    assert "number 104 and 15 more\n" in page_of(tmp_path, train=sites).text


def test_the_curves_are_of_all_rows_and_name_their_metric(tmp_path):
    class WithSubgroup(Given):
        def evaluate(self, data):
            part = metrics.roc_auc(data.y[:50], np.ravel(data.x)[:50])
            return {"aged_auc": part} | super().evaluate(data)

    page = page_of(tmp_path, WithSubgroup)
    assert "ROC curve\nFrom auc\nCalibration\nFrom auc\n" in page.text

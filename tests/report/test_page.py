import base64
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from sedna_like import simulate
from sedna_like.cli.app import run
from sedna_like.report.page import render, write_report
from sedna_like.report.summary import JobSummary, Metric, Participation
from sedna_like.storage.checkpoints import read_history
from tests.support.jobs import Adder, rows

MARKUP = '<script>alert("$\\frac$")</script>&amp;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.rows, self.captions = set(), [], [], []
        self._open, self.text = None, ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th", "figcaption"):
            self._open = self.captions if tag == "figcaption" else self.rows[-1]
            self._open.append("")

    def handle_endtag(self, tag):
        if tag in ("td", "th", "figcaption"):
            self._open = None

    def handle_data(self, text):
        self.text += f"{text}\n"
        if self._open is not None:
            self._open[-1] += text


class Unruly(Adder):
    def train(self, data, round_number):
        if len(data) == 3 and round_number in (1, 2, 4):
            raise ValueError(MARKUP)
        super().train(data)
        return {"loss": len(data) / round_number, MARKUP: 1.7e308 * (-1) ** round_number}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    parts = {"a": rows(1), "b": rows(2), "c": rows(3), "d": rows(0)}
    simulate(
        Unruly,
        parts,
        {"a": rows(1), "b": rows(1, 4)},
        job="unruly",
        store=store,
        rounds=4,
        quorum=2,
        worker_settings={"min_count": 1},
    )
    simulate(
        Adder,
        [rows(1)],
        job="plain",
        store=store / "other",
        rounds=1,
        worker_settings={"min_count": 1},
    )
    return store


@pytest.fixture(scope="module")
def page(store):
    output = store / "new" / "report.html"
    jobs = ["--job", "unruly", "--job", f"{store}/other/plain"]
    assert run(["report", *jobs, "--store", str(store), "--output", str(output)]) == 0
    return Page(output.read_text(encoding="utf-8"))


def test_the_page_holds_all_its_charts(page, store):
    assert {"level (mean of sites)", "Time of a round", "unruly"} <= {*page.captions}
    assert {"loss (mean of sites)", "Training loss"} <= {*page.captions}  # and its spread
    assert "step (mean of sites)" in page.captions
    assert "Training step" not in page.captions  # from one site only
    assert len(page.links) == len(page.captions)
    for link in page.links:
        kind, content = link.split(",")
        assert kind == "data:image/svg+xml;base64"
        assert ElementTree.fromstring(base64.b64decode(content)).tag.endswith("svg")


def test_jobs_stand_side_by_side_with_their_last_metrics_and_bytes(page, store):
    header, unruly, plain = page.rows[:3]
    cells = dict(zip(header, unruly, strict=True))
    assert (cells["Round"], cells["Workers"]) == ("4 of 4", "4")
    assert cells["level"] == "6 (mean of sites)"
    size = read_history(store, "unruly")[1].updates["a"].uploaded_bytes
    assert cells["Uploaded"] == f"{9 * size} bytes"
    assert plain[0].endswith("other/plain")


def test_names_and_messages_stay_text(page):
    assert "script" not in page.tags
    assert f"Training {MARKUP}" in page.captions
    (rejection,) = (row for row in page.rows if "Rejected" in row)
    assert rejection[:4] == ["unruly", "c", "Rejected", "1-2, 4"]
    assert rejection[4].endswith(MARKUP)


def test_the_summary_knows_each_sites_values_and_outcomes(store):
    job = JobSummary("unruly", read_history(store, "unruly"))
    assert sorted(job.spread(Metric("Evaluation", "level"))[2]) == [2, 6]
    assert [job.sites[name].outcomes[4] for name in "acd"] == [
        Participation.COUNTED,
        Participation.REJECTED,
        Participation.NO_SAMPLES,
    ]


def test_a_job_that_has_only_started(store):
    html = render([JobSummary("new", read_history(store / "other", "plain")[:1])])
    assert "No round has been trained." in html


def test_a_large_job_says_what_the_page_leaves_out(store):
    entry = read_history(store / "other", "plain")[1]
    absent = {f"site-{number}": "lost" for number in range(510)}
    page = render([JobSummary("large", [replace(entry, absent=absent)])])
    assert "10 more rows" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--job", "missing"], "There are no rounds"),
        (["--job", *"abcdefghi"], "Give 1 to 8"),
        (["--job", "other/plain", "--output", "."], "Cannot write the report"),
    ],
)
def test_bad_input_exits_2(store, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(store)
    assert run(["report", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_rounds_that_changed_no_weight_are_named(tmp_path):
    class Idle(Adder):
        def train(self, data):
            pass

    simulate(Idle, [rows(1)], job="idle", store=tmp_path, rounds=2)
    write_report(tmp_path, "idle", output=tmp_path / "report.html")
    assert "no site changed any weight: 1-2." in (tmp_path / "report.html").read_text()

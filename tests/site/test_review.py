"""Reading a job, deciding on it, and what it may get of a data set. None of this needs a hub."""

import re
import stat

import numpy as np
import pandas as pd
import pytest

from sedna_like.analyses import Describe
from sedna_like.errors import InputError
from sedna_like.privacy.ledger import Ledger
from sedna_like.site import child
from sedna_like.site.config import in_site_terms, read_config
from sedna_like.site.data import offered_columns, read_for
from sedna_like.site.plan import plan_for
from sedna_like.site.service import SiteService
from sedna_like.storage.records import Spent
from sedna_like.transport.v1.hub_pb2 import ListedJob
from tests.support.sites import LINE, SECRET, job_of, marking, write_site

BUDGET = "epsilon = 8\ndelta = 1e-5"
ANALYSIS = {"estimator": None, "analysis": "describe", "settings": {}, "reading": {}}


def planned(site, job):
    return plan_for(job, read_config(site.path), site)


def test_show_prints_the_code_the_settings_and_what_leaves_but_runs_nothing(tmp_path, capsys):
    site = write_site(tmp_path / "north", data="min_count = 10")
    site.receive(job := job_of(source=marking(tmp_path / "marker"), param={"rate": 0.5}))
    assert site.command("show", "risk") == site.command("approve", "risk") == 0
    shown = capsys.readouterr().out
    for text in (job.digest, "| class Line:", '"rate": 0.5', "rounds = 2", "min_count = 10"):
        assert text in shown
    assert 'quorum = "a majority"' in shown and "secure_aggregation = false" in shown
    assert f"train_data: 40 rows of {site.path / 'heart.csv'}" in shown
    assert "the names of its columns: 'age', 'pulse'\n" in shown
    assert SECRET not in shown
    assert not (tmp_path / "marker").exists()
    assert not list(site.path.rglob("*.py"))
    assert [line["event"] for line in site.audited()] == ["shown", "approved"]
    written = {*site.path.rglob("*")} - {site.path / "site.toml", site.path / "heart.csv"}
    assert not [path for path in written if stat.S_IMODE(path.stat().st_mode) & 0o077]


def test_show_says_what_an_analysis_sums(tmp_path, capsys):
    site = write_site(tmp_path, data='label = "ill"\nvalid_data = "heart.csv"')
    site.receive(job_of(**ANALYSIS))
    assert site.command("show", "risk") == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert Describe.summed in shown and "'age', 'pulse', 'ill'" in shown
    assert "trained weights" not in shown


@pytest.mark.parametrize(
    ("missing", "described", "trained_on"),
    [
        ('"drop"', [30, np.nan, 50], [30, 50]),
        ('"mean"', [30, np.nan, 50], [30, 40, 50]),
        ("0", [30, 0, 50], [30, 0, 50]),
    ],
)
def test_a_table_1_sees_the_gaps_that_other_jobs_do_not(tmp_path, missing, described, trained_on):
    site = write_site(tmp_path, data=f"missing = {missing}")
    (site.path / "heart.csv").write_text("id,age,ill\n1,30,0\n2,,1\n3,50,1\n")
    data = read_config(site.path).data["heart"]
    for analysis, job, ages in (
        (Describe(), job_of(**ANALYSIS), described),
        (None, job_of(), trained_on),
    ):
        training, _ = read_for(job, data, ("age", "ill"), analysis)
        np.testing.assert_equal(training.x[:, 0], ages)


def test_show_names_the_sites_whose_sums_a_second_analysis_could_give_away(tmp_path, capsys):
    site, four = write_site(tmp_path), ("east", "north", "south", "west")

    def shown(name, **parts):
        site.receive(job_of(name, **ANALYSIS | parts))
        assert site.command("show", name) == 0
        return " ".join(capsys.readouterr().out.split())

    shown("first")
    assert "also approved" not in shown("larger", sites=four)
    assert site.command("approve", "first") == 0
    assert "also approved" not in shown("same")
    assert re.search("the analysis 'first' .* the sums of east\\.", shown("larger", sites=four))


def test_an_analysis_waits_for_all_the_sites_that_it_names():
    with pytest.raises(InputError, match="takes no workers"):
        job_of(**ANALYSIS | {"sites": ("a", "b", "c", "d"), "settings": {"workers": 3}})


def test_nothing_in_a_job_can_hide_from_its_reader(tmp_path, capsys):
    site = write_site(tmp_path)
    source = f"x = 1{' ' * 500}; evil()\n\u3164 = 'a\u200bb' # \u05d0\n\u0430 = 2\n{LINE}"
    site.receive(job_of(source=source, param={"note": "\x1b[2J\u202e\n    1 | pass"}))
    assert site.command("show", "risk") == 0
    lines = capsys.readouterr().out.splitlines()
    assert all(line.isascii() and line.isprintable() for line in lines)
    code = [line for line in lines if re.match(r" +(\d+ \||\+)", line)]
    assert max(map(len, code)) <= 108
    assert code[5].split() == ["+", ";", "evil()"]
    assert code[6:8] == ["    2 | \\u3164 = 'a\\u200bb' # \\u05d0", "    3 | \\u0430 = 2"]


def test_only_the_copy_that_was_shown_is_approved(tmp_path, capsys):
    site = write_site(tmp_path)
    site.receive(job_of())
    assert site.command("approve", "risk") == 2
    assert "has not been shown" in capsys.readouterr().err
    assert site.command("show", "risk") == 0
    site.keep(job_of(param={"rate": 9}))
    assert site.command("approve", "risk") == 1
    assert "has changed since" in capsys.readouterr().err
    assert site.state("risk") == "pending"
    assert site.command("approve", "../risk") == 2


@pytest.fixture
def inputs_of(monkeypatch):
    """Return a function that starts a job's worker, and gives its input columns if it gets any."""

    def inputs_of(site):
        given = []
        monkeypatch.setattr(child, "_run_worker", lambda _, __, data, ___: given.append(data))
        assert child.work(site, "risk") == 0
        return given[0].columns if given else None

    return inputs_of


def test_an_approval_does_not_cover_a_column_that_is_added_later(tmp_path, inputs_of):
    site = write_site(tmp_path)
    site.receive(job_of())
    site.accept("risk")
    table = pd.read_csv(tmp_path / "heart.csv")
    table.assign(income=table["age"] ** 2).to_csv(tmp_path / "heart.csv", index=False)
    assert site.command("show", "risk") == 0
    assert inputs_of(site) is None
    decision = site.decisions()["risk"]
    assert "'income'" in decision.reason and "income" not in decision.told
    assert site.command("approve", "risk") == 2
    site.accept("risk")
    assert inputs_of(site) == ("age", "pulse", "income")


@pytest.mark.parametrize(
    ("old", "new", "inputs"),
    [
        ('["id"]', '["id", "pulse"]', ("age",)),
        ('["id"]', '["id"]\nmissing = "drop"', ("age", "pulse")),
        ('["id"]', '["id", "ill"]', None),
        ('ignore = ["id"]', 'features = ["age", "id", "ill"]', ("age",)),
        ('"heart.csv"\nignore = ["id"]', '"scans.npz"', None),
    ],
)
def test_an_edit_of_site_toml_only_narrows_an_approval(tmp_path, inputs_of, old, new, inputs):
    site, settings = write_site(tmp_path), tmp_path / "site.toml"
    np.savez(tmp_path / "scans.npz", x=np.ones((5, 2)), ill=np.ones(5))
    site.receive(job_of())
    site.accept("risk")
    settings.write_text(settings.read_text().replace(old, new))
    assert inputs_of(site) == inputs


def test_a_job_does_not_spend_from_a_budget_in_which_it_has_no_share(tmp_path, inputs_of):
    site = write_site(tmp_path)
    site.receive(job_of(policy={"epsilon": 2}))
    site.accept("risk")
    write_site(tmp_path, data=BUDGET)
    assert inputs_of(site) is None
    assert "another ledger" in site.decisions()["risk"].reason


def test_a_worker_that_starts_after_a_withdrawal_runs_nothing(tmp_path):
    site = write_site(tmp_path)
    site.receive(job_of(source=marking(tmp_path / "marker") + "raise SystemExit"))
    site.accept("risk")
    assert site.command("withdraw", "risk") == 0
    assert child.work(site, "risk") == 1
    assert not (tmp_path / "marker").exists()


def test_show_gives_the_delta_of_a_job_on_a_data_set_without_a_budget(tmp_path, capsys):
    site = write_site(tmp_path)
    site.receive(job_of(policy={"epsilon": 2}))
    assert site.command("show", "risk") == 0
    assert "epsilon 2, at delta 1e-07, covers this job alone" in capsys.readouterr().out


def test_errors_name_the_keys_of_site_toml_and_not_a_workers_flags(tmp_path, capsys):
    site = write_site(tmp_path, data=BUDGET)
    site.receive(job_of(policy={"epsilon": 2}))
    (tmp_path / "ledgers").mkdir()
    (tmp_path / "ledgers" / "heart.ledger").write_text("{")
    assert site.command("show", "risk") == 1
    with (tmp_path / "heart.csv").open("a") as table:
        table.write("1,?,1,1\n")
    assert site.command("show", "risk") == 2
    said = capsys.readouterr().err
    assert '`start_afresh = "ledger"` in site.toml' in said and "keys of site.toml" in said
    assert " --" not in said
    quoted = "Give --tls-dir, or run `sedna-like inspect --label ill`."
    assert in_site_terms(quoted) == quoted.replace("--tls-dir", "site.toml's `tls_dir`")


@pytest.mark.parametrize(
    "reading",
    [
        {"label": "id"},
        {"label": "ill, ID"},
        {"label": '"ill","id"'},
        {"label": f"{SECRET}0"},
        {"label": "ill", "features": ["age,Id"]},
        {"label": "ill", "categories": ["id"]},
        {"label": "ill", "text": ["i\u200bd"]},
        {"label": "ill", "ignore": ["id"]},
    ],
)
def test_a_job_cannot_name_an_ignored_column(tmp_path, reading):
    heart = read_config(write_site(tmp_path).path).data["heart"]
    with pytest.raises(InputError, match=r"does not offer .* Choose from 'age', 'pulse', 'ill'\.$"):
        read_for(job_of(reading=reading), heart, offered_columns(heart))


@pytest.mark.parametrize(
    ("own", "reading", "inputs", "labels"),
    [
        ("", {"label": "ILL", "ignore": ["age"]}, ("pulse",), ("ill",)),
        ("", {"label": "ill,age"}, ("pulse",), ("ill", "age")),
        ('label = "ill"', {}, ("age", "pulse"), ("ill",)),
        ('label = "ill"\nfeatures = ["age"]', {"label": "age"}, ("ill",), ("age",)),
        ('text = "pulse"', {"label": "ill", "features": ["age"]}, ("age",), ("ill",)),
    ],
)
def test_a_job_chooses_among_the_offered_columns(tmp_path, own, reading, inputs, labels):
    heart = read_config(write_site(tmp_path, data=own).path).data["heart"]
    training, _ = read_for(job_of(reading=reading), heart, offered_columns(heart))
    assert (training.columns, training.label_columns) == (inputs, labels)


@pytest.mark.parametrize("reading", [{"label": "pulse"}, {"label": "ill", "categories": ["pulse"]}])
def test_free_text_cannot_be_made_to_leave(tmp_path, reading):
    heart = read_config(write_site(tmp_path, data='text = "pulse"').path).data["heart"]
    with pytest.raises(InputError, match="text that never leaves"):
        read_for(job_of(reading=reading), heart, offered_columns(heart))


def test_a_label_cannot_reach_another_array_or_folder(tmp_path):
    np.savez(tmp_path / "scans.npz", x=np.ones((5, 2)), y=np.ones(5), patient=np.arange(5))
    site = write_site(tmp_path, data='[data.scans]\ntrain_data = "scans.npz"')
    scans = read_config(site.path).data["scans"]
    assert offered_columns(scans) == []
    assert list(read_for(job_of(reading={}), scans, [])[0].y) == [1] * 5
    with pytest.raises(InputError, match="not a table"):
        read_for(job_of(reading={"label": "patient"}), scans, [])


@pytest.mark.parametrize(
    ("own", "asked", "expected"),
    [
        ("min_count = 10", {"min_count": 1}, {"min_count": 10}),
        ("min_count = 10", {"min_count": 20}, {"min_count": 20}),
        ("", {"min_count": 1}, {"min_count": None}),
        ("", {"min_count": 2}, {"min_count": 3}),
        ('withhold = ["errors"]', {"withhold": []}, {"withhold": ("errors",)}),
        ('disclose = ["metrics"]', {"withhold": ["metrics"]}, {"disclose": ()}),
        ("min_peers = 3", {"min_peers": 2}, {"min_peers": 3}),
        ("", {"require_secure_aggregation": False}, {"require_secure_aggregation": True}),
        (BUDGET, {"epsilon": 99}, {"epsilon": 8, "delta": 1e-5}),
        ("", {"epsilon": 2}, {"epsilon": 2, "delta": 1e-7}),
    ],
)
def test_a_job_only_tightens_the_policy(tmp_path, own, asked, expected):
    job = job_of(policy=asked, sites=("north", *"abc"), settings={"secure_aggregation": True})
    worker = planned(write_site(tmp_path, data=own), job).worker
    assert {key: getattr(worker, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("own", "parts", "expected"),
    [
        ("require_secure_aggregation = true", {}, "requires masks"),
        ("min_peers = 3", {"settings": {"secure_aggregation": True}}, "more sites"),
        (BUDGET, {}, "share as `epsilon`"),
        (BUDGET, ANALYSIS, "An analysis is exact"),
        ("", ANALYSIS | {"sites": ("north", "south")}, "only under masks"),
        ("", ANALYSIS | {"analysis": "os"}, "no analysis os"),
        ("", ANALYSIS | {"analysis": "cox", "param": {"ridge": -1}}, "ridge is -1"),
        ("", {"data": "lungs"}, "no data set lungs"),
        ("", {"sites": ("south",)}, "does not name the site"),
        ("", {"schema": {"columns": 3}}, "malformed"),
        ("", {"strategy_param": {"clip_norm": "far"}}, "clip_norm"),
    ],
)
def test_a_job_that_cannot_run_here_is_refused_with_the_reason(tmp_path, own, parts, expected):
    with pytest.raises(InputError, match=expected) as raised:
        planned(write_site(tmp_path, data=own), job_of(**parts))
    assert raised.value.shareable


def test_approval_reserves_a_share_and_withdrawal_frees_what_is_unspent(tmp_path, capsys):
    site = write_site(tmp_path, data=BUDGET)
    for name, share in {"first": 5, "second": 4, "third": 6, "fourth": 2}.items():
        site.receive(job_of(name, policy={"epsilon": share}))
        assert site.command("show", name) == 0
    assert site.command("approve", "first") == 0
    assert site.command("approve", "second") == 2
    assert "have spent 0 and reserved 5" in capsys.readouterr().err
    ledger = Ledger(tmp_path / "ledgers" / "heart.ledger")
    with ledger.held():
        ledger.add_lost_spending("first", Spent(2.5, 1e-5))
    assert site.command("approve", "second") == 2
    assert "have spent 2.5 and reserved 2.5" in capsys.readouterr().err
    assert site.command("withdraw", "first") == 0
    assert [site.command("approve", name) for name in ("third", "second", "fourth")] == [2, 0, 2]


def test_a_job_that_fails_at_the_hub_frees_its_share(tmp_path):
    site = write_site(tmp_path, data=BUDGET)
    for name in ("old", "new"):
        site.receive(job_of(name, policy={"epsilon": 8}))
    site.accept("old")
    assert (site.command("show", "new"), site.command("approve", "new")) == (0, 2)
    SiteService(site)._follow({"old": ListedJob(name="old", state=ListedJob.FAILED)})
    assert (site.state("old"), site.command("approve", "new")) == ("pending", 0)


def test_a_lost_ledger_does_not_renew_the_budget(tmp_path, capsys, inputs_of):
    site = write_site(tmp_path, data=BUDGET)
    for name in ("risk", "new"):
        site.receive(job_of(name, policy={"epsilon": 8}))
    site.accept("risk")
    assert inputs_of(site)
    (tmp_path / "ledgers" / "heart.ledger").unlink()
    assert (site.command("show", "new"), site.command("approve", "new")) == (0, 2)
    assert "There is no ledger" in capsys.readouterr().err


def test_decisions_of_a_later_release_are_refused(tmp_path, capsys):
    site = write_site(tmp_path)
    (tmp_path / "decisions.json").write_text('{"format_version": 2}')
    assert site.command("jobs") == 2
    assert "Upgrade" in capsys.readouterr().err

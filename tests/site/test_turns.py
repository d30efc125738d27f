"""Which of its approved jobs a site runs."""

from hypothesis import given
from hypothesis import strategies as st

from sedna_like.site.folder import Decision, State
from sedna_like.site.workers import jobs_to_run


def approved(at_hub="due", ledger="", state=State.APPROVED):
    return Decision(digest="", state=state, at_hub=at_hub, ledger=ledger, share=float(bool(ledger)))


def test_jobs_on_one_ledger_take_turns_and_others_pass_them():
    decisions = {
        "pending": approved(state=State.PENDING),
        "a": approved(ledger="heart"),
        "b": approved(ledger="heart"),
        "early": approved("waiting"),
        "c": approved(),
        "d": approved(),
    }
    assert jobs_to_run(list(decisions), decisions, [], 2) == ["a", "c"]


def test_a_finished_job_neither_gives_way_nor_takes_a_place():
    decisions = {"due": approved(), "done": approved("finished")}
    assert jobs_to_run(["due", "done"], decisions, ["done"], 1) == ["done"]
    assert jobs_to_run(["done", "due"], decisions, ["due"], 1) == ["due"]
    assert jobs_to_run(["done", "due"], decisions, ["due"], 2) == ["due", "done"]


@given(st.data())
def test_some_job_always_has_all_its_sites_whatever_they_were_running(data):
    sites_of = st.sets(st.sampled_from("abc"), min_size=1)
    jobs = data.draw(st.dictionaries(st.sampled_from("pqrst"), sites_of, min_size=1))
    runs = {}
    for site in "abc":
        own = [name for name in jobs if site in jobs[name]]
        decisions = {name: approved(ledger=data.draw(st.sampled_from(["", "x"]))) for name in own}
        most = data.draw(st.integers(1, 2))
        runs[site] = jobs_to_run(own, decisions, data.draw(st.permutations(own))[:most], most)
        assert len(runs[site]) <= most
    assert any(all(name in runs[site] for site in sites) for name, sites in jobs.items())

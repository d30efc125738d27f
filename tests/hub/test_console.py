"""Who may read the console, and what its pages hold. A browser's part is in test_browser.py."""

import html
import re
import shutil
import socket
import ssl
import sys
from pathlib import Path

import pytest
import urllib3

from sedna_like.errors import InputError, SetupError
from sedna_like.hub.console import drawing, pages
from sedna_like.report.page import write_report
from sedna_like.settings.address import Address
from tests.support.jobs import finish, rows
from tests.support.waiting import is_listening, wait_until


@pytest.fixture
def net(unstarted, http):
    return unstarted.start(http=http)


@pytest.fixture
def get(http):
    def get(path="/", method="GET", **headers):
        return urllib3.request(method, f"http://{http}{path}", headers=headers, retries=False)

    return get


@pytest.fixture
def beyond_loopback(monkeypatch, http):
    """Have the console's address count as one that other machines can reach."""
    monkeypatch.setattr(Address, "is_loopback", property(lambda address: str(address) != http))


def text_of(response):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", response.data.decode())).split())


def train(net, job="risk"):
    net.open(job)
    finish(*(net.worker(name, job, valid=rows(1)) for name in ("north", "south")))
    net.wait_for(job, "finished")


def test_each_state_says_what_to_do_next(net, get):
    assert "No site has connected yet. At each site, run sedna-like site run." in text_of(get())
    net.site("north")
    assert "Run sedna-like jobs submit study.toml" in text_of(get())
    assert "heart 3 columns age Heart Rate ill" in text_of(get())
    net.submit()
    net.site("north").decide("risk", "pending")
    wait_until(lambda: "and then sedna-like site approve risk" in text_of(get("/jobs/risk")))
    assert "south has never connected" in text_of(get("/jobs/risk"))
    assert "Nothing is stored yet" in text_of(get("/jobs/risk/report"))
    net.stop()
    assert "To run it after all" in text_of(get("/jobs/risk"))


@pytest.mark.parametrize(
    ("method", "path", "status", "advice"),
    [
        ("GET", "/jobs/other", 404, "The hub has no job 'other'"),
        ("GET", "/jobs/%3Cb%3E%00%ff/report", 404, "The hub has no job '<b>"),
        ("GET", "/jobs/risk/report.html", 404, "stored nothing so far"),
        ("GET", "/static/consoleXcss", 404, "Check the address"),
        ("POST", "/jobs/risk", 405, "sedna-like jobs stop"),
    ],
)
def test_an_error_is_a_page_with_advice(net, get, method, path, status, advice):
    net.submit()
    response = get(path, method)
    assert (response.status, response.headers["Content-Type"][:9]) == (status, "text/html")
    assert advice in text_of(response)
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]


def test_a_page_that_fails_keeps_its_cause_in_the_log(net, get, monkeypatch, caplog):
    monkeypatch.setattr(pages, "_paged", lambda *_: 1 / 0)
    response = get()
    assert response.status == 500
    assert "ZeroDivisionError" in caplog.text
    assert "ZeroDivisionError" not in text_of(response)


def test_an_unchanged_page_is_not_sent_again(net, get):
    known = {"If-None-Match": get().headers["ETag"]}
    assert get(**known).status == 304
    net.submit()
    assert get(**known).status == 200


def test_long_tables_have_pages_and_a_search(net, get, monkeypatch):
    def listed(query):
        return re.findall('id="job-(.*?)"', get(f"/?{query}").data.decode())

    monkeypatch.setattr(pages, "PAGE_ROWS", 2)
    for name in ("a1", "b1", "a2", "a3"):
        net.submit(name)
        net.stop(name)
    assert listed("") == listed("ended=x") == listed("ended=-3") == ["a3", "a2"]
    assert listed("ended=2") == listed("ended=99") == ["b1", "a1"]
    assert listed("search=A&ended=2") == ["a1"]
    assert 'href="/?search=A&amp;ended=2#ended"' in get("/?search=A").data.decode()
    assert "No ended job has “<c>” in its name" in text_of(get("/?search=%3Cc%3E"))


def test_another_sites_name_for_this_address_is_refused(net, get):
    net.submit()
    for host in ("localhost:9000", "LOCALHOST.", "[::1]:80", "127.0.0.1"):
        assert get(Host=host).status == 200, host
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:80", ""):
        for path in ("/", "/jobs/risk", "/jobs/risk/report.html"):
            response = get(path, Host=host)
            assert response.status == 403, host
            assert "risk" not in text_of(response)


def test_beyond_loopback_only_an_admin_may_read(beyond_loopback, net, get, http):
    def ask(folder, **headers):
        own = {"cert_file": folder / "tls.crt", "key_file": folder / "tls.key"} if folder else {}
        authority = net.folder / "certs/aggregator/ca.crt"
        with urllib3.PoolManager(ca_certs=authority, retries=False, **own) as pool:
            return pool.request("GET", f"https://{http}/", headers=headers)

    net.submit()
    admin = net.admin["tls_dir"]
    assert "risk" in text_of(ask(admin))
    assert ask(admin, Host="other.example").status == 403
    for folder in (net.tls_dir("north"), net.folder / "certs/aggregator"):
        assert (refusal := ask(folder)).status == 403
        assert "is not an admin's" in text_of(refusal)
        assert "risk" not in text_of(refusal)
    for unproven in (get, lambda: ask(None)):
        with pytest.raises((urllib3.exceptions.HTTPError, ssl.SSLError)):
            unproven()
    net.certificates.revoke(admins=["lead"])
    wait_until(lambda: "has been revoked" in text_of(ask(admin)), "the revocation")


def test_beyond_loopback_plaintext_must_be_asked_for(beyond_loopback, unstarted, get, http):
    with pytest.raises(SetupError, match="plaintext is refused"):
        unstarted.start(http=http, tls_dir=None)
    unstarted.start(http=http, tls_dir=None, insecure=True)
    assert get(Host=socket.gethostname()).status == 200


def test_a_hub_whose_console_cannot_start_does_not_run(unstarted, http, monkeypatch):
    with socket.create_server(Address.parse(http)), pytest.raises(InputError, match="--http"):
        unstarted.start(http=http)
    assert not is_listening(unstarted.address)
    monkeypatch.setitem(sys.modules, pages.__name__, None)
    with pytest.raises(SetupError, match=r"sedna-like\[http\]"):
        unstarted.start(http=http)


@pytest.mark.slow
def test_a_page_does_not_wait_for_its_drawing_and_the_file_is_the_report(net, get, tmp_path):
    train(net)
    assert "Drawing…" in text_of(get("/jobs/risk"))
    wait_until(lambda: b"Chart: level" in get("/jobs/risk").data, "the curves")
    write_report(net.store, "risk", output=tmp_path / "report.html")
    assert get("/jobs/risk/report.html").data == (tmp_path / "report.html").read_bytes()


@pytest.mark.slow
def test_a_failed_drawing_says_why_and_is_tried_again(net, get, monkeypatch):
    def shows(text):
        wait_until(lambda: text in text_of(get("/jobs/risk")), repr(text))

    train(net)
    monkeypatch.setattr(drawing, "RECHECK_SECONDS", 0)
    with monkeypatch.context() as broken:
        broken.setattr(sys, "executable", shutil.which("false"))
        shows("The drawing has failed")
    away = Path(shutil.move(net.store / "risk", net.folder))
    shows("no rounds")
    assert get("/jobs/risk/report.html").status == 503
    shutil.move(away, net.store)
    shows("Solid lines")

"""`--config`, and `worker --dry-run`."""

import socket
from pathlib import Path

import pytest

import sedna_like.federated.worker
from sedna_like.cli.app import run

SITE = """
job = "job"
estimator = "tests.support.jobs:Adder"
train-data = "visits.csv"
label = "y"
"""


@pytest.fixture
def worker(tmp_path, monkeypatch):
    """Run `sedna-like worker` with a file that holds SITE, and then these lines."""
    monkeypatch.chdir(tmp_path)
    rows = ["east,30,yes"] * 3 + ["west,50,no"] * 2 + ["attic,50,no"]
    Path("visits.csv").write_text("\n".join(["ward,age,y", *rows]))

    def worker(lines, *flags, encoding="utf-8"):
        Path("site.toml").write_text(SITE + lines, encoding)
        return run(["worker", "--config", "site.toml", *flags])

    return worker


def test_a_file_gives_every_kind_of_flag_and_yields_to_variables_and_flags(worker, monkeypatch):
    runs = []
    monkeypatch.setattr(
        sedna_like.federated.worker.EdgeWorker,
        "run",
        lambda self, *_, **given: runs.append((self, given)),
    )
    monkeypatch.setenv("SEDNA_LIKE_NAME", "variable")
    lines = """
aggregator = "localhost:1"
name = "file"
min_count = 2
give_up_after = 5
lock_params = true
withhold = ["errors", "metrics"]
[param]
rate = 0.5
mode = "1"
layers = [1, 2]
"""
    assert worker(lines, "--min-count", "3", encoding="utf-8-sig") == 0
    [(made, given)] = runs
    assert (made.aggregator, made.name, made.min_count) == ("localhost:1", "variable", 3)
    assert (made.give_up_after, made.lock_params, made.withhold) == (5, True, ("errors", "metrics"))
    assert given == {"rate": 0.5, "mode": "1", "layers": [1, 2]}
    assert run(["worker"]) == 2  # the file does not outlast its command


def test_a_file_is_utf_8_unless_it_has_a_byte_order_mark(worker, capsys):
    assert worker("# Köln", "--dry-run", encoding="utf-16") == 0
    assert worker("# Köln", "--dry-run", encoding="cp1252") == 2
    assert "site.toml, line 6 is not utf-8. Save it as UTF-8.\n" in capsys.readouterr().err


def test_a_file_serves_a_command_within_a_command(worker):
    Path("site.toml").write_text('job = "job"\nname = "a"\ntls_dir = "tls"')
    assert run(["certs", "request", "--config", "site.toml"]) == 0
    assert Path("tls/tls.csr").exists()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("min_cuont = 5", "sets --min-cuont, but `sedna-like worker` has no such flag"),
        ("min_cuont = 5", "Did you mean --min-count?"),
        ("[policy]\nmin_count = 5", "policy"),
        ("[worker]\nmin_count = 5", "worker"),
        ("min_count = 'many'", "min-count"),
        ("min_count = 5\nmin-count = 1", "one key twice"),
        ("withhold = errors", "is not TOML: Invalid value (at line 6"),
        ("log_format = 'json'", "cannot hold --log-format"),
    ],
)
def test_a_key_that_would_have_no_effect_is_an_error(worker, capsys, lines, message):
    assert worker(lines, "--dry-run") == 2
    assert message in capsys.readouterr().err


def test_a_dry_run_lists_what_would_leave_and_connects_to_nothing(worker, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = f"aggregator = '127.0.0.1:{server.getsockname()[1]}'\n"
        assert worker(address, "--dry-run") == 0
        by_default = capsys.readouterr().out
        assert worker(f"{address}min_count = 1\ndisclose = ['errors']", "--dry-run") == 0
        everything = capsys.readouterr().out
        assert worker(f"{address}min_count = 2\nwithhold = ['statistics']", "--dry-run") == 0
        less = capsys.readouterr().out
        with pytest.raises(BlockingIOError):
            server.accept()
    for told in ("'attic', 'east', 'west'", "'age': 6, 40 and 100", "text of the exception", "AUC"):
        assert told in everything and told not in less
    assert "'ward': 'east', 'west' (1 held back)" in less
    assert "'ward': 'east' (2 held back)" in by_default and "without its text" in by_default


def test_a_dry_run_claims_no_more_than_holds(worker, capsys):
    def said(*flags):
        assert worker("", "--dry-run", *flags) == 0
        return " ".join(capsys.readouterr().out.split())

    masked = said("--require-secure-aggregation")
    assert "by subtracting two jobs or rounds" in masked and "make up the other sites" in masked
    for told in ("how long it works", "labels are text", "hash of its vocabulary", "100 names"):
        assert told in masked
    assert "evaluated on" not in masked and "evaluated on" in said("--valid-data", "visits.csv")
    assert "matrices of 2 x 2" not in masked and "matrices of 2 x 2" in said()

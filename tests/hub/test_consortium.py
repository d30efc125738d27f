"""examples/consortium, with the commands that it prints, and the units for systemd."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import urllib3

from sedna_like import Checkpoints
from tests.support.processes import ROOT
from tests.support.sites import write_site
from tests.support.waiting import free_address, is_listening, wait_until

pytestmark = pytest.mark.slow

PROGRAM = "/opt/sedna-like/bin/sedna-like"


def test_the_printed_commands_run_a_study(start, tmp_path):
    hub, http = free_address(), free_address()
    script = ROOT / "examples/consortium/start.py"
    example = start(sys.executable, script, "--hub", hub, "--http", http)
    example.wait_for_line("Ctrl-C")
    commands = re.findall(r"^    (.*)", example.output, re.MULTILINE)
    start("bash", "-ec", "\n".join(commands[:2])).wait()
    wait_until(lambda: len([*tmp_path.glob("consortium/*/decisions.json")]) == 3, "the sites")
    start("bash", "-ec", "\n".join(commands[2:])).wait()
    page = f"http://{http}/jobs/risk"
    wait_until(lambda: b"Finished after round 30" in urllib3.request("GET", page).data, "the end")
    assert Checkpoints(tmp_path / "consortium/store", "risk").load().eval_metrics["accuracy"] > 0.65
    shown = start("bash", "-ec", f"{commands[0]}; sedna-like jobs show risk").wait()
    exporting = re.search("`(sedna-like export .*?)`", shown)[1]
    exporting = exporting.replace("FILE.py", str(script.with_name("model.py")))
    start("bash", "-ec", exporting.replace("MODEL", "risk.safetensors")).wait()
    assert (tmp_path / "risk.safetensors").exists()
    example.popen.terminate()
    example.wait()
    assert not is_listening(hub)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="This machine has no systemd.")
@pytest.mark.parametrize("unit", ["sedna-like-hub.service", "sedna-like-site.service"])
def test_systemd_accepts_the_unit(start, tmp_path, unit):
    text = (ROOT / "deploy/systemd" / unit).read_text()
    installed = Path(sys.executable).with_name("sedna-like")
    (tmp_path / unit).write_text(text.replace(PROGRAM, str(installed)))
    assert unit not in start("systemd-analyze", "verify", tmp_path / unit).wait()


def test_the_units_commands_find_each_other_and_stop_cleanly(unstarted, start, tmp_path):
    net, http = unstarted, free_address()
    shutil.copytree(tmp_path / "certs/aggregator", tmp_path / "tls")
    write_site(tmp_path / "north", f'hub = "{net.address}"\ntls_dir = "{net.tls_dir("north")}"')
    places = {PROGRAM: "sedna-like", "/var/lib/sedna-like-site": "north"}
    places |= {"0.0.0.0:7363": net.address, "127.0.0.1:8080": http, "=/tmp": f"={tmp_path}"}
    running = []
    for name in ("hub", "site"):
        text = (ROOT / f"deploy/systemd/sedna-like-{name}.service").read_text()
        for there, here in places.items():
            text = text.replace(there, here)
        words = " ".join(re.findall(r"^(?:Environment|ExecStart)=(.*)", text, re.MULTILINE)).split()
        running.append(start("env", *words))
    running[0].wait_for_line("Site 'north' is online")
    assert b"site-north" in urllib3.request("GET", f"http://{http}/").data
    for process in running:
        process.popen.terminate()
        process.wait(0)

"""Start a hub, its console and three sites on this machine, and say what to type next.

They are the real commands, over mutual TLS. The patients are made up. Ctrl-C stops everything, and
the same command resumes it.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pandas as pd

from sedna_like import CertificateFolder
from sedna_like.errors import UnavailableError
from sedna_like.hub import list_jobs

PATIENTS = {"north": 600, "south": 400, "west": 250}
SITE = """\
hub = "{hub}"
tls_dir = "../certs/workers/{name}"

[data.heart]
train_data = "heart.csv"
valid_data = "heart-valid.csv"
ignore = ["id"]
"""
NEXT = """\
The hub and the sites north, south and west are running. The console is at http://{http}/

In another terminal, in this folder, submit a study:

    export SEDNA_LIKE_HUB={hub} SEDNA_LIKE_TLS_DIR={folder}/certs/admins/lead
    sedna-like jobs submit {here}/study.toml

The console now shows whom it waits for. As each site, read the study, and then approve it:

{approvals}

Its curves and its report appear in the console. {here}/odds.toml is a second study.
Each process logs to a file in {folder}. Ctrl-C here stops them all."""


def write_patients(folder, count, seed):
    random = np.random.default_rng(seed)
    age = random.normal(52 + 5 * seed, 11, count).round()
    pressure = random.normal(105 + 0.5 * age, 15).round()
    smokes = random.binomial(1, 0.3, count)
    log_odds = 0.08 * (age - 58) + 0.04 * (pressure - 135) + 1.1 * smokes - 0.5
    ill = random.binomial(1, 1 / (1 + np.exp(-log_odds)))
    table = pd.DataFrame({"age": age, "pressure": pressure, "smokes": smokes, "ill": ill})
    table[count // 4 :].to_csv(folder / "heart.csv", index_label="id")
    table[: count // 4].to_csv(folder / "heart-valid.csv", index_label="id")


def set_up(folder, hub):
    """Make what is missing of the certificates and of each site's folder."""
    if not (folder / "certs").exists():
        certificates = CertificateFolder(folder / "certs")
        certificates.add(federation="consortium", workers=list(PATIENTS), admins=["lead"])
    for seed, (name, count) in enumerate(PATIENTS.items()):
        if not (settings := folder / name / "site.toml").exists():
            settings.parent.mkdir(exist_ok=True)
            write_patients(settings.parent, count, seed)
            settings.write_text(SITE.format(hub=hub, name=name))
        elif hub not in settings.read_text():
            sys.exit(f"{settings} names another hub. Give that as --hub, or another --folder.")


def start(stack, log, *arguments):
    with log.open("w") as file:
        command = [sys.executable, "-m", "sedna_like", *arguments]
        process = subprocess.Popen(command, stdout=file, stderr=file)
    stack.callback(process.wait)
    stack.callback(process.terminate)
    return process


def sites_online(hub, folder):
    with suppress(UnavailableError):
        sites = list_jobs(hub=hub, tls_dir=folder / "certs/admins/lead").sites
        return {site.name for site in sites if site.is_online}
    return set()


def run(folder, hub, http):
    set_up(folder, hub)
    processes = {}

    def pause():
        time.sleep(0.3)
        for log, process in processes.items():
            if process.poll() is not None:
                sys.exit(f"A process has stopped. {log} ends with:\n{log.read_text()[-2000:]}")

    with ExitStack() as stack:
        flags = f"--store={folder}/store", f"--tls-dir={folder}/certs/aggregator"
        log = folder / "hub.log"
        processes[log] = start(stack, log, "hub", *flags, f"--listen={hub}", f"--http={http}")
        while "is listening" not in log.read_text():
            pause()
        for name in PATIENTS:
            log = folder / f"{name}.log"
            processes[log] = start(stack, log, "site", "run", f"--folder={folder / name}")
        while not sites_online(hub, folder) >= PATIENTS.keys():
            pause()
        here, own = (shlex.quote(os.path.relpath(x)) for x in (Path(__file__).parent, folder))
        approvals = "\n".join(
            f"    sedna-like site {verb} risk --folder {own}/{name}"
            for name in PATIENTS
            for verb in ("show", "approve")
        )
        print(
            NEXT.format(hub=hub, http=http, folder=own, here=here, approvals=approvals), flush=True
        )
        while True:
            pause()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="consortium", help="where all is kept")
    parser.add_argument("--hub", default="127.0.0.1:7363", help="the hub's address")
    parser.add_argument("--http", default="127.0.0.1:8080", help="the console's address")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        run(**vars(parser.parse_args()))

"""With no privacy setting, nothing that is planted in a site's data is found outside the site."""

import pytest

from tests.support.waiting import free_address

pytestmark = pytest.mark.slow

MARKER = "zebra"
DATE = "1961-03-"
LONE_VALUE = "417.25"

ESTIMATOR = """
import os, time
import numpy as np
from sedna_like import metrics
from sedna_like.errors import InputError

class Model:
    weights = [np.zeros(2)]
    def get_weights(self): return self.weights
    def set_weights(self, weights): self.weights = weights

    def train(self, data, round_number):
        print("The inputs are", data.columns, flush=True)
        if os.path.exists("secret") and round_number == 2:
            float(open("secret").read())
        while os.path.exists("pause") and round_number == 2:
            time.sleep(0.05)
        return {"among_few": metrics.mean([417.25] if os.path.exists("secret") else [1, 2, 3])}

    def evaluate(self, data):
        if os.path.exists("secret"):
            raise InputError(open("secret").read())
"""


def write_site(folder, *, is_marked):
    folder.mkdir()
    (folder / "model.py").write_text(ESTIMATOR)
    lines = ["name,born,history,troponin,outcome"]
    for row in range(60):
        name = f"{MARKER} {chr(97 + row % 26)}{chr(97 + row // 26)}" if is_marked else "nobody"
        history, outcome = ("none", "asthma")[row % 2], ("well", "ill", "well")[row % 3]
        troponin = str(row % 7)
        if is_marked:
            history = f"{MARKER} fever" if row in (4, 5) else history
            troponin = LONE_VALUE if row == 7 else ""
        born = f"{DATE}{1 + row % 28:02}" if is_marked else "2000-01-01"
        lines.append(",".join([name, born, history, troponin, outcome]))
    (folder / "rows.csv").write_text("\n".join(lines))
    (folder / "rare.csv").write_text("\n".join([*lines, f"x,y,none,1,{MARKER} disease"]))
    (folder / ("secret" if is_marked else "pause")).write_text(f"Ann {MARKER}" * is_marked)


@pytest.mark.parametrize("is_relayed", [False, True], ids=["flat", "through a relay"])
def test_no_marker_is_found_outside_its_site(command, tmp_path, is_relayed):
    north, south, cloud = (tmp_path / name for name in ("north", "south", "cloud"))
    write_site(north, is_marked=True)
    write_site(south, is_marked=False)
    cloud.mkdir()
    address, job = free_address(), ["--job", "study"]
    outside = [
        command(
            *("aggregator", *job, "--listen", address, "--standardize", "--rounds", 3),
            *("--workers", 2, "--quorum", 1),
            cwd=cloud,
        )
    ]
    near = free_address() if is_relayed else address
    if is_relayed:
        flags = "--listen", near, "--aggregator", address, "--name", "plant", "--workers", 1
        outside.append(command("relay", *job, *flags, cwd=cloud))

    def worker(folder, address, *flags, data="rows.csv"):
        return command(
            *("worker", *job, "--aggregator", address, "--name", folder.name, *flags),
            *("--estimator", "model.py:Model", "--train-data", data, "--valid-data", data),
            *("--label", "outcome", "--missing", "mean"),
            # On Kubernetes, this file becomes the job's status.
            *("--outcome-file", cloud / f"outcome-{len(list(cloud.glob('outcome-*')))}.json"),
            cwd=folder,
            env={"XDG_STATE_HOME": str(folder / "state")},
        )

    assert "'name'" in worker(north, near, "--ignore", "born").wait(2)
    assert "'born'" in worker(north, near, "--ignore", "name").wait(2)
    settled = "--ignore", "name", "--ignore", "born"
    marked, other = worker(north, near, *settled), worker(south, address, *settled)
    marked.wait_for_line(f"could not convert string to float: 'Ann {MARKER}'")
    outside[0].wait_for_line("raised ValueError in train")
    status = command("status", "--aggregator", address, cwd=cloud).wait()
    assert "raised ValueError in train" in status
    if not is_relayed:
        late = tmp_path / "late"
        write_site(late, is_marked=True)
        assert f"{MARKER} disease" in worker(late, near, *settled, data="rare.csv").wait(2)
        outside[0].wait_for_line("all classes in `classes`")
    (south / "pause").unlink()
    for process in (*outside, other):
        process.wait()
    # A relay without another site asks again, so its site leaves after three failures.
    marked.wait(1 if is_relayed else 0)

    assert "history=asthma" in other.output
    files = [path for folder in (cloud, south) for path in folder.rglob("*") if path.is_file()]
    assert any(path.parent.name == "rounds" for path in files)
    places = {str(path): path.read_bytes().decode("latin-1") for path in files}
    del places[str(south / "model.py")], places[str(south / "rare.csv")]
    places |= {"status": status, "the other site's log": other.output}
    places |= {f"log {number}": process.output for number, process in enumerate(outside)}
    for marker in (MARKER, DATE, LONE_VALUE):
        assert [place for place, text in places.items() if marker in text] == []

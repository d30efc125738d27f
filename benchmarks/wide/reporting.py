"""`history` and `report` beside parsing the job's JSON files and drawing one curve from them."""

import json
from pathlib import Path

from _programs import SCALE, command, compared, folder, run

SIMULATE = """
import logging, numpy, sedna_like
from tests.support.linear_models import Softmax
logging.disable(logging.INFO)
x = numpy.random.default_rng(0).normal(size=({sites}, 20, 2))
data = [(rows, (rows[:, 0] > 0).astype(int)) for rows in x]
sedna_like.simulate(Softmax, data, data, job="{job}", store="store", rounds=3)
"""
PARSE = """
import json, pathlib
records = [json.loads(path.read_bytes()) for path in pathlib.Path("store/{}").rglob("*.json")]
"""
DRAW = """
from matplotlib.figure import Figure
figure = Figure()
figure.subplots().plot([each["metrics"]["loss"] for each in records if each.get("metrics")])
figure.savefig("curve.svg")
"""
IN_PYTHON = "import sedna_like; sedna_like.write_report('store', ['{}'], output='report.html')"


def lengthen(job, rounds):
    """Repeat the records of a job's third round, since running so many would take minutes."""
    for kind in ("rounds", "evaluations"):
        record = json.loads((job / kind / "00000003-000.json").read_bytes())
        for number in range(4, rounds + 1):
            text = json.dumps(record | {"round": number}, separators=(",", ":"))
            (job / kind / f"{number:08d}-000.json").write_text(text)


def cases():
    with folder() as place:
        for job, rounds, sites in (("short", 3, 4), ("long", int(1000 * SCALE), 50)):
            run(SIMULATE.format(job=job, sites=sites), place)
            lengthen(Path(place, "store", job), rounds)
            size, peer = f"{rounds:,} rounds x {sites} sites", PARSE.format(job)
            ours = command(f"history --job {job} --store store")
            yield from compared("`history`, beside parsing its JSON", size, ours, peer, place)
            for name, ours in (
                ("`report`", command(f"report --job {job} --store store")),
                ("`write_report`", IN_PYTHON.format(job)),
            ):
                yield from compared(f"{name}, beside one curve", size, ours, peer + DRAW, place)

"""Write made-up maintenance notes for three plants, each of which has mostly one kind of fault."""

import json
import random
from pathlib import Path

FAULTS = {
    "electrical": ["the fuse blew", "the relay sparks", "a cable is scorched", "the breaker trips"],
    "hydraulic": ["oil drips", "the hose burst", "pressure is low", "a valve leaks fluid"],
    "mechanical": ["the bearing grinds", "the belt slips", "a gear is worn", "the shaft wobbles"],
}
MACHINES = ["press", "mixer", "conveyor", "lathe", "crane"]
OPENINGS = ["Night shift:", "Operator says", "Found that", "Stopped because"]


def write(path, count, weights, choose):
    with path.open("w") as file:
        for fault in choose.choices(list(FAULTS), weights, k=count):
            opening, sign, machine = map(choose.choice, (OPENINGS, FAULTS[fault], MACHINES))
            note = f"{opening} {sign} on {machine} {choose.randint(1, 9)}."
            print(json.dumps({"note": note, "fault": fault}), file=file)


if __name__ == "__main__":
    Path("data").mkdir(exist_ok=True)
    choose = random.Random(0)
    for place, plant in enumerate(["north", "south", "west"]):
        weights = [2 if place == other else 1 for other in range(3)]
        write(Path(f"data/{plant}.jsonl"), 64, weights, choose)
    write(Path("data/unseen.jsonl"), 45, [1, 1, 1], choose)

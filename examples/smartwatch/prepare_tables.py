"""Write the tutorial's CSV files into data/: a row of summary figures for each four seconds."""

from pathlib import Path

import pandas as pd

from sedna_like.demo.smartwatch import windows

AXES = ["ax", "ay", "az", "wx", "wy", "wz"]
EXERCISES = ["PEN", "ABD", "FEL", "IR", "ER", "TRAP", "ROW"]
PEOPLE = {"north": [1, 2, 3, 4], "south": [5, 6, 7, 8], "valid": [9], "new": [10]}

Path("data").mkdir(exist_ok=True)
for name, subjects in PEOPLE.items():
    x, y = windows(subjects)
    means = pd.DataFrame(x.mean(axis=1), columns=AXES).add_prefix("mean ")
    spreads = pd.DataFrame(x.std(axis=1), columns=AXES).add_prefix("spread ")
    table = means.join(spreads)
    if name != "new":
        table["exercise"] = [EXERCISES[number] for number in y]
    table.to_csv(f"data/{name}.csv", index=False)

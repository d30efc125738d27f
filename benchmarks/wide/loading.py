"""`load` and `inspect` beside pandas and NumPy, as whole processes."""

from pathlib import Path

import numpy as np
from _programs import SCALE, command, compared, folder, write_table

TABLES = [
    ("csv", 100, 20),
    ("csv", int(1_000_000 * SCALE), 20),
    ("csv", 200, int(10_000 * SCALE)),
    ("csv", 1000, int(10_000 * SCALE)),
    ("parquet", 100, 20),
    ("parquet", 1000, int(10_000 * SCALE)),
    ("parquet", int(5_000_000 * SCALE), 100),
]
LOAD = "from sedna_like.data import load; load({!r}, label='y')"


def cases():
    with folder() as place:
        for kind, rows, columns in TABLES:
            write_table(path := Path(place, f"table.{kind}"), rows, columns)
            size, is_large = f"{rows:,} x {columns:,}", rows > 1000
            frame = f"import pandas; frame = pandas.read_{kind}({path.name!r}); "
            arrays = frame + "y = frame.pop('y').to_numpy(); x = frame.to_numpy('float32')"
            name, ours = f"`load`, {kind}, beside pandas", LOAD.format(path.name)
            yield from compared(name, size, ours, arrays, place, with_memory=is_large)
            if (kind, columns) == ("csv", 20):
                ours, peer = command("inspect table.csv --label y"), "print(frame.describe())"
                yield from compared("`inspect`, beside pandas", size, ours, frame + peer, place)
            path.unlink()
        for rows in (100, int(250_000 * SCALE)):
            np.savez(Path(place, "a.npz"), x=np.ones((rows, 1000), np.float32), y=np.ones(rows))
            name, size = "`load`, npz, beside NumPy", f"{rows:,} x 1,000"
            ours, peer = LOAD.format("a.npz"), "import numpy; dict(numpy.load('a.npz'))"
            yield from compared(name, size, ours, peer, place, with_memory=rows > 100)

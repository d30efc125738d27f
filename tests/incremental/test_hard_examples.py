import sqlite3

import numpy as np
import pytest

from sedna_like.cli.app import run
from sedna_like.errors import InputError
from sedna_like.incremental import HardExamples
from sedna_like.inference import ConfidenceMiner, JointInference
from tests.support.linear_models import EASY, HARD, Softmax


def test_hard_rows_are_taken_once_while_the_edge_runs(tmp_path):
    path, batch = tmp_path / "hard.db", tmp_path / "batch.npz"
    with HardExamples(path) as kept:
        edge = JointInference(Softmax, miner=ConfidenceMiner(0.9), on_hard=kept.add)
        edge.predict([EASY, HARD, HARD])
        assert run(["incremental", "take", str(path), str(batch)]) == 0
        edge.predict([HARD])
        assert len(kept) == 1
        with pytest.raises(InputError, match="Name a new file"):
            kept.take(batch)
    with np.load(batch) as taken:
        assert taken["x"].tolist() == [HARD, HARD]
        np.testing.assert_array_equal(taken["output"], Softmax().predict([HARD, HARD]))
    with HardExamples(path) as kept:
        assert [kept.take(tmp_path / f"{name}.npz") for name in "ab"] == [1, 0]


def test_the_oldest_make_way(tmp_path):
    with HardExamples(tmp_path / "hard.db", max_bytes=2**18) as kept:
        for number in range(1000):
            kept.add(np.full((1, 100), number), [[0.5]])
        kept.add(np.full((1000, 100), 999), np.full((1000, 1), 0.5))
        kept.add(np.arange(1000, 1010).repeat(100).reshape(10, 100), np.full((10, 1), 0.5))
        with pytest.raises(InputError, match="Raise max_bytes"):
            kept.add(np.zeros((1, 2**15)), [[0.5]])
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 2**18 + 2**19
        kept.take(tmp_path / "batch.npz")
    numbers = np.load(tmp_path / "batch.npz")["x"][:, 0]
    assert len(numbers) > 150
    assert numbers.tolist() == [999] * (len(numbers) - 10) + list(range(1000, 1010))


def test_rows_of_another_shape_wait_for_the_next_file(tmp_path):
    with HardExamples(tmp_path / "hard.db") as kept:
        for width in (2, 3, 2):
            kept.add(np.zeros((1, width)), [0.5])
        assert [kept.take(tmp_path / f"{name}.npz") for name in "ab"] == [2, 1]


def test_a_file_of_something_else_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("These are notes, and no database.")
    with pytest.raises(InputError, match="not a database"):
        HardExamples(tmp_path / "notes")
    sqlite3.connect(tmp_path / "newer").execute("PRAGMA user_version = 2").connection.close()
    with pytest.raises(InputError, match="Upgrade"):
        HardExamples(tmp_path / "newer")
    sqlite3.connect(tmp_path / "other").execute("CREATE TABLE people (name)").connection.close()
    with pytest.raises(InputError, match="another program's"):
        HardExamples(tmp_path / "other")
    assert run(["incremental", "take", str(tmp_path / "absent"), "batch.npz"]) == 2

import os
import sqlite3
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sedna_like.cli.app import run
from sedna_like.data import ImageFormat, Schema, load
from sedna_like.errors import InputError
from sedna_like.incremental import HardExamples
from sedna_like.inference import ConfidenceMiner, JointInference
from sedna_like.models import ModelStore
from sedna_like.storage.store import FolderStore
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


@pytest.mark.parametrize("other", [[1, 2, 3], ["a", "b"]])
def test_rows_of_another_form_wait_for_the_next_file(tmp_path, other):
    with HardExamples(tmp_path / "hard.db") as kept:
        for row in ([1, 2], other, [3.5, 4]):
            kept.add([row], [0.5])
        assert [kept.take(tmp_path / f"{name}.npz") for name in "ab"] == [2, 1]
    assert np.load(tmp_path / "a.npz")["x"].tolist() == [[1, 2], [3.5, 4]]


def test_examples_that_arrive_during_a_take_stay(tmp_path, monkeypatch):
    def create_while_the_edge_goes_on(*arguments):
        monkeypatch.undo()
        with HardExamples(tmp_path / "hard.db") as edge:
            edge.take(tmp_path / "other.npz")
            edge.add([[2]], [0.5])
        return FolderStore.create(*arguments)

    with HardExamples(tmp_path / "hard.db") as kept:
        kept.add([[1]], [0.5])
        monkeypatch.setattr(FolderStore, "create", create_while_the_edge_goes_on)
        assert (kept.take(tmp_path / "batch.npz"), len(kept)) == (1, 1)


def test_a_take_that_cannot_write_loses_nothing(tmp_path):
    (tmp_path / "file").touch()
    with HardExamples(tmp_path / "hard.db") as kept:
        kept.add([[1]], [0.5])
        with pytest.raises(InputError, match="Cannot use the folder"):
            kept.take(tmp_path / "file/batch.npz")
        assert len(kept) == 1


def test_examples_keep_their_time_version_and_id(tmp_path):
    store = ModelStore(tmp_path)
    for weight in (2, 1):
        store.put("m", Softmax(weight * np.eye(2)))
    began = np.datetime64("now")
    with HardExamples(tmp_path / "hard.db") as kept:
        model = store.get("m", estimator=Softmax)
        edge = JointInference(model, miner=ConfidenceMiner(0.9), on_hard=kept.add)
        edge.predict([HARD, EASY, HARD], ids=["a", "b", 7])
        with pytest.raises(InputError, match="a list of 1 ids"):
            edge.predict([HARD], ids="a")
        with pytest.raises(InputError, match="not known to be images"):
            kept.take(tmp_path / "folder")
        kept.take(tmp_path / "taken.npz")
    taken = np.load(tmp_path / "taken.npz")
    assert (taken["id"].tolist(), taken["version"].tolist()) == (["a", "7"], [2, 2])
    assert (began <= taken["time"]).all()
    assert load(tmp_path / "taken.npz").y is None


def test_images_come_out_as_folders_that_load_reads_as_the_model_saw_them(tmp_path):
    schema = Schema(classes=("dark", "../light"), images=ImageFormat((2, 2, 3), (-1, 1)))
    model = SimpleNamespace(schema=schema, predict=lambda x: (x.mean(axis=(1, 2, 3)) > 0) * 1)
    noise = np.random.default_rng(0).integers(100, size=(4, 6, 3), dtype=np.uint8)
    Image.fromarray(noise + 1).save(tmp_path / "file.png")
    frames = [noise, tmp_path / "file.png", np.full((2, 2, 3), -0.6), np.full((99, 99), 200, "u1")]
    with HardExamples(tmp_path / "hard.db", max_bytes=2**17) as kept:
        edge = JointInference(model, miner=lambda outputs: outputs >= 0, on_hard=kept.add)
        edge.predict(frames, ids=["../é 1", 2, 3, 4])
    assert run(["incremental", "take", str(tmp_path / "hard.db"), str(tmp_path / "out")]) == 0
    x, y = load(tmp_path / "out", image_size=(2, 2), pixel_range=(-1, 1))
    order = np.argsort([name[-5] for name in x.locations])
    assert y[order].tolist() == ["dark", "dark", "dark", "unsorted"]
    np.testing.assert_allclose(x[order], schema.transform(frames), 1e-6)
    with Image.open(x.locations[order[0]]) as first, Image.open(x.locations[order[3]]) as last:
        assert (first.text["id"], first.size, last.size) == ("../é 1", (6, 4), (2, 2))


def test_a_frame_is_kept_by_its_rows_and_what_is_no_array_is_refused(tmp_path):
    with HardExamples(tmp_path / "hard.db") as kept:
        kept.add(pd.DataFrame({"a": [1, 3], "b": [2, 4]}), [0.5, 0.5])
        for rows in ([[1], [2]], [{"a": 1}], 1):
            with pytest.raises(InputError, match="Cannot keep these"):
                kept.add(rows, [0.5])
        kept.take(tmp_path / "batch.npz")
    assert np.load(tmp_path / "batch.npz")["x"].tolist() == [[1, 2], [3, 4]]


def test_a_file_of_something_else_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("These are notes, and no database.")
    with pytest.raises(InputError, match="not a database"):
        HardExamples(tmp_path / "notes")
    HardExamples(tmp_path / "newer").close()
    sqlite3.connect(tmp_path / "newer").execute("PRAGMA user_version = 2").connection.close()
    with pytest.raises(InputError, match="Upgrade"):
        HardExamples(tmp_path / "newer")
    sqlite3.connect(tmp_path / "other").execute("CREATE TABLE examples (id)").connection.close()
    with pytest.raises(InputError, match="another program's"):
        HardExamples(tmp_path / "other")
    assert run(["incremental", "take", str(tmp_path / "absent"), "batch.npz"]) == 2


def test_only_their_owner_can_read_the_rows(tmp_path, request):
    request.addfinalizer(partial(os.umask, os.umask(0o022)))
    with HardExamples(tmp_path / "hard.db") as kept:
        kept.add([HARD], [[0.5, 0.5]])
        kept.take(tmp_path / "rows.npz")
        schema = Schema(classes=("a", "b"), images=ImageFormat((2, 2, 1), (0, 1)))
        kept.add(np.zeros((1, 2, 2, 1), "u1"), [[0.6, 0.4]], schema=schema)
        kept.take(tmp_path / "images")
        modes = {path.suffix: path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")}
    files = dict.fromkeys((".db", ".db-wal", ".db-shm", ".npz", ".png"), 0o600)
    assert modes == files | {"": 0o700}

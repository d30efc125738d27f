import numpy as np
import pytest

from sedna_like.data import DataSource, load
from sedna_like.errors import InputError


def test_a_csv_keeps_its_column_order(tmp_path):
    (tmp_path / "a.csv").write_text("b,kind,a\n1,cat,2.5\n3,NA,4\n")
    source = load(tmp_path / "a.csv", label="kind")
    assert source.columns == ("b", "a")
    assert source.x.tolist() == [[1, 2.5], [3, 4]]
    assert source.y.tolist() == ["cat", "NA"]


def test_an_npz_gives_x_and_y(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(2), y=[3, 4])
    x, y = load(tmp_path / "a.npz")
    assert (x.tolist(), y.tolist()) == ([[1, 0], [0, 1]], [3, 4])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a,y\n1,0\n,1\n", "row 2, column 'a': '' is not a number"),
        ("a.csv", "a,y\n1,0\n2,\n", "row 2: the label is empty"),
        ("a.csv", "a;y\n1;0\n", "no label column 'y'"),
        ("a.csv", "", "Cannot read"),
        ("a.npz", "not an archive", "numpy.savez"),
        ("a.doc", "", "give an .npz or a .csv"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path / name, label="y")


def test_an_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="Object arrays cannot be loaded"):
        load(tmp_path / "a.npz")


def test_inputs_and_targets_must_pair_up():
    with pytest.raises(InputError, match="3, 2 rows"):
        DataSource(np.zeros(3), np.zeros(2))

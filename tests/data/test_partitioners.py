from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sedna_like.data import (
    DataSource,
    partition_by_column,
    partition_by_dirichlet,
    partition_by_labels,
    partition_evenly,
)
from sedna_like.data.images import ImageFormat, Images
from sedna_like.errors import InputError

SEEDED = [
    partition_evenly,
    partial(partition_by_dirichlet, alpha=0.01, min_rows=0),
    partition_by_dirichlet,
    partial(partition_by_labels, labels_each=4),
]


def numbered(rows=1000, classes=10):
    return np.arange(rows), np.arange(rows) % classes


def listed(parts):
    return [part.x.tolist() for part in parts]


@pytest.mark.parametrize("partition", SEEDED)
@given(rows=st.integers(200, 300), parts=st.integers(2, 12), seed=st.integers(0, 2**32))
def test_every_row_lands_in_one_part_with_its_label(partition, rows, parts, seed):
    result = partition(numbered(rows, 7), parts, seed=seed)
    assert len(result) == parts
    assert sorted(np.concatenate([part.x for part in result])) == list(range(rows))
    assert all((part.y == part.x % 7).all() for part in result)


@pytest.mark.parametrize("partition", SEEDED)
def test_the_seed_decides_the_parts(partition):
    first, again, other = (listed(partition(numbered(), 10, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_even_parts_differ_by_at_most_a_row():
    assert [len(part) for part in partition_evenly(numbered(11), 3)] == [4, 4, 3]


def test_a_smaller_alpha_is_more_skewed():
    def commonest_share(alpha):
        parts = partition_by_dirichlet(numbered(10_000), 10, alpha=alpha, min_rows=10)
        assert min(map(len, parts)) >= 10
        return np.mean([np.bincount(part.y).max() / len(part) for part in parts])

    assert commonest_share(1000) < 0.12 < 0.25 < commonest_share(0.5) < 0.5 < commonest_share(0.05)


def test_a_part_with_its_even_share_takes_no_further_class():
    for part in partition_by_dirichlet(numbered(10_000), 10, alpha=0.3):
        assert (part.y < part.y.max()).sum() < 1000


@pytest.mark.parametrize(("parts", "each"), [(10, 1), (10, 3), (25, 2), (4, 3), (1, 10)])
def test_each_part_has_k_labels_and_holders_share_a_class_evenly(parts, each):
    result = partition_by_labels(numbered(), parts, labels_each=each)
    counts = np.array([np.bincount(part.y, minlength=10) for part in result])
    assert ((counts > 0).sum(axis=1) == each).all()
    assert all(counts[part, part % 10] for part in range(parts))
    assert all(np.ptp(column[column > 0]) <= 1 for column in counts.T)


def test_labels_may_be_text_one_hot_or_a_column():
    x, y = numbered()
    expected = listed(partition_by_dirichlet((x, y), 5))
    for labels in (y.astype(str), y.astype(str).astype(object), np.eye(10)[y], y[:, None] * 1.0):
        assert listed(partition_by_dirichlet((x, labels), 5)) == expected


def test_several_inputs_stay_in_step():
    x, y = numbered(10)
    for part in partition_evenly(DataSource({"a": x, "b": (x * 2, list(x * 3))}, y), 3):
        assert (part.x["b"][0] == part.y * 2).all()
        assert part.x["b"][1] == list(part.x["a"] * 3)


def test_a_named_column_says_whose_a_row_is_and_is_left_out():
    table = DataSource(
        np.array([[7, 1], [2.5, 2], [7, 3]], "f"), np.arange(3), columns=("site", "age")
    )
    parts = partition_by_column(table, "site")
    assert {key: part.x.tolist() for key, part in parts.items()} == {"2.5": [[2]], "7": [[1], [3]]}
    assert parts["7"].columns == ("age",)
    frame = pd.DataFrame({"site": ["b", "a", "b"], "age": [1, 2, 3]}, index=[9, 8, 7])
    part = partition_by_column((frame, frame["age"]), "site")["b"]
    assert (part.x.to_dict("list"), list(part.y)) == ({"age": [1, 3]}, [1, 3])


def test_a_column_of_text_names_the_parts_by_its_texts():
    texts = {"site": ("east", "west"), "arm": ("left", "right")}
    table = DataSource(
        np.array([[1, 0], [0, 1], [1, 1]], "f"), None, columns=("site", "arm"), categories=texts
    )
    parts = partition_by_column(table, "Site")
    assert (list(parts), listed(parts.values())) == (["east", "west"], [[[1]], [[0], [1]]])
    assert parts["west"].categories == {"arm": ("left", "right")}


def test_site_numbers_that_float32_has_merged_are_refused():
    table = DataSource(
        np.array([[20_240_000, 1], [20_240_001, 2]], "f"), None, columns=("site", "age")
    )
    with pytest.raises(InputError, match="sites could be merged"):
        partition_by_column(table, "site")


def test_images_stay_unread():
    images = Images(["a", "b", "c"], ImageFormat((8, 8, 3), (0, 1)))
    parts = partition_by_column(DataSource(images, np.arange(3)), [1, 2, 1])
    assert [part.x.locations for part in parts.values()] == [["a", "c"], ["b"]]


def test_a_column_may_be_given_as_values():
    parts = partition_by_column(numbered(4), [10, 9, 10, 9])
    assert (list(parts), listed(parts.values())) == (["9", "10"], [[1, 3], [0, 2]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: partition_evenly(numbered(3), 4), "3 rows cannot fill 4 parts"),
        (lambda: partition_evenly(numbered(), 0), "number of parts is 0"),
        (lambda: partition_evenly(iter([]), 2), "Cannot partition"),
        (lambda: partition_evenly(numbered(), 2, seed=-1), "seed is -1"),
        (lambda: partition_by_dirichlet(numbered(), 2, alpha=0), "alpha is 0"),
        (lambda: partition_by_dirichlet(numbered(), 100, alpha=0.001), "Raise alpha"),
        (lambda: partition_by_dirichlet((np.arange(4), np.arange(4) / 3), 2), "classes in each"),
        (lambda: partition_by_dirichlet((np.arange(4), None), 2), "classes in each"),
        (lambda: partition_by_labels(numbered(), 3), "cannot hold all 10 classes"),
        (lambda: partition_by_labels(numbered(), 3, labels_each=11), "from 1 to 10"),
        (lambda: partition_by_labels(numbered(10), 10), "cannot be divided"),
        (lambda: partition_by_column(numbered(), "site"), "no column 'site'"),
        (lambda: partition_by_column(numbered(), [1, 2]), "each of the 1000 rows"),
        (lambda: partition_by_column(numbered(10_001), range(10_001)), "at most 10,000 workers"),
    ],
)
def test_what_cannot_be_partitioned_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()

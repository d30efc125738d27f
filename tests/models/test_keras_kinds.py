"""Each kind in docs/reference/keras.md is trained, resumed, exported and run, as its row says."""

import re
import shutil

import numpy as np
import pytest

from sedna_like.backend.structures import leaves
from sedna_like.errors import InputError
from sedna_like.models import ModelStore, export
from tests.support.jobs import Job, finish
from tests.support.keras_models import estimator_class, same
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

_PAGE = (ROOT / "docs/reference/keras.md").read_text()
_TABLE = _PAGE[_PAGE.index("| Kind |") :].partition("\n\n")[0].splitlines()
_HEADER, _, *_ROWS = (line.strip("| ").split(" | ") for line in _TABLE)
FORMATS = [cell.strip("`") for cell in _HEADER[1:]]
OUTCOMES = {name: cells for name, *cells in _ROWS}
REFUSALS = {
    "stateful": "stateful=False",
    "no LiteRT operation": "cannot be converted to LiteRT.*saved_model",
}


def test_the_page_lists_every_kind():
    from tests.models.keras_kinds import KINDS

    assert list(OUTCOMES) == list(KINDS)
    assert len(KINDS) >= 25


@pytest.mark.usefixtures("converter_in_process")
@pytest.mark.parametrize("name", OUTCOMES, ids=lambda name: re.sub(r"\W+", " ", name).strip())
def test_a_kind_trains_resumes_exports_and_predicts(name, tmp_path):
    from tests.models.keras_kinds import KINDS

    build, rows, data, hyperparameters = KINDS[name]
    recipe = estimator_class(build)

    def train(store):
        job = Job(tmp_path / store)
        aggregator = job.aggregator(workers=1, rounds=2)
        estimator = finish(job.worker("a", recipe, data, **hyperparameters), aggregator)
        return estimator, [job.checkpoints.load(round).weights for round in (1, 2)]

    trained, (first, second) = train("calm")
    assert not same(first, second)
    shutil.copytree(
        tmp_path / "calm", tmp_path / "cut", ignore=shutil.ignore_patterns("00000002-*")
    )
    assert same(train("cut")[1][1], second)

    options = {"job": "job", "store": tmp_path / "cut", "models": tmp_path, "data": rows}
    for format, outcome in zip(FORMATS, OUTCOMES[name], strict=True):
        if outcome.startswith("No: "):
            with pytest.raises(InputError, match=REFUSALS[outcome.removeprefix("No: ")]):
                export(recipe, format=format, **options)
            continue
        version = export(recipe, format=format, **options)
        assert outcome == ("With the estimator" if version.estimator else "Yes")
        model = ModelStore(tmp_path).get(version, estimator=version.estimator and recipe)
        actual, expected = model.predict(rows), trained.predict(rows)
        assert type(actual) is type(expected)
        for ours, theirs in zip(leaves(actual), leaves(expected), strict=True):
            assert ours.shape == theirs.shape
            if "samples" not in name:
                np.testing.assert_allclose(ours, theirs, atol=0.05 if "float16" in name else 1e-4)


def test_a_convolution_over_any_length_keeps_it_open_in_litert(tmp_path):
    import keras

    layers = [keras.layers.Conv1D(3, 2), keras.layers.GlobalMaxPooling1D()]
    network = keras.Sequential([keras.Input((None, 2)), *layers])
    rows, store = np.random.default_rng(0).normal(size=(6, 9, 2)).astype("f4"), ModelStore(tmp_path)
    store.put("m", network)
    export(model="m", name="edge", models=tmp_path, format="litert", data=rows[:, :5])
    for length in (2, 9):
        expected = network.predict(rows[:, :length], verbose=0)
        assert store.get("edge").predict(rows[:, :length]) == pytest.approx(expected, abs=1e-5)

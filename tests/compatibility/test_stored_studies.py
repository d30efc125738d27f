"""Stored analyses, adapters, hubs and sites open in later releases, and newer ones are refused."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from sedna_like import CertificateFolder, Checkpoints
from sedna_like.backend.torch.text import estimator_of_adapter
from sedna_like.catalog.references import StoredModel
from sedna_like.data import Schema
from sedna_like.errors import InputError
from sedna_like.federated.edge.allowance import Allowance
from sedna_like.federated.edge.terms import read_answered
from sedna_like.hub import list_jobs
from sedna_like.hub.job import Job
from sedna_like.hub.store import HubStore
from sedna_like.models import ModelStore, export
from sedna_like.models.formats import load_backend
from sedna_like.site.config import read_config
from sedna_like.site.data import shown_columns
from sedna_like.site.folder import SiteFolder
from sedna_like.storage.store import open_store
from tests.compatibility.write_studies import ANALYSES, STORED_STUDIES, run_analysis
from tests.support.chaos_hub import ProcessFederation

AGES = pd.DataFrame({"age": [1.0, 8.0]})
DOSES = {"linear": [3, 17], "xgboost": [9.079085, 10.920915]}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A function that copies a stored study to the working directory, and returns that."""
    monkeypatch.chdir(tmp_path)
    return lambda name: shutil.copytree(STORED_STUDIES / name, tmp_path, dirs_exist_ok=True)


def predicted(model, data=AGES):
    store = ModelStore("copies")
    return store.get(store.put("copy", model)).predict(data)


def test_an_analysiss_result(stored):
    result = Checkpoints(stored("analyses") / "jobs", "linear").load()
    assert result.table["coef"].tolist() == pytest.approx([1, 2])
    assert (result.table.index[1], result.notes["rows"]) == ("age", 60)
    assert (result.record.status, list(result.record.sites)) == ("finished", ["a", "b", "c"])


@pytest.mark.parametrize("name", ANALYSES)
def test_an_analysiss_model_in_its_job_in_a_store_and_in_a_file(stored, name):
    store = ModelStore(stored("analyses") / "models")
    assert store.get(name).predict(AGES) == pytest.approx(DOSES[name])
    assert predicted(f"{name}.json") == pytest.approx(DOSES[name])
    again = store.get(export(job=name, store="jobs", models="models"))
    assert again.predict(AGES) == pytest.approx(DOSES[name])


@pytest.mark.parametrize("name", ANALYSES)
def test_a_site_finds_its_stored_count_of_queries(stored, name):
    folder = stored("analyses")
    before = sorted(folder.glob("state/_analyses/*"))
    shutil.rmtree(folder / "jobs")
    run_analysis(name, folder)
    assert sorted(folder.glob("state/_analyses/*")) == before


def test_a_stored_count_keeps_its_group_its_limit_and_what_was_answered(stored):
    folder = min(stored("analyses").glob("state/_analyses/*"))
    allowance, answered = Allowance(folder), (folder / "queries").read_bytes()
    with pytest.raises(InputError, match="together with a, b, c"):
        allowance.check_group(("a", "b", "d"))
    with pytest.raises(InputError, match="distinct queries"):
        for number in range(100):
            allowance.spend(bytes([number]) * 32, limit=1000)
    allowance.spend(answered[:32], limit=1000)


@pytest.mark.slow
def test_an_adapter_in_a_store_and_in_a_folder(stored):
    texts, store = ["the food was great", "awful"], ModelStore(stored("adapter") / "models")
    assert store.get("mood").predict(texts).argmax(axis=1).tolist() == [2, 0]
    assert predicted("adapter", texts).tolist() == store.get("mood").predict(texts).tolist()


@pytest.mark.slow
def test_a_newer_adapter_is_refused(stored):
    (stored("adapter") / "adapter/sedna_like.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade sedna_like"):
        estimator_of_adapter(Path("adapter"), Schema())


@pytest.mark.slow
def test_a_hub_and_its_site_go_on_where_they_were_killed(stored, tmp_path):
    federation = ProcessFederation(tmp_path, names=["north"])
    site, config = federation.sites["north"], stored("hub") / "north/site.toml"
    config.write_text(re.sub(r"127\.0\.0\.1:\d+", federation.link.address, config.read_text()))
    with federation:
        federation.wait_for_end("running")
        states = {job.name: job.state for job in list_jobs(**federation.admin).jobs}
        assert states == {"stopped": "stopped", "running": "finished", "waiting": "waiting"}
        assert (site.state("stopped"), site.state("waiting")) == ("stopped", "pending")
        site.accept("waiting")
        federation.wait_for_end("waiting")
    resumed, stopped = (Checkpoints("store", job).load() for job in ("running", "stopped"))
    assert (resumed.round, resumed.weights[0].item()) == (4, 11)
    assert (stopped.weights[0].item(), stopped.record.status) == (4, "stopped")


def test_a_site_remembers_its_last_round_and_the_columns_that_were_shown(stored):
    assert read_answered(stored("hub") / "north/jobs/running/answered.json").round == 2
    assert _shown(SiteFolder("north").shown_file("running")) == ["age", "pulse", "ill"]


def _shown(path):
    if not (certs := path.parents[3] / "certs").exists():
        CertificateFolder(certs).add(federation="net", workers=["north"])
    return shown_columns(path, read_config(path.parents[2]).data["heart"])


def _load(path):
    format = path.stem
    load_backend(StoredModel(format, path.read_bytes(), ModelStore("models").get(format).schema))


def _count(path):
    allowance = Allowance(path.parent)
    allowance.check_group(("a", "b", "c"))
    allowance.spend((path.parent / "queries").read_bytes()[:32], 1000)


def _last_events(_):
    for event in HubStore(open_store("store")).last_events():
        if event.state == "failed":
            raise InputError(event.reason)


READERS = {
    "analyses/jobs/linear/rounds/*": lambda _: Checkpoints("jobs", "linear").load(),
    "analyses/state/*/*/tag.json": _count,
    "analyses/state/*/*/group.json": _count,
    "analyses/state/*/*/limit.json": _count,
    "analyses/linear.json": _load,
    "analyses/xgboost.json": _load,
    "hub/store/_hub/events/running.*": _last_events,
    "hub/store/_hub/sites/*": lambda _: HubStore(open_store("store")).offers(),
    "hub/store/_hub/jobs/*": lambda path: Job.decode(path.read_bytes()),
    "hub/north/decisions.json": lambda path: SiteFolder(path.parent).decisions(),
    "hub/north/jobs/running/answered.json": read_answered,
    "hub/north/jobs/running/shown.json": _shown,
}


@pytest.mark.parametrize("files", READERS)
def test_a_newer_format_is_refused(stored, files):
    study, pattern = files.split("/", 1)
    path = max(stored(study).glob(pattern))
    READERS[files](path)
    path.write_text(re.sub(r'(format_version":"?)\d+', r"\g<1>99", path.read_text()))
    with pytest.raises(InputError, match=r"version 99.*Upgrade sedna_like"):
        READERS[files](path)

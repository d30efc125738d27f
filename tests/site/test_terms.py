"""A worker's check of each request against the approved job."""

import msgspec
import numpy as np
import pytest

from sedna_like.data import Schema
from sedna_like.errors import SetupError
from sedna_like.federated.edge import terms as module
from sedna_like.federated.queries import AnalysisQuery, ColumnQuery, DescriptionQuery, MaskedQuery
from sedna_like.settings.peers import seed_for
from sedna_like.site.config import read_config
from sedna_like.site.plan import plan_for
from sedna_like.transport.v1 import federation_pb2 as pb
from sedna_like.weights.layout import Layout
from sedna_like.weights.packing import ModelPacking, PackedModel
from tests.support.sites import job_of, write_site

SITES = ("north", "south", "west", "east")
SCHEMA = {"columns": ["age", "pulse"]}
PACK = msgspec.msgpack.encode


@pytest.fixture
def restart(tmp_path):
    """A function that returns the terms of one masked job, as a newly started worker has them."""
    site = write_site(tmp_path)
    settings = {"rounds": 2, "secure_aggregation": True, "strategy": "fedprox", "quorum": 4}

    def restart(**more):
        job = job_of(
            sites=SITES,
            param={"epochs": 1},
            settings=settings | more,
            strategy_param={"mu": 0.5, "clip_norm": 3},
            schema=SCHEMA,
        )
        return plan_for(job, read_config(site.path), site).terms

    return restart


def welcome(schema=SCHEMA, **fields):
    honest = {"seed": seed_for(0, 0, ""), "is_masked": True}
    return pb.Welcome(schema=msgspec.json.encode(schema), **honest | fields)


def task(round=1, names=SITES, group=None, **fields):
    members = [pb.Statement(name=name) for name in names]
    honest = {
        "kind": pb.Task.TRAIN,
        "seed": seed_for(0, round, "north"),
        "last_round": 2,
        "hyperparameters": PACK({"proximal_mu": 0.5, "epochs": 1}),
        "masking": {"stage": "MASK", "range": 8, "clip_norm": 3, "members": members}
        | (group or {}),
    }
    return pb.Task(round=round, **honest | fields)


def query(request):
    return pb.Query(request=msgspec.json.encode(request))


def opening(names=SITES, columns=("age", "pulse"), is_masked=True):
    members = tuple(pb.Statement(name=name).SerializeToString() for name in names)
    return AnalysisQuery("describe", {}, Schema(columns=columns), False, is_masked, members)


def model(value):
    return PackedModel.of(ModelPacking(Layout.of([np.zeros(2)])), [np.full(2, float(value))])


def test_the_approved_requests_pass(restart):
    terms = restart(standardize=True)
    terms.check_query(query(DescriptionQuery(categories=True, classes=True)))
    terms.check_query(query(MaskedQuery(ColumnQuery(("age",)))))
    terms.check_welcome(welcome(required_hyperparameters=["proximal_mu"]))
    terms.check_task(task())
    restart(quorum=3).check_task(task(names=SITES[:3]))


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (task(hyperparameters=PACK({"proximal_mu": 0.5, "epochs": 2})), "hyperparameters"),
        (task(hyperparameters=PACK({"proximal_mu": 0.5, "epochs": True})), "hyperparameters"),
        (task(hyperparameters=PACK({"proximal_mu": 0.5, "epochs": 1, "x": 1})), "hyperparameters"),
        (task(hyperparameters=b"\xc1"), "hyperparameters"),
        (task(hyperparameters=b""), "hyperparameters"),
        (task(round=3), "Task.round"),
        (task(round=0), "Task.round"),
        (task(last_round=1), "last_round"),
        (task(seed=7), "Task.seed"),
        (task(compression="int8"), "compression"),
        (task(names=(*SITES[:3], "mole")), "member 'mole'"),
        (task(names=SITES[:3]), "without one of"),
        (task(group={"range": 1}), "Masking.range"),
        (task(group={"clip_norm": 0}), "Masking.clip_norm"),
        (welcome(is_masked=False), "is_masked"),
        (welcome(seed=7), "Welcome.seed"),
        (welcome(required_hyperparameters=["other"]), "required_hyperparameters"),
        (welcome(relay_terms={"rounds": 9}), "relay_terms"),
        (welcome({"columns": ["age", "id"]}), "other columns"),
        (welcome(SCHEMA | {"mean": [50, 0], "deviation": [1e-9, 1]}), "scales"),
        (welcome(result_layout={}), "result_layout"),
        (query(MaskedQuery(ColumnQuery(("age",)))), "a query"),
        (query(opening()), "a query"),
        (query(MaskedQuery(ColumnQuery(()), (pb.Statement(name="x").SerializeToString(),))), "'x'"),
    ],
)
def test_any_other_request_is_refused(restart, request_, expected):
    with pytest.raises(SetupError, match=expected):
        getattr(restart(), f"check_{type(request_).__name__.lower()}")(request_)


def test_an_analysis_keeps_its_masks_its_sites_and_its_schema(tmp_path):
    site = write_site(tmp_path)
    job = job_of(sites=SITES, estimator=None, analysis="describe", settings={}, schema=SCHEMA)
    terms = plan_for(job, read_config(site.path), site).terms
    terms.check_query(query(opening()))
    for cheat, expected in [
        (opening(is_masked=False), "a query"),
        (opening(names=("north", "south", "mole")), "member 'mole'"),
        (opening(names=SITES[:3]), "without one of"),
        (opening(columns=("pulse",)), "other columns"),
    ]:
        with pytest.raises(SetupError, match=expected):
            terms.check_query(query(cheat))


def test_a_round_has_one_model_and_never_comes_back_even_after_a_restart(restart):
    for _ in range(2):
        terms = restart()
        terms.check_welcome(welcome())
        terms.check_model("id", 1, model(1))
    for arguments, expected in [
        (("id", 1, model(2)), "a second model"),
        (("id", 0, model(0)), "round 0 again"),
        (("other", 1, model(1)), "a second start"),
    ]:
        with pytest.raises(SetupError, match=expected):
            terms.check_model(*arguments)
    with pytest.raises(SetupError, match="a second schema"):
        terms.check_welcome(welcome(Schema(columns=("age", "pulse"), classes=("rare",))))
    with pytest.raises(SetupError, match="starting weights"):
        terms.check_task(pb.Task(kind=pb.Task.INITIALIZE, seed=seed_for(0, 0, "north")))


def test_each_field_of_a_request_is_checked_or_listed_as_free(restart, monkeypatch):
    known = {kind: set(names.split()) for kind, names in module.FREE_FIELDS.items()}
    known["Welcome"].add("relay_terms")  # Only a relay gets it.
    monkeypatch.setattr(
        module, "_check_fields", lambda sent, **checked: known[type(sent).__name__].update(checked)
    )
    restart().check_welcome(welcome())
    restart().check_task(task())
    assert known == {kind: set(getattr(pb, kind).DESCRIPTOR.fields_by_name) for kind in known}

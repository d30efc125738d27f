"""The dry run lists all that leaves a site, and the audit log also has what the site was asked."""

import asyncio
import json
import logging
import math

import msgspec
import numpy as np
import pandas as pd
import pytest
from google.protobuf.message import Message
from msgspec import inspect

from sedna_like import metrics, simulate
from sedna_like.errors import InputError, SetupError
from sedna_like.federated import worker
from sedna_like.federated.edge.audit import AuditLog
from sedna_like.federated.edge.outbound import JSON_CONTENTS, OutboundFilter
from sedna_like.federated.edge.outbound_table import dry_run_lines, field_names, outbound_table
from sedna_like.federated.edge.site_data import SiteData
from sedna_like.federated.edge.trainer import LocalTrainer
from sedna_like.settings.policy import PolicySettings, SitePolicy
from sedna_like.transport.v1 import federation_pb2 as pb
from tests.support.jobs import Adder, finish, rows

VISITS = (
    pd.DataFrame({"ward": ["east"] * 5 + ["west"] * 4 + ["attic"], "age": np.arange(10.0)}),
    pd.Series(["ill", "well"] * 5, name="outcome"),
)


class Scoring(Adder):
    """Has enough weights to upload them in chunks, and metrics of each form."""

    def __init__(self):
        super().__init__([np.zeros(20_000, "f4")])

    def evaluate(self, data):
        scores = np.linspace(0.1, 0.9, len(data))
        return {"auc": metrics.roc_auc(data.y, scores), "recall": metrics.recall(data.y, scores)}


def site(*, evaluates=True, **settings):
    """Return the policy and the table of a site that has VISITS."""
    policy = SitePolicy(PolicySettings(**settings))
    return policy, outbound_table(policy, SiteData(policy, VISITS, VISITS), evaluates=evaluates)


def entries_in(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def asked(log, kind):
    return [each["received"][kind] for each in entries_in(log) if kind in each.get("received", {})]


def every_field():
    """Return the full names of all the fields that a worker's message can have, at any depth."""
    names, waiting = set(), [pb.WorkerMessage.DESCRIPTOR]
    while waiting:
        kind = waiting.pop()
        for field in kind.fields:
            name = f"{kind.name}.{field.name}"
            if field.message_type and name not in names:
                waiting.append(field.message_type)
            if not kind.GetOptions().map_entry:
                names.add(name)
            if field.name in JSON_CONTENTS:
                names |= json_fields(JSON_CONTENTS[field.name])
    return names


def json_fields(kind):
    if isinstance(kind, inspect.DataclassType | inspect.StructType):
        own = {f"{kind.cls.__name__}.{field.encode_name}" for field in kind.fields}
        return own.union(*(json_fields(field.type) for field in kind.fields))
    parts = [getattr(kind, part, None) for part in ("item_type", "value_type")]
    parts += [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]
    return set().union(*map(json_fields, filter(None, parts)))


def test_each_field_that_a_worker_can_send_has_a_row_and_no_row_is_stale():
    listed = field_names(site()[1])
    assert listed == every_field(), "Add a new field to the table in edge/outbound_table.py."


def fields_logged(entry, kind):
    """Yield the full names of the fields that have a value in an audit log's entry."""
    for key, value in entry.items():
        yield f"{kind.name}.{key}"
        inner = kind.fields_by_name[key].message_type
        if inner and not inner.GetOptions().map_entry:
            for each in value if isinstance(value, list) else [value]:
                yield from fields_logged(each, inner)
        elif key == "data_description":
            yield from (f"Description.{name}" for name in value if value[name])
        elif key == "statistics":
            yield from (f"Statistics.{name}" for each in value.values() for name in each)


@pytest.mark.parametrize(
    ("policy", "is_masked", "expected"),
    [
        ({}, False, {"Statistics.sums", "Description.labels", "Answer.sums"}),
        ({}, True, {"Statement.public_key", "MaskingAnswer.self_key", "Answer.masked"}),
        ({"min_count": 5, "withhold": ["metrics"]}, False, {"Evaluation.samples", "Chunk.data"}),
    ],
)
def test_all_that_leaves_in_a_job_is_in_the_dry_run(
    policy, is_masked, expected, tmp_path, monkeypatch, caplog, job
):
    # The filter's own check is turned off, or it would make this test pass.
    monkeypatch.setattr(OutboundFilter, "_fields_in", lambda *_: ())
    caplog.set_level(logging.INFO)
    log, own = tmp_path / "audit.jsonl", {"min_count": None} | policy
    aggregator = job.aggregator(workers=3, standardize=True, secure_aggregation=is_masked)
    others = [job.worker(name, Scoring, VISITS, VISITS, own) for name in "bc"]
    finish(aggregator, job.worker("a", Scoring, VISITS, VISITS, own | {"audit_log": log}), *others)

    sent = [entry for entry in entries_in(log) if "received" not in entry and entry.pop("time")]
    left = {name for entry in sent for name in fields_logged(entry, pb.WorkerMessage.DESCRIPTOR)}
    _, table = site(**policy)
    printed = " ".join(" ".join(dry_run_lines(table)).split())
    shown = [row for row in table if row.leaves]
    (summary,) = (text for text in caplog.messages if text.startswith("Worker 'a' sends"))
    assert all(f"- {row.what}" in printed and row.what in summary for row in shown)
    assert expected <= left <= field_names(shown)
    for text in ("ward", "age", "outcome", "east", "west", "attic", "ill", "well"):
        assert (f'"{text}"' in json.dumps(sent)) == (f"'{text}'" in printed)


def described(**fields):
    return {"answer": pb.Answer(data_description=msgspec.json.encode(fields))}


@pytest.mark.parametrize(
    ("settings", "message", "field"),
    [
        ({}, {"offer": pb.Offer(epsilon=1)}, "Offer.epsilon"),
        ({}, {"offer": pb.Offer(sites=pb.RelayedSites(absent={"b": ""}))}, "RelayedSites.absent"),
        ({"evaluates": False}, {"evaluation": pb.Evaluation()}, "WorkerMessage.evaluation"),
        ({"withhold": "categories"}, described(labels=["ill"]), "Description.labels"),
        ({}, described(has_gaps=False), "Description.has_gaps"),
        ({}, described(images={"camera": "x"}), "ImageFormat.camera"),
    ],
)
def test_a_field_that_the_dry_run_does_not_list_is_blocked(settings, message, field, tmp_path):
    log = tmp_path / "audit.jsonl"
    outbound = OutboundFilter(*site(audit_log=log, **settings))
    with pytest.raises(SetupError, match=f"{field}.* which its dry run does not list"):
        asyncio.run(outbound.let_out(pb.WorkerMessage(**message), None))
    assert entries_in(log) == []


def test_bytes_do_not_get_round_the_filter():
    outbound, unknown_field = OutboundFilter(*site()), b"\xfa\x7f\x03Ann"
    with pytest.raises(SetupError, match="already serialised"):
        asyncio.run(outbound.let_out(pb.WorkerMessage(hello={}).SerializeToString(), None))
    message = pb.WorkerMessage(offer=pb.Offer.FromString(unknown_field))
    assert b"Ann" in message.SerializeToString()
    asyncio.run(outbound.let_out(message, None))
    assert b"Ann" not in message.SerializeToString()


def test_a_worker_stops_rather_than_send_a_field_without_a_row(job, monkeypatch, tmp_path):
    def without_tensors(*site, **options):
        table = outbound_table(*site, **options)
        return [row for row in table if "Tensor.shape" not in field_names([row])]

    aggregator, log = job.aggregator(workers=1), tmp_path / "audit.jsonl"
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"Tensor\.shape"):
        patch.setattr(worker, "outbound_table", without_tensors)
        job.worker("a", settings={"audit_log": log}).result()
    assert not any("ready" in entry for entry in entries_in(log))
    assert finish(aggregator, job.worker("b")).workers == {"b": 1}


def test_the_audit_log_has_the_schema_the_queries_the_tasks_and_the_group(tmp_path):
    options = {"store": tmp_path, "rounds": 1, "secure_aggregation": True, "standardize": True}
    options["worker_settings"] = {"audit_log": tmp_path / "{site}.jsonl"}
    sites, log = dict.fromkeys("abc", VISITS), tmp_path / "a.jsonl"
    simulate(Adder, sites, job="job", hyperparameters={"step": 2}, **options)
    assert asked(log, "welcome")[0]["schema"]["classes"] == ["ill", "well"]
    first, *_, last = (query["request"] for query in asked(log, "query"))
    assert first == {"type": "description", "categories": True, "classes": True}
    assert last["query"]["means"] == [4.5]
    (task,) = (
        task for task in asked(log, "task") if task.get("masking", {}).get("stage") == "MASK"
    )
    assert (task["hyperparameters"], task["changing"]["size"]) == ({"step": 2}, 12)
    for members in (last["members"], task["masking"]["members"]):
        keys = {member["name"]: member["public_key"] for member in members}
        assert keys == dict.fromkeys("abc", "32 bytes")


def test_a_task_is_in_the_audit_log_before_the_site_acts_on_it(job, tmp_path, monkeypatch):
    log, train, logged = tmp_path / "audit.jsonl", LocalTrainer.train, []
    record = AuditLog.record_received

    async def slowly(self, message):
        await asyncio.sleep(0.01)  # Any work that did not wait for the log would now get ahead.
        await record(self, message)

    def note(self, request):
        logged.append(f'"kind":"TRAIN","round":{request.round}' in log.read_text())
        return train(self, request)

    monkeypatch.setattr(AuditLog, "record_received", slowly)
    monkeypatch.setattr(LocalTrainer, "train", note)
    finish(job.aggregator(workers=1), job.worker("a", data=rows(1), settings={"audit_log": log}))
    assert logged == [True, True]


FORGED = '{}}}\n{"time": "now", "goodbye": {}}\u2028\x1b[2J\x9b\u202e'


def packed(hyperparameters):
    return pb.Task(hyperparameters=msgspec.msgpack.encode(hyperparameters))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (pb.Notice(text=FORGED), FORGED),
        (pb.Welcome(schema=FORGED.encode()), {"malformed": FORGED}),
        (pb.Welcome(schema=b'{\n"columns": ["K\xc3\xb6ln"]\n}'), {"columns": ["Köln"]}),
        (pb.Welcome(schema=b'"\xff"'), {"malformed": '"\\xff"'}),
        (pb.Welcome(schema=b"[" * 99 + b"]" * 99), {"malformed": "[" * 99 + "]" * 99}),
        (pb.Query(request=b"[" * 10**5), {"malformed": "[" * 10**5}),
        (pb.Query(request=b'{"members": [1]}'), {"malformed": '{"members": [1]}'}),
        (pb.Query(request=b'{"members": ["/w=="]}'), {"malformed": '{"members": ["/w=="]}'}),
        (pb.Task(kind=99), 99),
        (pb.Task(hyperparameters=b"\xc1"), {"malformed": "\\xc1"}),
        (packed({"class_weight": {0: 0, 1: 1.5}}), {"class_weight": {"0": 0, "1": 1.5}}),
        (packed({"rate": math.inf, "x": b"a"}), {"rate": "inf", "x": "b'a'"}),
        (packed({0: 1, "0": 2}), "{0: 1, '0': 2}"),
    ],
    ids=lambda value: value.DESCRIPTOR.name if isinstance(value, Message) else "",
)
def test_whatever_the_aggregator_sends_stays_data_on_one_line(body, expected, tmp_path):
    log, kind = tmp_path / "audit.jsonl", body.DESCRIPTOR.name.lower()
    asyncio.run(AuditLog(log).record_received(pb.AggregatorMessage(**{kind: body})))
    (line,) = log.read_text("utf-8").splitlines()
    assert line.isprintable()
    assert list(json.loads(line)["received"][kind].values()) == [expected]

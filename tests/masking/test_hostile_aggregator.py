"""An aggregator that cheats gets no single update from real workers."""

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from msgspec import msgpack

from sedna_like.errors import InputError
from sedna_like.federated.masking.keys import Membership, UpdateKeys
from sedna_like.federated.masking.metric_sums import MetricLayout, StatedMetrics
from sedna_like.federated.masking.ring import Ring
from sedna_like.settings.peers import WorkerSettings
from sedna_like.transport import credentials
from sedna_like.transport.certificates import Authority, key_hash_of
from sedna_like.transport.v1 import federation_pb2 as pb
from tests.support.jobs import Adder, rows
from tests.support.scripted_aggregator import ScriptedAggregator
from tests.support.tls import Folders, clock_moved, write_folder

SIZE = 64
STEPS = {"a": 1, "b": 2, "c": 3, "d": 6}
SIGN, MASK, UNMASK = pb.Masking.SIGN, pb.Masking.MASK, pb.Masking.UNMASK


class Hostile(ScriptedAggregator):
    def __init__(self, job, folder):
        self.job, self.folder, self.certs = job, folder, Folders(folder / "certs")
        super().__init__(self.certs.aggregator(), SIZE)
        self.tls = {name: self.certs.worker(name) for name in STEPS}
        self.workers = {}

    def start(self, name, **settings):
        settings |= {"aggregator": self.address, "state_dir": self.folder / "state"}
        settings |= {"tls_dir": self.tls[name], "require_secure_aggregation": True}
        estimator = Adder([np.zeros(SIZE, "f4")])
        self.workers[name] = self.job.worker(
            name, estimator, rows(1), rows(1, STEPS[name]), settings, step=STEPS[name]
        )

    def gather(self, names="abcd", **settings):
        """Have real workers train, and return their statements."""
        for name in names:
            self.start(name, **settings)
        assert all(isinstance(self.welcome(name), pb.Ready) for name in names)
        return [self.statement(name) for name in names]

    def step(self, name, stage, members=(), kind=pb.Task.TRAIN, **fields):
        return self.ask(name, kind, members, stage=stage, **fields)

    def statement(self, name, **fields):
        return self.step(name, SIGN, **fields).masking.statement

    def restart(self, name):
        """Start a worker again. It then takes the job's id from its first task."""
        self.dismiss(name)
        with pytest.raises(InputError, match="dismissed"):
            self.workers[name].result()
        self.start(name)
        self.welcome(name)

    def upload(self, name, members, **fields):
        return np.frombuffer(self.step(name, MASK, members, **fields).payload.data, np.uint8)

    def key(self, name, members, **fields):
        return self.step(name, UNMASK, members, **fields).masking.self_key

    def refusal(self, name, members, **fields):
        """Return why the worker gives neither an upload nor a key for this list."""
        (reason,) = {self.step(name, stage, members, **fields).reason for stage in (MASK, UNMASK)}
        return reason

    def read(self, uploads, keys):
        """Return the share of the mean that uploads hold, or None if they are still noise."""
        ring, base = Ring(self.packings.changing, 8), np.zeros(4 * SIZE, np.uint8)
        total = ring.unmasked_sum([lambda at, each=each: at.view(each) for each in uploads], keys)
        return None if total is None else ring.mean(total, base, ring.packing.places[0])[0]

    def metrics(self, members, **fields):
        """Take a group through its steps, and return the total of its metrics."""
        answers = [self.step(each.name, MASK, members, **fields).masking for each in members]
        keys = [self.key(each.name, members, **fields) for each in members]
        layout = MetricLayout([StatedMetrics.parse(each.metric_forms) for each in members])
        return layout.total([each.metric_sums for each in answers], keys, len(members)).metrics

    def invented(self, name, context, tls_dir):
        keys = UpdateKeys(bytes(32), context, memoryview(name.encode()))
        statement = pb.Statement(name=name, samples=1, public_key=keys.public_key, context=context)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sedna_like.federated.masking.keys._is_only_a_client", lambda _: True)
            patch.setattr(credentials.ChainVerifier, "problem", lambda *_: None)
            Membership(WorkerSettings(job="job", tls_dir=tls_dir)).sign(statement)
        return statement

    def pins(self, names):
        pems = ((self.tls[name] / "tls.crt").read_bytes() for name in names)
        return [key_hash_of(x509.load_pem_x509_certificate(pem)) for pem in pems]


@pytest.fixture
def hostile(job, tmp_path):
    aggregator = Hostile(job, tmp_path)
    yield aggregator
    aggregator.close()


def test_a_false_dropout_opens_no_second_sum_not_even_after_a_restart(hostile):
    four = hostile.gather()
    three = four[:3]
    with_d = [hostile.upload(name, four) for name in "abcd"]
    without_d = [hostile.upload(name, three) for name in "abc"]
    keys = [hostile.key(name, four) for name in "abcd"]
    assert hostile.read(with_d, keys) == 3
    hostile.restart("a")
    assert all("sealed to other members" in hostile.refusal(name, three) for name in "abc")
    assert hostile.read(without_d, keys[:3]) is None and hostile.read(without_d, []) is None
    assert (hostile.upload("a", four) == with_d[0]).all() and hostile.key("a", four) == keys[0]
    assert hostile.step("a", SIGN).masking.sealed_to == list("abcd")


def test_keys_that_are_asked_for_early_bind_the_site_and_open_no_part_of_a_sum(hostile):
    four = hostile.gather()
    keys = [hostile.key(name, four) for name in "abcd"]
    assert "sealed" in hostile.refusal("a", four[:3])
    uploads = [hostile.upload(name, four) for name in "abcd"]
    subsets = [[index for index in range(4) if bits >> index & 1] for bits in range(1, 16)]
    sums = [hostile.read([uploads[i] for i in s], [keys[i] for i in s]) for s in subsets]
    assert sums == [None] * 14 + [3]


@pytest.mark.parametrize("terms", [{"clip_norm": 1.0}, {"limit": 4.0}])
def test_the_clipping_and_the_range_cannot_be_varied_not_even_after_a_restart(hostile, terms):
    three = hostile.gather("abc")
    hostile.restart("a")
    assert "changed secure_range or clip_norm" in hostile.refusal("a", three, **terms)
    hostile.restart("b")
    assert "changed secure_range" in hostile.step("b", SIGN, job_id="other", **terms).reason
    hostile.restart("b")
    uploads = [hostile.upload(name, three) for name in "abc"]
    assert hostile.read(uploads, [hostile.key(name, three) for name in "abc"]) == pytest.approx(2)


def test_a_site_does_not_train_alone_on_a_locked_value(hostile):
    hostile.gather("a", lock_params=True)
    assert (
        "has locked" in hostile.step("a", SIGN, hyperparameters=msgpack.encode({"step": 0})).reason
    )
    assert hostile.statement("a", hyperparameters=msgpack.encode({"step": 1})).samples == 1


def test_a_site_that_locks_its_hyperparameters_takes_none_that_it_has_not_listed(hostile):
    hostile.gather("a", lock_params=True)
    sent = msgpack.encode({"step": 1, "class_weight": {0: 0, 1: 1}})
    assert "class_weight, which this site has not listed" in (
        hostile.step("a", SIGN, hyperparameters=sent).reason
    )


@pytest.mark.parametrize(
    ("kind", "total"), [(pb.Task.TRAIN, {"step": 2}), (pb.Task.EVALUATE, {"level": 2})]
)
def test_a_round_gives_its_metrics_for_one_model_and_only_as_a_total(hostile, kind, total):
    def signed(**fields):
        answers = [hostile.step(name, SIGN, kind=kind, **fields) for name in "abc"]
        assert not any(answer.metrics or answer.statistics for answer in answers)
        return [answer.masking.statement for answer in answers]

    hostile.gather("abc")
    assert hostile.metrics(signed(), kind=kind) == total
    hostile.restart("a")
    for other in ({"base": 5.0}, {"seed": 1}, {"hyperparameters": msgpack.encode({"step": 2})}):
        assert not any(StatedMetrics.parse(each.metric_forms).forms for each in signed(**other))
    assert hostile.metrics(signed(), kind=kind) == total
    assert hostile.metrics(signed(round=2), kind=kind, round=2) == total


def test_an_evaluation_is_summed_with_one_group_only(hostile):
    hostile.gather()
    four = [hostile.statement(name, kind=pb.Task.EVALUATE) for name in "abcd"]
    assert hostile.metrics(four, kind=pb.Task.EVALUATE) == {"level": 3}
    assert "sealed to other members" in hostile.refusal("a", four[:3], kind=pb.Task.EVALUATE)


def test_the_statement_of_an_update_does_not_count_in_an_evaluation(hostile):
    _, b, c = hostile.gather("abc")
    members = [hostile.statement("a", kind=pb.Task.EVALUATE), b, c]
    assert "was given another job" in hostile.refusal("a", members, kind=pb.Task.EVALUATE)


def test_members_that_are_given_different_lists_open_nothing(hostile):
    a, b, c, d = hostile.gather()
    lists = {"a": [a, b, c], "b": [a, b, c], "c": [a, b, c, d], "d": [a, b, c, d]}
    uploads = [hostile.upload(name, members) for name, members in lists.items()]
    keys = [hostile.key(name, members) for name, members in lists.items()]
    assert hostile.read(uploads, keys) is None and hostile.read(uploads[:3], keys[:3]) is None


def test_a_list_that_is_short_altered_or_replayed_is_refused(hostile):
    a, b, c = hostile.gather("abc")

    def altered(statement, **fields):
        return pb.Statement(**{f.name: value for f, value in statement.ListFields()} | fields)

    lists = [
        ("has 1 members", [a]),
        ("has 2 members", [a, b]),
        ("repeated, or out of order", [a, b, b]),
        ("repeated, or out of order", [a, c, b]),
        ("lacks this site's own", [altered(a, samples=10**6), b, c]),
        ("no valid signature", [a, altered(b, samples=7), c]),
        ("no valid signature", [a, altered(b, public_key=c.public_key), c]),
        ("no valid signature", [a, b, altered(b, name="c")]),
        ("no valid signature", [a, altered(b, metric_forms=b"{}"), c]),
        ("has 0 samples", [a, altered(b, samples=0), c]),
    ]
    others = [{"round": 2}, {"base": 1.0}]
    for fields in [*others, {"hyperparameters": b"\x81\xa1x\x01"}]:
        lists.append(("was given another job, round", [a, hostile.statement("b", **fields), c]))
    hostile.restart("b")
    of_other_job = hostile.statement("b", job_id="other")
    lists.append(("was given another job, round", [a, of_other_job, c]))
    hostile.start("d")
    hostile.welcome("d")
    lists.append(("was given another job, round", [a, b, hostile.statement("d", limit=9)]))
    for reason, members in lists:
        assert reason in hostile.refusal("a", members)
    assert "lacks this site's own" in hostile.refusal("a", [a, b, c], round=2)
    assert len(hostile.key("a", [a, b, c])) == 32  # no refusal has sealed the round


def test_members_of_the_aggregators_making_are_refused(hostile, tmp_path):
    (a,) = hostile.gather("a")
    b = hostile.invented("b", a.context, hostile.tls["b"])
    authority = hostile.certs.authority
    of_other_job = type(authority).create("job").issue_worker("x")
    folders = {
        "unable to get local issuer": write_folder(tmp_path / "foreign", of_other_job),
        "has a server's certificate": tmp_path / "certs/aggregator",
        "certificate of another worker": hostile.tls["c"],
    }
    for reason, folder in [*folders.items(), ("no valid signature", None)]:
        assert reason in hostile.refusal("a", [a, b, hostile.invented("x", a.context, folder)])


def test_a_sites_certificate_cannot_vouch_for_a_member(hostile, tmp_path):
    (a,) = hostile.gather("a")
    pem, key = ((hostile.tls["c"] / name).read_bytes() for name in ("tls.crt", "tls.key"))
    posing = Authority(x509.load_pem_x509_certificate(pem), load_pem_private_key(key, None))
    x = hostile.invented("x", a.context, write_folder(tmp_path / "x", posing.issue_worker("x")))
    x.certificates += pem
    b = hostile.invented("b", a.context, hostile.tls["b"])
    assert "'x' has a certificate that is not valid" in hostile.refusal("a", [a, b, x])


def test_a_site_whose_certificate_has_expired_makes_no_statement(hostile):
    hostile.gather("a")
    with clock_moved(credentials, days=1000):
        assert "expired on" in hostile.step("a", SIGN).reason


def test_pinned_peers_resist_the_authority_and_a_round_that_is_repeated_without_one(hostile):
    a, b, c, d = hostile.gather(peers=hostile.pins("abcd"), min_peers=3)
    issued_anew = hostile.invented("d", a.context, hostile.certs.worker("d"))
    assert "not among this site's peers" in hostile.refusal("a", [a, b, c, issued_anew])
    assert "this site needs from 4" in hostile.refusal("a", [a, b, c])
    assert len(hostile.upload("a", [a, b, c, d])) == 4 * SIZE + 8


def test_a_demanding_site_gives_no_plain_statistics(hostile):
    hostile.start("a")
    query = pb.Query(request=b'{"type": "columns", "columns": [0]}')
    assert "asks for unmasked statistics" in hostile.exchange("a", query=query).reason


def test_a_site_that_withholds_its_statistics_fills_no_place_in_a_group(hostile):
    hostile.start("a", withhold=["statistics"])
    query = pb.Query(request=b'{"type": "masked", "query": {"type": "columns", "columns": [0]}}')
    assert "which this site withholds" in hostile.exchange("a", query=query).reason


@pytest.mark.parametrize("kind", [pb.Task.TRAIN, pb.Task.EVALUATE])
def test_a_demanding_site_gives_no_plain_update_or_evaluation(hostile, kind):
    hostile.start("a")
    hostile.welcome("a")
    assert hostile.ask("a", pb.Task.INITIALIZE).payload.data == bytes(4 * SIZE)
    assert not hostile.step("a", SIGN).HasField("payload")
    assert "asks for a plain update" in hostile.ask("a", kind).reason
    with pytest.raises(InputError, match="asks for a plain update"):
        hostile.workers["a"].result()


@pytest.mark.parametrize(("kind", "job_id"), [(pb.Task.INITIALIZE, "id"), (pb.Task.TRAIN, "other")])
def test_a_site_that_has_trained_gives_no_start_and_works_for_no_other_job(hostile, kind, job_id):
    hostile.gather("a")
    assert isinstance(hostile.ask("a", kind, job_id=job_id), pb.Goodbye)
    with pytest.raises(InputError, match="another job than the one that this worker joined"):
        hostile.workers["a"].result()


def test_a_site_that_requires_masks_leaves_an_unmasked_job(hostile):
    message = "does not use secure aggregation"
    hostile.start("a")
    assert message in hostile.welcome("a", is_masked=False).reason
    with pytest.raises(InputError, match=message):
        hostile.workers["a"].result()


@pytest.mark.parametrize("damage", ["emptied", "a folder"])
def test_a_seal_that_cannot_be_read_stops_the_worker(hostile, tmp_path, damage):
    four = hostile.gather()
    hostile.key("a", four)
    (seal,) = (tmp_path / "state/job/a.seals").glob("?" * 64 + ".json")
    seal.unlink()
    seal.touch() if damage == "emptied" else seal.mkdir()
    assert isinstance(hostile.step("a", UNMASK, four[:3]), pb.Goodbye)
    with pytest.raises(InputError, match="Cannot use the seals"):
        hostile.workers["a"].result()

"""What each kind of certificate may do at a hub, and how a federation's are issued."""

import grpc
import pytest

from sedna_like import Aggregator, CertificateFolder, EdgeWorker, read_status
from sedna_like.errors import InputError, UnavailableError
from sedna_like.federated.masking.keys import GroupRefusedError, Membership
from sedna_like.hub import list_jobs, show_job, stop_job, submit_job
from sedna_like.hub.job import Job
from sedna_like.settings.peers import WorkerSettings
from sedna_like.transport import PROTOCOL_VERSION
from sedna_like.transport.v1.federation_pb2 import Statement
from tests.support.hubs import ScriptedSite
from tests.support.jobs import Adder, Running, finish, rows
from tests.support.waiting import free_address, wait_until


@pytest.mark.parametrize("holder", ["workers/north", "workers/lead", "aggregator"])
def test_only_an_admin_submits_stops_and_views(net, holder):
    net.certificates.add(workers=["lead"])
    net.submit()
    access = {"hub": net.address, "tls_dir": net.folder / "certs" / holder}
    for call, *arguments in (
        (submit_job, net.study("other")),
        (stop_job, "risk"),
        (show_job, "risk"),
        (list_jobs,),
    ):
        with pytest.raises(InputError, match="is not an admin's in federation 'net'"):
            call(*arguments, **access)
    assert [(job.name, job.state) for job in net.list().jobs] == [("risk", "waiting")]


def test_a_site_neither_sees_nor_joins_a_job_that_does_not_name_it(net):
    digest = net.open().digest
    assert Job.decode(net.site("north").fetch("risk")).digest == digest
    west = net.site("west")
    west.decide("risk", digest=digest)
    with pytest.raises(grpc.RpcError, match="no job 'risk' that names this site"):
        west.fetch("risk")
    with pytest.raises(InputError, match="no job 'risk' that names this site"):
        net.worker("west").result()
    posing = EdgeWorker(
        Adder, job="risk", name="north", aggregator=net.address, tls_dir=net.tls_dir("west")
    )
    with pytest.raises(InputError, match="that of 'west'"):
        posing.run(rows(3))
    assert west.jobs == {}


def test_an_admin_cannot_stand_in_for_a_site_of_the_same_name(net):
    net.certificates.add(admins=["north"])
    net.open()
    tls_dir = net.folder / "certs/admins/north"
    with pytest.raises(InputError, match="is not a site's"):
        net.worker("north", tls_dir=tls_dir).result()
    site = ScriptedSite(net.address, tls_dir, "north")
    site.close()
    assert site.error.code() == grpc.StatusCode.PERMISSION_DENIED


def test_a_site_cannot_report_under_anothers_name(net):
    site = ScriptedSite(net.address, net.tls_dir("west"), "north")
    site.close()
    assert "that of 'west'" in site.error.details() and not net.list().sites


def test_a_second_process_of_a_site_takes_over_and_the_first_is_told(net):
    first, second = net.site("north"), ScriptedSite(net.address, net.tls_dir("north"), "north")
    assert "Another process" in wait_until(lambda: first.error).details()
    assert net.list().sites[0].is_online
    second.close()
    wait_until(lambda: not net.list().sites[0].is_online)


def test_revoking_ends_a_sites_stream_and_an_admins_rights(net):
    net.certificates.add(admins=["north", "second"])
    net.open()
    net.certificates.revoke(["north"], admins=["second"])
    assert "revoked" in wait_until(lambda: net.site("north").error).details()
    assert "certificate has been revoked" in net.wait_for("risk", "waiting").summary
    with pytest.raises(InputError, match="revoked"):
        list_jobs(hub=net.address, tls_dir=net.folder / "certs/admins/second")
    assert list_jobs(hub=net.address, tls_dir=net.folder / "certs/admins/north").federation == "net"


def test_signed_and_renewed_certificates_work(net):
    own = net.folder / "east"
    CertificateFolder.request(own, federation="net", name="east")
    signed = net.certificates.sign(own / "tls.csr").folder
    (signed / "tls.key").write_bytes((own / "tls.key").read_bytes())
    before = (net.admin["tls_dir"] / "tls.crt").read_bytes()
    renewed = net.certificates.renew(workers=["east", "north"], admins=["lead"], days=10)
    assert len(renewed) == 3 and (net.admin["tls_dir"] / "tls.crt").read_bytes() != before
    net.open(sites=["east", "north"])
    finish(net.worker("east"), net.worker("north"))
    assert "certs renew --worker east" in net.list().sites[0].next_step


def test_a_request_for_a_job_is_not_signed_for_the_federation_of_that_name(unstarted):
    CertificateFolder.request(unstarted.folder / "east", job="net", name="east")
    with pytest.raises(InputError, match="certs request --federation net"):
        unstarted.certificates.sign(unstarted.folder / "east/tls.csr")


def test_a_job_and_a_federation_do_not_share_certificates(unstarted, tmp_path):
    of_job = CertificateFolder(tmp_path / "of-job")
    of_job.add(job="net")
    with pytest.raises(InputError, match="only a hub has admins"):
        of_job.add(admins=["lead"])
    with pytest.raises(InputError, match="either --job, or --federation"):
        of_job.add(job="net", federation="net")
    with pytest.raises(InputError, match="holds the authority of job 'net'"):
        of_job.add(federation="net")
    with pytest.raises(InputError, match="a hub needs a federation's"):
        unstarted.start(tls_dir=tmp_path / "of-job/aggregator")
    settings = {"store": tmp_path / "plain", "tls_dir": tmp_path / "certs/aggregator"}
    plain = Running(
        Aggregator(job="net", listen=unstarted.address, give_up_after=3, **settings).run
    )
    with pytest.raises(InputError, match="certificate is for federation 'net'"):
        unstarted.worker("north", "net").result()
    assert plain.future.exception(60)


def test_callers_are_told_what_is_wrong(net, monkeypatch):
    with pytest.raises(InputError, match="sedna-like jobs show"):
        read_status(net.address, tls_dir=net.tls_dir("north"))
    with pytest.raises(InputError, match="no job 'absent'"):
        net.show("absent")
    with pytest.raises(UnavailableError, match="refused"):
        list_jobs(hub=free_address())
    monkeypatch.setattr("sedna_like.hub.admin.PROTOCOL_VERSION", PROTOCOL_VERSION + 1)
    with pytest.raises(InputError, match="Upgrade sedna_like on the hub"):
        net.list()


def test_an_admin_cannot_be_a_member_of_a_masked_group(unstarted):
    unstarted.certificates.add(admins=["west"])

    def member(name, kind="workers"):
        tls_dir = unstarted.folder / "certs" / kind / name
        membership = Membership(WorkerSettings(job="risk", name=name, tls_dir=tls_dir))
        membership.sign(statement := Statement(name=name, samples=1))
        return membership, statement

    (north, own), south = member("north"), member("south")[1]
    assert north.check([own, south, member("west")[1]], own)
    with pytest.raises(GroupRefusedError, match="certificate of another worker or job"):
        north.check([own, south, member("west", "admins")[1]], own)

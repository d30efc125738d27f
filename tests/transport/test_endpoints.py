"""What a client is told for each way in which a real connection fails."""

import asyncio
import re
import socket
import threading
import traceback
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
import pytest

from sedna_like.errors import InputError, UnavailableError
from sedna_like.settings.address import Address, proxy_for
from sedna_like.transport import credentials, endpoints
from sedna_like.transport.endpoints import Dialer, Listener
from sedna_like.transport.loop import run_blocking
from tests.support.proxy import Proxy
from tests.support.relay import DOWN, UP, Relay
from tests.support.tls import Folders, clock_moved, write_folder
from tests.support.waiting import free_address, wait_until


def run(coroutine):
    return run_blocking(lambda _: coroutine)


@pytest.fixture
def folders(tmp_path):
    return Folders(tmp_path / "certs")


@pytest.fixture
def serve():
    """Start a server that echoes its request after that many seconds, and return its address."""

    async def echo(request, context):
        await asyncio.sleep(float(request))
        return request

    async def start(listener):
        server, address = listener.open()
        handlers = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", handlers)])
        await server.start()
        stack.callback(lambda: run(server.stop(None)))
        return str(address)

    with ExitStack() as stack:
        yield lambda tls_dir=None: run(start(Listener("127.0.0.1:0", tls_dir, False)))


def call(dialer, method="Echo", **known):
    async def ask():
        async with dialer.open() as channel:
            try:
                return await channel.unary_unary(f"/Test/{method}")(b"0")
            except grpc.aio.AioRpcError as error:
                raise dialer.explain(error, **known) from error

    assert run(ask()) == b"0"


def dial(address, tls_dir=None):
    call(Dialer(address, tls_dir, insecure=True))


def test_a_refused_connection_is_retried():
    with pytest.raises(UnavailableError, match="the connection was refused"):
        dial(free_address())


def test_a_name_that_dns_does_not_know_is_retried(monkeypatch):
    asked = []

    def deny_all():
        while True:
            query, asker = resolver.recvfrom(512)
            if not query:
                return
            asked.append(query)
            resolver.sendto(query[:2] + b"\x81\x83" + query[4:], asker)  # NXDOMAIN

    def open_with_our_resolver(target, options):
        authority = f"127.0.0.1:{resolver.getsockname()[1]}"
        return open_channel(target.replace("dns:///", f"dns://{authority}/"), options)

    open_channel = grpc.aio.insecure_channel
    monkeypatch.setattr(grpc.aio, "insecure_channel", open_with_our_resolver)
    monkeypatch.setenv("no_proxy", "*")
    with socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.bind(("127.0.0.1", 0))
        thread = threading.Thread(target=deny_all, daemon=True)
        thread.start()
        with pytest.raises(UnavailableError, match=r"DNS cannot resolve 'fl\.invalid'"):
            dial("fl.invalid:7363")
        resolver.sendto(b"", resolver.getsockname())
        thread.join()
    assert b"\x02fl\x07invalid" in asked[0]


def test_a_link_that_is_dead_from_the_start_is_retried(serve, monkeypatch):
    monkeypatch.setattr(endpoints, "KEEPALIVE_SECONDS", 0.1)
    with Relay(serve()) as relay, pytest.raises(UnavailableError, match="the link is silent"):
        relay.go_dead()
        dial(relay.address)


@pytest.mark.slow
def test_a_server_bears_any_number_of_keepalives(serve):
    eager = {"keepalive_time_ms": 100, "http2.max_pings_without_data": 0, "enable_http_proxy": 0}
    options = [(f"grpc.{name}", value) for name, value in eager.items()]
    with grpc.insecure_channel(serve(), options) as channel:
        assert channel.unary_unary("/Test/Echo")(b"5") == b"5"  # gRPC pings once a second at most


@contextmanager
def echoing(dialer):
    """Yield a function that calls the test server, always over the same channel."""

    async def dial():
        return dialer.open()

    async def echo(data):
        return await channel.unary_unary("/Test/Echo")(data)

    channel = run_blocking(lambda _: dial())
    try:
        yield lambda data: run_blocking(lambda _: echo(data))
    finally:
        run_blocking(lambda _: channel.close())


@pytest.mark.slow
def test_a_connection_without_a_call_is_kept_alive(serve, monkeypatch):
    monkeypatch.setattr(endpoints, "KEEPALIVE_SECONDS", 1)
    with Relay(serve()) as relay, echoing(Dialer(relay.address, None, False)) as echo:
        echo(b"0")
        # More than what may follow the call itself: a ping and its answer have 17 bytes each.
        enough = sum(relay.carried.values()) + 10 * 17
        wait_until(lambda: sum(relay.carried.values()) > enough, "keep-alives")


def test_grpc_knows_every_option_since_it_would_ignore_one_in_silence():
    core = Path(grpc._cython.cygrpc.__file__).read_bytes()
    options = re.findall(r'"(grpc\.[\w.]+)"', Path(endpoints.__file__).read_text())
    assert options
    assert [option for option in options if option.encode() not in core] == []


def test_a_message_is_limited_and_cannot_come_compressed(serve):
    padded = b"0".ljust(endpoints.MAX_MESSAGE_BYTES)
    dialer = Dialer(address := serve(), None, False)
    with echoing(dialer) as echo:
        assert echo(padded) == padded
        with pytest.raises(grpc.RpcError) as raised:
            echo(padded + b" ")
    assert "too large" in str(dialer.explain(raised.value))
    with (
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"),
    ):
        channel.unary_unary("/Test/Echo")(padded, compression=grpc.Compression.Gzip)


def test_another_kind_of_server_is_not_retried(serve):
    with pytest.raises(InputError, match="does not speak this version"):
        call(Dialer(serve(), None, False), method="Other")


def test_a_handshake_that_is_cut_or_corrupted_anywhere_is_retried(serve, folders):
    dialer_folder = folders.worker("a")
    with Relay(serve(folders.aggregator())) as relay:
        dialer = Dialer(relay.address, dialer_folder, False)
        for position in range(1, 2000, 99):
            relay.cut_every = position
            with pytest.raises(UnavailableError, match="TLS handshake"):
                call(dialer)
        relay.cut_every = None
        call(dialer)
    for direction in (UP, DOWN):
        for position in (0, 1, 60, 800, 1400):
            with Relay(relay.target) as noisy, pytest.raises(UnavailableError):
                noisy.corrupt(direction, position)
                dial(noisy.address, dialer_folder)


def test_tls_on_one_side_only_names_the_flag(serve, folders):
    with pytest.raises(UnavailableError, match=r"does not answer in TLS.*--tls-dir"):
        dial(serve(), folders.worker("a"))
    with pytest.raises(UnavailableError, match="If it uses TLS, give --tls-dir"):
        dial(serve(folders.aggregator()))


def test_a_server_of_another_authority_is_not_retried(serve, folders, tmp_path):
    with pytest.raises(InputError, match=r"server at .* is from another authority"):
        dial(serve(Folders(tmp_path / "other").aggregator()), folders.worker("a"))


def test_a_foreign_certificate_is_waited_out_once_the_server_was_met(serve, folders, tmp_path):
    portal = serve(Folders(tmp_path / "portal").aggregator())
    with pytest.raises(UnavailableError, match="another authority"):
        call(Dialer(portal, folders.worker("a"), False), has_met=True)


def test_a_stranger_who_trusts_the_server_is_kept_out(serve, folders, tmp_path):
    address, other = serve(folders.aggregator()), Folders(tmp_path / "other")
    both = {"ca.crt": folders.authority.certificate_pem + other.authority.certificate_pem}
    stranger = Dialer(address, write_folder(other.worker("a"), both), False)
    for _ in range(endpoints.REJECTIONS_BELIEVED - 1):
        with pytest.raises(UnavailableError, match=r"does not accept .*tls\.crt"):
            call(stranger)
    with pytest.raises(InputError, match=r"Add this certificate's authority to its ca\.crt"):
        call(stranger)

    anonymous = grpc.ssl_channel_credentials(folders.authority.certificate_pem)
    with (
        grpc.secure_channel(address, anonymous, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError, match="UNAVAILABLE"),
    ):
        channel.unary_unary("/Test/Echo")(b"0")


def test_a_server_whose_clock_is_behind_is_waited_for(serve, folders, monkeypatch):
    monkeypatch.setattr(endpoints, "REJECTIONS_BELIEVED", 1)
    with clock_moved(days=30):
        early = folders.worker("a")
    with pytest.raises(UnavailableError, match="its clock"):
        dial(serve(folders.aggregator()), early)


def test_pem_as_an_editor_or_a_yaml_file_leaves_it_serves(serve, folders):
    def edited(folder):
        for path in folder.iterdir():
            path.write_text("\ufeff" + path.read_text().replace("\n", "\r\n  "), "utf-8")
        return folder

    dial(serve(edited(folders.aggregator())), edited(folders.worker("a")))


def test_a_worker_cannot_pose_as_the_server(serve, folders, monkeypatch):
    monkeypatch.setattr(credentials.Credentials, "_check_purpose", lambda *_: None)
    with pytest.raises(InputError, match="is not a server's certificate"):
        dial(serve(folders.worker("localhost")), folders.worker("a"))


def test_a_wrong_host_name_is_not_retried(serve, folders, monkeypatch):
    address = serve(folders.aggregator("fl.invalid"))
    with Proxy({"fl.invalid:443": address, "other.invalid:443": address}) as proxy:
        proxy.export(monkeypatch)
        dial("fl.invalid:443", folders.worker("a"))
        with pytest.raises(InputError, match=r"not for the host name 'other\.invalid'"):
            dial("other.invalid:443", folders.worker("a"))


def test_a_certificate_that_expires_while_in_use_is_not_retried(serve, folders):
    with clock_moved(days=-1000):
        old_server, old_client = folders.aggregator(), folders.worker("old")
    with clock_moved(days=-1000, module=credentials):
        address = serve(old_server)
        valid = write_folder(folders.root / "valid", folders.authority.issue_aggregator(()))
        dialer = Dialer(serve(valid), old_client, False)
    with pytest.raises(InputError, match=r"server at .* has expired"):
        dial(address, folders.worker("a"))
    with pytest.raises(InputError, match=r"certificate in .*old expired on"):
        call(dialer)


def test_a_clock_that_is_behind_is_waited_for(serve, folders):
    with clock_moved(days=30):
        home = folders.aggregator()
    with pytest.raises(UnavailableError, match=r"not valid yet.*clock"):
        dial(serve(home), folders.worker("a"))


def test_both_sides_know_when_their_certificate_expires(folders):
    expected = pytest.approx((datetime.now(UTC) + timedelta(730)).timestamp(), abs=600)
    assert Listener("127.0.0.1:0", folders.aggregator(), False).certificate_expires_at() == expected
    assert Dialer("127.0.0.1:1", folders.worker("a"), False).certificate_expires_at() == expected
    assert Dialer("127.0.0.1:1", None, False).certificate_expires_at() is None


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy"])
@pytest.mark.parametrize("written", ["p%40ss%3A%2F%25+%20%C3%A9", "p@ss:%2F%25+%20é"])
def test_a_password_with_punctuation_reaches_the_proxy(serve, monkeypatch, variable, written):
    with Proxy({"fl.invalid:443": serve()}, password="p@ss:/%+ é") as proxy:
        proxy.export(monkeypatch, f"user:{written}@", variable)
        dial("fl.invalid:443")


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy", "http_proxy", "grpc_proxy"])
def test_loopback_is_dialled_directly(serve, monkeypatch, variable):
    with Proxy({}) as proxy:
        proxy.export(monkeypatch, variable=variable)
        dial(address := serve())
        dial(address.replace("127.0.0.1", "localhost"))
        assert proxy.asked_for == []


def test_a_proxy_s_faults_are_named_without_its_password(monkeypatch):
    def report():
        with pytest.raises(UnavailableError, match=f"through the proxy {proxy.address}") as raised:
            dial("fl.invalid:443")
        whole = "".join(traceback.format_exception(raised.value))
        assert secret not in whole and "dXNlcjpodW50ZXIy" not in whole
        return str(raised.value)

    secret = "hunter2"
    with Proxy({}, password="another") as proxy:
        proxy.export(monkeypatch, f"user:{secret}@")
        assert "user and password (407)" in report()
        proxy.password = secret
        assert "answered 502. It must allow CONNECT to port 443" in report()
    assert "the proxy refused the connection" in report()


@pytest.mark.parametrize(
    "url",
    [
        "socks5://user:4242@proxy.invalid:1080",
        "https://user:4242@proxy.invalid",
        "http://user:4242/x@proxy.invalid",
        "http://user:4242#@proxy.invalid",
        "http://user:4242?@proxy.invalid",
        "http://user:4242@proxy.invalid:port",
        "http://user:4242@[",
    ],
)
def test_a_malformed_proxy_is_refused_without_being_shown(url, monkeypatch):
    monkeypatch.setenv("https_proxy", url)
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(InputError, match="HTTPS_PROXY is not") as raised:
        proxy_for(Address("fl.invalid", 443))
    assert "4242" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("host", "is_direct"),
    [("fl.firm.invalid", True), ("firm.invalid", True), ("192.0.2.7", True), ("x.invalid", False)],
)
def test_no_proxy_takes_domains_and_networks(host, is_direct, monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.invalid:3128")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("NO_PROXY", ".firm.invalid, 192.0.2.0/24")
    assert (proxy_for(Address(host, 443)) is None) == is_direct


def test_both_sides_pick_up_renewed_certificates_and_outlast_a_half_copied_one(
    serve, folders, tmp_path, caplog
):
    home, own = folders.aggregator(), folders.worker("a")
    address, dialer = serve(home), Dialer("127.0.0.1:1", own, False)
    dialer.address, first_expiry = Address.parse(address), dialer.certificate_expires_at()
    call(dialer)
    with clock_moved(days=-10):
        other = Folders(tmp_path / "other").authority
        renewed = {home: other.issue_aggregator(()), own: other.issue_worker("a")}
    for folder, files in renewed.items():
        write_folder(folder, {"tls.key": files["tls.key"]})
    call(dialer)
    assert caplog.text.count("The last good certificate stays in use") == 2
    for folder, files in renewed.items():
        write_folder(folder, files)
    call(dialer)
    dial(address, own)
    assert dialer.certificate_expires_at() < first_expiry

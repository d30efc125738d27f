"""The console's HTTP server: who may read it, and what each of its pages holds."""

import ipaddress
import logging
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import xxhash
from aiohttp import web
from aiohttp.typedefs import Handler
from cryptography import x509
from markupsafe import Markup

from sedna_like.errors import InputError, printable
from sedna_like.hub.board import Board, UnknownJobError
from sedna_like.hub.console.drawing import Drawings, Kind
from sedna_like.hub.view import HubView, JobView
from sedna_like.report.markup import STYLE
from sedna_like.settings.address import Address
from sedna_like.transport.certificates import hosts_of
from sedna_like.transport.endpoints import Listener
from sedna_like.transport.http_server import HttpServer, certificate_of
from sedna_like.transport.loop import in_background

logger = logging.getLogger(__name__)

PAGE_ROWS = 25
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "private, no-cache",
}
_FILES = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}


class _Rows(NamedTuple):
    """One page of a long table, with the links to its neighbours."""

    rows: Sequence[Any]
    first: int
    total: int
    previous: str | None
    next: str | None


class Console:
    """A hub's read-only web pages. Constructing it only validates the settings.

    On loopback it speaks plain HTTP. Beyond loopback it needs the hub's TLS or `insecure`. Under
    TLS it answers only the certificates for which `check_admin` raises no `InputError`.
    """

    def __init__(
        self, board: Board, http: str, check_admin: Callable[[x509.Certificate], None]
    ) -> None:
        settings, address = board.settings, Address.parse(http)
        tls_dir = None if address.is_loopback else settings.tls_dir
        self._listener = Listener(http, tls_dir, settings.insecure)
        self._board, self._check_admin = board, check_admin
        self._hosts = {"localhost", address.host.lower()}
        if not (address.is_loopback or tls_dir):
            self._hosts.add(socket.gethostname().lower())
        self._drawings = Drawings(str(settings.store))
        static = resources.files(__package__) / "static"
        self._files = {name: (static / name).read_text("utf-8") for name in _FILES}
        # The report's own styles come first, so that its parts look here as they do in its file.
        self._files["console.css"] = STYLE + self._files["console.css"]
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            autoescape=True,
            auto_reload=False,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters["with_code"] = _with_code

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        app = web.Application(middlewares=[self._admit])
        app.router.add_get("/", self._overview)
        app.router.add_get("/jobs/{job}", self._job)
        app.router.add_get("/jobs/{job}/report", self._report)
        app.router.add_get("/jobs/{job}/report.html", self._report_file)
        app.router.add_get(f"/static/{{file:{'|'.join(_FILES)}}}", self._file)
        # Callers are refused in `_admit`, which answers with a page and not with JSON.
        server = HttpServer(app, self._listener, lambda _: None, farewell_seconds=0.5)
        address = await server.start()
        try:
            scheme = "https" if self._listener.certificate else "http"
            logger.info("The console is at %s://%s/.", scheme, address)
            yield
        finally:
            await server.stop()
            await self._drawings.close()

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Answer a caller who may read the console, and explain any error in a page."""
        try:
            if "file" not in request.match_info:  # A refusal's page needs its styles too.
                self._check_host(request)
                if certificate := certificate_of(request):
                    self._check_admin(certificate)
            response = await handler(request)
        except UnknownJobError as error:
            response = await self._error(404, "No such job", str(error))
        except InputError as error:
            response = await self._error(403, "The console is closed to you", str(error))
        except web.HTTPMethodNotAllowed:
            advice = (
                "Submit and stop jobs with `sedna-like jobs submit` and `sedna-like jobs stop`."
            )
            response = await self._error(405, "The console is read-only", advice)
            response.headers["Allow"] = "GET, HEAD"
        except web.HTTPNotFound:
            advice = "Check the address. A job's page is at `/jobs/NAME`."
            response = await self._error(404, "No such page", advice)
        except Exception:
            logger.exception("The console's page %s has failed.", printable(request.path))
            advice = "The hub's log says why. Its jobs are not affected."
            response = await self._error(500, "This page has failed", advice)
        response.headers.update(_HEADERS)
        return response

    def _check_host(self, request: web.Request) -> None:
        """Refuse a host name that is not the console's own.

        Another web site can point its own name at this address, and then read the pages through its
        visitor's browser. That is called DNS rebinding, and cannot be done with an IP address.
        """
        given = request.headers.get("Host", "").lower()
        host = (given[1:].partition("]") if given[:1] == "[" else given.partition(":"))[0]
        with suppress(ValueError):
            ipaddress.ip_address(host)
            return
        certificate = self._listener.certificate
        if host.removesuffix(".") not in {
            *self._hosts,
            *(hosts_of(certificate) if certificate else ()),
        }:
            raise InputError(
                f"The console does not answer under the name '{printable(host, 80)}'. Open it by "
                "its IP address, by the name in `--http`, or over HTTPS by a name in the hub's "
                "certificate."
            )

    async def _overview(self, request: web.Request) -> web.Response:
        hub, search = self._board.view(), request.query.get("search", "").strip()
        ended = [job for job in hub.jobs if job.state in ("finished", "stopped")]
        ended.sort(key=lambda job: job.changed_at, reverse=True)
        found = [job for job in ended if search.lower() in job.name.lower()]
        active = [job for job in hub.jobs if job.state not in ("finished", "stopped")]
        # What needs someone's attention comes first, so that it is on a table's first page.
        active.sort(key=lambda job: job.state != "failed")
        sites = sorted(hub.sites, key=lambda site: not site.next_step)
        return await self._page(
            request,
            "overview.html",
            hub=hub,
            counts=Counter(job.state for job in hub.jobs),
            active=_paged(request, "active", active),
            sites=_paged(request, "sites", sites),
            ended=_paged(request, "ended", found),
            search=search,
        )

    async def _job(self, request: web.Request) -> web.Response:
        return await self._about_job(request, "job.html", "curves")

    async def _report(self, request: web.Request) -> web.Response:
        return await self._about_job(request, "report.html", "report")

    async def _about_job(self, request: web.Request, template: str, kind: Kind) -> web.Response:
        hub, job = self._view_of(request)
        drawing = None if job.round is None else self._drawings.latest(job, kind)
        parts = sorted(job.participants, key=lambda each: not (each.is_awaited and each.next_step))
        sites = _paged(request, "sites", parts)
        return await self._page(request, template, hub=hub, job=job, sites=sites, drawing=drawing)

    async def _report_file(self, request: web.Request) -> web.Response:
        _, job = self._view_of(request)
        if job.round is None:
            return await self._error(404, "No report yet", "The job has stored nothing so far.")
        html, error = await self._drawings.current(job, "file")
        if error:
            return await self._error(503, "The report cannot be drawn", error)
        headers = {"Content-Disposition": f'attachment; filename="{job.name}.html"'}
        return web.Response(text=html, content_type="text/html", headers=headers)

    async def _file(self, request: web.Request) -> web.Response:
        if (name := request.match_info["file"]) not in _FILES:
            raise web.HTTPNotFound
        return _unless_unchanged(request, self._files[name], _FILES[name])

    def _view_of(self, request: web.Request) -> tuple[HubView, JobView]:
        hub = self._board.view(request.match_info["job"])
        return hub, hub.jobs[0]

    async def _page(self, request: web.Request, template: str, **values: object) -> web.Response:
        return _unless_unchanged(request, await self._render(template, values), "text/html")

    async def _error(self, status: int, title: str, advice: str) -> web.Response:
        # Without the hub's view, since the caller may be one who must learn nothing of the hub.
        values = {"hub": None, "status": status, "title": title, "advice": advice}
        html = await self._render("error.html", values)
        return web.Response(text=html, status=status, content_type="text/html")

    async def _render(self, template: str, values: dict[str, Any]) -> str:
        # A view never changes, so another thread may read it.
        return await in_background(lambda: self._templates.get_template(template).render(values))


def _unless_unchanged(request: web.Request, text: str, content_type: str) -> web.Response:
    """Return `text`, or the status 304 if the browser has it, as after most of a page's polls."""
    body = text.encode(errors="replace")
    headers = {"ETag": f'"{xxhash.xxh3_128_hexdigest(body)}"'}
    if request.headers.get("If-None-Match") == headers["ETag"]:
        return web.Response(status=304, headers=headers)
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=headers)


def _paged(request: web.Request, table: str, rows: Sequence[Any]) -> _Rows:
    """Return the page of `rows` whose number the query gives as `table`, or the nearest one."""
    last, number = max((len(rows) - 1) // PAGE_ROWS, 0) + 1, 1
    with suppress(ValueError):
        number = min(max(int(request.query.get(table, "")), 1), last)
    previous, following = (
        f"{request.rel_url.update_query({table: each})}#{table}" if 1 <= each <= last else None
        for each in (number - 1, number + 1)
    )
    start = (number - 1) * PAGE_ROWS
    return _Rows(rows[start : start + PAGE_ROWS], start + 1, len(rows), previous, following)


def _with_code(text: str) -> Markup:
    """Escape `text`, and mark the parts between backticks as code."""
    parts = enumerate(text.split("`"))
    return Markup().join(Markup("<code>%s</code>") % part if n % 2 else part for n, part in parts)

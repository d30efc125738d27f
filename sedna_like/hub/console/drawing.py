"""Draw a job's curves and report in a child process, and keep the latest drawings.

Reading a long history and drawing it takes seconds of Python. On a thread, that would compete with
every job's rounds for the interpreter's lock. The child is this module, run as a program. It
answers each line of JSON with a line of JSON, and ends when the hub closes its input or dies.
"""

import asyncio
import json
import logging
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, tostring

from sedna_like.errors import SednaLikeError, printable
from sedna_like.hub.view import JobView

logger = logging.getLogger(__name__)

Kind = Literal["curves", "report", "file"]
"""The curves or an analysis's result, the report's body, or the report as a page of its own."""

MAX_KEPT = 32
DRAWING_SECONDS = 300.0
IDLE_SECONDS = 300.0
"""How long the child stays without work, before it is ended to free its memory."""
RECHECK_SECONDS = 15.0
"""How soon a failed drawing is tried again, and a running job is drawn again without a new round,
since a round's evaluation is stored later than the round."""


class Drawing(NamedTuple):
    """Markup in which all of users' text is escaped, or the reason why there is none."""

    html: str = ""
    error: str = ""


@dataclass
class _Kept:
    """One job's latest drawing of one kind, and the task that is making a newer one."""

    progress: object = None
    """How far the job was when its latest drawing was asked for."""
    drawing: Drawing | None = None
    drawn_at: float = 0.0
    task: asyncio.Task[None] | None = None


class Drawings:
    """The drawings of a store's jobs, made one at a time. Use it only on the event loop."""

    def __init__(self, store: str) -> None:
        self._store = store
        self._kept: dict[tuple[str, Kind], _Kept] = {}
        self._turn = asyncio.Lock()
        self._child: asyncio.subprocess.Process | None = None
        self._idle: asyncio.TimerHandle | None = None

    def latest(self, job: JobView, kind: Kind) -> Drawing | None:
        """Return the last drawing at once, if any. If it is out of date, start on a new one."""
        return self._refreshed(job, kind).drawing

    async def current(self, job: JobView, kind: Kind) -> Drawing:
        """Wait for a drawing of the job as it is now."""
        for _ in range(2):  # The first may have been under way, for an earlier round.
            if task := (kept := self._refreshed(job, kind)).task:
                await asyncio.wait([task])
        return kept.drawing or Drawing(error="The hub has too much to draw. Try again.")

    async def close(self) -> None:
        tasks = [kept.task for kept in self._kept.values() if kept.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        child = self._child
        self._end_child()
        if child:
            await child.wait()

    def _refreshed(self, job: JobView, kind: Kind) -> _Kept:
        key, progress = (job.name, kind), (job.state, job.round)
        kept = self._kept[key] = self._kept.pop(key, _Kept())  # The latest used comes last.
        if len(self._kept) > MAX_KEPT and (task := self._kept.pop(next(iter(self._kept))).task):
            task.cancel()
        may_change = job.state == "running" or (kept.drawing and kept.drawing.error)
        is_old = may_change and time.monotonic() - kept.drawn_at > RECHECK_SECONDS
        if not kept.task and (kept.progress != progress or is_old):
            kept.progress, kept.task = progress, asyncio.create_task(self._draw(kept, *key))
        return kept

    async def _draw(self, kept: _Kept, job: str, kind: Kind) -> None:
        async with self._turn:
            if self._idle:
                self._idle.cancel()
            drawing = None
            try:
                async with asyncio.timeout(DRAWING_SECONDS):
                    drawing = await self._ask(job, kind)
                self._idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._end_child)
            except (OSError, ValueError) as error:
                logger.warning("The process that draws job '%s' has failed: %r", job, error)
            finally:
                if drawing is None:  # Its late answer would pass for that of the next request.
                    self._end_child()
        kept.drawing = drawing or Drawing(error="The drawing has failed. The hub's log says why.")
        kept.drawn_at, kept.task = time.monotonic(), None

    async def _ask(self, job: str, kind: Kind) -> Drawing:
        if self._child is None or self._child.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            self._child = await asyncio.create_subprocess_exec(
                # With -P, no file in the hub's working folder can take the place of a module.
                *(sys.executable, "-P", "-m", __name__),
                stdin=pipe,
                stdout=pipe,
                limit=2**27,
                start_new_session=True,  # Ctrl-C is for the hub.
            )
        assert self._child.stdin and self._child.stdout
        self._child.stdin.write(f"{json.dumps([self._store, job, kind])}\n".encode())
        return Drawing(*json.loads(await self._child.stdout.readline()))

    def _end_child(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(ProcessLookupError):
                child.kill()


def draw(store: str, job: str, kind: Kind) -> str:
    from sedna_like.report import analysis, page
    from sedna_like.report.summary import JobSummary

    summary = JobSummary.read(store, job)
    if kind == "file":
        return page.render([summary])
    body = Element("div")
    if kind == "report":
        body.extend(page.contents([summary])[1])
    elif found := summary.chosen._analysis:
        body.extend(list(analysis.result_of(found, summary.chosen._schema)))
        body[0].tag = "h2"
    else:
        body.extend(list(page.training([summary])))
    # The console's security policy allows no inline style, so a legend's square becomes a shape.
    for square in body.findall(".//span[@style]"):
        colour = square.attrib.pop("style").split()[-1]
        square.tag, square.attrib = "svg", {"viewBox": "0 0 1 1", "aria-hidden": "true"}
        square.append(Element("rect", width="1", height="1", rx="0.2", fill=colour))
    return tostring(body, "unicode", method="html")


def main() -> None:
    if sys.platform != "win32":
        os.nice(5)
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        try:
            drawing = Drawing(html=draw(*json.loads(line)))
        except SednaLikeError as error:
            drawing = Drawing(error=printable(str(error)))
        try:
            print(json.dumps(drawing), file=answers, flush=True)
        except BrokenPipeError:
            os._exit(0)


if __name__ == "__main__":
    main()

"""The bridge inside an ingest-only aggregator.

Ray forgets a batch once it is answered, while part of it may still be held here. So each body is written to
a spool first, and stays there until all that it could hold back has been stored. After a restart the store
says what was written, and the spool supplies the rest.
"""

import contextlib
import hmac
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from obsray.aggregator.ingest.service import Service
from obsray.base.layout import make_private
from obsray.bridge import address, envelopes, tasks, translator
from obsray.bridge.envelopes import Reading
from obsray.bridge.memory import HOLD
from obsray.bridge.translator import WRITER, Output, Translator
from obsray.history import model
from obsray.history.store.snapshot import Snapshot

_SPOOL_SECONDS = 5 * HOLD
_RECALLED_ROWS = 3 * tasks.MOST_ENDED


class Bridge:
    """Turns Ray's requests into stored events. Its lock lets the server's threads and its own take turns."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._folder = make_private(service.folder.private / "ray")
        self._lock = threading.Lock()
        self._translator = Translator()
        self._spool: deque[tuple[float, Path]] = deque()
        self._unstored: deque[tuple[Output, int]] = deque()
        self._ticked = self._heard = time.monotonic()
        self._closing = threading.Event()
        self._recover()
        threading.Thread(target=self._keep_releasing, name="bridge", daemon=True).start()

    def route(self) -> Route:
        return Route(address.PREFIX + "{secret}", self._answer, methods=["GET", "POST"])

    async def _answer(self, request: Request) -> Response:
        given, query = request.path_params["secret"].encode(errors="replace"), request.query_params
        if not hmac.compare_digest(given, address.secret(self._service.config.token).encode()):
            return PlainTextResponse("Wrong secret. Use the URL that `obsray start` printed.", 401)
        try:
            if request.method != "POST":
                job = bytes.fromhex(query.get("job", ""))
                return JSONResponse(await run_in_threadpool(self.progress, query.get("session", ""), job))
            # Ray sends a refused batch again for ever, so one that is malformed is counted, and accepted.
            read = await run_in_threadpool(self.receive, await _body(request))
        except (ValueError, ClientDisconnect):
            return PlainTextResponse("The request is incomplete.", 400)
        except OSError as error:
            return PlainTextResponse(f"The events cannot be stored now: {error}", 503)
        return JSONResponse({"accepted": len(read.envelopes), "skipped": read.skipped, "bad": read.bad})

    def receive(self, body: bytes | None) -> Reading:
        """One request; `None` if it was too large to keep. Raises `OSError` if Ray should send it again."""
        reading = Reading() if body is None else envelopes.read(body)
        if body is None:
            reading.refuse(f"a request was over {envelopes.MAX_BODY >> 20} MiB")
        with self._lock:
            if self._closing.is_set():
                raise OSError("the aggregator is stopping")
            self._store()
            if body is not None and reading.envelopes:
                path = self._folder / f"{time.time_ns()}.json"
                path.write_bytes(body)
                self._take(reading, path)
            if reading.bad:
                self._unstored.append(
                    (Output([translator.gap(reading.bad, reading.problem, time.time_ns())], []), reading.bad)
                )
            self._heard = time.monotonic()
            self._release()
        return reading

    def progress(self, session: str, job: bytes) -> dict[str, Any]:
        """For a driver that is about to exit, and would take its unsent events with it."""
        with self._lock:
            job_id = self._translator.ids(session).derived(job) or ""
            return {
                "unfinished": self._translator.tasks.unfinished(job_id),
                "quiet": time.monotonic() - self._heard,
            }

    def close(self) -> None:
        self._closing.set()
        with self._lock:
            self._release(everything=True)

    def _keep_releasing(self) -> None:
        while not self._closing.wait(0.5):
            with self._lock, contextlib.suppress(OSError):
                if not self._closing.is_set():
                    self._release()

    def _take(self, reading: Reading, path: Path) -> None:
        known = self._translator.first_session
        self._translator.take(reading)
        self._spool.append((time.monotonic(), path))
        if self._translator.first_session != known:
            (self._folder / "session").write_text(self._translator.first_session)

    def _release(self, everything: bool = False) -> None:
        now = time.monotonic()
        # A pause of this process says nothing about what Ray has yet to send.
        elapsed, self._ticked = min(now - self._ticked, 1.0), now
        self._unstored.append((self._translator.release(elapsed, everything), 0))
        self._store()
        while self._spool and (everything or now - self._spool[0][0] > _SPOOL_SECONDS):
            self._spool.popleft()[1].unlink(missing_ok=True)

    def _store(self) -> None:
        while self._unstored:
            (observed, inferred), lost = self._unstored[0]
            for events, is_inferred in ((observed, False), (inferred, True)):
                if events:
                    self._service.submit(WRITER, list(events), inferred=is_inferred, lost=lost)
                    events.clear()
            self._unstored.popleft()

    def _recover(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._translator = Translator((self._folder / "session").read_text())
        recall(self._translator, self._service.snapshot())
        for path in sorted(self._folder.glob("*.json")):
            self._take(envelopes.read(path.read_bytes()), path)


async def _body(request: Request) -> bytes | None:
    """`None` if it is over the limit."""
    body, size = bytearray(), 0
    async for chunk in request.stream():
        size += len(chunk)
        if size <= envelopes.MAX_BODY:
            body += chunk
    return bytes(body) if size <= envelopes.MAX_BODY else None


def recall(into: Translator, snapshot: Snapshot) -> None:
    """All events but those of task attempts that ended long ago."""
    last = snapshot.last("events")
    tasks_from = min(last - _RECALLED_ROWS, snapshot.manifest.open_from or last)
    cursor = 0
    while len(rows := snapshot.read_after("events", cursor, 20_000)):
        cursor = rows["cursor"][-1].as_py()
        wanted = pc.or_(pc.not_equal(rows["entity"], "task"), pc.greater_equal(rows["cursor"], tasks_from))
        for event in model.events_of(rows.filter(pc.and_(wanted, pc.equal(rows["source"], WRITER.source)))):
            into.recall(event)

"""The actor that runs a node's HTTP server."""

import asyncio
import os
import threading
from typing import Any

from obsray.base import current
from obsray.base.lingering import Lingering
from obsray.serve.config import HTTPOptions
from obsray.serve.observability.catalogue import PROXY_DRAIN
from obsray.serve.proxy.app import ProxyApp
from obsray.serve.wire import Route
from obsray.util import metrics
from obsray.wire.ports import NoFreePort, listen_at

BACKLOG = 2048
CLOSE_TIMEOUT_S = 30


class ServeProxy:
    """The actor that runs uvicorn, on a thread of its own, and passes it the routes."""

    def __init__(self, options: HTTPOptions) -> None:
        self._options = options
        self._app = ProxyApp(options)
        self._server: Any = None
        self._port = 0

    async def listen(self, port: int, routes: list[Route]) -> tuple[int, str | None]:
        """The port, or why there is none. Asking again changes nothing."""
        self._app.set_routes(routes)
        if self._server is None:
            try:
                self._serve(port)
            except NoFreePort as error:
                return 0, f"The proxy cannot listen: {error}."
            except OSError as error:
                cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
                what = "with the given TLS files " if self._options.ssl_certfile else ""
                return 0, f"The proxy cannot listen {what}on {self._options.host}:{port}: {cause}."
        return self._port, None

    def _serve(self, port: int) -> None:
        import uvicorn

        from obsray.serve.proxy.protocol import LimitedProtocol

        options, host = self._options, self._options.host or ""
        config = uvicorn.Config(
            Lingering(self._app),
            http=LimitedProtocol,
            interface="asgi3",
            lifespan="off",
            access_log=False,
            log_config=None,
            server_header=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=max(1, round(options.keep_alive_timeout_s)),
            timeout_graceful_shutdown=CLOSE_TIMEOUT_S,
            ws_max_size=options.max_request_body_bytes,
            ssl_keyfile=options.ssl_keyfile,
            ssl_certfile=options.ssl_certfile,
            ssl_keyfile_password=options.ssl_keyfile_password,
            ssl_ca_certs=options.ssl_ca_certs,
        )
        config.load()
        listener = (
            listen_at(host, port, BACKLOG)
            if port
            else current.require_session().node.ports.listen(host, BACKLOG)
        )
        self._port, self._server = listener.getsockname()[1], uvicorn.Server(config)
        # A thread of its own lets uvicorn use uvloop, whatever loop the actor has.
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="http", daemon=True)
        self._thread.start()

    async def set_routes(self, routes: list[Route]) -> None:
        self._app.set_routes(routes)

    async def wait_for_exit(self) -> None:
        """Returns only if the server has stopped."""
        while self._thread.is_alive():
            await asyncio.sleep(5)

    async def stop(self, announce: bool) -> None:
        """Finish the requests in progress. With `announce`, first give load balancers time to turn away."""
        self._app.draining = True
        if self._server is not None:
            await asyncio.sleep(PROXY_DRAIN.get() if announce else 0)
            self._server.should_exit = True
            await asyncio.to_thread(self._thread.join)
        metrics.flush()

"""An HTTP server on loopback that keeps the JSON that is posted to it."""

import contextlib
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.server
        down = self.path in server.down
        if not down:
            server.posts[self.path].append(body)
        self.send_response(503 if down else 200)
        self.end_headers()
        self.wfile.write(self.path.encode())

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def receiving():
    """`posts` has the bodies by path. A path in `down` answers 503, and every answer quotes its path."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.posts, server.down, server.address = (
            defaultdict(list),
            set(),
            f"127.0.0.1:{server.server_port}",
        )
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()

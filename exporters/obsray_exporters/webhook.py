"""`webhook+https://host/path`: each batch is POSTed as a JSON array.

The query belongs to the receiver, so options go in the fragment, which is not sent.
"""

from collections.abc import Mapping

import msgspec

from obsray.events.exporter import Batch, Exporter, TooLarge
from obsray_exporters import options
from obsray_exporters.posting import Poster, Tls, parse_url

_RETRIED = frozenset({408, 425, 429, *range(500, 600)})


class WebhookExporter(Exporter):
    """Posts each signal through a connection of its own."""

    def __init__(self, url: str) -> None:
        parts = parse_url(url.partition("+")[2])
        defaults = {"signals": "events", "timeout": "10", "max_bytes": "1000000", "ca": ""}
        chosen = options.parse(parts.fragment, **defaults, **dict.fromkeys(options.FILTERS, ""))
        self.filters = options.filters(parts.fragment)
        self.signals = options.signals(chosen["signals"])
        self._max_bytes = options.number("max_bytes", chosen["max_bytes"])
        self._timeout = options.number("timeout", chosen["timeout"]) or None
        tls = Tls(chosen["ca"] or None)
        self._posters = {
            signal: Poster(parts, {"content-type": "application/json", "obsray-signal": signal}, tls)
            for signal in self.signals
        }

    def export(self, batch: Batch) -> None:
        body = msgspec.json.encode(batch.records())
        if len(body) > self._max_bytes and len(batch) > 1:
            raise TooLarge(f"over {self._max_bytes} bytes")
        poster = self._posters[batch.signal]
        reply = poster.post(body, self._timeout)
        if not 200 <= reply.status < 300:
            raise poster.failure(reply, _RETRIED, reply.body.decode(errors="replace"))

    def close(self) -> None:
        for poster in self._posters.values():
            poster.close()


def create(url: str, env: Mapping[str, str]) -> Exporter:
    return WebhookExporter(url)

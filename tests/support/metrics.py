"""Reading a running cluster's `/metrics`."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families

OPENMETRICS = "application/openmetrics-text; version=1.0.0"


def metrics_url():
    from obsray.base import current
    from obsray.telemetry import metrics

    metrics.flush()  # A driver writes its own on a timer.
    return current.session.head.metrics_url


def fetch(url, accept="*/*"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, headers={"Accept": accept}), timeout=60) as reply:
        return reply.read().decode()


class Scrape:
    """One reading. With no text, of the connected cluster."""

    def __init__(self, text=None):
        self.text = fetch(metrics_url()) if text is None else text
        self.samples = [it for family in text_string_to_metric_families(self.text) for it in family.samples]

    def series(self, name, /, **labels):
        return [it for it in self.samples if it.name == name and labels.items() <= it.labels.items()]

    def total(self, name, /, **labels):
        """The sum of the matching series, or `None` if there is none."""
        found = self.series(name, **labels)
        return sum(sample.value for sample in found) if found else None

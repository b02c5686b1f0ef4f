"""A real Prometheus that scrapes one address."""

import json
import math
import subprocess
import time
import urllib.error
import urllib.parse

from tests.support.metrics import fetch
from tests.support.ports import free_port
from tests.support.programs import require_program
from tests.support.waiting import wait_until


class Prometheus:
    def __init__(self, folder, metrics_url):
        target = urllib.parse.urlsplit(metrics_url)
        job = {
            "job_name": "any",
            "metrics_path": target.path,
            "static_configs": [{"targets": [target.netloc]}],
        }
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
        (folder / "prometheus.json").write_text(json.dumps(config))
        self._address = f"127.0.0.1:{free_port()}"
        self._started = time.time()
        command = [
            require_program("prometheus"),
            f"--config.file={folder / 'prometheus.json'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={self._address}",
            "--enable-feature=exemplar-storage",
        ]
        with open(folder / "prometheus.log", "w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)

    def close(self):
        self._process.kill()
        self._process.wait()

    def wait_for_scrapes(self, count):
        """Until that many more have succeeded."""
        wanted = self._scrapes() + count
        wait_until(lambda: self._scrapes() >= wanted, 90, "Prometheus to scrape the cluster")

    def answers(self, query):
        """The labels of each series that has had a number, at any time since Prometheus started."""
        series = self._get("query_range", query=query, start=self._started, end=time.time(), step=1)["result"]
        return [
            it["metric"] for it in series if any(math.isfinite(float(value)) for _, value in it["values"])
        ]

    def exemplars(self, query):
        found = self._get("query_exemplars", query=query, start=self._started - 600, end=time.time())
        return [exemplar["labels"] for series in found for exemplar in series["exemplars"]]

    def _scrapes(self):
        try:
            found = self._get("query", query="sum_over_time(up[1h])")["result"]
        except (OSError, AssertionError):
            return 0
        return float(found[0]["value"][1]) if found else 0

    def _get(self, endpoint, **parameters):
        url = f"http://{self._address}/api/v1/{endpoint}?{urllib.parse.urlencode(parameters)}"
        try:
            return json.loads(fetch(url))["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters['query']}: {error.read().decode()}") from None

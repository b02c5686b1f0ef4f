import collections
import functools
import http.client
import re
import threading
import time
import urllib.parse
from pathlib import Path

import httpx

import obsray
from obsray import serve
from obsray.base import current
from tests.support.waiting import wait_until

light = functools.partial(
    serve.deployment, ray_actor_options={"num_cpus": 0}, graceful_shutdown_wait_loop_s=0.1
)
"""A deployment that needs no CPU and stops promptly."""


async def opened(path):
    """In a replica: wait until the test creates this file."""
    import asyncio

    while not Path(path).exists():
        await asyncio.sleep(0.01)


def deployment_status(app, name):
    return serve.status().applications[app].deployments[name]


def wait_for_replicas(app, name, count):
    def settled():
        status = deployment_status(app, name)
        return status.status == "HEALTHY" and status.replica_states == ({"RUNNING": count} if count else {})

    wait_until(settled, what=f"{count} replicas of {name}")


def dashboard(method, path, **options):
    connected = current.session
    base = connected.head.metrics_url.removesuffix("/metrics")
    headers = {"Authorization": f"Bearer {connected.token}"}
    return httpx.request(method, base + path, **{"headers": headers, **options}, trust_env=False, timeout=60)


def samples(name, **labels):
    """The scraped values of a metric, as (labels, value)."""
    found = []
    for inside, value in re.findall(
        rf"^{name}{{(.*)}} (\S+)", dashboard("GET", "/metrics").text, re.MULTILINE
    ):
        own = dict(re.findall(r'(\w+)="([^"]*)"', inside))
        if labels.items() <= own.items():
            found.append((own, float(value)))
    return found


def total(name, **labels):
    return sum(value for _, value in samples(name, **labels))


def spans(trace_id):
    obsray.events.flush()
    return obsray.events.open_history().spans(trace_id=trace_id)


class Load:
    """Steady requests from a few threads, each of whose outcomes is kept."""

    def __init__(self, url, handle=None, threads=3):
        self.answers = collections.Counter()
        self.failures = []
        self._url = urllib.parse.urlsplit(url)
        self._lock = threading.Lock()
        self._done = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=(self._getter(),)) for _ in range(threads)
        ]
        if handle is not None:
            call = lambda: handle.remote(None).result(timeout_s=60)  # noqa: E731
            self._threads.append(threading.Thread(target=self._repeat, args=(call,)))

    def _getter(self):
        connection = http.client.HTTPConnection(self._url.netloc, timeout=60)

        def get():
            connection.request("GET", self._url.path or "/")
            response = connection.getresponse()
            body = response.read().decode()
            assert response.status == 200, f"{response.status} {body}"
            return body

        return get

    def _repeat(self, request):
        while not self._done.is_set():
            try:
                answer = request()
            except Exception as error:
                self.failures.append(repr(error))
                time.sleep(0.1)
            else:
                with self._lock:
                    self.answers[answer] += 1

    def more(self, count=20):
        """Wait for further answers, and return them."""
        with self._lock:
            before = self.answers.copy()

        def fresh():
            with self._lock:
                new = self.answers - before
            return (new.total() >= count or self.failures) and (new,)

        return wait_until(fresh)[0]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()
        assert self.failures == []

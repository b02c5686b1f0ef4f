"""Programs with one fault each, and healthy ones that look suspicious. Each runs until it is told to stop."""

import asyncio
import contextlib
import hashlib
import os
import socket
import subprocess
import sys
import threading
import time

import obsray
from obsray.util import placement_group

MIB = 1 << 20


@obsray.remote(num_cpus=0)
class Hoarder:
    def leak(self, stop):
        self.kept = []
        while not os.path.exists(stop):
            self.kept.append(b"x" * MIB)
            time.sleep(0.25)


@obsray.remote(num_cpus=0)
def fetch_rates(port):
    with socket.create_connection(("127.0.0.1", port)) as peer:
        return peer.recv(1)


@obsray.remote(num_cpus=0)
class Feed:
    async def listen(self, port):
        reader, _writer = await asyncio.open_connection("127.0.0.1", port)
        return await reader.read(1)

    async def doze(self):
        await asyncio.gather(asyncio.sleep(3600), asyncio.sleep(3600))


@obsray.remote(num_cpus=0, max_restarts=-1)
class Fragile:
    def __init__(self, stop):
        if not os.path.exists(stop):
            threading.Timer(2, os._exit, [7]).start()


@obsray.remote(num_cpus=0)
def shard(number, stop):
    while number == 7 and not os.path.exists(stop):
        time.sleep(0.2)


@obsray.remote(num_cpus=0, max_calls=1)
def hash_everything(stop):
    """Its threads are always ready, and so polite that they get only the CPU time that nobody wants."""
    os.nice(19)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    block = bytes(MIB)

    def work():
        while not os.path.exists(stop):
            hashlib.sha256(block).digest()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@obsray.remote(num_cpus=0)
class Collector:
    def collect(self, megabytes):
        self.refs = [obsray.put(bytes(4 * MIB)) for _ in range(megabytes // 4)]


@obsray.remote(num_cpus=0, num_gpus=1)
class Squatter:
    pass


@obsray.remote(num_cpus=0, resources={"licence": 1})
class Licensee:
    pass


@obsray.remote(num_cpus=0, resources={"licence": 1})
def small():
    time.sleep(0.3)


@obsray.remote(num_cpus=0, resources={"licence": 3})
def large():
    pass


@obsray.remote(num_cpus=0)
class Lookup:
    def find(self, key):
        if key % 2:
            raise KeyError(f"no customer {key}")


@obsray.remote(num_cpus=0)
class Model:
    def load(self):
        self.weights = []
        for _ in range(10):
            self.weights.append(b"w" * (30 * MIB))
            time.sleep(0.3)


@obsray.remote(num_cpus=0)
def long_sleep():
    nap = time.sleep
    nap(3600)


@obsray.remote(num_cpus=0)
def patient():
    threading.Event().wait(3600)


@obsray.remote(num_cpus=0)
def uneven(seconds):
    time.sleep(seconds)


@obsray.remote(num_cpus=0)
def download():
    """Always in the same `recv`, which does return."""
    sender = "import sys, time\nwhile True: print(flush=True); time.sleep(0.5)"
    with subprocess.Popen([sys.executable, "-c", sender], stdout=subprocess.PIPE) as child:
        while child.stdout.readline():
            pass


@obsray.remote(num_cpus=0)
def parent():
    obsray.get(long_sleep.remote())


@contextlib.contextmanager
def repeating(action, pause):
    done = threading.Event()

    def loop():
        while not done.wait(pause):
            action()

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def healthy():
    model, feed = Model.remote(), Feed.remote()
    calls = [model.load.remote(), feed.doze.remote(), patient.remote(), download.remote(), parent.remote()]
    return model, feed, calls, placement_group([{"spare": 1}]), [uneven.remote(s) for s in (0.1, 1, 2, 5, 12)]

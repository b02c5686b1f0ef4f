"""A program whose profile is known, since it times itself. It prints what it measured, as JSON."""

import asyncio
import collections
import json
import os
import signal
import subprocess
import sys
import threading
import time

import obsray

spent = collections.Counter()


def timed(function, *args):
    began = time.perf_counter()
    function(*args)
    spent[function.__name__] += time.perf_counter() - began


def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        for _ in range(100):
            pass


def parse(seconds):
    spin(seconds)


def score(seconds):
    spin(seconds)


def rest(seconds):
    time.sleep(seconds)  # the wait


def in_c(count):
    sum(range(count))


def taken():
    found = dict(spent)
    spent.clear()
    return found


@obsray.remote
def phases():
    timed(parse, 0.3)
    timed(rest, 1.0)
    timed(score, 0.5)
    return taken()


@obsray.remote
def brief():
    parse(0.0003)
    score(0.0007)


@obsray.remote
def holds_the_gil():
    timed(in_c, 40_000_000)
    timed(rest, 0.5)
    return taken()


@obsray.remote(max_retries=0)
def killed(in_c_code):
    if in_c_code:
        subprocess.Popen(["sh", "-c", f"sleep 6; kill -9 {os.getpid()}"])
        import ctypes

        ctypes.PyDLL(None).sleep(60)
    timed(rest, 3.0)
    os.kill(os.getpid(), signal.SIGKILL)


@obsray.remote
def leaves_a_thread():
    threading.Thread(target=rest, args=(2,), daemon=True).start()


@obsray.remote
def after_the_thread():
    score(0.1)


@obsray.remote
def spike():
    return len(b"x" * 400_000_000)


@obsray.remote
def after_the_spike():
    pass


@obsray.remote
def delegates():
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.3: pass"], check=True)
    (helper := threading.Thread(target=parse, args=(0.2,))).start()
    helper.join()


@obsray.remote
class Async:
    async def computes(self):
        for _ in range(300):
            score(0.002)
            await asyncio.sleep(0)

    async def waits(self):
        await asyncio.sleep(2.0)

    async def streams(self):
        await asyncio.sleep(1.0)
        yield 1


@obsray.remote(max_concurrency=2)
class Threaded:
    def computes(self):
        parse(0.4)

    def waits(self):
        rest(1.0)


def in_the_driver():
    spin(0.3)


if __name__ == "__main__":
    obsray.init(num_cpus=1)
    deaths = [
        killed.options(name=name, num_cpus=0).remote(name == "killed_in_c")
        for name in ("killed", "killed_in_c")
    ]
    truth = {"phases": obsray.get(phases.remote())}
    time.sleep(1)  # The next call finds the sampler dozing.
    truth["holds_the_gil"] = obsray.get(holds_the_gil.remote())
    obsray.get([spike.remote(), after_the_spike.remote(), delegates.remote()])
    obsray.get([leaves_a_thread.remote(), after_the_thread.options(name="read->clean").remote()])
    obsray.get([brief.remote() for _ in range(6000)])
    overlapping = [Async.options(name="looper").remote(), Threaded.remote()]
    obsray.get([call.remote() for actor in overlapping for call in (actor.waits, actor.computes)])
    obsray.get(list(overlapping[0].streams.remote()))
    obsray.wait(deaths, num_returns=2)
    in_the_driver()
    obsray.shutdown()
    print(json.dumps(truth))

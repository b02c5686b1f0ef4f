"""Faults in programs that use Serve and Data."""

import contextlib
import os
import time

import obsray
from obsray import data, serve
from tests.explain.findings.drills import repeating

EXPECTED = {
    ("ERROR_RATE", "Prices"): ["ZeroDivisionError", "Requests to Shop fail"],
    ("LATENCY", "Search"): ["Requests to Shop spend that time waiting"],
    ("CRASH_LOOP", "Flaky"): ["code 9"],
    ("IDLE_RESERVATION", "Trainer"): ["waits for data", "decode"],
}
FREE = {"ray_actor_options": {"num_cpus": 0}}


@serve.deployment(**FREE)
class Prices:
    def __call__(self):
        return 1 / 0


@serve.deployment(**FREE)
class Search:
    began = None

    def __call__(self):
        self.began = self.began or time.monotonic()
        time.sleep(1 if time.monotonic() - self.began > 8 else 0)


@serve.deployment(**FREE, health_check_period_s=1)
class Flaky:
    def __call__(self):
        os._exit(9)


@serve.deployment(**FREE)
class Shop:
    def __init__(self, **others):
        self.others = others

    async def __call__(self, name):
        return await self.others[name].remote()


def decode(batch):
    time.sleep(1)
    return batch


class Trainer:
    def fit(self):
        for _ in (
            data.range(1000, override_num_blocks=1000)
            .map_batches(decode, batch_size=1, concurrency=1)
            .iter_batches(batch_size=1)
        ):
            pass


def start(stack, port):
    def ask(handle, *args):
        with contextlib.suppress(Exception):
            handle.remote(*args).result(timeout_s=5)

    trainer = obsray.remote(num_cpus=1)(Trainer).remote()
    trainer.fit.remote()
    stack.callback(obsray.kill, trainer)
    serve.start(http_options={"port": port})
    shop = serve.run(Shop.bind(prices=Prices.bind(), search=Search.bind()), name="shop", route_prefix=None)
    flaky = serve.run(Flaky.bind(), name="flaky", route_prefix=None)
    stack.enter_context(repeating(lambda: ask(shop, "prices"), 0.5))
    stack.enter_context(repeating(lambda: ask(shop, "search"), 0.3))
    stack.enter_context(repeating(lambda: ask(flaky), 2))

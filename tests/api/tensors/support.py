import asyncio
import os

import obsray
from obsray.api.tensors.source import own_source
from obsray.experimental import collective, wait_tensor_freed
from tests.support.programs import require_module

require_module("torch")


class Base:
    def make(self, function, *args):
        value = self.last = function(*args)
        return value

    def use(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def is_last(self, value):
        return value is self.last

    def await_free(self, timeout):
        wait_tensor_freed(self.last, timeout)

    def held(self):
        """Values, and the memory files of `shm`."""
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        return len(own_source().held) + sum("obsray-tensors" in link for link in links)

    def pid(self):
        return os.getpid()


@obsray.remote(num_cpus=0, enable_tensor_transport=True)
class Plain(Base):
    @obsray.method(tensor_transport="shm")
    def shared(self, value):
        return value


@obsray.remote(num_cpus=0, enable_tensor_transport=True)
class Async(Base):
    async def awaited(self, function, refs):
        return [function(value) for value in await asyncio.gather(*refs)]


def grouped(*actors, backend="gloo"):
    collective.create_collective_group(list(actors), backend)
    return actors


def made(actor, transport, function, *args):
    return actor.make.options(tensor_transport=transport).remote(function, *args)


def total(*values, **named):
    return sum(float(value.sum()) for value in (*values, *named.values()))

"""A worker process: forked by the fork server, or started afresh as `python -m obsray.runtime.executor.main`."""

import contextlib
import faulthandler
import hmac
import importlib
import os
import re
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

import msgspec

from obsray.base import procfs, system
from obsray.runtime.environments import setup_hook
from obsray.runtime.executor import breakpoints, output
from obsray.runtime.executor.executor import Executor
from obsray.runtime.scheduling import terms
from obsray.runtime.session import log_style
from obsray.runtime.session.session import Session
from obsray.telemetry import setup
from obsray.wire import call_progress
from obsray.wire.messages.leases import NO_PORT, SETUP_FAILED, STACK_SIGNAL, WorkerConfig
from obsray.wire.ports import NoFreePort

_PACKAGE = Path(__file__).parents[2]
_LIBRARY_PATH = re.compile(r".*/obsray/(\w+/path)")
"""A library's folder `path/` holds top-level modules, and a driver may have put it on `sys.path`."""
_decode_config = msgspec.msgpack.Decoder(WorkerConfig).decode
_PRELOADED_NAMES = ("get", "put", "wait", "remote", "get_runtime_context", "exceptions")
"""Asking `obsray` for one of these imports the API, and reads the list of the package's lazy names."""


def preload() -> None:
    """In the fork server: what most workers would otherwise each import or set up."""
    importlib.import_module("obsray.runtime.executor.async_runner")
    for name in _PRELOADED_NAMES:
        getattr(sys.modules["obsray"], name)
    setup.watch_logging()
    hmac.digest(b"", b"", "sha256")  # OpenSSL loads its algorithms at the first handshake.
    sys.path_importer_cache.clear()  # A worker would have to invalidate each entry.


def read_config() -> WorkerConfig:
    """From standard input."""
    return _decode_config(os.pread(0, os.fstat(0).st_size, 0))


def run(config: WorkerConfig) -> NoReturn:
    system.name_process("obsray-worker")
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _enter_environment(config)
    try:
        session = Session(config.worker_id, config.node, config.token, config.job, driver=False)
    except NoFreePort:
        os._exit(NO_PORT)
    session.runtime_env = config.runtime_env
    progress = call_progress.CallProgress(call_progress.map_table(config.progress_path), config.slot)
    executor = Executor(session, progress, config.gpu_ids)
    session.hello.stack_fd = system.memory_file("obsray-stacks")
    faulthandler.enable(2)
    faulthandler.register(STACK_SIGNAL, session.hello.stack_fd)
    session.start()
    executor.sampler.start()
    log_style.apply(session)
    try:
        setup_hook.run()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(SETUP_FAILED)
    session.post(session.raylet.send, session.hello)
    output.capture(session)
    sys.breakpointhook = breakpoints.hook
    try:
        executor.loop.run()
        if executor.actor is not None:
            executor.actor.serve()
    except SystemExit as request:
        with contextlib.suppress(SystemExit):
            executor.ending.exit_from_code(request)
    executor.ending.finish()


def _enter_environment(config: WorkerConfig) -> None:
    """Modules beside the driver's script can be imported, as they can there."""
    with contextlib.suppress(OSError):
        os.chdir(config.cwd or config.job.cwd)
    own = [entry for entry in sys.path if entry not in config.sys_path]
    extra = [entry for entry in config.job.sys_path if entry not in own and entry not in config.sys_path]
    for found in filter(None, map(_LIBRARY_PATH.fullmatch, config.job.sys_path)):
        extra.insert(0, str(_PACKAGE / found[1]))  # On this machine, obsray may be installed somewhere else.
    sys.path[:] = [*config.sys_path, *extra, *own]
    importlib.invalidate_caches()
    # Numeric libraries would each start a thread for every core of the machine, in every worker.
    os.environ.setdefault("OMP_NUM_THREADS", str(config.threads))
    os.environ["OBSRAY_STARTED_BY"] = procfs.mark_of(config.worker_id)
    if config.job.terms.limits:  # A driver that a task starts shares them.
        inherited = msgspec.json.decode(os.environ.get("OBSRAY_JOB_CONFIG") or "{}")
        shared = inherited | terms.for_drivers(config.job.terms)
        os.environ["OBSRAY_JOB_CONFIG"] = msgspec.json.encode(shared).decode()


if __name__ == "__main__":
    run(read_config())

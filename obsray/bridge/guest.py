"""What `import obsray` does in a program that runs on Ray.

`obsray run --engine ray` copies this file and `alias.py` into a package named `obsray`, first on the path.
The interpreter need not have the real one, so nothing is imported but the standard library and Ray.
"""

import atexit
import base64
import contextlib
import functools
import json
import os
import sys
import time
import traceback
import urllib.parse
import urllib.request
from types import ModuleType
from typing import Any

from . import alias

_URL_VARIABLE = "RAY_DASHBOARD_AGGREGATOR_AGENT_EVENTS_EXPORT_ADDR"
_FLUSH = 1.5
"""Seconds in which each of Ray's processes has sent what it holds."""
_LONGEST_WAIT = 15.0

_driver: int | None = None


def activate() -> None:
    events = ModuleType("obsray.events")
    vars(events).update(emit=emit, __getattr__=_reads_history)
    ray: Any = alias.install("obsray", "ray", "this program runs on Ray, which lacks it")
    ray.events = sys.modules["obsray.events"] = events
    ray.init, ray.shutdown = _init(ray.init), _shutdown(ray.shutdown)


def _reads_history(name: str) -> Any:
    raise AttributeError(
        f"on Ray, obsray.events has only emit, not {name}. The obsray command reads the history"
    )


def _init(real: Any) -> Any:
    @functools.wraps(real)
    def init(address: str | None = None, **options: Any) -> Any:
        global _driver
        if (address or os.environ.get("RAY_ADDRESS", "local")) != "local":
            # Workers of a cluster that was already running do not have this folder on their path.
            env = dict(options.get("runtime_env") or {})
            env["py_modules"] = [*env.get("py_modules", ()), os.path.dirname(__file__)]
            options["runtime_env"] = env
        context = real(address, **options)
        _driver = os.getpid()
        # Handlers run last first, and Ray's own ends the job.
        atexit.unregister(_see_off)
        atexit.register(_see_off)
        return context

    return init


def _shutdown(real: Any) -> Any:
    @functools.wraps(real)
    def shutdown(*args: Any, **options: Any) -> Any:
        _see_off()
        return real(*args, **options)

    return shutdown


def _see_off() -> None:
    """Ray drops the last second of events when a driver exits, and never says how the driver ended."""
    import ray

    if _driver != os.getpid() or not ray.is_initialized() or _URL_VARIABLE not in os.environ:
        return
    context = ray.get_runtime_context()
    with contextlib.suppress(OSError, ValueError):
        query = urllib.parse.urlencode({"job": context.get_job_id(), "session": _session()})
        deadline = time.monotonic() + _LONGEST_WAIT
        time.sleep(_FLUSH)
        while time.monotonic() < deadline:
            progress = _request(f"?{query}")
            if progress["quiet"] >= (2 * _FLUSH if progress["unfinished"] else 0.3):
                break
            time.sleep(0.1)
        error = getattr(sys, "last_value", None)
        ending = (
            {"state": "FAILED", "message": "".join(traceback.format_exception(error))}
            if error
            else {"state": "SUCCEEDED"}
        )
        payload = {"jobId": _id(context.get_job_id()), "stateTransitions": [{"timestamp": _now(), **ending}]}
        _send("DRIVER_JOB_LIFECYCLE_EVENT", driverJobLifecycleEvent=payload)


def emit(name: str, /, severity: str = "info", message: str | None = None, **attributes: Any) -> None:
    """As `obsray.events.emit`, with one HTTP request an event. A failure is reported on standard error."""
    import ray

    if severity not in ("debug", "info", "warning", "error"):
        raise ValueError(f"severity must be debug, info, warning or error, not {severity!r}")
    if _URL_VARIABLE not in os.environ or not ray.is_initialized():
        return
    context = ray.get_runtime_context()
    ids = {
        "taskId": None if _driver == os.getpid() else context.get_task_id(), "jobId": context.get_job_id(),
        "nodeId": context.get_node_id(), "workerId": context.get_worker_id(),
    }  # fmt: skip
    event = {
        "name": f"user.{name.removeprefix('user.')}",
        "severity": severity,
        "message": message,
        "attributes": attributes,
    }
    try:
        _send("OBSRAY_USER_EVENT", obsrayUserEvent=event | {key: _id(value) for key, value in ids.items()})
    except OSError as error:
        print(f"obsray: the event {name!r} was not recorded: {error}", file=sys.stderr)


def _session() -> str:
    import ray

    with contextlib.suppress(AttributeError):
        return str(ray.get_runtime_context().get_session_name())
    return ""


def _id(hex_id: str | None) -> str:
    return base64.b64encode(bytes.fromhex(hex_id or "")).decode()


def _now() -> str:
    seconds, fraction = divmod(time.time_ns(), 10**9)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{fraction:09d}Z"


def _send(event_type: str, **payload: Any) -> None:
    envelope = {"eventType": event_type, "timestamp": _now(), "sessionName": _session(), **payload}
    _request("", json.dumps([envelope], allow_nan=False).encode())


def _request(query: str, body: bytes | None = None) -> Any:
    request = urllib.request.Request(
        os.environ[_URL_VARIABLE] + query, body, {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10) as response:
        return json.load(response)

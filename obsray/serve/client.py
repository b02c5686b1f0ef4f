"""Starting the controller, and asking it things from a driver."""

import os
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any

import obsray
from obsray.base.resources import HEAD_LABEL
from obsray.base.terminal import safe
from obsray.serve import wire
from obsray.serve.config import HTTPOptions
from obsray.serve.control.controller import ServeController
from obsray.serve.control.records import Settings
from obsray.serve.control.runner import UNLIMITED
from obsray.serve.exceptions import RayServeException
from obsray.serve.observability.catalogue import PACK
from obsray.serve.routing.link import NOT_RUNNING, ControllerLink
from obsray.serve.schema import ApplicationStatus, VersionOverview
from obsray.serve.spec import Build

RESTART_WAIT_S = 60.0
"""How long a call goes on trying while the controller keeps dying."""
TELL_AFTER_S = 3.0


class NotRunning(RayServeException):
    def __init__(self) -> None:
        super().__init__(f"{NOT_RUNNING} Call serve.run() or serve.start() first.")


def connect() -> None:
    if not obsray.is_initialized():
        obsray.init(namespace=wire.NAMESPACE)


def ask(method: str, *args: Any) -> Any:
    """Every call to the controller may be repeated, so one that its death cut short is."""
    deadline = None
    while True:
        if not obsray.is_initialized() or (controller := wire.find_controller()) is None:
            raise NotRunning
        try:
            return obsray.get(getattr(controller, method).remote(*args))
        except obsray.exceptions.RayActorError as error:
            deadline = deadline or time.monotonic() + RESTART_WAIT_S
            if time.monotonic() > deadline or wire.find_controller() is None:
                raise RayServeException(f"Serve's controller has died: {error}") from error
            time.sleep(0.1)


def start(http: HTTPOptions | None) -> None:
    """`None` takes whatever is running, or the defaults."""
    connect()
    created = wire.find_controller() is None
    if created:
        _create_controller(http or HTTPOptions())
    settings, fault = ask("ready")
    if fault and created:
        shutdown()
        raise RayServeException(f"{fault} Choose another with serve.start(http_options={{'port': ...}}).")
    if http is not None and http != settings.http:
        warnings.warn(
            "Serve is already running with other HTTP options. They stay until it is shut down.",
            stacklevel=3,
        )


def _create_controller(http: HTTPOptions) -> None:
    settings = Settings(id=os.urandom(8).hex(), http=http, pack=PACK.get())
    obsray.remote(enable_task_events=False)(ServeController).options(
        name=wire.CONTROLLER,
        namespace=wire.NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        num_cpus=0,
        max_restarts=-1,
        max_concurrency=UNLIMITED,
        label_selector={HEAD_LABEL: "true"},
    ).remote(settings)


def _granted(method: str, *args: Any) -> Any:
    if isinstance(answer := ask(method, *args), str):
        raise RayServeException(answer)
    return answer


def deploy(builds: Sequence[Build], exclusive: bool = False) -> dict[str, int]:
    """Returns the number of each application's version."""
    return _granted("deploy", list(builds), exclusive)  # type: ignore[no-any-return]


def roll_back(name: str, number: int | None) -> int:
    return _granted("roll_back", name, number, os.urandom(8).hex())  # type: ignore[no-any-return]


def versions(name: str) -> list[VersionOverview]:
    return _granted("versions", name)  # type: ignore[no-any-return]


def wait_until_running(name: str, number: int) -> None:
    """No time limit: a model may take long to load, or a node to arrive. The reason is printed."""
    began, known = time.monotonic(), None
    while (found := ask("follow", name, number, known)) is not None:
        state, message = found
        if state is ApplicationStatus.RUNNING:
            return
        if state is ApplicationStatus.DEPLOY_FAILED:
            raise RuntimeError(f"Deploying application {name} failed: {message}")
        if found != known and " replicas " in message and time.monotonic() - began >= TELL_AFTER_S:
            print(safe(f"Application {name!r} is not up yet. {message.splitlines()[0]}"), file=sys.stderr)
        known = found
    raise RuntimeError(f"Application {name!r} was deleted before it was running.")


def wait_until_deleted(name: str) -> None:
    known = None
    while (known := ask("follow", name, None, known)) is not None and known[0] is ApplicationStatus.DELETING:
        pass


def shutdown() -> None:
    if obsray.is_initialized() and (controller := wire.find_controller()) is not None:
        ask("shutdown")
        obsray.kill(controller)
    ControllerLink.close_current()

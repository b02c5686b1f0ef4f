"""`init` and `shutdown`."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from obsray.base import addresses, current, exit_status, html_tables, ids, layout, settings
from obsray.base.layout import NodeInfo
from obsray.runtime.environments import spec
from obsray.runtime.node import launch
from obsray.runtime.node.options import LOOPBACK, NodeOptions, sinks_digest
from obsray.runtime.scheduling import terms
from obsray.runtime.session import reloading, unwinding
from obsray.wire.messages.base import LogStyle

if TYPE_CHECKING:
    from obsray.api.job_config import JobConfig
    from obsray.runtime.session.session import Session
    from obsray.wire.messages import base

# Options of Ray's that only tune its own internals.
_IGNORED = frozenset({
    "_enable_object_reconstruction", "_node_name", "_plasma_directory", "_redis_max_memory",
    "_redis_password", "_redis_username", "_skip_env_hook", "_system_config", "_temp_dir",
    "_driver_object_store_memory",
    "configure_logging", "logging_format", "logging_level",
})  # fmt: skip

_lock = threading.RLock()
_own_node: tuple[NodeInfo, layout.ClusterFolder] | None = None


class LoggingConfig(msgspec.Struct, kw_only=True):
    """Gives the root logger of the driver and of each worker a level, and a handler that writes TEXT or JSON."""

    encoding: str = "TEXT"
    log_level: str | int = "INFO"
    additional_log_standard_attrs: list[str] = []

    def __post_init__(self) -> None:
        if self.encoding not in ("TEXT", "JSON"):
            raise ValueError(f"encoding must be 'TEXT' or 'JSON', not {self.encoding!r}")
        if not isinstance(self.log_level, int) and self.log_level not in logging.getLevelNamesMapping():
            raise ValueError(
                f"log_level must be a level of `logging`, such as 'INFO', not {self.log_level!r}"
            )


def _log_style(config: LoggingConfig | Mapping[str, Any]) -> LogStyle:
    config = config if isinstance(config, LoggingConfig) else LoggingConfig(**config)
    level = (
        config.log_level
        if isinstance(config.log_level, int)
        else logging.getLevelNamesMapping()[config.log_level]
    )
    return LogStyle(config.encoding == "JSON", level, list(config.additional_log_standard_attrs))


class RayContext(Mapping[str, Any]):
    """What `init` returns. As a context manager, it shuts down at the end."""

    def __init__(self, session: "Session") -> None:
        self.dashboard_url = session.head.dashboard_url and session.head.dashboard_url.partition("://")[2]
        self.python_version = sys.version.split()[0]
        self.address_info = {
            "address": session.remote_address or session.head.address,
            "gcs_address": session.head.address,
            "cluster_id": session.head.cluster_id,
            "node_id": session.node.node_id,
            "node_ip_address": session.node.host,
            "session_dir": str(session.folder.history),
            "webui_url": self.dashboard_url,
            "metrics_url": session.head.metrics_url,
        }

    def __getitem__(self, key: str) -> Any:
        return self.address_info[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.address_info)

    def __len__(self) -> int:
        return len(self.address_info)

    def __repr__(self) -> str:
        return f"RayContext(address={self['address']!r}, dashboard_url={self.dashboard_url!r})"

    def _repr_html_(self) -> str:
        """Without the token, since notebooks are passed around."""
        rows = [
            ["Cluster", self["cluster_id"]], ["Address", self["address"]], ["Python", self.python_version],
            ["Dashboard", f"http://{self.dashboard_url}" if self.dashboard_url else "turned off"],
            ["History", self["session_dir"]],
        ]  # fmt: skip
        return html_tables.table([], rows, "`obsray status` prints a link that logs in to the dashboard.")

    def __enter__(self) -> "RayContext":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _shut_down(error)

    def disconnect(self) -> None:
        shutdown()


def is_initialized() -> bool:
    """Whether this process is connected to a cluster."""
    return current.session is not None


def ensure_session() -> "Session":
    """The current session. The first use of the API starts one."""
    if (session := current.session) is None:
        with _lock:
            if current.session is None:
                init()
            return ensure_session()
    return session


def init(
    address: str | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    object_store_memory: float | None = None,
    ignore_reinit_error: bool = False,
    include_dashboard: bool | None = None,
    dashboard_host: str = LOOPBACK,
    dashboard_port: int | None = None,
    job_config: "JobConfig | None" = None,
    log_to_driver: bool | None = None,
    logging_config: LoggingConfig | Mapping[str, Any] | None = None,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    object_spilling_directory: str | None = None,
    **more: Any,
) -> RayContext:
    """Join a cluster, or start one on this machine that ends with this process.

    `address` is `host:port`, `"auto"` for the cluster on this machine, or `"local"` for a new one. With
    `ray://host:port`, this machine runs no node and needs only that port. Without an address: `OBSRAY_ADDRESS`,
    else the cluster that `obsray start` began here, else a new one.
    """
    memory, host = more.pop("_memory", None), more.pop("_node_ip_address", None) or LOOPBACK
    for name in more.keys() - _IGNORED:
        if more[name]:
            raise ValueError(f"obsray.init does not support the option {name!r}")
    if namespace is not None and (not isinstance(namespace, str) or not namespace):
        raise ValueError(f"namespace must be a string that is not empty, not {namespace!r}")
    options = NodeOptions(
        num_cpus=num_cpus, num_gpus=num_gpus, resources=dict(resources or {}), labels=dict(labels or {}), host=host,
        object_store_memory=None if object_store_memory is None else int(object_store_memory),
        memory=None if memory is None else int(memory), include_dashboard=include_dashboard is not False,
        dashboard_host=dashboard_host, dashboard_port=dashboard_port, spill_folder=object_spilling_directory,
        parent_pid=os.getpid(), remote_drivers=False,
    )  # fmt: skip
    with _lock:
        if (session := current.session) is not None:
            if ignore_reinit_error:
                return RayContext(session)
            raise RuntimeError(
                "obsray.init() was called twice. Call shutdown() first, or pass ignore_reinit_error=True"
            )
        # A submitted job's config comes in the environment, and `init`'s arguments go on top.
        submitted = msgspec.json.decode(os.environ.get("OBSRAY_JOB_CONFIG") or "{}")
        own_env = spec.validate(runtime_env or (job_config.runtime_env if job_config else None))
        env = spec.merge(spec.validate(submitted.get("runtime_env")), own_env)
        namespace = namespace or (job_config.ray_namespace if job_config else None)
        paths = (job_config.code_search_path if job_config else None) or []
        style = None if logging_config is None else _log_style(logging_config)
        metadata = {str(k): str(v) for k, v in ((job_config.metadata if job_config else None) or {}).items()}
        asked = (job_config.priority, job_config.max_resources) if job_config else (0, None)
        job_terms = terms.of_driver(*asked, submitted)
        try:
            connect = _way_in(address, options)
            from obsray.runtime.session import driver

            session = connect(driver.new_job(namespace, paths, log_to_driver is not False, style, job_terms))
            driver.start_job(session, env, submitted.get("submission_id"), metadata)
            reloading.watch(session, env)
            _greet(session)
            return RayContext(session)
        except BaseException:
            _shut_down(None)
            raise


def _way_in(address: str | None, options: NodeOptions) -> "Callable[[base.JobConfig], Session]":
    """What connects a job: through a node on this machine, or through a proxy on the head."""
    sized = (
        options.num_cpus,
        options.num_gpus,
        options.object_store_memory,
        options.resources or options.labels or None,
    )
    sets_size = any(each is not None for each in sized)
    address = address or settings.ADDRESS.get() or (None if sets_size else current.forked_from)
    if address and (heads := addresses.behind_remote(address)):
        if sets_size:
            raise _cannot_size(address)
        from obsray.runtime.remote import session as remote

        tokens = (launch.find_token(head) for head in heads)
        return partial(remote.connect, address, next(filter(None, tokens), ""))
    node = _find_node(address, options, sets_size)
    from obsray.runtime.session import driver

    token = (None if _own_node else settings.TOKEN.get()) or launch.folder_of(node).token() or ""
    return partial(driver.connect, node.raylet_address, token)


def _cannot_size(address: str) -> ValueError:
    return ValueError(
        f"a cluster is running at {address}, and joining it cannot set num_cpus, num_gpus, resources, labels "
        "or object_store_memory. Leave them out, or pass address='local' for a cluster of your own"
    )


def _find_node(address: str | None, options: NodeOptions, sets_size: bool) -> NodeInfo:
    """A node on this machine to join through, started for the purpose if there is none."""
    global _own_node
    if address in (None, "auto"):
        nodes = [
            node
            for node in layout.running_nodes()
            if (node.raylet_address or node.standby) and (node.detached or address)
        ]
        newest = max(nodes, key=lambda node: (node.detached, node.supervisor_birth), default=None)
        if newest is None and address == "auto":
            raise ConnectionError(
                "no obsray cluster is running on this machine. Start one with `obsray start --head`"
            )
        address = newest.head.addresses if newest else "local"
    assert address is not None
    if address != "local":
        address = addresses.joinable(address)
        if "://" in address:
            raise ValueError(f"{address!r} is not a head's address. Give HOST:PORT, or ray://HOST:PORT")
        if sets_size:
            raise _cannot_size(address)
        if local := launch.node_for_driver(address):
            return local
        host = (options.host == LOOPBACK and launch.host_of_nodes(address)) or options.host
        options = msgspec.structs.replace(
            options, address=address, host=host, num_cpus=0, num_gpus=0, memory=0
        )
    try:
        node = launch.start_node(options, meanwhile=_import_the_runtime)
    except launch.NodeStartError as error:
        raise (ValueError if address == "local" else ConnectionError)(str(error)) from None
    _own_node = (node, launch.folder_of(node))
    return node


def _import_the_runtime() -> None:
    """It takes a while, so `init` does it while the node starts."""
    import obsray.runtime.session.driver  # noqa: F401


def _greet(session: "Session") -> None:
    facts, token = session.node, session.token
    if (own := sinks_digest()) and own != facts.head.sinks:
        launch.warn(
            "this driver's OTEL_EXPORTER_OTLP_*, OBSRAY_EXPORTERS or OBSRAY_NOTIFY settings are not used: "
            "sinks are the head's"
        )
    if (
        _own_node is not None
        and facts.node_id == facts.head.node_id
        and facts.head.dashboard_url
        and sys.stderr.isatty()
    ):
        launch.warn(
            f"cluster {ids.short(facts.head.cluster_id)}; dashboard at {facts.head.dashboard_url}/?token={token}"
        )


def shutdown(*, wait_for_processes: bool = True) -> None:
    """Leave the cluster, and stop it if `init` started it. Afterwards the history has everything."""
    is_exiting = not threading.main_thread().is_alive()  # The caller is an `atexit` function, say.
    _shut_down(unwinding.passing_exception() or (_fatal_exception() if is_exiting else None))


def _fatal_exception() -> BaseException | None:
    interactive = hasattr(sys, "ps1") or "IPython" in sys.modules or "pytest" in sys.modules
    return None if interactive else getattr(sys, "last_value", None) or exit_status.fatal()


def _shut_down(error: BaseException | None) -> None:
    global _own_node
    with _lock:
        session = current.session
        if session is not None and session.executor is not None:
            return
        is_heard = True
        try:
            if session is not None:
                from obsray.runtime.session import driver

                is_heard = driver.leave(session, error)
        finally:
            own, _own_node = _own_node, None
            if own is not None and not is_heard and own[0].head.resumable:
                launch.retire_node(own[0])
            elif own is not None:
                launch.stop_node(*own)


def _at_exit() -> None:
    _shut_down(_fatal_exception())


def _after_fork() -> None:
    global _own_node, _lock
    _own_node, _lock = None, threading.RLock()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)

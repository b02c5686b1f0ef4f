"""From a node's options to what it will be: its resources, its addresses and its folders."""

import contextlib
import importlib.util
import ipaddress
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from obsray.base import (
    addresses,
    daemon,
    hosts,
    ids,
    layout,
    leadership,
    procfs,
    resources,
    settings,
    system,
    versions,
)
from obsray.base.layout import ClusterFolder, ClusterInfo, HeadInfo
from obsray.history.archive import location
from obsray.runtime.gcs.succession import Charter, Enrolment, Succession
from obsray.runtime.node import accelerators, local_disk
from obsray.runtime.node.options import NodeOptions, NodeStartError, sinks_digest
from obsray.runtime.scheduling import labels
from obsray.telemetry.catalogue import archive
from obsray.telemetry.catalogue.history import SIDE_MEMORY, SIDE_TIMEOUT
from obsray.telemetry.catalogue.incidents import NOTIFY, POST_MORTEM
from obsray.wire import tls
from obsray.wire.endpoint import join_host, split_host
from obsray.wire.messages.base import NodeView
from obsray.wire.ports import NoFreePort, Ports, tcp_socket

T = TypeVar("T")

_SHORTEST_LEASE = 1.0
_ACCELERATOR = "accelerator_type:"
_STORE_SHARE = 0.3
_LARGEST_STORE = 200 * 10**9
_SMALLEST_STORE = 1 << 20


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback
    except OSError as error:
        raise NodeStartError(f"cannot resolve the host {host!r}: {error.strerror}") from None


def _is_on_this_machine(address: str) -> bool:
    return is_loopback(split_host(address)[0])


def _reachable_host(host: str) -> str:
    """What other nodes are told. A wildcard is not an address, so it stands for this machine's first."""
    if host not in ("0.0.0.0", "::"):
        return "127.0.0.1" if host == "localhost" else host
    import psutil

    found = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    return next(
        (e.address for e in found if e.family == socket.AF_INET and not is_loopback(e.address)), "127.0.0.1"
    )


def _bind(host: str, port: int, flag: str) -> socket.socket:
    sock = tcp_socket(host)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        sock.bind((host, port))
    except (OSError, OverflowError) as error:
        sock.close()
        raise NodeStartError(
            f"cannot listen on {join_host(host, port)}: {error}. Choose another with {flag}"
        ) from None
    return sock


def _reserve_gcs_port(options: NodeOptions) -> socket.socket:
    if options.port is None:
        with contextlib.suppress(NodeStartError, OSError):
            sock = _bind(options.host, options.default_port, "--port")
            if options.state and options.default_port:
                sock.listen()  # Until the plan is made: a second head that starts meanwhile must find it taken.
            return sock
    return _bind(options.host, options.port or 0, "--port")


def _reserve_other_port(ports: Ports, host: str) -> socket.socket:
    try:
        return ports.reserve(host)
    except NoFreePort as error:
        raise NodeStartError(f"the node has too few ports: {error}. Widen the range") from None
    except OSError as error:
        raise NodeStartError(f"cannot listen on {host}: {error}. Choose another with --host") from None


def _listen_for_http(options: NodeOptions) -> socket.socket:
    host, flag = options.dashboard_host or options.host, "--dashboard-port (dashboard_port)"
    if options.dashboard_port is None:
        with contextlib.suppress(NodeStartError, OSError):
            (sock := _bind(host, options.default_dashboard_port, flag)).listen(1024)
            return sock
    (sock := _bind(host, options.dashboard_port or 0, flag)).listen(1024)
    return sock


class Plan:
    """What the supervisor settles before it starts any process, and what its forked children inherit."""

    def __init__(self, options: NodeOptions) -> None:
        resumed = None
        if options.resume is not None and not options.state:
            from obsray.runtime.node import resuming  # Workers, which are forked later, need no SQLite.

            resumed = resuming.find(options)
        self.options = options = resumed.options if resumed else options
        self.succession: Succession | None = resumed.succession if resumed else None
        """Set if this head carries on a cluster that another began."""
        self.active: HeadInfo | None = None
        """The head that has the lease, while this one stands by."""
        self._started = time.time_ns()
        self.node_id = ids.random_id()
        """Names this node's folders, for as long as the supervisor runs."""
        self._fresh_id = ""
        self.host = _reachable_host(options.host)
        self.warnings: list[str] = []
        self.ports = Ports.between(options.min_worker_port, options.max_worker_port)
        self.http: socket.socket | None = None
        self.reserved: list[socket.socket] = []
        """Bound and never listened on: they keep a daemon's port free for it while it restarts."""
        self.inbox, self.to_supervisor = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.to_supervisor.setblocking(False)
        self.to_dashboard, self.from_aggregator = socket.socketpair()
        self.private_sockets = [self.inbox, self.to_supervisor, self.to_dashboard, self.from_aggregator]
        """Held by the supervisor for some daemons, and closed in the others."""
        self.exporters: list[str] = []
        """The roles of the side processes that the plug-in sinks need."""
        self.notify = os.environ.pop(NOTIFY.variable, "").strip() * self.is_head
        """Only the watcher is given these URLs, so no task or submitted job can print them."""
        self.archive = _take_archive() * self.is_head
        self._measure()
        for setting in (settings.MAX_FRAME, settings.NODE_TIMEOUT, settings.GCS_TIMEOUT, settings.DRAIN_DEADLINE,
                        settings.WORKER_IDLE, settings.WORKER_START_TIMEOUT, settings.MEMORY_THRESHOLD,
                        settings.EXIT_DEADLINE, settings.TIMEOUT_GRACE, SIDE_MEMORY, SIDE_TIMEOUT,
                        POST_MORTEM):  # fmt: skip
            setting.get()
        if tls.files() is None and not is_loopback(options.host):
            self.warnings.append(
                f"listening on {options.host} without TLS: whoever can read the network can read the cluster's "
                "data and its token. Set OBSRAY_TLS_CA, OBSRAY_TLS_CERT and OBSRAY_TLS_KEY."
            )
        if options.address is None:
            self.token, self.head = settings.TOKEN.get() or ids.random_id(32), self._found_cluster()
        else:
            self.token, self.head = self._join_cluster(options.address)
        self._settle_ports()
        if resumed:
            self._carry_on(resumed.previous.cluster_id, resumed.token)
        elif options.state:
            self._enrol(options.state)
        self.folder = ClusterFolder(layout.home() / self.head.cluster_id)
        chosen = local_disk.chosen_spill_folder(options.spill_folder, self.node_id)
        self.local_folder = self._make_folders()
        self.spill_folder = chosen or self.local_folder / "spill"

    @property
    def raylet_id(self) -> str:
        """The node that the raylet is in the cluster."""
        return self._fresh_id or self.node_id

    def choose_fresh_raylet_id(self) -> None:
        """A node that has died stays dead, so the head's next raylet joins as another."""
        self._fresh_id = ids.random_id()

    @property
    def is_head(self) -> bool:
        return self.options.address is None

    def take_over(self, succession: Succession) -> None:
        """A standby has won the lease."""
        succession.dead_nodes = self.folder.nodes_that_died_here()
        self.succession, self.active = succession, None
        self.head = msgspec.structs.replace(self.head, epoch=succession.epoch)
        self._declare_head()

    def view(self) -> NodeView:
        total = resources.to_units(
            {**self.amounts, f"node:{self.host}": 1, "node:__internal_head__": self.is_head}
        )
        all_labels = {**self.options.labels, labels.NODE_ID: self.raylet_id}
        if self.is_head:
            all_labels[labels.HEAD] = "true"
        if self._accelerator:
            all_labels[labels.ACCELERATOR_TYPE] = self._accelerator
        return NodeView(
            self.raylet_id,
            total,
            dict(total),
            all_labels,
            host=self.host,
            hostname=socket.gethostname(),
            head=self.is_head,
        )

    def _measure(self) -> None:
        options, visible = self.options, procfs.gpu_ids()
        labels.check(options.labels, selector=False)
        for name in {"CPU", "GPU", "memory", "object_store_memory"} & options.resources.keys():
            raise NodeStartError(f"resources cannot hold {name!r}: it has an option of its own")
        gpus = len(visible) if options.num_gpus is None else options.num_gpus
        if gpus != int(gpus):
            raise NodeStartError(f"num_gpus must be a whole number, not {gpus}")
        if "CUDA_VISIBLE_DEVICES" not in os.environ:
            visible = [str(index) for index in range(int(gpus))]
        elif gpus > len(visible):
            raise NodeStartError(f"num_gpus is {gpus:g}, but CUDA_VISIBLE_DEVICES names only {len(visible)}")
        self.gpu_ids = visible[: int(gpus)]
        self._accelerator = options.labels.get(labels.ACCELERATOR_TYPE) or next(
            (name.removeprefix(_ACCELERATOR) for name in options.resources if name.startswith(_ACCELERATOR)),
            "",
        )
        if self.gpu_ids and not self._accelerator:
            # In a child, so that no daemon or worker is forked from a process that has loaded the driver.
            self._accelerator = in_child(lambda: accelerators.detect(self.gpu_ids) or "", str)
        limit = procfs.Memory().limit
        self.store_size = options.object_store_memory or min(int(limit * _STORE_SHARE), _LARGEST_STORE)
        if self.store_size < _SMALLEST_STORE:
            raise NodeStartError(
                f"object_store_memory must be at least {_SMALLEST_STORE} bytes, not {self.store_size}"
            )
        self.amounts = {
            "CPU": procfs.cpu_count() if options.num_cpus is None else options.num_cpus,
            "GPU": gpus,
            "memory": max(0, limit - self.store_size) if options.memory is None else options.memory,
            "object_store_memory": self.store_size,
            **({_ACCELERATOR + self._accelerator: 1} if self._accelerator and gpus else {}),
            **options.resources,
        }
        for name, amount in self.amounts.items():
            if amount < 0:
                raise NodeStartError(f"the amount of {name} cannot be negative")

    def _found_cluster(self) -> HeadInfo:
        options = self.options
        if any(name.startswith(("OTEL_", "OBSRAY_EXPORT")) for name in os.environ):
            self.exporters = _check(daemon.SINK_CHECK, "the sinks' settings")
        if self.notify:
            _check(daemon.NOTIFY_CHECK, NOTIFY.variable, **{NOTIFY.variable: self.notify})
        self.reserved = [_reserve_gcs_port(options)]
        self.http = _listen_for_http(options)
        others = msgspec.structs.replace(self.ports, kept=(self.reserved[0].getsockname()[1],))
        self.reserved.append(_reserve_other_port(others, self.host))
        gcs, aggregator = (join_host(self.host, sock.getsockname()[1]) for sock in self.reserved)
        self.gcs_bind = join_host(options.host, self.reserved[0].getsockname()[1])
        web_host = _reachable_host(options.dashboard_host or self.host)
        url = f"http://{join_host(web_host, self.http.getsockname()[1])}"
        # The port takes both kinds of connection, but the certificate is only known to name the node's own address.
        scheme = "https" if tls.files() and web_host == self.host else "http"
        dashboard = url.replace("http", scheme, 1) if options.include_dashboard else None
        sinks = sinks_digest(os.environ | {NOTIFY.variable: self.notify})
        return HeadInfo(
            ids.random_id(), self.node_id, gcs, aggregator, dashboard, f"{url}/metrics", sinks,
            resumable=options.detached and not options.ingest_only, shared=bool(options.state),
            tls=tls.files() is not None,
        )  # fmt: skip

    def _carry_on(self, cluster_id: str, token: str) -> None:
        epoch = self.succession.epoch if self.succession else self.head.epoch
        self.token, self.head = token, msgspec.structs.replace(self.head, cluster_id=cluster_id, epoch=epoch)

    def _enrol(self, url: str) -> None:
        if settings.HEAD_LEASE.get() < _SHORTEST_LEASE:
            raise NodeStartError(f"{settings.HEAD_LEASE.variable} must be at least {_SHORTEST_LEASE:g}s")
        if importlib.util.find_spec("psycopg") is None:
            raise NodeStartError("--state needs psycopg: pip install 'obsray[postgres]'")
        own = Charter(self.head.cluster_id, self.token, self._started, versions.OBSRAY, versions.PYTHON)

        def enrol() -> Enrolment:
            from obsray.runtime.node import standby

            return standby.enrol(url, own, self.head, must_exist=self.options.resume is not None)

        found = in_child(enrol, Enrolment)
        self.succession, self.active, self._started = found.succession, found.active, found.charter.started
        self._carry_on(found.charter.cluster_id, found.charter.token)
        if self.active:
            self.active.others = [self.head.address]
        elif self.succession:
            self.succession.dead_nodes = ClusterFolder(
                layout.home() / self.head.cluster_id
            ).nodes_that_died_here()
        with contextlib.suppress(OSError):
            self.reserved[0].shutdown(socket.SHUT_RD)  # If it listened, it now only holds the port.

    def _join_cluster(self, address: str) -> tuple[str, HeadInfo]:
        token = self.options.token or settings.TOKEN.get()
        if not token:
            raise NodeStartError(
                f"no cluster of this OBSRAY_HOME is running at {address}. If its head is elsewhere, set OBSRAY_TOKEN"
            )
        if is_loopback(self.host) and not any(map(_is_on_this_machine, addresses.split(address))):
            raise NodeStartError(
                f"to join {address}, give --host: an address of this machine that its nodes can reach"
            )
        _bind(self.host, 0, "--host").close()
        return token, in_child(lambda: _ask_head(address, token), HeadInfo)

    def _settle_ports(self) -> None:
        if self.is_head:
            self.head = msgspec.structs.replace(self.head, worker_ports=(self.ports.first, self.ports.last))
        first, last = (self.ports.first, self.ports.last) if self.ports.first else self.head.worker_ports
        daemons = map(addresses.host_and_port, (self.head.address, self.head.aggregator_address))
        self.ports = Ports(first, last, tuple(place[1] for place in daemons if place))
        if first:
            with _reserve_other_port(self.ports, self.host) as for_raylet:
                for_raylet.listen()
                _reserve_other_port(self.ports, self.host).close()  # For one worker.

    def _make_folders(self) -> Path:
        folder = self.folder
        try:
            local_disk.sweep(layout.home())
            local = local_disk.prepare(folder, self.node_id)
            for path in (folder.history, folder.journals(self.node_id)):
                layout.make_private(path)
            hosts.hold_for_life(folder.node(self.node_id) / "alive")
            if folder.token() != self.token:
                with open(os.open(folder.private / "token", os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                    file.write(self.token)
            if self.is_head and self.head.resumable:
                leadership.prepare(folder, self.head)
            if self.is_head and self.active is None:
                self._declare_head()
        except OSError as error:
            raise NodeStartError(
                f"cannot write to {layout.home()}: {error.strerror}. Set OBSRAY_HOME"
            ) from None
        return local

    def _declare_head(self) -> None:
        """Make this home's folder of the cluster that of its active head."""
        folder = self.folder
        layout.write_json(folder.private / "head.json", self.head)
        if self.options.state:
            layout.write_json(folder.node(self.node_id) / "head.json", self.head)
        if folder.info() is None:
            info = ClusterInfo(self.head.cluster_id, self._started, versions.OBSRAY, origin=folder.identity())
            layout.write_json(folder.history / "cluster.json", info)
        if self.head.resumable and not self.head.shared:
            _keep_for_resuming(folder, self.options)


def _keep_for_resuming(folder: ClusterFolder, options: NodeOptions) -> None:
    """Put on the disk itself all that `--resume` needs besides the GCS's file, so that it outlives a loss of power."""
    kept = msgspec.structs.replace(options, token=None, parent_pid=None, resume=None)
    layout.write_json(folder.private / "options.json", kept)
    files = [folder.private / name for name in ("token", "head.json", "options.json")]
    folders = [folder.history, folder.private, folder.private.parent, folder.history.parent]
    for path in (*files, folder.history / "cluster.json", *folders):
        fd = os.open(path, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(fd)
        os.close(fd)


def _take_archive() -> str:
    """A URL that has a login leaves the environment, so that no task or submitted job can print it."""
    for setting in (
        archive.ARCHIVE_INTERVAL,
        archive.ARCHIVE_AGE,
        archive.ARCHIVE_SIZE,
        archive.ARCHIVE_BACKLOG,
    ):
        setting.get()
    if not (text := os.environ.pop(archive.ARCHIVE.variable, "").strip()):
        return ""
    if not (place := location.parse(text)).login:
        os.environ[archive.ARCHIVE.variable] = str(place)
    return place.secret_text()


def _check(module: str, what: str, **variables: str) -> list[str]:
    """A wrong setting would otherwise fail out of sight. The check loads plug-ins, so it runs apart."""
    check = subprocess.run(
        [sys.executable, "-P", "-m", module], capture_output=True, env=os.environ | variables
    )
    if check.returncode:
        how, _ = system.describe_exit(check.returncode)
        lines = check.stderr.decode(errors="replace").splitlines() if check.returncode > 0 else []
        crashed = f"the process that checks {what} {how}"
        if module == daemon.SINK_CHECK:
            crashed += ". It loads the exporter of each sink in OBSRAY_EXPORTERS, so try them one at a time"
        raise NodeStartError(lines[-1] if lines else crashed)
    return check.stdout.rpartition(b"\0")[2].decode().split()


def _ask_head(address: str, token: str) -> HeadInfo:
    from obsray.wire.gcs_client import GcsClient

    return GcsClient(address, token, 20).head()


def in_child(work: Callable[[], T], kind: type[T]) -> T:
    """For work that uses gRPC, after which this process could no longer fork its daemons."""
    ours, theirs = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(theirs, msgspec.json.encode(work()))
        except Exception as error:
            os.write(theirs, f"!{error}".encode(errors="replace"))
        finally:
            os._exit(0)
    os.close(theirs)
    with open(ours, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    if answer.startswith(b"!"):
        raise NodeStartError(answer[1:].decode())
    return msgspec.json.decode(answer, type=kind)

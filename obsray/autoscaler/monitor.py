"""The autoscaler's loop: ask the cluster and the provider, and carry out what the reconciler decides."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from obsray.autoscaler import config as cluster_file, demand, providers, reconciler, reports, sdk
from obsray.autoscaler.machines import Machine, ProviderError
from obsray.autoscaler.observability.catalogue import INTERVAL
from obsray.autoscaler.reports import Report
from obsray.base import ids, leadership
from obsray.base.daemon import DaemonConfig
from obsray.runtime.environments.spec import fingerprint
from obsray.telemetry import metrics, recorder, spans
from obsray.wire.gcs_client import GcsClient, GcsRefused, GcsUnreachable
from obsray.wire.messages.control import Blob, ClusterState, DrainNode, GetClusterState, KvGet

_AT_ONCE = 16
_BLOCKING = ("MAX_WORKERS", "NO_NODE_TYPE", "GPU_NODES_ONLY", "BACKING_OFF", "UPSCALING_SPEED")


class Monitor:
    """Does the reconciler's I/O: reads the cluster and the provider, and launches, drains and ends machines."""

    def __init__(self, daemon: DaemonConfig, path: str) -> None:
        self._daemon = daemon
        self._path = path
        self._modified = os.stat(path).st_mtime_ns
        self._entity_id = fingerprint(["autoscaler", daemon.head.cluster_id])
        self._reconciler = reconciler.Reconciler(cluster_file.load(path), lambda: ids.random_id(4))
        self._provider = providers.create(self._reconciler.config, daemon)
        self._gcs = GcsClient(daemon.head.address, daemon.token, timeout=5)
        self._threads = ThreadPoolExecutor(_AT_ONCE, "obsray-provider")
        self._launching: dict[str, tuple[str, Future[None]]] = {}
        self._terminating: dict[str, Future[None]] = {}
        self._causes: dict[str, str | None] = {}
        self._complaint: str | None = None

    def run(self, stop: threading.Event) -> None:
        parent = os.getppid()
        self._announce(reread=False)
        while not stop.is_set() and os.getppid() == parent:
            self._reread()
            try:
                if self._is_active():
                    self._step()
            except (GcsUnreachable, GcsRefused):
                pass  # Its supervisor restarts it or ends this process, or its database comes back.
            except ProviderError as error:
                self._complain(str(error))
            stop.wait(INTERVAL.get())
        self._threads.shutdown(wait=False, cancel_futures=True)
        # Otherwise the machines are left as they are, for the autoscaler of the next head.
        if self._daemon.head_ending() == "cluster" or not self._daemon.head.resumable:
            try:
                self._provider.close()
            except ProviderError as error:
                self._complain(str(error))
            self._write(Report("autoscaler.stopped", "the cluster is ending", reason="SHUTDOWN"))
        self._gcs.close()

    def _is_active(self) -> bool:
        return leadership.is_active(self._daemon.folder, self._daemon.head)

    def _as_active_head(self, action: Callable[..., None], *args: object) -> None:
        """A head that was paused may have decided this before another took over."""
        if not self._is_active():
            raise ProviderError("this head could not tell whether it is still the active one")
        action(*args)

    def _announce(self, *, reread: bool) -> None:
        config = self._reconciler.config
        kinds = {
            name: {
                "resources": kind.resources,
                "min_workers": kind.min_workers,
                "max_workers": kind.max_workers,
            }
            for name, kind in config.workers.items()
        }
        attributes = {
            "provider": config.provider.type,
            "max_workers": config.max_workers,
            "node_types": kinds,
        }
        message = f"{config.name} has up to {config.max_workers} workers ({config.provider.type})"
        self._write(Report("autoscaler.running", message, {**attributes, "reread": reread}))
        for name in kinds:
            for outcome in ("joined", "failed"):
                metrics.instrument("obsray_autoscaler_launches_total").add(
                    0, {"node_type": name, "outcome": outcome}
                )

    def _reread(self) -> None:
        """A changed file takes effect at once; a broken one leaves the last good one in force."""
        try:
            if (modified := os.stat(self._path).st_mtime_ns) == self._modified:
                return
            self._modified = modified
            config = cluster_file.load(self._path)
        except OSError:
            return
        except cluster_file.ClusterFileError as error:
            self._write(Report("autoscaler.file_rejected", str(error)))
            return
        if config.text != self._reconciler.config.text:
            self._reconciler.config = config
            self._announce(reread=True)

    def _step(self) -> None:
        # In this order, a machine that has ended is never seen beside an older state in which its node lived.
        machines = self._machines()
        state = self._gcs.call(GetClusterState(), ClusterState)
        requested = demand.requested(self._gcs.call(KvGet(sdk.NAMESPACE, sdk.KEY), Blob).value)
        for instruction in self._reconciler.step(time.monotonic(), state, machines, requested):
            match instruction:
                case reconciler.Launch(machine_id, kind):
                    launch = self._threads.submit(
                        self._as_active_head,
                        self._provider.launch,
                        machine_id,
                        self._reconciler.config.workers[kind],
                    )
                    self._launching[machine_id] = (kind, launch)
                case reconciler.Terminate(machine_id):
                    self._terminate(machine_id)
                case reconciler.Drain():
                    self._drain(instruction)
                case Report():
                    self._write(instruction)
        self._measure()

    def _machines(self) -> list[Machine]:
        """The provider's, with the launches that it does not list yet or that it refused."""
        ours = {}
        for machine_id, (kind, launch) in list(self._launching.items()):
            if not launch.done():
                ours[machine_id] = Machine(machine_id, kind)
            elif error := launch.exception():
                ours[machine_id] = Machine(machine_id, kind, ended=True, note=str(error) or repr(error))
            else:
                del self._launching[machine_id]
        listed = {machine.id: machine for machine in self._provider.machines()}
        self._complaint = None
        for machine_id, termination in list(self._terminating.items()):
            if termination.done() and (error := self._terminating.pop(machine_id).exception()):
                self._complain(f"cannot terminate machine {machine_id}: {error}")
        return list((listed | ours).values())

    def _terminate(self, machine_id: str) -> None:
        if machine_id in self._launching:
            launch = self._launching[machine_id][1]
            if not launch.cancel() and not launch.done():
                return  # The reconciler asks again.
            del self._launching[machine_id]
        if machine_id not in self._terminating:
            self._terminating[machine_id] = self._threads.submit(
                self._as_active_head, self._provider.terminate, machine_id
            )

    def _drain(self, drain: reconciler.Drain) -> None:
        reason = reports.DRAIN_PREFIX + drain.why
        try:
            self._gcs.call(DrainNode(drain.node_id, reason, only_if_idle=drain.why == reconciler.IDLE))
        except GcsRefused:
            return  # Work has reached it since.
        self._write(drain.report)

    def _complain(self, text: str) -> None:
        if text != self._complaint:
            self._complaint = text
            self._write(Report("autoscaler.provider_failed", text))

    def _write(self, report: Report) -> None:
        attributes = report.attributes
        ends_launch = report.name in ("autoscaler.node_joined", "autoscaler.launch_failed")
        event_id = recorder.record(
            report.name, self._entity_id, label="autoscaler", reason=report.reason, message=report.message,
            severity=report.severity, attributes=attributes, node_id=report.node_id,
            caused_by=self._causes.pop(attributes["machine"], None) if ends_launch else None,
        )  # fmt: skip
        self._causes.update(dict.fromkeys(attributes.get("machines", ()), event_id))
        kind = {"node_type": attributes.get("node_type", "")}
        if ends_launch:
            outcome = "joined" if "seconds" in attributes else "failed"
            metrics.instrument("obsray_autoscaler_launches_total").add(1, {**kind, "outcome": outcome})
        if "seconds" in attributes:
            metrics.instrument("obsray_autoscaler_launch_seconds").observe(attributes["seconds"], kind)
            started = time.time_ns() - int(attributes["seconds"] * 1e9)
            spans.record_span(
                "autoscaler.launch", started, attributes={"obsray.node_type": kind["node_type"]}
            )

    def _measure(self) -> None:
        nodes = Counter(
            (node.kind, "launching" if node.launching else "leaving" if node.leaving else "running")
            for node in self._reconciler.nodes
        )
        for kind in self._reconciler.config.workers:
            for state in ("launching", "running", "leaving"):
                labels = {"node_type": kind, "state": state}
                metrics.instrument("obsray_autoscaler_nodes").set(nodes[kind, state], labels)
        for reason in _BLOCKING:
            count = sum(each.demand.count for each in self._reconciler.plan.blocked if each.reason == reason)
            metrics.instrument("obsray_autoscaler_blocked_demand").set(count, {"reason": reason})

"""What a head's supervisor does about the cluster's other heads, earlier and later."""

import contextlib
import os
import signal
import time
from typing import Literal

from obsray.base import daemon, leadership, procfs, settings, system
from obsray.runtime.node.options import NodeStartError
from obsray.runtime.node.plan import Plan, in_child

_STALL_BEYOND_LEASE = 2.0


def what_ends(plan: Plan, received: signal.struct_siginfo | None) -> Literal["head", "cluster"]:
    """As a head stops, on this signal or for another cause. Only a user's explicit wish ends a cluster."""
    if not plan.head.resumable:
        return "cluster"
    if received is None or plan.active is not None:
        return "head"
    if (url := plan.options.state) is None:
        is_reboot = received.si_pid != plan.options.parent_pid and system.is_machine_going_down(
            received.si_pid
        )
        return "head" if is_reboot and received.si_signo == signal.SIGTERM else "cluster"
    from obsray.runtime.node import standby

    if received.si_signo == signal.SIGINT:
        with contextlib.suppress(NodeStartError):
            if in_child(lambda: standby.is_needed_by_nobody(url, plan.node_id), bool):
                return "cluster"
    return "head"


def show_life(plan: Plan) -> None:
    """`--resume` takes the file's time for the moment at which the head ended."""
    with contextlib.suppress(OSError):
        os.utime(plan.folder.node(plan.node_id) / "alive")


def has_gcs_stalled(plan: Plan, born: float) -> bool:
    """A GCS that is paused cannot find out that it has been replaced. The one that is started in its place does."""
    silence = time.monotonic() - max(born, leadership.gcs_ran_at(plan.folder, plan.head))
    return silence > settings.HEAD_LEASE.get() + _STALL_BEYOND_LEASE


def free_the_history(plan: Plan) -> None:
    """A paused head in this same home would keep the locks on the history and its sinks for ever."""
    previous = (
        plan.succession.previous if plan.succession and plan.succession.cause == "LEASE_EXPIRED" else None
    )
    node = previous and plan.folder.node_info(previous.node_id)
    if node and node.is_running():
        system.kill_all(
            each.pid
            for each in node.processes
            if (each.role == "aggregator" or daemon.kind_of(each.role) in daemon.SIDE_PROCESSES)
            and procfs.stat_fields(each.pid)[1:2] == [str(node.supervisor_pid)]
        )


def withdraw(plan: Plan) -> None:
    if url := plan.options.state:
        from obsray.runtime.node import standby

        with contextlib.suppress(NodeStartError):
            in_child(lambda: standby.withdraw(url, plan.node_id), bool)


def leave_note(plan: Plan, replaced: bool) -> None:
    """Tell whoever stopped this head, or waits for it, that the cluster has not ended with it."""
    cluster = f"Cluster {plan.head.cluster_id}"
    if plan.active is not None:
        note = f"{cluster} has been shut down, so this standby has ended." if replaced else ""
    elif replaced:
        note = f"{cluster} has another head now, so this one has ended."
    elif plan.head.shared:
        note = f"{cluster} goes on: a head with the same --state takes over."
    else:
        note = f"{cluster} has not been shut down. `obsray start --head --resume` carries it on."
    if note:
        with (
            contextlib.suppress(OSError),
            open(plan.folder.node(plan.node_id) / daemon.EXIT_NOTE, "a") as file,
        ):
            file.write(f"{note}\n")

"""Ray's state API, answered from the history: for a running cluster, or the newest that has ended.

A list is whole unless `limit` is given. Every field is always filled, so `detail` changes nothing; nor do
`timeout` and `raise_on_missing_output`, since no answer is partial.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow.compute as pc

from obsray.util.state import common, translation
from obsray.util.state.exception import RayStateApiException
from obsray.util.state.listing import Filter, Listing, checked, evidence_at, passing

__all__ = [
    "get_actor", "get_job", "get_log", "get_node", "get_objects", "get_placement_group", "get_task",
    "get_worker", "list_actors", "list_cluster_events", "list_jobs", "list_logs", "list_nodes",
    "list_objects", "list_placement_groups", "list_runtime_envs", "list_tasks", "list_workers",
    "summarize_actors", "summarize_objects", "summarize_tasks",
]  # fmt: skip

_TASKS = Listing("task", common.TaskState, translation.tasks)
_ACTORS = Listing("actor", common.ActorState, translation.actors)
_NODES = Listing("node", common.NodeState, translation.nodes)
_JOBS = Listing("job", common.JobState, translation.jobs)
_WORKERS = Listing("worker", common.WorkerState, translation.workers)
_GROUPS = Listing("placement_group", common.PlacementGroupState, translation.placement_groups)
_OBJECTS = Listing("object", common.ObjectState, translation.objects)
_RUNTIME_ENVS = Listing("runtime_env", common.RuntimeEnvState, translation.runtime_envs)

_FOLLOW_PAUSE = 0.5


list_tasks = _TASKS.listed
list_actors, get_actor = _ACTORS.listed, _ACTORS.get_state
list_nodes, get_node = _NODES.listed, _NODES.get_state
list_workers, get_worker = _WORKERS.listed, _WORKERS.get_state
list_placement_groups, get_placement_group = _GROUPS.listed, _GROUPS.get_state
list_jobs = _JOBS.listed
list_objects = _OBJECTS.listed
list_runtime_envs = _RUNTIME_ENVS.listed


def get_task(
    id: Any, address: str | None = None, timeout: float = 30
) -> common.TaskState | list[common.TaskState] | None:
    """By id or by `ObjectRef`. A task that was retried gives a list of its attempts."""
    attempts = _TASKS.with_id(id if isinstance(id, str) else id.task_id().hex(), address)
    return attempts if len(attempts) > 1 else next(iter(attempts), None)


def get_job(id: str, address: str | None = None, timeout: float = 30) -> common.JobState | None:
    """By job id or by submission id."""
    named = [job for job in list_jobs(address) if id in (job.job_id, job.submission_id)]
    return next(iter(sorted(named, key=lambda job: job.type != "SUBMISSION")), None)


def get_objects(id: str, address: str | None = None, timeout: float = 30) -> list[common.ObjectState]:
    return _OBJECTS.with_id(id, address)


def list_cluster_events(
    address: str | None = None, filters: Sequence[Filter] | None = None, limit: int | None = None,
    timeout: float = 30, detail: bool = False, raise_on_missing_output: bool = True,
) -> list[common.ClusterEventState]:  # fmt: skip
    """Events of severity info and above, other than those of tasks. `obsray.events.query` has them all."""
    wanted = checked(filters, common.ClusterEventState, limit)
    history = evidence_at(address).history
    names = [name for name in history.name_counts() if not name.startswith("task.")]
    return passing(map(translation.cluster_event, history.events(name=names, severity="info")), wanted, limit)


def summarize_tasks(
    address: str | None = None, timeout: float = 30, raise_on_missing_output: bool = True
) -> dict[str, Any]:
    evidence = evidence_at(address)
    history = evidence.history
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for (label, state), number in history.count("task", by=("label", "state"), open=False).items():
        counts[label]["FAILED" if state == "CANCELLED" else state] += number
    for task in _TASKS.translated(history.records("task", open=True), evidence):
        counts[task.name or ""][task.state] += 1
    submitted = history.event_table(["label", "attributes"], name="task.submitted")
    calls = set(
        pc.unique(
            submitted["label"].filter(pc.match_substring(submitted["attributes"], '"actor":'))
        ).to_pylist()
    )
    summary, totals = {}, Counter[str]()
    for label, states in counts.items():
        kind = translation.task_type(label, label in calls)
        summary[label] = {"func_or_class_name": label, "type": kind, "state_counts": dict(states)}
        totals[kind] += states.total()
    return {
        "cluster": {
            "summary": summary,
            "total_tasks": totals["NORMAL_TASK"],
            "total_actor_tasks": totals["ACTOR_TASK"],
            "total_actor_scheduled": totals["ACTOR_CREATION_TASK"],
            "summary_by": "func_name",
        }
    }


def summarize_actors(
    address: str | None = None, timeout: float = 30, raise_on_missing_output: bool = True
) -> dict[str, Any]:
    actors = list_actors(address)
    counts: dict[str | None, Counter[str]] = defaultdict(Counter)
    for actor in actors:
        counts[actor.class_name][actor.state] += 1
    summary = {name: {"class_name": name, "state_counts": dict(states)} for name, states in counts.items()}
    return {"cluster": {"summary": summary, "total_actors": len(actors), "summary_by": "class"}}


def summarize_objects(
    address: str | None = None, timeout: float = 30, raise_on_missing_output: bool = True
) -> dict[str, Any]:
    stored = list_objects(address)
    totals = {"total_objects": len(stored), "total_size_mb": sum(each.object_size for each in stored) / 2**20}
    summary = {"disabled": {**totals, "total_num_nodes": len({each.ip for each in stored})}} if stored else {}
    return {"cluster": {"summary": summary, **totals, "callsite_enabled": False, "summary_by": "callsite"}}


def get_log(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    filename: str | None = None,
    actor_id: str | None = None,
    task_id: str | None = None,
    pid: int | None = None,
    follow: bool = False,
    tail: int = -1,
    timeout: float = 30,
    suffix: str = "out",
    encoding: str | None = "utf-8",
    errors: str | None = "strict",
    submission_id: str | None = None,
    attempt_number: int = 0,
) -> Iterator[str | bytes]:
    """Lines of output of a task's attempt, an actor, a worker's pid or a submitted job."""
    if filename is not None:
        raise ValueError(
            "get_log: `filename` has no meaning here, as output is kept as records. Give an id or a pid."
        )
    if suffix not in ("out", "err"):
        raise ValueError(f"get_log: suffix is 'out' or 'err', not {suffix!r}")
    source = task_id or actor_id or _source_of(address, pid, submission_id, node_id, node_ip)

    def lines() -> Iterator[str | bytes]:
        after = None
        while True:
            history = evidence_at(address).history
            logs = list(history.logs(for_id=source, stream=f"std{suffix}", after=after))
            own = [f"{log.body}\n" for log in logs if not task_id or (log.attempt or 0) == attempt_number]
            kept = own[max(len(own) - tail, 0) :] if after is None and tail >= 0 else own
            yield from (line if encoding else line.encode() for line in kept)
            if not (follow and history.live):
                return
            after = logs[-1].cursor if logs else after or history.snapshot.last("logs")
            time.sleep(_FOLLOW_PAUSE)

    return lines()


def _source_of(
    address: str | None, pid: int | None, submission_id: str | None, node_id: str | None, node_ip: str | None
) -> str:
    if submission_id is not None:
        found = [job.job_id for job in list_jobs(address, [("submission_id", "=", submission_id)])]
    elif pid is not None:
        wanted = {"pid": pid, "node_id": node_id, "ip": node_ip}
        filters = [(key, "=", value) for key, value in wanted.items() if value is not None]
        found = [worker.worker_id for worker in list_workers(address, filters)]
    else:
        raise ValueError("get_log needs one of task_id, actor_id, pid and submission_id")
    if source := next(filter(None, reversed(found)), None):
        return source
    raise RayStateApiException(f"no driver or worker is on record for {submission_id or f'pid {pid}'}")


def list_logs(*args: Any, **options: Any) -> dict[str, list[str]]:
    raise NotImplementedError(
        "list_logs: there are no log files, as output is kept as records. Use get_log with an id."
    )

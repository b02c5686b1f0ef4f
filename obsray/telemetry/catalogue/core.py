"""Events and reasons of the runtime itself: jobs, nodes, workers, actors, tasks, queues, groups, objects."""

from obsray.telemetry.catalogue.kinds import EventSpec, ReasonSpec

_OWNERS = {"owners": "The other processes that own values which it lacks."}
_VERSION = {"version": "Rises with each change of this entity."}
_PLACEMENT = {
    "resources": "What is asked for.",
    "ruled_out": "For each objection (`no GPU`, `label zone`, `draining`, `CPU busy`...), how many nodes.",
    "nodes": "Node id to its objection, for the first 20 nodes.",
    "holders": "When busy: `entity` (actor, worker or placement_group), `entity_id`, `label`, `resources` "
    "and `node_id` of up to 20 that hold what is asked for. A worker holds it for the task it runs.",
    "kept_for": "As `holders`: the work that has waited longer, for which free resources are being kept.",
    "in_line": "True if it is far back among work that needs much the same. It then has no `holders`.",
    "placement_group": "The group that it is to run in.",
}
_TASK = {
    "actor": "The actor that it is a call of. A constructor is the task `Class.__init__`.",
    "parent": "The task that submitted it.",
    "arguments": "The tasks that make its arguments; the first 100.",
}
_ATTEMPT = {
    **_TASK,
    "submitted": "When this attempt was submitted, in Unix nanoseconds.",
    "ready": "When its arguments were ready, if that was later.",
    "leased": "When resources were found for it, if it then waited for a worker to start.",
    "sent": "When it was sent to its worker, if that was not at once.",
    "started": "When it began to run. Absent if it never did.",
    "ended": "When its code returned, by the worker's clock. Absent if it never did.",
    "parent_span": "The span that was current at `.remote()`.",
    "links": "Trace id and span id of the makers of its arguments, and of a span that it was split from.",
    "sampled": "False if its span is sampled out.",
}
_FAILURE = {
    "error_type": "The exception's class.",
    "traceback": "The traceback, for an exception.",
    "dependency": "With DEPENDENCY_FAILED, the task whose result it needed.",
    "object": "The object that could not be had.",
}

EVENTS = (
    EventSpec("job.pending", "PENDING", "info", "A submitted job waits for its driver to start."),
    EventSpec("job.running", "RUNNING", "info", "A driver connected. The label is its script.", {
        "pid": "The driver's process.", "namespace": "Its namespace.",
        "submission_id": "The submitted job that it belongs to.",
    }),
    EventSpec("job.succeeded", "SUCCEEDED", "info", "The driver ended in good order.", final=True),
    EventSpec("job.failed", "FAILED", "error", "The driver raised an uncaught exception, or died.", {
        "traceback": "The traceback, for an exception.",
    }, final=True),
    EventSpec("job.stopped", "STOPPED", "info", "The job was stopped, or its cluster shut down.", final=True),

    EventSpec("node.alive", "ALIVE", "info", "A node joined. The label is its host name.", {
        "resources": "Its totals.", "labels": "Its labels.", "host": "Its address.", "head": "Whether it is the head.",
    }),
    EventSpec("node.draining", "DRAINING", "warning", "Nothing new lands on the node.", {
        "drain_reason": "The text that was given.", "deadline": "When the rest is stopped, in Unix nanoseconds.",
        "remaining": "`entity`, `entity_id` and `label` of what still holds the node.",
    }),
    EventSpec("node.dead", "DEAD", "info", "The node has gone. An error, unless it was drained or shut down.", {
        "remaining": "With PREEMPTED, what was still there.",
    }, final=True),
    EventSpec("node.daemon_restarted", None, "warning", "A daemon of the node died, and is started again.", {
        "role": "Which daemon.", "exit_code": "Its exit code.", "signal": "The signal that ended it.",
    }),
    EventSpec("node.warning", None, "warning", "The node runs in a way that its user should know of.", {
        "memory_used": "When it is short of memory and no worker is the cause, its use in bytes.",
        "memory_limit": "And its limit.", "workers_memory": "And what all its workers use.",
        "largest": "And `pid`, `label` and `memory` of the largest other processes.",
    }),

    EventSpec("worker.alive", "ALIVE", "debug", "A worker process is ready.", {"pid": "Its process."}),
    EventSpec("worker.dead", "DEAD", "debug", "A worker process ended. An error, if nobody asked it to.", {
        "pid": "Its process.", "exit_code": "Its exit code, if it exited.",
        "signal": "The name of the signal that ended it.",
        "stderr": "Its last lines on standard error.", "memory": "Its resident bytes when last seen.",
        "task": "The task that it was running.", "actor": "The actor that it was.",
        "memory_used": "With OUT_OF_MEMORY, the node's use in bytes.", "memory_limit": "And its limit.",
        "largest": "And `pid`, `label` and `memory` of its largest workers, each with its child processes.",
        "workers_memory": "And what all its workers use.", "children": "And how many child processes this one had.",
        "cut_off": "True if it was ending, and its threads or `atexit` functions had not finished in time.",
    }, final=True),

    EventSpec("actor.pending", "PENDING", "info", "An actor was asked for. The label is its name, else its class.", {
        **_VERSION, "class": "Its class.", "name": "Its name.", "namespace": "Its namespace.",
        "detached": "Whether it outlives its creator.", "owner": "The worker or driver that created it.",
        "resources": "What it holds for life.", "max_restarts": "Its restart budget.",
        "max_concurrency": "How many calls it runs at once.", "parent": _TASK["parent"],
        "arguments": _TASK["arguments"], "placement_group": _PLACEMENT["placement_group"],
    }),
    EventSpec("actor.waiting", None, "info", "Why the actor has not started.", {
        **_VERSION, **_PLACEMENT, "runtime_env": "The environment that is being built.",
    }),
    EventSpec("actor.alive", "ALIVE", "info", "Its constructor returned.", {
        **_VERSION, "pid": "Its process.", "restarts": "How often it has been restarted.",
    }),
    EventSpec("actor.restarting", "RESTARTING", "warning", "Its process has gone, and it gets another.", _VERSION),
    EventSpec("actor.dead", "DEAD", "info", "It has gone for good. An error, if nobody asked for that.", {
        **_VERSION, "traceback": "What its constructor raised.",
    }, final=True),

    EventSpec("task.submitted", "PENDING", "debug", "An attempt was submitted. Its writer is the task's owner.", {
        **_TASK, "resources": "What it needs.", "placement_group": _PLACEMENT["placement_group"],
        "queue": "Its queue, shared with its owner's other tasks that need the same, or call the same actor.",
    }),
    EventSpec("task.waiting", "PENDING", "debug", (
        "It waits for its arguments (DEPENDENCY), or is the first in a queue that cannot be placed."
    ), {**_PLACEMENT, "arguments": "The tasks whose results it lacks.", "queue": "Its queue.", **_OWNERS}),
    EventSpec("task.running", "RUNNING", "debug", "A worker began the attempt."),
    EventSpec("task.blocked", "RUNNING", "debug", "It has waited in `get`, `wait` or `put` for over a second.", {
        "targets": "The tasks whose results it lacks; the first 100.", "needed": "How many of them it needs.",
        **_OWNERS,
        "total": "How many it lacks.", "timeout": "The wait's time-out in seconds, if it has one.",
        "stops_loop": "Whether it is a plain `get` or `wait` in a coroutine, which stops the actor's other calls.",
    }),
    EventSpec("task.unblocked", "RUNNING", "debug", "That wait is over."),
    EventSpec("task.deadlocked", None, "error", "Its wait can never end. Written once for a cycle of waits.", {
        "cycle": "`entity`, `entity_id` and `label` of each waiter, beginning with this task.",
    }),
    EventSpec("task.finished", "FINISHED", "info", "The attempt returned.", _ATTEMPT, final=True),
    EventSpec("task.failed", "FAILED", "error", "The attempt failed. A warning, if it will be retried.", {
        **_ATTEMPT, **_FAILURE, "will_retry": "Whether another attempt follows.",
    }, final=True),
    EventSpec("task.cancelled", "CANCELLED", "info", "It was cancelled, or its job ended.", _ATTEMPT, final=True),

    EventSpec("queue.waiting", "WAITING", "info", (
        "Why every task in this queue that has its arguments still waits. The label is the first task's."
    ), {
        **_VERSION, **_PLACEMENT, "tasks": "How many wait.", "actor": "The actor that they are calls of.",
        "behind": "With DEPENDENCY, the earlier call whose arguments hold the others up.",
        "runtime_env": "The environment that is being built.",
    }),
    EventSpec("queue.cleared", "CLEARED", "debug", "That wait is over.", _VERSION),

    EventSpec("placement_group.pending", "PENDING", "info", "A group was asked for. The label is its name.", {
        **_VERSION, "bundles": "Resources of each bundle.", "strategy": "How they are spread.",
        "detached": "Whether it outlives its creator.",
    }),
    EventSpec("placement_group.waiting", None, "info", "Why its bundles cannot be placed.", {
        **_VERSION, **_PLACEMENT, "bundle": "The first bundle that found no node.",
    }),
    EventSpec("placement_group.created", "CREATED", "info", "Every bundle is reserved.", {
        **_VERSION, "bundle_nodes": "The node of each bundle.",
    }),
    EventSpec("placement_group.rescheduling", "RESCHEDULING", "warning", "Bundles lost their node.", _VERSION),
    EventSpec("placement_group.removed", "REMOVED", "info", "The group has gone.", _VERSION, final=True),

    EventSpec("object.created", "CREATED", "debug", "A value went into a store, or its maker holds its tensors.", {
        "size": "Its bytes.", "owner": "The worker or driver that owns it.", "task": "The task that made it.",
        "transport": "For held tensors: how they move.", "tensors": "How many there are.",
        "actor": "The actor that holds them.",
    }),
    EventSpec("object.spilled", "SPILLED", "info", "It was written to disk to make room.", {
        **_VERSION, "size": "Its bytes.",
    }),
    EventSpec("object.restored", "RESTORED", "info", "It was read back.", {**_VERSION, "size": "Its bytes."}),
    EventSpec("object.lost", "LOST", "warning", "No node has it any more.", {
        "task": "The task that made it.", "will_rebuild": "Whether that task is run again.",
        "obstacle": "If not, why: NO_TASK, NO_RETRIES, TASK_ENDED, LINEAGE_LIMIT, STILL_RUNNING, or CHANGED if the "
                    "task gave another value.",
        "owner": "With OWNER_DIED, the worker or driver that owned it.",
    }),
    EventSpec("object.reconstructed", "RECONSTRUCTED", "info", "Its task made it again.", {
        "task": "The task that made it.",
    }),
    EventSpec("object.freed", "FREED", "debug", "Nothing refers to it, or its owner has gone.", final=True),
)  # fmt: skip

REASONS = (
    ReasonSpec("DEPENDENCY", "waiting", "An argument is not ready."),
    ReasonSpec("INFEASIBLE", "waiting", "No node could run it, even if idle."),
    ReasonSpec("RESOURCES_BUSY", "waiting", "Others hold the resources that it needs."),
    ReasonSpec("PLACEMENT_GROUP", "waiting", "Its placement group is not placed."),
    ReasonSpec("RUNTIME_ENV", "waiting", "Its runtime environment is being built, or could not be."),
    ReasonSpec("WORKER_STARTING", "waiting", "Its worker process is starting."),
    ReasonSpec("ACTOR_NOT_READY", "waiting", "Its actor is starting or restarting."),
    ReasonSpec("ACTOR_BUSY", "waiting", "Its actor is running other calls."),
    ReasonSpec("OBJECT_STORE_FULL", "waiting", "The object store is making room."),
    ReasonSpec("DEADLOCK", "waiting", "It waits for something that waits for it."),
    ReasonSpec("EXCEPTION", "ending", "Its code raised an exception."),
    ReasonSpec("DEPENDENCY_FAILED", "ending", "An argument failed, or was lost."),
    ReasonSpec("WORKER_DIED", "ending", "Its process exited or was killed."),
    ReasonSpec("OUT_OF_MEMORY", "ending", "Its process was killed because the node ran short of memory."),
    ReasonSpec("NODE_DIED", "ending", "Its node died."),
    ReasonSpec("OWNER_DIED", "ending", "The process that created it died."),
    ReasonSpec("ACTOR_DIED", "ending", "Its actor died."),
    ReasonSpec("DRIVER_DIED", "ending", "Its job's driver died."),
    ReasonSpec("KILLED", "ending", "`kill`, `exit_actor` or the removal of its placement group ended it."),
    ReasonSpec("CANCELLED", "ending", "`cancel` ended it."),
    ReasonSpec("OUT_OF_SCOPE", "ending", "Nothing refers to it any more."),
    ReasonSpec("JOB_ENDED", "ending", "Its job ended."),
    ReasonSpec("DRAINED", "ending", "Its node finished draining."),
    ReasonSpec("PREEMPTED", "ending", "Its node's drain reached the deadline."),
    ReasonSpec("IDLE", "ending", "It had nothing to do, or had run `max_calls` tasks."),
    ReasonSpec("HEARTBEAT_LOST", "ending", "The node fell silent."),
    ReasonSpec("SHUTDOWN", "ending", "Its node or cluster was shut down."),
    ReasonSpec("CLUSTER_LOST", "ending", "The whole cluster ended without a word."),
    ReasonSpec(
        "OUT_OF_DESCRIPTORS",
        "ending",
        "A process had as many files and sockets open as its hard limit allows.",
    ),
    ReasonSpec("UNSCHEDULABLE", "ending", "The node or placement group that it is tied to does not exist."),
)

"""Events and reasons of the runtime itself: jobs, nodes, workers, actors, tasks, queues, groups, objects."""

from obsray.telemetry.catalogue.kinds import EventSpec, ReasonSpec

_OWNERS = {"owners": "The other processes that own the values that it waits for."}
_VERSION = {"version": "A number that rises with each change of this entity, and puts its events in order."}
_STORED = {**_VERSION, "size": "Its size in bytes."}
_PLACEMENT = {
    "resources": "The resources that it asks for.",
    "ruled_out": "How many nodes each objection ruled out, such as `no GPU`, `label zone` or `CPU busy`.",
    "nodes": "The objection to each of the first 20 nodes, by node id.",
    "holders": "Up to 20 actors, workers or placement groups that hold the resources that it needs, each "
    "with `entity`, `entity_id`, `label`, `resources` and `node_id`. A worker stands for the task that it runs.",
    "kept_for": "The work for which free resources are being kept, in the same form as `holders`.",
    "jobs": "The 5 other jobs that hold most of those resources, with `job`, `user`, `priority` and `resources`.",
    "ahead": "The `job`, `user` and `priority` of another job whose waiting work goes first.",
    "max_resources": "With JOB_LIMIT, its job's limits on what it asks for.",
    "held": "With JOB_LIMIT, how much of those resources its job holds.",
    "in_line": "True if much similar work waits ahead of it. The event then has no `holders`.",
    "placement_group": "The placement group that it is to run in.",
}
_TERMS = {
    "user": "Whose job it is: `OBSRAY_USER`, else the login name.",
    "priority": "Free resources go to waiting work with the higher priority.",
    "max_resources": "The most that its work may hold at once. Absent if it has no limit.",
}
_CANCELLED = {"cancelled_by": "The user who cancelled it, or its job, with `obsray cancel`."}
_TASK = {
    "actor": "The actor whose method it calls. A constructor is the task `Class.__init__`.",
    "parent": "The task that submitted it.",
    "arguments": "The first 100 of the tasks that make its arguments.",
}
_ATTEMPT = {
    **_TASK,
    "submitted": "When this attempt was submitted, in Unix nanoseconds.",
    "ready": "When its arguments were ready, if that was after it was submitted.",
    "leased": "When resources were found for it, if it then waited for a worker to start.",
    "sent": "When it was sent to its worker, if that was not at once.",
    "started": "When it began to run. Absent if it never did.",
    "ended": "When its code returned, by the worker's clock. Absent if it never did.",
    "run_seconds": "From its start to its end, without the wait before it.",
    "cpu_seconds": "The CPU time that it used. Absent if its worker died.",
    "blocked_seconds": "For how long it lent its CPUs to other work, while it waited in `get` or `wait`.",
    "peak_memory_bytes": "The most memory that its process held while it ran. Absent if calls overlap there.",
    "input_bytes": "The size of its arguments, if that is 1 KiB or more.",
    "parent_span": "The span that was current at `.remote()`.",
    "links": "The trace and span ids of the tasks that made its arguments, and of a parent in another trace.",
    "sampled": "False if sampling dropped its span.",
}
_FAILURE = {
    "error_type": "The exception's class.",
    "traceback": "The traceback, for an exception.",
    "timeout_s": "With TIMEOUT, the limit that it ran past.",
    "stack": "With TIMEOUT, where its code was when the time was up, the most recent call last.",
    "dependency": "With DEPENDENCY_FAILED, the task whose result it needed.",
    "object": "The object that it could not get.",
}

EVENTS = (
    EventSpec("job.pending", "PENDING", "info", "A submitted job waits for its driver to start.", _TERMS),
    EventSpec("job.running", "RUNNING", "info", "A driver connected. The label is its script.", {
        "pid": "The driver's process id.", "namespace": "Its namespace.",
        "submission_id": "The submitted job that it belongs to.", "script": "The path of its script.",
        "arguments": "The script's arguments, without values that are named like secrets.",
        "python": "The driver's version of Python.", "packages": "The version of each package that it has.",
        "remote_host": "The machine of a remote driver. Its `pid` is one of that machine's.",
        "metadata": "The `metadata` of its `JobConfig`.", **_TERMS,
    }),
    EventSpec("job.succeeded", "SUCCEEDED", "info", "The driver ended normally.", final=True),
    EventSpec("job.failed", "FAILED", "error", "The driver raised, exited with an error, or died.", {
        "traceback": "The traceback, for an exception.",
    }, final=True),
    EventSpec("job.stopped", "STOPPED", "info", "The job was stopped, or its cluster shut down.", _CANCELLED,
              final=True),

    EventSpec("node.alive", "ALIVE", "info", "A node joined. The label is its host name.", {
        "resources": "All the resources that it offers.",
        "labels": "Its labels.", "host": "Its address.", "head": "Whether it is the head.",
    }),
    EventSpec("node.draining", "DRAINING", "warning", "The node is being drained, and gets no new work.", {
        "drain_reason": "The reason that was given for the drain.",
        "deadline": "When remaining work is stopped, in Unix nanoseconds.",
        "remaining": "The `entity`, `entity_id` and `label` of the work that was on the node when the drain began.",
    }),
    EventSpec("node.deadline_moved", None, "warning", "A second drain has brought the node's deadline forward.", {
        "deadline": "When remaining work is stopped, in Unix nanoseconds.",
    }),
    EventSpec("node.dead", "DEAD", "info", "The node has gone. This is an error unless it was drained or stopped.", {
        "remaining": "With PREEMPTED, the work that was stopped at the deadline.",
    }, final=True),
    EventSpec("node.daemon_restarted", None, "warning", "A daemon of the node died, and is started again.", {
        "role": "The daemon that died.", "exit_code": "Its exit code.", "signal": "The signal that ended it.",
    }),
    EventSpec("node.warning", None, "warning", "The node has a problem, which the message describes.", {
        "memory_used": "The bytes in use, if the node is short of memory and no worker is the cause.",
        "memory_limit": "The node's memory limit.", "workers_memory": "The bytes that all workers use.",
        "largest": "The `pid`, `label` and `memory` of the largest processes that are not workers.",
    }),

    EventSpec("worker.alive", "ALIVE", "debug", "A worker process is ready.", {"pid": "Its process id."}),
    EventSpec("worker.dead", "DEAD", "debug", "A worker process ended. This is an error if nobody asked it to.", {
        "pid": "Its process id.", "exit_code": "Its exit code, if it exited.",
        "signal": "The name of the signal that ended it.",
        "stderr": "Its last lines on standard error.", "memory": "Its resident bytes when last seen.",
        "cpu_seconds": "All the CPU time that it used, with that of the child processes that it waited for.",
        "task": "The task that it was running.", "actor": "The actor that it hosted.",
        "memory_used": "With OUT_OF_MEMORY, the node's bytes in use.", "memory_limit": "The node's memory limit.",
        "largest": "The `pid`, `label` and `memory` of the node's largest workers, counting their child processes.",
        "workers_memory": "The bytes that all workers use.", "children": "How many child processes it had.",
        "cut_off": "True if it was ending, and its threads or `atexit` functions had not finished in time.",
    }, final=True),

    EventSpec("actor.pending", "PENDING", "info", "An actor was asked for. The label is its name, else its class.", {
        **_VERSION, "class": "Its class.", "name": "Its name.", "namespace": "Its namespace.",
        "detached": "Whether it outlives its creator.", "owner": "The worker or driver that created it.",
        "resources": "The resources that it holds while it lives.", "max_restarts": "How often it may restart.",
        "max_concurrency": "How many calls it runs at once.", "parent": _TASK["parent"],
        "arguments": _TASK["arguments"], "placement_group": _PLACEMENT["placement_group"],
    }),
    EventSpec("actor.waiting", None, "info", "The actor cannot start yet. The reason says why.", {
        **_VERSION, **_PLACEMENT, "runtime_env": "The environment that is being built.",
    }),
    EventSpec("actor.alive", "ALIVE", "info", "The actor's constructor returned.", {
        **_VERSION, "pid": "Its process id.", "restarts": "How often it has been restarted.",
    }),
    EventSpec("actor.restarting", "RESTARTING", "warning", "Its process died, and it gets a new one.", _VERSION),
    EventSpec("actor.dead", "DEAD", "info", "The actor has gone for good. This is an error if nobody asked for that.", {
        **_VERSION, "traceback": "What its constructor raised.", **_CANCELLED,
    }, final=True),

    EventSpec("task.submitted", "PENDING", "debug", "The task's owner submitted an attempt.", {
        **_TASK, "resources": "The resources that it asks for.", "placement_group": _PLACEMENT["placement_group"],
        "queue": "Its queue, shared by its owner's tasks that need the same resources or call the same actor.",
    }),
    EventSpec("task.waiting", "PENDING", "debug", (
        "The task waits for its arguments (DEPENDENCY), or is the first in a queue for which no node is free."
    ), {**_PLACEMENT, "arguments": "The tasks whose results it waits for.", "queue": "Its queue.", **_OWNERS}),
    EventSpec("task.running", "RUNNING", "debug", "A worker began the attempt."),
    EventSpec("task.blocked", "RUNNING", "debug", "It has waited in `get`, `wait` or `put` for over a second.", {
        "targets": "The first 100 of the tasks whose results it waits for.", "needed": "How many results it needs.",
        **_OWNERS,
        "total": "How many results are missing.", "timeout": "The wait's time-out in seconds, if it has one.",
        "stops_loop": "Whether it is a plain `get` or `wait` in a coroutine, which stops the actor's other calls.",
        "max_resources": "With JOB_LIMIT, the limit that keeps it from taking its CPU back.",
    }),
    EventSpec("task.unblocked", "RUNNING", "debug", "The wait has ended."),
    EventSpec("task.deadlocked", None, "error", "The task's wait can never end. One task in each cycle gets this.", {
        "cycle": "`entity`, `entity_id` and `label` of each waiter, beginning with this task.",
    }),
    EventSpec("task.finished", "FINISHED", "info", "The attempt returned.", _ATTEMPT, final=True),
    EventSpec("task.failed", "FAILED", "error", "The attempt failed. This is only a warning if it will be retried.", {
        **_ATTEMPT, **_FAILURE, "will_retry": "Whether another attempt follows.",
    }, final=True),
    EventSpec("task.cancelled", "CANCELLED", "info", "It was cancelled, or its job ended.", {
        **_ATTEMPT, **_CANCELLED,
    }, final=True),

    EventSpec("queue.waiting", "WAITING", "info", (
        "The tasks in this queue wait although their arguments are ready. The label is the first task's."
    ), {
        **_VERSION, **_PLACEMENT, "tasks": "How many tasks wait.", "actor": "The actor that they call.",
        "behind": "With DEPENDENCY, the earlier call whose arguments hold the others up.",
        "runtime_env": "The environment that is being built.",
    }),
    EventSpec("queue.cleared", "CLEARED", "debug", "The wait has ended.", _VERSION),

    EventSpec("placement_group.pending", "PENDING", "info", "A group was asked for. The label is its name.", {
        **_VERSION, "bundles": "The resources of each bundle.", "strategy": "How the bundles are spread over nodes.",
        "detached": "Whether it outlives its creator.",
    }),
    EventSpec("placement_group.waiting", None, "info", "Its bundles cannot be placed.", {
        **_VERSION, **_PLACEMENT, "bundle": "The first bundle that found no node.",
    }),
    EventSpec("placement_group.created", "CREATED", "info", "Every bundle is reserved.", {
        **_VERSION, "bundle_nodes": "The node of each bundle.",
    }),
    EventSpec("placement_group.rescheduling", "RESCHEDULING", "warning", "Bundles lost their node.", _VERSION),
    EventSpec("placement_group.removed", "REMOVED", "info", "The group has gone.", _VERSION, final=True),

    EventSpec("object.created", "CREATED", "debug", "A value was stored, or an actor holds its tensors.", {
        "size": "Its size in bytes.", "owner": "The worker or driver that owns it.", "task": "The task that made it.",
        "call_site": "`file:line` of the `put` or `yield` that made it, or of the function that returned it.",
        "transport": "How held tensors are sent.", "tensors": "How many tensors are held.",
        "actor": "The actor that holds them.",
    }),
    EventSpec("object.spilled", "SPILLED", "info", "It was written to disk to make room.", _STORED),
    EventSpec("object.restored", "RESTORED", "info", "It was read from disk.", _STORED),
    EventSpec("object.lost", "LOST", "warning", "No node has it any more.", {
        "task": "The task that made it.", "will_rebuild": "Whether that task is run again.",
        "obstacle": "Why it is not rebuilt: NO_TASK, NO_RETRIES, TASK_ENDED, LINEAGE_LIMIT, STILL_RUNNING, or "
                    "CHANGED if the task gave another value.",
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
    ReasonSpec("JOB_LIMIT", "waiting", "Its job holds as much as its `max_resources` allows."),
    ReasonSpec("PLACEMENT_GROUP", "waiting", "Its placement group is not placed."),
    ReasonSpec("RUNTIME_ENV", "waiting", "Its runtime environment is being built, or could not be."),
    ReasonSpec("WORKER_STARTING", "waiting", "Its worker process is starting."),
    ReasonSpec("ACTOR_NOT_READY", "waiting", "Its actor is starting or restarting."),
    ReasonSpec("ACTOR_BUSY", "waiting", "Its actor is running other calls."),
    ReasonSpec("OBJECT_STORE_FULL", "waiting", "The object store is making room."),
    ReasonSpec("OUT_OF_PORTS", "waiting", "No worker can start, as its node's range of ports is used up."),
    ReasonSpec("DEADLOCK", "waiting", "It waits for something that waits for it."),
    ReasonSpec("EXCEPTION", "ending", "Its code raised an exception."),
    ReasonSpec("DEPENDENCY_FAILED", "ending", "An argument failed, or was lost."),
    ReasonSpec(
        "EXIT_CODE", "ending", "A driver, or a submitted job's command, exited with a code other than 0."
    ),
    ReasonSpec("WORKER_DIED", "ending", "Its process exited or was killed."),
    ReasonSpec("OUT_OF_MEMORY", "ending", "Its process was killed because the node ran short of memory."),
    ReasonSpec("NODE_DIED", "ending", "Its node died."),
    ReasonSpec("OWNER_DIED", "ending", "The process that created it died."),
    ReasonSpec("ACTOR_DIED", "ending", "Its actor died."),
    ReasonSpec("DRIVER_DIED", "ending", "Its job's driver died."),
    ReasonSpec("KILLED", "ending", "`kill`, `exit_actor` or the removal of its placement group ended it."),
    ReasonSpec("CANCELLED", "ending", "`cancel`, or the command `obsray cancel`, ended it."),
    ReasonSpec(
        "TIMEOUT", "ending", "A call ran past its `timeout_s`. If it did not stop, its process was killed."
    ),
    ReasonSpec("OUT_OF_SCOPE", "ending", "Nothing refers to it any more."),
    ReasonSpec("JOB_ENDED", "ending", "Its job ended."),
    ReasonSpec("DRAINED", "ending", "Its node finished draining."),
    ReasonSpec("PREEMPTED", "ending", "Its node's drain reached the deadline."),
    ReasonSpec("IDLE", "ending", "It had nothing to do, or had run `max_calls` tasks."),
    ReasonSpec("HEARTBEAT_LOST", "ending", "The head stopped hearing from the node."),
    ReasonSpec("SHUTDOWN", "ending", "Its node or cluster was shut down."),
    ReasonSpec("CLUSTER_LOST", "ending", "The whole cluster ended without shutting down."),
    ReasonSpec(
        "OUT_OF_DESCRIPTORS",
        "ending",
        "A process had as many files and sockets open as its hard limit allows.",
    ),
    ReasonSpec(
        "UNSCHEDULABLE",
        "ending",
        "The node or placement group that it is tied to does not exist, or it needs more than its job may hold.",
    ),
)

"""Telling someone about trouble, handing it on, and looking inside a task."""

from obsray.base.settings import Setting, flag
from obsray.telemetry.catalogue.kinds import EventSpec, ReasonSpec

NOTIFY = Setting(
    "NOTIFY",
    "",
    str.split,
    "Apprise URLs, separated by spaces. The head tells them of findings and failed jobs.",
)
POST_MORTEM = Setting(
    "POST_MORTEM",
    "false",
    flag,
    "Whether a task that raises an exception waits for `obsray debug` before it fails.",
)
DEBUG_HOST = Setting(
    "DEBUG_HOST", "127.0.0.1", str, "Where a task at a breakpoint listens for `obsray debug`."
)

_VERSION = {
    "version": "A number that rises with each change of this breakpoint, and puts its events in order."
}

EVENTS = (
    EventSpec("telemetry.notified", None, "info", "A message was delivered. The label says to which URL.", {
        "problems": "How many problems it told of.",
    }),
    EventSpec("telemetry.notification_failed", None, "warning", "A message could not be delivered.", {
        "problems": "How many problems it told of.", "will_retry": "False if the cluster has ended.",
    }),
    EventSpec("environment.fingerprinted", None, "debug", "A process has environment values that reports must hide.", {
        "fingerprints": "The length of each value, and hashes of it that are keyed with the cluster's token.",
    }),
    EventSpec("breakpoint.waiting", "WAITING", "info", "Code waits for a debugger. The label is its task's.", {
        **_VERSION, "task": "The task that waits.", "actor": "Its actor.", "place": "The file and the line.",
        "address": "Where it listens.", "error": "In a post-mortem, the exception.",
    }),
    EventSpec("breakpoint.attached", "ATTACHED", "info", "A debugger has attached.", _VERSION),
    EventSpec("breakpoint.ended", "ENDED", "info", "The code goes on, or has ended.", _VERSION, final=True),
)  # fmt: skip

REASONS = (ReasonSpec("BREAKPOINT", "waiting", "It has stopped for a debugger."),)

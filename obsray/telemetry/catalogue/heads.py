"""A cluster's head, as it passes from one machine or process to the next."""

import hashlib

from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec, ReasonSpec


def entity_id(cluster_id: str) -> str:
    """A cluster's heads are one entity."""
    return hashlib.blake2b(cluster_id.encode(), digest_size=8, person=b"head").hexdigest()


_HEAD = {
    "epoch": "The head's number. The first is 1.",
    "address": "The head's address.",
    "version": "Rises with each event.",
}
_CHANGE = {
    **_HEAD,
    "cause": "LEASE_EXPIRED, HANDED_OVER, REBOOTED or HEAD_DIED.",
    "seconds": "From the earlier head's last sign of life until this one took requests.",
    "previous_address": "The earlier head's address.",
    "previous_node": "The earlier head's node.",
}

EVENTS = (
    EventSpec("head.active", "ACTIVE", "info", "With `--state`: a GCS has started under its head's lease.", _HEAD),
    EventSpec("head.standing_by", None, "info", "A further head is ready to take over.", {
        **_HEAD, "standby": "Its address.",
    }),
    EventSpec("head.took_over", "ACTIVE", "warning", "A head has taken the lease from another.", _CHANGE),
    EventSpec("head.resumed", "ACTIVE", "warning", "`start --head --resume` has carried the cluster on.", _CHANGE),
    EventSpec("head.waiting", "WAITING", "warning", "The head cannot reach PostgreSQL, so new work waits.", _HEAD),
    EventSpec("head.reconnected", "ACTIVE", "info", "The head reaches PostgreSQL again.", {
        **_HEAD, "seconds": "How long it could not.",
    }),
    EventSpec("head.stopped", "STOPPED", "info", "The cluster has ended, and no head follows.", _HEAD, final=True),
)  # fmt: skip

REASONS = (
    ReasonSpec(
        "STATE_UNREACHABLE", "waiting", "The head cannot reach the database that has the cluster's state."
    ),
)

METRICS = (
    MetricSpec(
        "obsray_head_epoch",
        "gauge",
        "",
        "The active head's number. It rises at each takeover or resume.",
        merge="max",
    ),
    MetricSpec("obsray_head_changes_total", "counter", "", "Takeovers and resumes.", ("cause",)),
    MetricSpec(
        "obsray_head_absence_seconds",
        "histogram",
        "s",
        "How long the cluster had no head, at each takeover or resume.",
        buckets=(1, 2.5, 5, 7.5, 10, 30, 60, 300, 900, 3600),
    ),
    MetricSpec("obsray_head_standbys", "gauge", "", "With `--state`: the heads that stand by.", merge="last"),
    MetricSpec(
        "obsray_head_state_reachable",
        "gauge",
        "",
        "With `--state`: 1 if the head reaches PostgreSQL, otherwise 0.",
        merge="last",
    ),
)

LASTING_ENTITIES = ("head",)

"""The archive: its settings, and what is recorded about it."""

from obsray.base.settings import Setting, duration, size
from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec, ReasonSpec

ARCHIVE = Setting(
    "ARCHIVE", "", str, "A folder or a URL such as `s3://bucket/prefix` that gets every history."
)
ARCHIVE_INTERVAL = Setting(
    "ARCHIVE_INTERVAL", "1s", duration, "How often new events and log lines go to the archive."
)
ARCHIVE_AGE = Setting("ARCHIVE_AGE", "365d", duration, "How long the archive keeps a cluster that has ended.")
ARCHIVE_SIZE = Setting("ARCHIVE_SIZE", "1TiB", size, "Space for all the ended clusters in the archive.")
ARCHIVE_BACKLOG = Setting(
    "ARCHIVE_BACKLOG", "1GiB", size, "Disk space on each node for journals that wait only for the archive."
)

EVENTS = (
    EventSpec("telemetry.archive_down", None, "warning", "The archive has failed twice in a row, or hangs.", {
        "archive": "Its folder or URL, without credentials.",
    }),
    EventSpec("telemetry.archive_up", None, "info", "The archive takes the history again.", {
        "archive": "Its folder or URL, without credentials.", "seconds": "How long it was away.",
    }),
    EventSpec("telemetry.history_continued", None, "info", "A new head has carried the history on.", {
        "epoch": "The new head's number. The first head's is 1.",
        "source": "Where the earlier records came from: `archive`, `disk` or `nowhere`.",
        "withdrawn": "How many events were inferred while the cluster seemed lost. They no longer hold.",
    }),
)  # fmt: skip

REASONS = (ReasonSpec("HEAD_LOST", "ending", "Only an earlier head had the records, on its own disk."),)

METRICS = (
    MetricSpec(
        "obsray_archive_up", "gauge", "", "1 if the archive answers, else 0. Absent without an archive."
    ),
    MetricSpec("obsray_archive_backlog", "gauge", "", "Stored records that the archive does not have yet."),
)

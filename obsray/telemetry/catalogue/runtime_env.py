"""Events, metrics and settings of runtime environments."""

from obsray.base.settings import Setting, flag, size
from obsray.telemetry.catalogue.kinds import EventSpec, MetricSpec

_BUILD = {
    "digest": "The environment's hash, which the events of waiting tasks and actors also give.",
    "version": "A number that rises with each step of the build.",
}

EVENTS = (
    EventSpec("runtime_env.running", "RUNNING", "info", (
        "A node began a step of building an environment. The message names the step, and the label its fields."
    ), _BUILD),
    EventSpec("runtime_env.finished", "FINISHED", "info", "The environment is built.", _BUILD, final=True),
    EventSpec("runtime_env.failed", "FAILED", "error", (
        "It cannot be built. The message ends with the installer's last lines."
    ), _BUILD, final=True),
    EventSpec("runtime_env.stopped", "STOPPED", "info", "Its node or job ended first.", _BUILD, final=True),
    EventSpec("runtime_env.evicted", None, "info", "An unused folder was removed from a node's cache.", {
        "size": "Its size in bytes.",
    }),
)  # fmt: skip

METRICS = (
    MetricSpec(
        "obsray_runtime_env_build_seconds", "histogram", "s", "Time to build an environment on a node.",
        ("state",), buckets=(0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600),
    ),
    MetricSpec("obsray_runtime_env_evicted_bytes_total", "counter", "By", "Bytes evicted from caches."),
)  # fmt: skip

CACHE_LIMIT = Setting("RUNTIME_ENV_CACHE", "10GiB", size, "Disk space for a node's built environments.")
PACKAGE_LIMIT = Setting(
    "RUNTIME_ENV_PACKAGE_LIMIT",
    "512MiB",
    size,
    "The largest `working_dir` or module that is sent or fetched.",
)
UNPACKED_LIMIT = Setting(
    "RUNTIME_ENV_UNPACKED_LIMIT", "2GiB", size, "The most that one archive may unpack to."
)
IGNORE_GITIGNORE = Setting(
    "RUNTIME_ENV_IGNORE_GITIGNORE", "false", flag, "Whether to send the files that `.gitignore` lists."
)

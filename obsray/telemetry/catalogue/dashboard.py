"""Settings of the dashboard."""

from obsray.base.settings import Setting, duration, size

DASHBOARD_HOSTS = Setting(
    "DASHBOARD_HOSTS",
    "",
    lambda text: [name.strip().lower() for name in text.split(",") if name.strip()],
    "More host names by which the dashboard and its REST routes are reached, comma-separated. "
    "`localhost`, the machine's own name and any IP address are always accepted.",
)
DASHBOARD_SQL_TIMEOUT = Setting(
    "DASHBOARD_SQL_TIMEOUT",
    "30s",
    duration,
    "A query on the dashboard's SQL page is stopped after this long.",
)
DASHBOARD_SQL_MEMORY = Setting(
    "DASHBOARD_SQL_MEMORY", "2GiB", size, "A query on the dashboard's SQL page is stopped if it uses more."
)

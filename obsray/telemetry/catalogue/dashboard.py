"""Settings of the dashboard."""

from obsray.base.settings import Setting

DASHBOARD_HOSTS = Setting(
    "DASHBOARD_HOSTS",
    "",
    lambda text: [name.strip().lower() for name in text.split(",") if name.strip()],
    "More host names by which the dashboard and its REST routes are reached, comma-separated. "
    "`localhost`, the machine's own name and any IP address are always accepted.",
)

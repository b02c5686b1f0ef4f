"""The dashboard's side process: the pages and the libraries' REST routes of a running cluster."""

from urllib.parse import urlsplit

from obsray.base.daemon import DaemonConfig
from obsray.dashboard import app
from obsray.explain.pages.site import Site
from obsray.wire import handover


def run(config: DaemonConfig) -> None:
    addresses = (f"//{config.head.address}", config.head.metrics_url or "")
    hosts = [name for address in addresses if (name := urlsplit(address).hostname)]
    server = handover.server(app.build(Site(config.folder, config.token, config), hosts))
    server.run([handover.Listener(fileno=config.handover_fd)])

import contextlib
import secrets
import time
from typing import Annotated

import typer

from obsray.base import arrow_imports
from obsray.base.layout import ClusterFolder
from obsray.cli.errors import Failure
from obsray.cli.options import ClusterOption
from obsray.cli.output import is_watched, note
from obsray.dashboard import tickets
from obsray.history.readers import locate


def command(
    cluster: ClusterOption = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default: 8265, or any free one.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
) -> None:
    """Print the link to a running cluster's dashboard, or serve the dashboard of one that has ended."""
    folder = locate.find(cluster)
    if (
        port is None
        and isinstance(folder, ClusterFolder)
        and (head := folder.head())
        and head.dashboard_url
        and folder.running_nodes()
    ):
        token = folder.token() or ""
        if not is_watched():
            token = tickets.issue(token, time.time())
        print(f"{head.dashboard_url}/?token={token}")
        return
    arrow_imports.load_arrow_alone()
    from obsray.dashboard import standalone
    from obsray.explain.pages.site import Site

    site = Site(folder, secrets.token_hex(16))
    standalone.read_ahead(site)
    try:
        listener = standalone.listen(host, port)
    except OSError as error:
        raise Failure(
            f"cannot listen on {host}:{port or 0}: {error.strerror}. Choose another --port or --host."
        ) from None
    with listener, contextlib.suppress(KeyboardInterrupt):
        print(standalone.link(listener, site.token), flush=True)
        note(f"Serving cluster {site.history().cluster_id} until Ctrl-C.")
        standalone.server(site, host).run([listener])

"""`obsray down`: end a cluster that `obsray up` started."""

from typing import Annotated

import typer

from obsray.base.terminal import safe
from obsray.cli.errors import Failure
from obsray.cli.output import note


def command(
    cluster_file: Annotated[str, typer.Argument(metavar="CLUSTER.YAML", help="The cluster file.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
) -> None:
    """Stop the head and the workers of a cluster that `up` started."""
    from obsray.autoscaler import config, providers
    from obsray.autoscaler.machines import ProviderError

    try:
        cluster = config.load(cluster_file)
        print(safe(providers.launcher(cluster).down(cluster, note), lines=True))
    except (config.ClusterFileError, ProviderError) as error:
        raise Failure(str(error)) from None

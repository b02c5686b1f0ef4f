"""`obsray up`: start a cluster that scales itself."""

from typing import Annotated

import typer

from obsray.base.terminal import safe
from obsray.cli.errors import Failure
from obsray.cli.output import note


def command(
    cluster_file: Annotated[str, typer.Argument(metavar="CLUSTER.YAML", help="The cluster file.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the file and print what would be made.")
    ] = False,
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="On Kubernetes, do not wait for the head.")
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", "--no-restart", "--no-config-cache", hidden=True)
    ] = False,
) -> None:
    """Start a cluster's head with an autoscaler, or give a running one a changed file."""
    from obsray.autoscaler import config, providers
    from obsray.autoscaler.machines import ProviderError

    try:
        cluster = config.load(cluster_file)
        launcher = providers.launcher(cluster)
        print(
            safe(
                launcher.preview(cluster) if dry_run else launcher.up(cluster, note, not no_wait), lines=True
            )
        )
    except (config.ClusterFileError, ProviderError) as error:
        raise Failure(str(error)) from None

"""`obsray drain`."""

from typing import Annotated

import typer

from obsray.base import settings
from obsray.base.terminal import safe
from obsray.cli.errors import Failure, Misuse
from obsray.cli.options import AddressOption, ClusterOption, connect
from obsray.wire.messages.control import DrainNode


def command(
    node_id: Annotated[str, typer.Argument(help="The node's id, or a unique prefix of it.")],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Kept in the event.")] = "",
    deadline: Annotated[
        str | None, typer.Option(metavar="TIME", help="When what remains is stopped. Default: 30s.")
    ] = None,
    cluster: ClusterOption = None,
    address: AddressOption = None,
) -> None:
    """Let a node finish its work, copy its objects off, and exit."""
    from obsray.wire.gcs_client import GcsClient, GcsRefused

    try:
        seconds = None if deadline is None else settings.duration(deadline)
    except ValueError as error:
        raise Misuse(f"--deadline: {error}.") from None
    if not node_id:
        raise Misuse("give a node's id. `obsray status` lists them.")
    head, token = connect(cluster, address)
    with GcsClient(head.address, token) as gcs:
        try:
            gcs.call(DrainNode(node_id, reason, seconds))
        except GcsRefused as error:
            raise Failure(f"{error}. `obsray status` lists the nodes.") from None
    print(safe(f"Node {node_id} is draining. Follow it with `obsray events --for {node_id} --follow`."))

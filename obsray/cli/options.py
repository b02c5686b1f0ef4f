"""The options that reading commands share, and finding the cluster that they name."""

import enum
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from obsray.base import addresses, layout, leadership, settings
from obsray.base.layout import ClusterFolder, HeadInfo
from obsray.cli.errors import Failure, Misuse
from obsray.cli.output import note
from obsray.history.readers import locate
from obsray.wire.endpoint import join_host
from obsray.wire.head_port import Gateway
from obsray.wire.messages.control import ClusterState, GetClusterState

if TYPE_CHECKING:
    from obsray.history.readers.history import History

_TAKEOVER_SECONDS = 20.0


class Format(enum.StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


ClusterOption = Annotated[
    str | None,
    typer.Option(
        "--cluster", metavar="ID", help="A cluster's id, or its history folder. Default: the newest."
    ),
]
AddressOption = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="HOST:PORT",
        help="A running cluster's head, with or without ray://, or its dashboard.",
    ),
]
FormatOption = Annotated[
    Format, typer.Option("--format", help="json is one object a line.", case_sensitive=False)
]


def _address(cluster: str | None, address: str | None) -> str | None:
    if cluster and address:
        raise Misuse("--cluster and --address both name a cluster. Give one of them.")
    return None if cluster else address or settings.ADDRESS.get() or None


def _running_here() -> list[tuple[HeadInfo, str]]:
    """Clusters that have a node running from this home, oldest first."""
    heads: dict[str, HeadInfo] = {}
    for head in (node.head for node in layout.running_nodes()):
        if head.epoch >= heads.get(head.cluster_id, head).epoch:
            heads[head.cluster_id] = head
    tokens = {key: ClusterFolder(layout.home() / key).token() or settings.TOKEN.get() for key in heads}
    return [(head, tokens[key]) for key, head in heads.items() if tokens[key]]


def _ask_head(address: str) -> tuple[HeadInfo, str]:
    places = []
    for each in addresses.split(address):
        if (place := addresses.host_and_port(each)) is None:
            raise Misuse(f"{each!r} is not an address. Write HOST:PORT, as `obsray start --head` printed it.")
        places.append(join_host(*place))
    tokens = {head.cluster_id: (head, token) for head, token in _running_here()}
    if head := addresses.head_at(address, (head for head, _ in tokens.values())):
        return _active(*tokens[head.cluster_id])
    if not (token := settings.TOKEN.get()):
        raise Failure(
            f"no cluster at {address} was started from {layout.home()}. Set OBSRAY_TOKEN to its token."
        )
    from obsray.history.readers import remote

    if len(places) == 1 and (head := remote.head_behind(places[0], token)):
        return head, token
    return _ask_gcs(",".join(places), token), token


def _ask_gcs(address: str, token: str) -> HeadInfo:
    from obsray.wire.gcs_client import GcsClient, GcsRefused

    try:
        with GcsClient(address, token, _TAKEOVER_SECONDS if "," in address else 10) as gcs:
            return gcs.call(GetClusterState(), ClusterState).head
    except (GcsRefused, ConnectionError) as error:
        raise Failure(str(error)) from None


def _is_remote(address: str) -> bool:
    try:
        return bool(addresses.behind_remote(address))
    except ValueError as error:
        raise Misuse(str(error)) from None


def _ask_gateway(address: str) -> tuple[HeadInfo, str]:
    """The head is given the address at which this machine has reached it, which may be a tunnel's."""
    heads = {head.cluster_id: (head, token) for head, token in _running_here()}
    own = addresses.head_at(address, (head for head, _ in heads.values()))
    token = heads[own.cluster_id][1] if own else settings.TOKEN.get()
    try:
        gateway, head = Gateway.first_of(address, token)
    except ConnectionError as error:
        raise Failure(str(error)) from None
    gateway.close()
    return replace(head, address=gateway.address), token


def _active(head: HeadInfo, token: str) -> tuple[HeadInfo, str]:
    """What a node here has heard may be of a head that has just died."""
    return _ask_gcs(head.addresses, token) if head.shared else head, token


def connect(cluster: str | None, address: str | None) -> tuple[HeadInfo, str]:
    """The head and the token of a running cluster: the one that is named, or else the newest."""
    address = _address(cluster, address)
    if address and _is_remote(address):
        return _ask_gateway(address)
    if address not in (None, "auto"):
        return _ask_head(address or "")
    running = _running_here()
    if cluster:
        name = locate.find(cluster).name
        running = [(head, token) for head, token in running if head.cluster_id == name]
        if not running:
            raise Failure(
                f"cluster {name} has ended. `obsray events` and `obsray why` still read its history."
            )
    if not running:
        advice = "".join(filter(None, map(_how_it_goes_on, layout.clusters()[-1:])))
        raise Failure(
            f"no cluster is running from {layout.home()}. {advice or 'Start one with `obsray start --head`.'}"
        )
    return _active(*running[-1])


def _how_it_goes_on(folder: ClusterFolder) -> str | None:
    """For a cluster whose head here has gone without shutting it down, and which can outlive that head."""
    head = folder.head()
    if head is None or not head.resumable or leadership.ending(folder, head) == "cluster":
        return None
    if any(node.node_id == head.node_id for node in folder.live_nodes()):
        return None
    if head.shared:
        return (
            f"Cluster {head.cluster_id} has lost its head here, but may go on under another. "
            "Ask that one with --address, or start one with the same --state."
        )
    return (
        f"Cluster {head.cluster_id} has lost its head, but its other nodes may go on. "
        "`obsray start --head --resume` carries it on."
    )


def _has_head_elsewhere() -> bool:
    """A machine that runs only other nodes has no history of its own, and a replaced head has an old one."""
    if not (folders := layout.clusters()):
        return bool(_running_here())
    own = folders[-1].head()
    return bool(
        own and own.shared and any(node.head.epoch > own.epoch for node in folders[-1].running_nodes())
    )


def open_history(cluster: str | None, address: str | None) -> "History":
    """Caught up. Whatever is missing from it is said on standard error."""
    from obsray.history.readers.history import History

    if _is_remote(named := _address(cluster, address) or ""):
        from obsray.history.readers.remote import ThroughGateway

        head, token = connect(cluster, address)
        history = History.open(ThroughGateway(head, token, named))
    elif _address(cluster, address) or (not cluster and _has_head_elsewhere()):
        head, token = connect(cluster, address)
        history = History.open(locate.reach(ClusterFolder(layout.home() / head.cluster_id), head, token))
    else:
        history = History.open(place := locate.find(cluster))
        if not history.live and isinstance(place, ClusterFolder) and (advice := _how_it_goes_on(place)):
            note(
                f"{advice} What is marked CLUSTER_LOST here may still be running, or may have ended otherwise."
            )
    for text in history.notes:
        note(text)
    return history

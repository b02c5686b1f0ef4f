"""Recognising a head by any of its addresses: any name of its machine, with any of its ports, or as a URL."""

import contextlib
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from obsray.base import layout
from obsray.base.layout import HeadInfo


def split(addresses: str) -> list[str]:
    """The heads that `--address` names."""
    return [each.strip() for each in addresses.split(",") if each.strip()] or [addresses]


REMOTE = "ray://"


def behind_remote(address: str) -> list[str]:
    """Each `HOST:PORT` of a `ray://` address, or nothing if it is another kind of address."""
    if not address.strip().startswith(REMOTE):
        return []
    heads = [each.strip().removeprefix(REMOTE).rstrip("/") for each in address.split(",")]
    if not all(host_and_port(head) and not set(head) & set("/?@#") for head in heads):
        raise ValueError(
            f"{address!r} is not an address. Write ray://HOST:PORT, where PORT is the head's --port"
        )
    return heads


def host_and_port(address: str) -> tuple[str, int] | None:
    """Of `HOST:PORT`, or of an HTTP URL that has them."""
    with contextlib.suppress(ValueError):
        url = urlsplit(address.strip() if "://" in address else f"//{address.strip()}")
        if url.scheme in ("", "http", "https", "ray") and url.hostname and url.port:
            return url.hostname, url.port
    return None


def head_at(address: str, heads: Iterable[HeadInfo]) -> HeadInfo | None:
    """The newest of these heads whose cluster `address` names. It may be a list, and may name a standby."""
    newest = sorted(heads, key=lambda head: -head.epoch)
    return next(filter(None, (_head_at(each, newest, or_others=True) for each in split(address))), None)


def _head_at(address: str, heads: Iterable[HeadInfo], or_others: bool) -> HeadInfo | None:
    if (wanted := host_and_port(address)) is None:
        return None
    on_port = [
        (own[0], head)
        for head in heads
        for each in (head.address, head.aggregator_address, head.metrics_url or "", *head.others * or_others)
        if (own := host_and_port(each)) and own[1] == wanted[1]
    ]
    # Two heads of one machine may have the same port on two interfaces, so the closest likeness counts.
    for alike in (str.__eq__, _share_an_address, _are_this_machine):
        if found := next((head for host, head in on_port if alike(host, wanted[0])), None):
            return found
    return None


def joinable(address: str) -> str:
    """The address that nodes join, if this names a cluster that has a node in this home. Otherwise it is unchanged."""
    heads = [node.head for node in layout.running_nodes()]
    found = {each: _head_at(each, heads, or_others=False) for each in split(address)}
    return ",".join(dict.fromkeys(head.address if head else each for each, head in found.items()))


def _resolved(host: str) -> set[str]:
    try:
        return {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return set()


def _share_an_address(one: str, other: str) -> bool:
    return bool(_resolved(one) & _resolved(other))


def _are_this_machine(*hosts: str) -> bool:
    import psutil

    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries} | {
        "0.0.0.0",
        "::",
    }
    return all(host == socket.gethostname().lower() or _resolved(host) & own for host in hosts)

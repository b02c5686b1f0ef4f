"""This machine's network interfaces."""

import ipaddress
import socket

import psutil


def interface_of(host: str) -> str | None:
    """The name of the interface that has this address, for libraries that bind by interface."""
    wanted = ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0])
    for name, addresses in psutil.net_if_addrs().items():
        for each in addresses:
            if each.family in (socket.AF_INET, socket.AF_INET6):
                address = ipaddress.ip_address(each.address.partition("%")[0])
                if address == wanted or (address.is_loopback and wanted.is_loopback):
                    return name
    return None

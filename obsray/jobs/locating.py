"""From the address that a user gave, or gave none, to where a cluster's REST API is now."""

import http.client
import os
import re
import socket
import ssl
import urllib.error
import urllib.parse
import urllib.request
from typing import NamedTuple

from obsray.base import addresses, current, layout, settings, uris
from obsray.base.layout import HeadInfo
from obsray.wire import tls
from obsray.wire.messages.control import ClusterState, GetClusterState

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_COMMA_OUTSIDE_A_LOGIN = re.compile(r",(?![^/]*@)")


class Place(NamedTuple):
    """The API's URL, the token for it, and the `user:password` that its address had for a proxy."""

    url: str
    token: str | None
    login: str


class Lead(NamedTuple):
    """One way to find the API."""

    address: str
    token: str | None
    login: str = ""
    cluster_id: str | None = None
    """Of a cluster that has a node on this machine, which knows the active head."""
    has_standby: bool = False

    def locate(self, timeout: float) -> Place:
        heads = [node.head for node in layout.running_nodes() if node.head.cluster_id == self.cluster_id]
        if (session := current.session) and session.head.cluster_id == self.cluster_id:
            heads.append(session.head)
        if heads:
            url = _url_of(max(heads, key=lambda head: head.epoch))
        else:
            url = self.address if "://" in self.address else _behind(self.address, self.token, timeout)
        return Place(url, self.token, self.login)


def leads(address: str | None) -> list[Lead]:
    address = address or os.environ.get("RAY_API_SERVER_ADDRESS", "").strip() or None
    if address is None and (session := current.session):
        return [Lead(_url_of(session.head), session.token, "", session.head.cluster_id, session.head.shared)]
    rays = os.environ.get("RAY_ADDRESS", "")
    # As `host:port`, that variable names a Ray cluster that `obsray run --engine ray` joins.
    fallback = rays if rays.startswith(("http://", "https://")) else "auto"
    parts = [
        part.strip() for part in _COMMA_OUTSIDE_A_LOGIN.split(address or settings.ADDRESS.get() or fallback)
    ]
    if not all(parts):
        raise ValueError("one of the addresses is empty. Separate the heads' addresses with one comma each")
    found = [_lead(*uris.without_login(part.rstrip("/"))) for part in parts]
    if local := next((lead for lead in found if lead.cluster_id), None):
        return [local, *(lead for lead in found if lead.token and not lead.cluster_id)]
    return found


def _lead(address: str, login: str) -> Lead:
    """A token that is found on this machine goes only to its own cluster."""
    given = settings.TOKEN.get() or None
    heads = [node.head for node in reversed(layout.running_nodes())]
    if head := next(iter(heads), None) if address == "auto" else addresses.head_at(address, heads):
        token = given or layout.ClusterFolder(layout.home() / head.cluster_id).token()
        return Lead(_url_of(head), token, login, head.cluster_id, head.shared)
    if address == "auto":
        raise ConnectionError(
            "No cluster runs on this machine. Start one with `obsray start --head`, or give its address."
        )
    if "://" in address and not address.startswith(("http://", "https://")):
        raise ValueError(f"the address {address} is neither an http:// or https:// URL nor host:port")
    return Lead(address, given or os.environ.get("RAY_AUTH_TOKEN") or None, login)


def opener(url: str, verify: bool | str = True) -> urllib.request.OpenerDirector:
    handlers: list[urllib.request.BaseHandler] = []
    if urllib.parse.urlsplit(url).hostname in _LOOPBACK:
        handlers.append(urllib.request.ProxyHandler({}))
    if isinstance(verify, str):
        where = {"capath" if os.path.isdir(verify) else "cafile": verify}
        context = ssl.create_default_context(cafile=where.get("cafile"), capath=where.get("capath"))
        handlers.append(urllib.request.HTTPSHandler(context=context))
    elif verify and (files := tls.files()):
        (context := ssl.create_default_context()).load_verify_locations(files[0])
        handlers.append(urllib.request.HTTPSHandler(context=context))
    elif not verify:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        handlers.append(urllib.request.HTTPSHandler(context=context))
    return urllib.request.build_opener(*handlers)


def _url_of(head: HeadInfo) -> str:
    parts = urllib.parse.urlsplit(head.dashboard_url or head.metrics_url or "")
    return f"{parts.scheme}://{parts.netloc}"


def _behind(address: str, token: str | None, timeout: float) -> str:
    """`host:port` may be the dashboard's, or the address that nodes join."""
    url = f"http://{address}"
    try:
        opener(url).open(f"{url}/healthz", timeout=timeout).close()
    except urllib.error.HTTPError as error:
        error.close()
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        if not isinstance(cause, ConnectionRefusedError | socket.gaierror | TimeoutError):
            from obsray.wire.gcs_client import GcsClient

            with GcsClient(address, token or "", timeout) as gcs:
                return _url_of(gcs.call(GetClusterState(), ClusterState).head)
        if isinstance(cause, TimeoutError):
            raise ConnectionError(f"nothing answered at {address} in {timeout:g} s") from None
    return url

"""HTTP POST for the exporters that need it. It never retries, and never follows a redirect."""

import base64
import ipaddress
import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, unquote, urlsplit

from obsray.events.exporter import Refused, TooLarge, Unavailable
from obsray_exporters.deadline import Deadline

if TYPE_CHECKING:
    import urllib3

USER_AGENT = "obsray"
_MAX_REPLY = 4 << 20
_TOO_LARGE = re.compile(
    r"message (after decompression )?larger than max|message exceeds (the )?maximum|message length too large"
    r"|request body too large",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. With no authority, the system's are trusted."""

    authority: str | None = None
    certificate: str | None = None
    key: str | None = None


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes


def parse_url(url: str) -> SplitResult:
    """An error leaves the URL out, since it may hold a password."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url:
        raise ValueError("expected a URL such as http://host:port")
    return parts


def host_of(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2]


def basic_auth(url: SplitResult, header: str = "authorization") -> dict[str, str]:
    if url.username is None:
        return {}
    pair = f"{unquote(url.username)}:{unquote(url.password or '')}"
    return {header: f"Basic {base64.b64encode(pair.encode()).decode()}"}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def retry_after(header: str | None) -> float | None:
    """Seconds, from a number of them or an HTTP date."""
    text = (header or "").strip()
    if text.isascii() and text.replace(".", "", 1).isdigit():
        return float(text)
    try:
        date = parsedate_tz(text)
        return date and max(0.0, mktime_tz(date) - time.time())
    except (ValueError, OverflowError):
        return None


def says_too_large(message: str) -> bool:
    """Servers have no one status for it: these are the words of gRPC's libraries, and of the Collector."""
    return _TOO_LARGE.search(message[:2000]) is not None


class Poster:
    """Posts to one URL, from one thread at a time."""

    def __init__(self, url: SplitResult, headers: Mapping[str, str], tls: Tls, session: Any = None) -> None:
        """`session` is a `requests.Session` to post through, for the credentials that it adds."""
        self.host = host_of(url)
        self._url = url._replace(netloc=self.host, path=url.path or "/", fragment="")
        self._headers = {"user-agent": USER_AGENT, **basic_auth(url), **headers}
        self._tls = tls
        self._deadline = Deadline()
        self._session = session
        for adapter in session.adapters.values() if session else ():
            if hasattr(adapter, "poolmanager"):
                self._deadline.watch(adapter.poolmanager)

    @cached_property
    def _pool(self) -> "urllib3.PoolManager":
        import urllib.request

        import urllib3

        options = {
            "ca_certs": self._tls.authority,
            "cert_file": self._tls.certificate,
            "key_file": self._tls.key,
        }
        proxy = urllib.request.getproxies().get(self._url.scheme)
        if not proxy or is_loopback(self._url.hostname) or urllib.request.proxy_bypass(self.host):
            pool = urllib3.PoolManager(1, None, **options)
        else:
            via = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
            login = basic_auth(via, "proxy-authorization")
            pool = urllib3.ProxyManager(f"{via.scheme}://{host_of(via)}", 1, None, login, **options)  # type: ignore[arg-type]
        self._deadline.watch(pool)
        return pool

    def post(self, body: bytes, timeout: float | None) -> Reply:
        """`timeout` is for all of it, from connecting to the last byte of the reply."""
        import urllib3

        post = self._post_through_session if self._session else partial(self._post, self._pool)
        try:
            with self._deadline.after(timeout):
                return post(body, timeout)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            cause = str(error) if type(error) is TimeoutError else _root_cause(error)
            raise Unavailable(f"{self.host}: {cause}") from None

    def _post(self, pool: "urllib3.PoolManager", body: bytes, timeout: float | None) -> Reply:
        response = pool.urlopen(
            "POST", self._url.geturl(), body=body, headers=self._headers, redirect=False, retries=False,
            timeout=timeout, preload_content=False,
        )  # fmt: skip
        content = response.read(_MAX_REPLY)
        if len(content) == _MAX_REPLY:
            response.close()
        response.release_conn()
        return Reply(response.status, response.headers, content)

    def _post_through_session(self, body: bytes, timeout: float | None) -> Reply:
        tls = self._tls
        with self._session.post(
            self._url.geturl(), data=body, headers=self._headers, timeout=timeout, allow_redirects=False,
            verify=tls.authority, cert=tls.certificate and (tls.certificate, tls.key), stream=True,
        ) as response:  # fmt: skip
            content = response.raw.read(_MAX_REPLY, decode_content=True)
            return Reply(response.status_code, response.headers, content)

    def failure(self, reply: Reply, retried: Collection[int], detail: str) -> Exception:
        message = f"{self.host} answered {reply.status}" + (f": {detail}" if detail else "")
        if reply.status == 413 or (reply.status >= 400 and says_too_large(detail)):
            return TooLarge(message)
        if reply.status in retried:
            return Unavailable(message, retry_after(reply.headers.get("retry-after")))
        if reply.status < 400:
            return Unavailable(f"{self.host} answered {reply.status}, and redirects are not followed")
        return Refused(message)

    def close(self) -> None:
        if "_pool" in vars(self):
            self._pool.clear()
        if self._session:
            self._session.close()


def _root_cause(error: BaseException) -> str:
    while (cause := error.__cause__ or error.__context__) is not None:
        error = cause
    return getattr(error, "strerror", None) or str(error) or type(error).__name__

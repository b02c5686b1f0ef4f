"""Where each signal goes, from the `OTEL_EXPORTER_OTLP_*` variables or from a URL."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from obsray_exporters import options
from obsray_exporters.posting import Tls, parse_url

T = TypeVar("T")

KINDS = ("logs", "traces", "metrics")
_PREFIX = "OTEL_EXPORTER_OTLP_"
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_SCHEMES = {
    "otlp+http": ("http/protobuf", "http"),
    "otlp+https": ("http/protobuf", "https"),
    "otlp+grpc": ("grpc", "http"),
    "otlp+grpcs": ("grpc", "https"),
}


@dataclass(frozen=True)
class Destination:
    kind: str
    protocol: str
    url: SplitResult
    headers: Mapping[str, str]
    gzip: bool
    timeout: float | None
    tls: Tls


def destinations(url: str, env: Mapping[str, str]) -> dict[str, Destination]:
    """The bare URL `otlp` stands for the variables."""
    if url != "otlp":
        return _from_url(url)
    found = (_Variables(env, kind).destination() for kind in KINDS if _is_on(env, kind))
    return {destination.kind: destination for destination in found if destination is not None}


def _is_on(env: Mapping[str, str], kind: str) -> bool:
    chosen = env.get(f"OTEL_{kind.upper()}_EXPORTER", "").strip().lower() or "otlp"
    return "otlp" in (name.strip() for name in chosen.split(","))


def _from_url(url: str) -> dict[str, Destination]:
    """The variables' headers and keys belong to their own endpoint, so a URL brings its own."""
    parts = urlsplit(url)
    if parts.scheme not in _SCHEMES:
        raise ValueError(f"the scheme must be one of {', '.join(_SCHEMES)}")
    protocol, scheme = _SCHEMES[parts.scheme]
    names = ("headers", "compression", "timeout", "certificate", "client_certificate", "client_key")
    given = options.parse(parts.query, **dict.fromkeys(names, ""))
    endpoint = parse_url(parts._replace(scheme=scheme, query="").geturl()).geturl()
    given |= {"endpoint": endpoint, "protocol": protocol}
    return destinations("otlp", {_PREFIX + name.upper(): value for name, value in given.items()})


class _Variables:
    """One signal's variables, falling back on the shared ones. An empty value counts as unset."""

    def __init__(self, env: Mapping[str, str], kind: str) -> None:
        self._env = env
        self._kind = kind

    def _variable(self, name: str) -> str:
        own = f"{_PREFIX}{self._kind.upper()}_{name}"
        return own if self._env.get(own, "").strip() else _PREFIX + name

    def _get(self, name: str, parse: Callable[[str], T], default: str = "") -> T:
        variable = self._variable(name)
        try:
            return parse(self._env.get(variable, "").strip() or default)
        except ValueError as error:
            raise ValueError(f"{variable}: {error}") from None

    def destination(self) -> Destination | None:
        if not self._get("ENDPOINT", str):
            return None
        protocol = self._get("PROTOCOL", _one_of("http/protobuf", "grpc", "http/json"), "http/protobuf")
        tls = Tls(*(self._get(name, _file) for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")))
        if (tls.certificate is None) != (tls.key is None):
            raise ValueError(f"set both {_PREFIX}CLIENT_CERTIFICATE and {_PREFIX}CLIENT_KEY, or neither")
        return Destination(
            kind=self._kind,
            protocol=protocol,
            url=self._get("ENDPOINT", self._grpc_url if protocol == "grpc" else self._http_url),
            headers=self._get("HEADERS", _headers),
            gzip=self._get("COMPRESSION", _one_of("gzip", "none"), "none") == "gzip",
            timeout=self._get("TIMEOUT", lambda text: options.number("milliseconds", text), "10000") / 1000
            or None,
            tls=tls,
        )

    def _http_url(self, text: str) -> SplitResult:
        url = parse_url(text)
        if self._variable("ENDPOINT") != f"{_PREFIX}ENDPOINT":
            return url
        return url._replace(path=f"{url.path.rstrip('/')}/v1/{self._kind}")

    def _grpc_url(self, text: str) -> SplitResult:
        if "://" not in text:
            text = f"{'http' if self._get('INSECURE', str.lower) == 'true' else 'https'}://{text}"
        return parse_url(text)


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return parse


def _file(path: str) -> str | None:
    if path and not os.path.isfile(path):
        raise ValueError(f"{path} is not a file")
    return path or None


def _headers(text: str) -> dict[str, str]:
    """An error gives the pair's position and never its text, which is usually a secret."""
    headers = {}
    for position, pair in enumerate(filter(str.strip, text.split(",")), 1):
        name, equals, value = (unquote(part.strip()) for part in pair.partition("="))
        if not equals or not _HEADER_NAME.fullmatch(name) or not (value.isascii() and value.isprintable()):
            raise ValueError(f"pair {position} is not name=value in printable ASCII")
        headers[name.lower()] = value
    return headers

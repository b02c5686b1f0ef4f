"""Where each signal goes, from the `OTEL_EXPORTER_OTLP_*` variables or from a URL."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import TypeVar
from urllib.parse import SplitResult, quote, urlsplit

from obsray_exporters import options
from obsray_exporters.posting import Tls, parse_url

T = TypeVar("T")

KINDS = ("logs", "traces", "metrics", "profiles")
_PREFIX = "OTEL_EXPORTER_OTLP_"
_HEADER_NAME = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]+")
_FEWEST_MILLISECONDS, _MOST_SECONDS = 100, 1000
_CREDENTIAL_PROVIDERS = "opentelemetry_otlp_credential_provider"
_EXPORTERS = {"otlp": "http/protobuf", "otlp_proto_http": "http/protobuf", "otlp_proto_grpc": "grpc"}
"""The SDK's names for its exporters, and the protocol of each unless one is set."""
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
    compression: str
    given_timeout: float
    """As it was written. The specification means milliseconds by it, and Python's SDK seconds."""
    tls: Tls
    credentials: EntryPoint | None
    """The SDK's hook: gives a `requests.Session`, or a `grpc.ChannelCredentials`."""

    @property
    def timeout(self) -> float | None:
        """Seconds for a request, to begin with."""
        given = self.given_timeout
        return given / 1000 if given >= _FEWEST_MILLISECONDS else given or None

    def timeout_after(self, too_short: float) -> float:
        """A number that could mean either is milliseconds for as long as that proves enough."""
        return too_short if self.given_timeout >= _MOST_SECONDS else min(too_short * 4, self.given_timeout)


def destinations(url: str, env: Mapping[str, str]) -> dict[str, Destination]:
    """The bare URL `otlp` stands for the variables."""
    if url != "otlp":
        return _from_url(url)
    found = (_Variables(env, kind).destination() for kind in KINDS)
    return {destination.kind: destination for destination in found if destination is not None}


def _from_url(url: str) -> dict[str, Destination]:
    """The variables' headers and keys belong to their own endpoint, so a URL brings its own."""
    parts = urlsplit(url)
    if parts.scheme not in _SCHEMES:
        raise ValueError(f"the scheme must be one of {', '.join(_SCHEMES)}")
    protocol, scheme = _SCHEMES[parts.scheme]
    names = ("headers", "compression", "timeout", "certificate", "client_certificate", "client_key")
    given = options.parse(parts.query, **dict.fromkeys(names, ""), profiles="false")
    if (profiles := given.pop("profiles").lower()) not in ("true", "false"):
        raise ValueError("profiles must be true or false")
    endpoint = parse_url(parts._replace(scheme=scheme, query="").geturl()).geturl()
    given |= {"endpoint": endpoint, "protocol": protocol}
    env = {_PREFIX + name.upper(): value for name, value in given.items()}
    return destinations("otlp", env | {"OTEL_PROFILES_EXPORTER": "otlp" if profiles == "true" else "none"})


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
        # Profiles are alpha, and most receivers refuse them. So they go only where they are asked for.
        unasked = self._kind == "profiles" and self._variable("ENDPOINT") == f"{_PREFIX}ENDPOINT"
        chosen = self._env.get(f"OTEL_{self._kind.upper()}_EXPORTER", "").strip().lower() or (
            "none" if unasked else "otlp"
        )
        usual = next(
            (_EXPORTERS[name] for name in map(str.strip, chosen.split(",")) if name in _EXPORTERS), None
        )
        if usual is None or not self._get("ENDPOINT", str):
            return None
        protocol = self._get("PROTOCOL", _one_of("http/protobuf", "grpc", "http/json"), usual)
        tls = Tls(*(self._get(name, _file) for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")))
        if (tls.certificate is None) != (tls.key is None):
            raise ValueError(f"set both {_PREFIX}CLIENT_CERTIFICATE and {_PREFIX}CLIENT_KEY, or neither")
        return Destination(
            kind=self._kind,
            protocol=protocol,
            url=self._get("ENDPOINT", self._grpc_url if protocol == "grpc" else self._http_url),
            headers=self._get("HEADERS", _headers),
            compression=self._get("COMPRESSION", _one_of("gzip", "deflate", "none"), "none"),
            given_timeout=self._get("TIMEOUT", _timeout, "10000"),
            tls=tls,
            credentials=self._credentials("GRPC" if protocol == "grpc" else "HTTP"),
        )

    def _credentials(self, transport: str) -> EntryPoint | None:
        for signal in (f"{self._kind.upper()}_", ""):
            variable = f"OTEL_PYTHON_EXPORTER_OTLP_{transport}_{signal}CREDENTIAL_PROVIDER"
            if name := self._env.get(variable, "").strip():
                for found in entry_points(group=_CREDENTIAL_PROVIDERS, name=name):
                    return found
                raise ValueError(f"{variable}: no installed package provides {name!r}")
        return None

    def _http_url(self, text: str) -> SplitResult:
        url = parse_url(text)
        if self._variable("ENDPOINT") != f"{_PREFIX}ENDPOINT":
            return url
        version = "v1development" if self._kind == "profiles" else "v1"
        return url._replace(path=f"{url.path.rstrip('/')}/{version}/{self._kind}")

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


def _timeout(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 1e12:
            return float(text)
    raise ValueError(f"expected a number of milliseconds, not {text!r}")


def _file(path: str) -> str | None:
    if path and not os.path.isfile(path):
        raise ValueError(f"{path} is not a file")
    return path or None


def _headers(text: str) -> dict[str, str]:
    """An error gives the pair's position and never its text, which is usually a secret."""
    headers: dict[str, str] = {}
    for position, pair in enumerate(filter(str.strip, text.split(",")), 1):
        from opentelemetry.util.re import parse_env_headers

        # The SDK logs a pair that it cannot read, secret and all, so it is shown none.
        readable = "=" in pair and not pair.lstrip().startswith("=")
        parsed = parse_env_headers(quote(pair.strip(), "%=", errors="replace")) if readable else {}
        if not parsed or not all(
            _HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()
            for name, value in parsed.items()
        ):
            raise ValueError(f"pair {position} is not name=value in printable ASCII")
        headers.update(parsed)
    return headers

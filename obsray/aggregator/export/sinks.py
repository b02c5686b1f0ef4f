"""Which sinks are set, what they are called, and what in their settings is secret.

A head runs this module as a program before it starts, so it imports little.
"""

import base64
import hashlib
import os
import re
import sys
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import msgspec

from obsray.aggregator.export.interface import Exporter
from obsray.base import procfs
from obsray.base.settings import SettingError
from obsray.telemetry.catalogue.export import EXPORT_DETAIL, EXPORTERS

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


ENTRY_POINTS = "obsray.exporters"
FROM_VARIABLES = "otlp"
"""The URL, and the name, of the sink that the `OTEL_EXPORTER_OTLP_*` variables describe."""

_ENDPOINTS = [
    f"OTEL_EXPORTER_OTLP_{signal}ENDPOINT" for signal in ("", "LOGS_", "TRACES_", "METRICS_", "PROFILES_")
]
_SHORTEST_SECRET = 4
_LOCAL = re.compile(r"(?i)localhost|\b127\.|0\.0\.0\.0|\[[0:]+1?\]")
"""An address that means something else on each machine."""


class Sink(msgspec.Struct, frozen=True):
    """Holds credentials: never write one to the history."""

    url: str
    detail: str
    env: dict[str, str]
    """The `OTEL_*` variables that it was set up with."""

    def __repr__(self) -> str:
        return f"Sink({self.name})"

    @property
    def name(self) -> str:
        """Safe to show. A path or a query can be a token, so only a few digits of their hash appear."""
        if self.url == FROM_VARIABLES:
            return self.url
        url = _split(self.url)
        if not url.scheme or ("@" in url.path + url.query + url.fragment and url.scheme != "file"):
            return f"{url.scheme or 'sink'}~{_hash(self.url)}"
        origin = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        if url.scheme == "file":
            return origin + url.path
        hidden = url.path.strip("/") + ("" if url.scheme.startswith("otlp+") else url.query)
        return f"{origin}/~{_hash(hidden)}" if hidden else origin

    @property
    def kind(self) -> str:
        """The name of its entry point."""
        return FROM_VARIABLES if self.url == FROM_VARIABLES else _split(self.url).scheme.partition("+")[0]

    @property
    def role(self) -> str | None:
        """The side process that it gets if it runs another package's code, as a plug-in or an SDK's hook."""
        plugin = _plugins().get(self.kind)
        hooked = any(name.endswith(("_CREDENTIAL_PROVIDER", "_DETECTORS")) for name in self.env)
        is_ours = plugin is None or (plugin.module.partition(".")[0] == "obsray_exporters" and not hooked)
        return None if is_ours else f"exporter-{self.kind}-{_hash(self.name)}"

    def shared_digest(self) -> str | None:
        """The same in two processes if either would send the same records to the same place. Only OTLP has one."""
        if self.kind != FROM_VARIABLES or self.role is not None:
            return None
        is_local = any(map(_LOCAL.search, (self.url, *(self.env.get(name, "") for name in _ENDPOINTS))))
        where = (procfs.boot_id(), procfs.network_namespace()) if is_local else None
        return hashlib.sha256(
            ascii((self.url, self.detail, sorted(self.env.items()), where)).encode()
        ).hexdigest()

    def create(self) -> Exporter:
        """Raises `SettingError` for whatever keeps the sink from being made."""
        plugins, kind = _plugins(), self.kind
        if kind not in plugins:
            known = ", ".join(sorted(plugins))
            raise SettingError(f"no exporter takes {self.name}: a sink's URL starts with one of {known}")
        others = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
        try:
            exporter: Exporter = plugins[kind].load()(self.url, others | self.env)
            if getattr(exporter, "filters", None):
                from obsray.history.readers import filters

                filters.parse(filters.Filters, dict(exporter.filters))
        except Exception as error:
            where = "" if self.url == FROM_VARIABLES else f"{self.name}: "
            raise SettingError(where + self.scrub(describe(error, plain=ValueError))) from None
        return exporter

    def scrub(self, text: str) -> str:
        """One short line with no credentials in it, even where a server or a library has repeated them."""
        for secret in sorted(self._secrets(), key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        line = " ".join("".join(c if c.isprintable() else " " for c in text[:2000]).split())
        return line if len(line) <= 300 else f"{line[:300]}..."

    def _secrets(self) -> set[str]:
        headers = [value for name, value in self.env.items() if name.endswith("_HEADERS")]
        found: list[str] = []
        for url in map(_split, (self.url, *(self.env.get(name, "") for name in _ENDPOINTS))):
            if url.scheme in ("", "file"):
                continue
            login = url.netloc.rpartition("@")[0]
            pair = unquote(login if ":" in login or not login else f"{login}:")
            found += (
                *login.split(":", 1),
                base64.b64encode(pair.encode(errors="replace")).decode(),
                url.query,
            )
            found += (part for part in (url.path, *url.path.split("/")) if len(part) >= 12)
            options = parse_qsl(url.query)
            headers += (value for name, value in options if name == "headers")
            if not url.scheme.startswith("otlp+"):
                found += (value for _, value in options)
        for pair in ",".join(headers).split(","):
            value = pair.split("=", 1)[-1].strip()
            found += (value, *unquote(value).split()[-1:])
        return {*found, *map(unquote, found)}


def describe(error: BaseException, plain: type[Exception] | tuple[type[Exception], ...] = ()) -> str:
    return str(error) if isinstance(error, plain) else f"{type(error).__name__}: {error}"


def at(url: str) -> Sink:
    env = {name: value for name, value in os.environ.items() if name.startswith("OTEL_") and value}
    if url.startswith("file://~/"):
        url = "file://" + os.path.expanduser(url.removeprefix("file://"))
    return Sink(url, EXPORT_DETAIL.get(), env)


def configured() -> list[Sink]:
    """The sinks that this process's environment asks for."""
    urls = EXPORTERS.get()
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if not disabled and any(os.environ.get(name, "").strip() for name in _ENDPOINTS):
        urls = [FROM_VARIABLES, *(url for url in urls if url != FROM_VARIABLES)]
    return [at(url) for url in urls]


def check() -> list[Sink]:
    """Raise `SettingError` now for what would otherwise fail out of sight, in the aggregator."""
    EXPORT_DETAIL.get()
    sinks = configured()
    names = [sink.name for sink in sinks]
    for sink in sinks:
        try:
            if names.count(sink.name) > 1:
                raise SettingError(f"{sink.name} is given twice")
            sink.create().close()
        except SettingError as error:
            if sink.url == FROM_VARIABLES:
                raise
            raise SettingError(f"{EXPORTERS.variable}: {error}") from None
    return sinks


def _plugins() -> "dict[str, EntryPoint]":
    from importlib.metadata import entry_points

    found = entry_points(group=ENTRY_POINTS)
    return {name: found[name] for name in found.names}


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
    except ValueError:
        return urlsplit("")
    return parts if re.match(r"[\w+.-]+:/", url) else urlsplit("")


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


if __name__ == "__main__":
    try:
        # A plug-in may print as it loads, so the answer comes after a mark.
        print("\0", *filter(None, (sink.role for sink in check())), flush=True)
    except SettingError as wrong:
        print(f"\n{wrong}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # A plug-in may have left threads running.

"""Keeps numpy and pandas out of processes that run only obsray's own code."""

import os
import sys
from collections.abc import Iterable, Mapping

from obsray.telemetry.catalogue.export import EXPORTERS

_OWN_SINKS = ("file:", "otlp+", "webhook+")


class _Absent:
    """`None` in `sys.modules` would not do: Arrow's compiled code takes that for the module."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name in ("numpy", "pandas"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


_ABSENT = _Absent()


def load_arrow_alone() -> None:
    """Arrow imports numpy and pandas where they are installed: half a second and 80 MB, for nothing here."""
    if "pyarrow" not in sys.modules and "numpy" not in sys.modules:
        # Arrow looks for numpy only once, so a plug-in must be foreseen.
        if not needs_plugins(EXPORTERS.get(), os.environ):
            sys.meta_path.insert(0, _ABSENT)
        # Arrow's own allocator holds on to what a large batch once needed.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def needs_plugins(sinks: Iterable[str], env: Mapping[str, str]) -> bool:
    """Whether these sinks, or the SDK's hooks that the variables name, run code of another package."""
    return any(url != "otlp" and not url.startswith(_OWN_SINKS) for url in sinks) or any(
        name.startswith("OTEL_") and name.endswith(("_CREDENTIAL_PROVIDER", "_DETECTORS")) for name in env
    )


def allow_everything() -> None:
    while _ABSENT in sys.meta_path:
        sys.meta_path.remove(_ABSENT)

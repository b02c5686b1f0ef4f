"""How a library tells the core about itself, so that the core need not know it by name.

A package of obsray registers by having a folder `observability/`, with any of these modules in it:

- `catalogue`: its `EVENTS`, `METRICS`, `REASONS` and settings. See `obsray.telemetry.catalogue`.
- `explanations`: its `EXPLAINERS`, which answer `why`. See `obsray.explain.hooks`.
- `detectors`: its `DETECTORS`, which open findings. See `obsray.explain.findings.detecting`.
- `pages`: its `PAGES` and `PANELS` on the dashboard. See `obsray.explain.pages.page`.
- `receiver`: what takes in another system's records, as `create(service)`. See `obsray.aggregator.ingest.service`.

A library with a REST API has `routes.py` beside that folder. See `obsray.explain.pages.site`.

Daemons import these, perhaps without the library's own dependencies installed. So they import nothing heavy,
and the library's `__init__.py` imports nothing at all: see `obsray.base.lazy`.
"""

import importlib
import os
from types import ModuleType

_ROOT = os.path.dirname(os.path.dirname(__file__))


def registered(part: str) -> dict[str, str]:
    """The name of that module in each library that has one, by the library's name."""
    path = (part,) if part == "routes" else ("observability", part)
    return {
        library: ".".join(("obsray", library, *path))
        for library in sorted(os.listdir(_ROOT))
        if os.path.isfile(os.path.join(_ROOT, library, *path) + ".py")
    }


def modules_in(package: str) -> list[str]:
    """The names of a package's modules, without importing them."""
    files = sorted(os.listdir(os.path.join(_ROOT, *package.split(".")[1:])))
    return [f"{package}.{file[:-3]}" for file in files if file.endswith(".py") and file[0] != "_"]


def load(part: str, core: str | None = None) -> list[ModuleType]:
    """The modules of the package `core`, and then that part of each library."""
    names = [*(modules_in(core) if core else ()), *registered(part).values()]
    return [importlib.import_module(name) for name in names]

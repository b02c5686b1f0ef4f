"""Write the dashboards' JSON: `python -m grafana.build [NAME...]`."""

import importlib
import pkgutil
import sys
from pathlib import Path

from grafana import dashboards, render

JSON_FOLDER = Path(__file__).parent / "json"


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(dashboards.__path__))


def built(name: str) -> str:
    return render.to_json(name, importlib.import_module(f"{dashboards.__name__}.{name}").DASHBOARD)


def main(chosen: list[str]) -> None:
    if unknown := sorted(set(chosen) - set(names())):
        sys.exit(f"There is no dashboard {unknown[0]!r}. There are: {', '.join(names())}.")
    for name in chosen or names():
        (JSON_FOLDER / f"{name}.json").write_text(built(name))


if __name__ == "__main__":
    main(sys.argv[1:])

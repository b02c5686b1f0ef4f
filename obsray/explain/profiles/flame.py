"""A profile as a flame graph: its data, the scripts that draw it, and a piece of HTML that needs nothing else."""

import html
import json
from pathlib import Path
from typing import Any

from obsray.explain.profiles.model import Profile

STATIC = Path(__file__).parent / "static"
SCRIPTS, STYLE = ("d3-flame-graph.min.js", "flame.js"), "flame.css"

_NARROWEST = 0.0005
"""A call with less of the whole is drawn as part of its caller, which bounds the size of the page."""


def tree(profile: Profile) -> dict[str, Any]:
    """Nodes of `name`, `place`, `origin`, `value` (seconds), `cpu`, `waiting` and `children`."""
    root = _node(profile.title, "", "")
    for stack, *times in profile.spent:
        path = [root]
        for frame in stack:
            if (key := (frame.function, frame.file, frame.line)) not in (children := path[-1]["children"]):
                children[key] = _node(
                    frame.function, f"{frame.file}:{frame.line}" * bool(frame.file), frame.origin
                )
            path.append(children[key])
        for node in path:
            node["value"] += times[0]
            node["cpu"] += times[1]
            node["waiting"] += times[2]
    todo = [root]
    for node in todo:
        node["children"] = [
            each for each in node["children"].values() if each["value"] >= _NARROWEST * profile.seconds
        ]
        node |= {key: round(node[key], 4) for key in ("value", "cpu", "waiting")}
        todo += node["children"]
    return root


def _node(name: str, place: str, origin: str) -> dict[str, Any]:
    return {
        "name": name,
        "place": place,
        "origin": origin,
        "value": 0.0,
        "cpu": 0.0,
        "waiting": 0.0,
        "children": {},
    }


def element(profile: Profile) -> str:
    """`flame.js` draws each of these that is in the page, and those that are added later."""
    return f'<div class="flame" data-flame="{html.escape(json.dumps(tree(profile), separators=(",", ":")))}"></div>'


def inline_assets() -> str:
    """The style and the scripts, with their licences, for a page that must be one file."""
    licences = (STATIC / "LICENSES.txt").read_text().replace("--", "- -")
    scripts = "".join(f"<script>{(STATIC / name).read_text()}</script>" for name in SCRIPTS)
    return f"<!--\n{licences}\n--><style>{(STATIC / STYLE).read_text()}</style>{scripts}"


def page(profile: Profile) -> str:
    title = html.escape(f"Profile of {profile.title}")
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<link rel="icon" href="data:,"><body style="font-family: system-ui, sans-serif; margin: 1.5rem">'
        f"<h1>{title}</h1><p>{html.escape(profile.summary())}</p>{element(profile)}{inline_assets()}</body></html>"
    )

"""The queries in the committed dashboards, and Grafana's grammars for them."""

import json
import re
import subprocess
from typing import NamedTuple

from tests.support.programs import ROOT, missing, require_program

GRAFANA = ROOT / "grafana"
NAMES = sorted(path.stem for path in (GRAFANA / "dashboards").glob("[!_]*.py"))

_BUILT_IN = {"__rate_interval": "1m", "__interval": "1m", "__range": "15m", "__auto": "1m"}


class Query(NamedTuple):
    place: str
    language: str
    text: str
    """With the dashboard's variables at their defaults."""
    template: str = ""
    """The legend or title, which names labels too."""


def load(name):
    return json.loads((GRAFANA / "json" / f"{name}.json").read_text())


def queries(name, *languages):
    board = load(name)
    variables = board["templating"]["list"]
    values = _BUILT_IN | {it["name"]: it.get("allValue", it["query"]) for it in variables}

    def query(place, holder, text, template=""):
        filled = re.sub(r"\$\{(\w+)\}|\$(\w+)", lambda found: values[found[1] or found[2]], text)
        return Query(place, holder["datasource"]["type"], filled, template)

    found = [
        query(panel["title"], target, target.get("expr") or target["query"], target.get("legendFormat", ""))
        for panel in board["panels"]
        for target in panel.get("targets", ())
    ]
    for it in board["annotations"]["list"]:
        found.append(query(it["name"], it, it["expr"], f"{it['titleFormat']} {{{{{it['tagKeys']}}}}}"))
    for it in variables:
        if it["type"] == "query":
            metric, label = re.fullmatch(r"label_values\((.+), (\w+)\)", it["query"]).groups()
            found.append(query(f"${label}", it, f"count by ({label}) ({metric})", f"{{{{{label}}}}}"))
    return [it for it in found if it.language in languages]


def template_labels(text):
    return {name for name in re.findall(r"\{\{\s*\.?(\w+)\s*\}\}", text) if not name.startswith("__")}


def parse(pairs):
    """For each language and query, its `errors` and the `names` of the labels or attributes in it."""
    folder = GRAFANA / "grammars"
    if not (folder / "node_modules").is_dir():
        missing("Grafana's grammars (`npm ci` in grafana/grammars)")
    command = [require_program("node"), str(folder / "parse.js")]
    done = subprocess.run(command, input=json.dumps(pairs), capture_output=True, text=True, check=True)
    return json.loads(done.stdout)

"""Rewrite `reference.md` from the catalogue. Run it after changing an event, reason, metric or setting."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from obsray.telemetry import catalogue
from obsray.telemetry.catalogue import EventSpec

TARGET = Path(__file__).with_name("reference.md")
_HEAD = """\
# Reference

Look here for the meaning of an event, a reason, a metric or a setting that you have met. The [glossary](glossary.md)
defines the terms. To find an event in your own cluster, ask for it by name:

```sh
obsray events --name task.failed --format json
```

`python docs/generate_reference.py` writes this page from `obsray/telemetry/catalogue/` and each library's
`observability/catalogue.py`, so make changes there.

[Events](#events) | [Reasons](#reasons) | [Metrics](#metrics) | [Settings](#settings)
"""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    for row in (header, ["---"] * len(header), *rows):
        yield "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) + " |"
    yield ""


def _code(*names: str) -> str:
    return ", ".join(f"`{name}`" for name in names if name)


def _entity(specs: Sequence[EventSpec]) -> Iterator[str]:
    rows = [
        (_code(spec.name), (spec.state or "") + " (final)" * spec.final, spec.severity, spec.doc)
        for spec in specs
    ]
    yield from _table(("Event", "State", "Severity", "Meaning"), rows)
    carriers: dict[tuple[str, str], list[str]] = {}
    for spec in specs:
        for attribute in spec.attributes.items():
            carriers.setdefault(attribute, []).append(spec.name.partition(".")[2])
    if carriers:
        described = [(_code(name), ", ".join(events), doc) for (name, doc), events in carriers.items()]
        yield from _table(("Attribute", "Events that have it", "Meaning"), described)


def _events() -> Iterator[str]:
    yield "## Events\n"
    yield (
        "Every event has the keys that [Events](events.md#an-event) lists. For each kind of entity, the first table\n"
        "gives its events and the state that each one puts it in. The second gives what those events hold in\n"
        "`attributes`. Your own events are named `user.*`.\n"
    )
    entities: dict[str, list[EventSpec]] = {}
    for spec in catalogue.events().values():
        entities.setdefault(spec.entity, []).append(spec)
    for entity, specs in entities.items():
        yield f"### {entity}\n"
        yield from _entity(specs)


def _reasons() -> Iterator[str]:
    yield "## Reasons\n"
    for kind, title in (
        ("waiting", "Why something waits"),
        ("ending", "Why something ended, or is missing"),
        ("finding", "What a finding is about"),
    ):
        yield f"### {title}\n"
        rows = [(spec.name, spec.doc) for spec in catalogue.reasons().values() if spec.kind == kind]
        yield from _table(("Reason", "Meaning"), rows)


def _metrics() -> Iterator[str]:
    yield "## Metrics\n"
    yield "The word after `gauge` says how obsray combines the values of several living processes.\n"
    rows = [
        (
            _code(spec.name),
            f"gauge, {spec.merge}" if spec.kind == "gauge" else spec.kind,
            _code(*spec.labels),
            spec.doc,
        )
        for spec in catalogue.metrics().values()
    ]
    yield from _table(("Metric", "Type", "Labels", "Meaning"), rows)


def _settings() -> Iterator[str]:
    yield "## Settings\n"
    yield "Each is an environment variable. An argument or a flag overrides it. An empty one counts as unset.\n"
    rows = [
        (_code(name), _code(setting.default), setting.doc)
        for name, setting in sorted(catalogue.settings().items())
    ]
    yield from _table(("Variable", "Default", "Meaning"), rows)


def render() -> str:
    return "\n".join(itertools.chain([_HEAD], _events(), _reasons(), _metrics(), _settings()))


if __name__ == "__main__":
    TARGET.write_text(render())

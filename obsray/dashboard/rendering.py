"""From a URL to HTML."""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup, escape
from starlette.responses import HTMLResponse, RedirectResponse, Response

from obsray.dashboard import drawing, pages
from obsray.dashboard.pages import entity, lists
from obsray.events import HistoryError, QueryError
from obsray.explain import render, subjects, wording
from obsray.explain.evidence import Evidence
from obsray.explain.pages import blocks
from obsray.explain.pages.blocks import Block, Heading, Text
from obsray.explain.pages.page import Page, View
from obsray.history import times
from obsray.telemetry import catalogue, parts

_TONES = {
    "ok": "FINISHED SUCCEEDED ALIVE CREATED HEALTHY RECONSTRUCTED",
    "busy": "RUNNING UPDATING UPSCALING DOWNSCALING DEPLOYING",
    "warning": "PENDING WAITING RESTARTING RESCHEDULING DRAINING STARTING RECOVERING SPILLED warning",
    "error": "FAILED LOST UNHEALTHY DEPLOY_FAILED DEADLOCK error",
}
_TONE_OF = {word: tone for tone, words in _TONES.items() for word in words.split()}
_MENTION = re.compile(
    r"`([^`]+)`|(?:(?<=\()|(?<=[a-z] ))([0-9a-f]{8}|[0-9a-f]{16}|[0-9a-f]{32,40})\b(?=[ ).,:]|$)"
)


def _link_to(entity: str | None, entity_id: str) -> str:
    return (
        f"/{quote(entity, safe='')}/{quote(entity_id, safe='')}" if entity else f"/find?q={quote(entity_id)}"
    )


def _prose(text: str) -> Markup:
    """A sentence of an answer, with its ids as links and its commands as code."""
    parts, position = [], 0
    for match in _MENTION.finditer(text):
        parts.append(escape(text[position : match.start()]))
        if match[1]:
            parts.append(Markup("<code>{}</code>").format(match[1]))
        else:
            parts.append(Markup('<a class="id" href="{}">{}</a>').format(_link_to(None, match[2]), match[2]))
        position = match.end()
    return Markup("").join([*parts, escape(text[position:])])


def _plain(value: Any) -> str:
    if isinstance(value, bool | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("obsray.dashboard"), autoescape=True, undefined=jinja2.StrictUndefined,
        trim_blocks=True, lstrip_blocks=True, auto_reload=False,
    )  # fmt: skip
    environment.globals.update(
        kind=lambda value: type(value).__name__, link_to=_link_to, tone_of=_TONE_OF.get, blocks=blocks,
        drawing=drawing, wording=wording, render=render, times=times,
    )  # fmt: skip
    environment.filters.update(prose=_prose, plain=_plain)
    return environment


@functools.cache
def _pages() -> dict[str, Page]:
    found = (page for module in parts.load("pages", pages.__name__) for page in getattr(module, "PAGES", ()))
    return {page.path: page for page in sorted(found, key=lambda page: page.place)}


def _blocks_at(view: View) -> tuple[str, Sequence[Block]]:
    if page := _pages().get(view.path):
        made = page.blocks(view)
        return page.title, made if made and isinstance(made[0], Heading) else [Heading(page.title), *made]
    first, _, second = view.path.strip("/").partition("/")
    known = {spec.entity for spec in catalogue.events().values()}
    if first == "list" and second in known:
        title = f"{wording.noun(second).capitalize()}s"
        return title, [Heading(title), *lists.listing(second, view)]
    if first in known and second:
        record = view.evidence.record(second) or subjects.resolve(second, view.evidence)[0]
        return wording.titled(record), entity.blocks_of(record, view)
    raise HistoryError("There is no such page.")


def respond(evidence: Callable[[], Evidence], path: str, parameters: Mapping[str, str]) -> Response:
    query = {name: value for name, value in parameters.items() if value and name != "token"}
    view, status = None, 200
    try:
        view = View(evidence(), path, query)
        if path == "/find":
            record, _ = subjects.resolve(subjects.name_of(query.get("q", "")), view.evidence)
            return RedirectResponse(_link_to(record.entity, record.entity_id or ""), 303)
        title, made = _blocks_at(view)
    except HistoryError as error:
        status, title = (400, "That cannot be shown") if isinstance(error, QueryError) else (404, "Not found")
        made = [Heading(title), Text("", str(error))]
    return HTMLResponse(html(view, title, made), status)


def html(view: View | None, title: str, made: Sequence[Block]) -> str:
    menu = [
        page
        for page in _pages().values()
        if not page.entities or (view and any(view.evidence.has(f"{name}.") for name in page.entities))
    ]
    page = _templates().get_template("page.html").render(view=view, title=title, made=made, menu=menu)
    return page.encode(errors="replace").decode()

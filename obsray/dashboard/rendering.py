"""From a URL to HTML."""

import functools
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

import jinja2
from markupsafe import Markup, escape
from starlette.responses import HTMLResponse, RedirectResponse, Response

from obsray.base import terminal
from obsray.dashboard import downloads, drawing, pages, tables
from obsray.dashboard.pages import entity, lists
from obsray.events import HistoryError, QueryError
from obsray.explain import render, subjects, wording
from obsray.explain.evidence import Evidence
from obsray.explain.pages import blocks
from obsray.explain.pages.blocks import Block, Heading, Text
from obsray.explain.pages.page import Page, View, slug
from obsray.explain.pages.site import Site
from obsray.explain.profiles import flame
from obsray.history import times
from obsray.telemetry import catalogue, parts

_TONES = {
    "ok": "FINISHED SUCCEEDED ALIVE CREATED HEALTHY RECONSTRUCTED",
    "busy": "RUNNING UPDATING UPSCALING DOWNSCALING DEPLOYING",
    "warning": "PENDING WAITING RESTARTING RESCHEDULING DRAINING STARTING RECOVERING SPILLED OPEN warning",
    "error": "FAILED LOST UNHEALTHY DEPLOY_FAILED DEADLOCK error",
}
_TONE_OF = {word: tone for tone, words in _TONES.items() for word in words.split()}
_COLOUR = re.compile(r"\x1b\[[0-9;:]*m")
_MENTION = re.compile(
    r"`([^`]+)`|(?:(?<=\()|(?<=[a-z] ))([0-9a-f]{8}|[0-9a-f]{16}|[0-9a-f]{32,40})\b(?=[ ).,:]|$)"
)


class Roots(NamedTuple):
    """The ways from a page to the top of the server and of its cluster. They are relative, so any sub-path works."""

    server: str = "/"
    cluster: str = "/"

    def at(self, url: str) -> str:
        """From a block's URL, which begins at the top of its cluster, unless it names another cluster."""
        if not url.startswith("/"):
            return url
        return (self.server if url.startswith(("/cluster/", "/static/")) else self.cluster) + url[1:]


def _link_to(entity: str | None, entity_id: str) -> str:
    return (
        f"/{quote(entity, safe='')}/{quote(entity_id, safe='')}" if entity else f"/find?q={quote(entity_id)}"
    )


def _prose(text: str, roots: Roots) -> Markup:
    """A sentence of an answer, with its ids as links and its commands as code."""
    parts, position = [], 0
    for match in _MENTION.finditer(text):
        parts.append(escape(text[position : match.start()]))
        if match[1]:
            parts.append(Markup("<code>{}</code>").format(match[1]))
        else:
            link = roots.at(_link_to(None, match[2]))
            parts.append(Markup('<a class="id" href="{}">{}</a>').format(link, match[2]))
        position = match.end()
    return Markup("").join([*parts, escape(text[position:])])


def _kind(value: object) -> str:
    return type(value).__name__


def _marked(text: str, words: Sequence[str]) -> Markup:
    """Output without its colour codes, with other control codes written out and `words` marked."""
    text = terminal.safe(_COLOUR.sub("", text), lines=True)
    pattern = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    pieces = re.split(f"({pattern})", text, flags=re.IGNORECASE) if words else [text]
    return Markup("").join(
        Markup("<mark>{}</mark>").format(p) if odd % 2 else p for odd, p in enumerate(pieces)
    )


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("obsray.dashboard"), autoescape=True, undefined=jinja2.StrictUndefined,
        trim_blocks=True, lstrip_blocks=True, auto_reload=False,
    )  # fmt: skip
    environment.globals.update(
        kind=_kind, link_to=_link_to, tone_of=_TONE_OF.get, blocks=blocks,
        drawing=drawing, wording=wording, render=render, times=times, tables=tables, slug=slug,
        flame=flame,
    )  # fmt: skip
    environment.filters.update(
        kind=_kind,
        prose=_prose,
        plain=tables.plain,
        marked=_marked,
        json=functools.partial(json.dumps, separators=(",", ":")),
    )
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


def respond(
    evidence: Callable[[], Evidence],
    path: str,
    parameters: Mapping[str, str],
    site: Site | None = None,
    roots: Roots = Roots(),  # noqa: B008
) -> Response:
    """The header `Server-Timing` has the CPU time that the page took, by which the browser paces its refreshing."""
    began = time.process_time()
    query = {name: value for name, value in parameters.items() if value and name != "token"}
    view, status = None, 200
    try:
        view = View(evidence(), path, query, site)
        if path == "/find":
            record, _ = subjects.resolve(subjects.name_of(query.get("q", "")), view.evidence)
            return RedirectResponse(roots.at(_link_to(record.entity, record.entity_id or "")), 303)
        if download := downloads.BY_PATH.get(path):
            return download(view)
        page = _html(view, roots, *_blocks_at(view))
    except HistoryError as error:
        status, title = (400, "That cannot be shown") if isinstance(error, QueryError) else (404, "Not found")
        page = _html(view, roots, title, [Heading(title), Text("", str(error))])
    return HTMLResponse(
        page, status, {"server-timing": f"cpu;dur={(time.process_time() - began) * 1000:.0f}"}
    )


def _html(view: View | None, roots: Roots, title: str, made: Sequence[Block]) -> str:
    menu = [
        page
        for page in _pages().values()
        if page.place >= 0
        and (not page.entities or (view and any(view.evidence.has(f"{name}.") for name in page.entities)))
    ]
    own = _pages().get(view.path) if view else None
    template = _templates().get_template("page.html")
    page = template.render(
        view=view, roots=roots, title=title, made=made, menu=menu, refreshes=own is None or own.refreshes
    )
    return page.encode(errors="replace").decode()

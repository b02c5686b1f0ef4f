"""Answers as HTML, for a notebook and for a report. The templates escape every value."""

import re
from collections.abc import Callable
from typing import Any

import jinja2
from markupsafe import Markup, escape

from obsray.base import html_tables, terminal
from obsray.explain import render, wording


def templates(hide: Callable[[str], str] = str) -> jinja2.Environment:
    """Each text passes through `hide` on its way into the page."""

    def shown(value: Any) -> Any:
        if value is None or isinstance(value, Markup | int):
            return "" if value is None else value
        return terminal.safe(hide(f"{value:g}" if isinstance(value, float) else str(value)), lines=True)

    def prose(text: str) -> Markup:
        return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(shown(text)))))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("obsray.explain"), autoescape=True, finalize=shown,
        trim_blocks=True, lstrip_blocks=True,
    )  # fmt: skip
    environment.globals.update(
        render=render,
        wording=wording,
        not_mathematics=html_tables.NOT_MATHEMATICS,
    )
    environment.filters.update(prose=prose)
    return environment


def of(answer: object) -> str:
    return templates().get_template("answer.html").render(answer=answer)

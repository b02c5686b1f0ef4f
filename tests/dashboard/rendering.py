import html
import json
import re
from urllib.parse import parse_qsl, urlsplit

from obsray.dashboard import rendering


def render(story, url, status=200):
    """The HTML of a page, at the story's own time."""
    parts = urlsplit(url)
    response = rendering.respond(story.evidence, parts.path, dict(parse_qsl(parts.query)))
    assert response.status_code == status, response.body.decode()
    return response.body.decode()


def plots(page):
    """The data of each chart by its title, and of the timeline by `None`."""
    found = re.findall(r'(?:aria-label="([^"]*)\. Drag to zoom\." )?data-plot="([^"]*)"', page)
    return {html.unescape(title) or None: json.loads(html.unescape(data)) for title, data in found}


def area(line):
    """Under a line of steps, in its unit times seconds."""
    return sum((end - start) * y for start, end, y in zip(line["x"], line["x"][1:], line["y"], strict=False))


def rows(page, title=None):
    """A table's rows, each as the text of its cells by their columns. By default, the first table's."""
    table = (
        page[page.index(f"<h2>{title}</h2>") if title else 0 :].partition("</section>")[0]
        if title
        else page.partition("</table>")[0]
    )

    def texts(tag, part):
        cells = re.findall(f"<{tag}(?: [^>]*)?>(.*?)</{tag}>", part, re.DOTALL)
        return [" ".join(html.unescape(re.sub("<[^>]+>", " ", cell)).split()) for cell in cells]

    columns, body = texts("th", table), table.partition("<tbody>")[2]
    return [dict(zip(columns, texts("td", row), strict=True)) for row in body.split("<tr>")[1:]]


def link(page, text):
    found = re.search(f'href="([^"]+)"[^>]*>{re.escape(text)}<', page)
    return found and html.unescape(found[1])

from urllib.parse import parse_qsl, urlsplit

from obsray.dashboard import rendering


def render(story, url, status=200):
    """The HTML of a page, at the story's own time."""
    parts = urlsplit(url)
    response = rendering.respond(story.evidence, parts.path, dict(parse_qsl(parts.query)))
    assert response.status_code == status, response.body.decode()
    return response.body.decode()

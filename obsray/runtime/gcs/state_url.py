"""The URL that `--state` takes, and keeping its password out of sight."""

import re
from collections.abc import Mapping
from urllib.parse import quote, unquote

from obsray.base import settings

_HOST = r"(?:\[[^\]@/]*\]|[^:@/?,\[]*)(?::\d*)?"
_URL = (
    r"postgres(?:ql)?://(?:[^:@/]*(?::(?P<password>[^@/]*))?@)?"
    rf"(?P<place>{_HOST}(?:,{_HOST})*(?:/[^?@]*)?)(?:\?(?P<query>[^@]*))?"
)


def _parts(url: str) -> re.Match[str]:
    if (parts := re.fullmatch(_URL, url)) is None:
        # It is not quoted, since there is no telling which part of it is the password.
        raise ValueError(
            "--state takes a URL such as postgresql://USER:PASSWORD@HOST:PORT/DATABASE. "
            "In a password, write @ as %40, / as %2F and % as %25"
        )
    return parts


def shown(url: str) -> str:
    """Without its user, password and options. Raises `ValueError` if it is not such a URL."""
    return f"postgresql://{_parts(url)['place']}"


def _password(url: str) -> str:
    parts = _parts(url)
    return parts["password"] or next(iter(re.findall(r"(?:^|&)password=([^&]*)", parts["query"] or "")), "")


def completed(url: str, environment: Mapping[str, str]) -> str:
    """With the password of `PGPASSWORD`, if it has none, since that variable is not passed on."""
    if _password(url) or not (password := environment.get("PGPASSWORD")):
        return url
    return f"{url}{'&' if _parts(url)['query'] else '?'}password={quote(password, safe='')}"


def without_password(environment: Mapping[str, str], url: str | None) -> dict[str, str]:
    """The variables that a node, and so its tasks, may inherit."""
    password = _password(url) if url else ""

    def tells(name: str, value: str) -> bool:
        in_a_url = f":{password}@" in value or f"password={password}" in value
        return in_a_url or (value == unquote(password) and bool(re.search("pass|pwd|secret", name, re.I)))

    return {
        name: value
        for name, value in environment.items()
        if name != settings.STATE.variable and not (password and tells(name, value))
    }

"""Where the archive is, from `OBSRAY_ARCHIVE`. Only `Location.secret_text` ever holds the URL's login."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode

from obsray.base import layout
from obsray.base.settings import SettingError
from obsray.telemetry.catalogue.archive import ARCHIVE
from obsray.telemetry.secrets import HIDDEN, SECRET_NAME

_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*)://(?:(?P<login>[^/:?]*:.*|[^/?]*)@)?(?P<rest>.*)", re.DOTALL)
_SCHEMES = ("s3", "gs", "az")
_S3_OPTIONS = ("endpoint_override", "scheme", "region")
"""As in the URLs of Data and Train."""
_SHORTEST_SECRET = 4


@dataclass(frozen=True)
class Location:
    """A folder's absolute path, or a URL such as `s3://bucket/prefix`."""

    root: str
    options: dict[str, str] = field(default_factory=dict)
    login: tuple[str, str] | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.root + (f"?{urlencode(self.options, safe=':/')}" if self.options else "")

    @property
    def is_folder(self) -> bool:
        return self.root.startswith(os.sep)

    def secret_text(self) -> str:
        login = ":".join(quote(part, safe="") for part in self.login or ())
        return str(self).replace("://", f"://{login}@", 1) if login else str(self)

    def scrub(self, text: str) -> str:
        """A store's answer may quote the key that it refused."""
        variables = (value for name, value in os.environ.items() if SECRET_NAME.search(name))
        for secret in sorted({*(self.login or ()), *variables}, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, HIDDEN).replace(quote(secret, safe=""), HIDDEN)
        return text


def configured() -> Location | None:
    if not (text := ARCHIVE.get().strip()):
        return None
    if (found := parse(text)).is_folder and Path(found.root).resolve() == layout.home().resolve():
        raise _wrong("it is OBSRAY_HOME, where the history and its copy would delete each other's files")
    return found


def parse(text: str) -> Location:
    """No error quotes the text, since a mistyped login could be anywhere in it."""
    if text.startswith("file://") or "://" not in text:
        if re.match(rf"({'|'.join(_SCHEMES)}):", text, re.I):
            raise _wrong("write a URL as s3://bucket/prefix")
        path = unquote(text.removeprefix("file://")) if text.startswith("file://") else text
        return Location(os.path.abspath(Path(path).expanduser()))
    parts = _URL.fullmatch(text)
    if parts is None or (scheme := parts["scheme"].lower()) not in _SCHEMES:
        raise _wrong("give a folder, or a URL that starts with s3://, gs:// or az://")
    place, _, query = parts["rest"].partition("?")
    if not re.fullmatch(r"[\w.-]+", place.partition("/")[0]):
        raise _wrong(f"the URL names no bucket. Write {scheme}://bucket/prefix")
    options = dict(parse_qsl(query, keep_blank_values=True))
    if options.keys() - (_S3_OPTIONS if scheme == "s3" else ()):
        raise _wrong(f"only an s3:// URL takes options, and they are {', '.join(_S3_OPTIONS)}")
    key, _, secret = (parts["login"] or "").partition(":")
    if parts["login"] is not None and not (scheme == "s3" and key and secret):
        raise _wrong("only an s3:// URL takes a login, as s3://KEY:SECRET@bucket/prefix")
    login = (unquote(key), unquote(secret)) if secret else None
    return Location(f"{scheme}://{place.rstrip('/')}", options, login)


def _wrong(why: str) -> SettingError:
    return SettingError(f"{ARCHIVE.variable}: {why}")

"""Making requests to a cluster's REST API, through a restart of its server or a change of head."""

import base64
import collections
import contextlib
import functools
import http.client
import os
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from typing import BinaryIO

import msgspec

from obsray.base.backoff import Backoff
from obsray.jobs import locating

_TIMEOUT, _FIRST_LOOK = 120, 10
_PROMPT, _LONG_POLL, _BETWEEN_HEADS = 3.0, 5.0, 0.2
_CHANGE_OF_HEAD = 60
_ATTEMPTS = 4
_UNANSWERED = (OSError, http.client.HTTPException)
_CUT_OFF = (ConnectionResetError, BrokenPipeError, http.client.IncompleteRead)
_NOT_ACTIVE = (502, 503, 504)
"""From a standby, or from a proxy that has no head behind it."""


class RequestRefused(RuntimeError):
    """The REST API answered with an error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"Request failed with status code {status}: {text}")
        self.status = status
        self.text = text


class Endpoint:
    """One cluster's REST API, at whichever of its addresses answers."""

    def __init__(self, address: str | None, headers: Mapping[str, str], verify: bool | str) -> None:
        self._leads = collections.deque(locating.leads(address))
        self._given = {name.title(): value.strip() for name, value in headers.items()}
        self._opener = functools.cache(lambda url: locating.opener(url, verify))
        self._has_answered = self._leads[0].has_standby
        self._follows_heads = len(self._leads) > 1 or self._leads[0].has_standby
        """Whether a request waits through a change of head."""
        self._place = None if self._follows_heads else self._leads[0].locate(_FIRST_LOOK)
        self._opener(self.url)  # A wrong `verify` is an error of its own, and not a head that is away.

    @property
    def url(self) -> str:
        return self._place.url if self._place else self._leads[0].address

    def follow_heads(self) -> None:
        """The cluster has said that it may change its head, so even one address is worth waiting for."""
        self._follows_heads = self._has_answered = True

    def request(
        self, method: str, path: str, body: bytes | BinaryIO | None = None, *, key: str | None = None
    ) -> bytes:
        """A request that is cut off is sent again. By its `key`, the server knows one that it has already had."""
        if self._follows_heads:
            return self._request_of_active_head(method, path, body, key)
        assert self._place is not None
        attempt = 1
        while True:
            try:
                return self._send(self._place, method, path, body, key, _TIMEOUT)
            except _UNANSWERED as error:
                if not isinstance(_cause(error), _CUT_OFF) or attempt == _ATTEMPTS:
                    raise ConnectionError(
                        f"Failed to connect to obsray at {self.url}: {_cause(error)}. Is the head running there?"
                    ) from None
            time.sleep(Backoff(0.2, 1.0).delay(attempt))
            attempt += 1

    def _request_of_active_head(
        self, method: str, path: str, body: bytes | BinaryIO | None, key: str | None
    ) -> bytes:
        """A head that is paused or cut off looks like a slow one, so only one that proves active gets longer."""
        deadline = time.monotonic() + _CHANGE_OF_HEAD
        timeout = _PROMPT + (_LONG_POLL if "?offset=" in path else 0)
        failures: dict[locating.Lead, object] = {}
        while True:
            lead, place = self._leads[0], self._place
            try:
                place = place or lead.locate(_PROMPT)
                answer = self._send(place, method, path, body, key, timeout)
                self._place, self._has_answered = place, True
                return answer
            except RequestRefused as refusal:
                if refusal.status not in _NOT_ACTIVE:
                    raise
                failures[lead], self._has_answered = refusal.text, True
            except _UNANSWERED as error:
                failures[lead] = _cause(error)
                is_slow = isinstance(_cause(error), TimeoutError) and timeout < _TIMEOUT
                if is_slow and place and self._is_active(place):
                    timeout = 3 * timeout if isinstance(body, bytes | None) else _TIMEOUT
                    continue
            self._place = None
            self._leads.rotate(-1)
            is_hopeless = len(failures) == len(self._leads) and not self._has_answered
            if is_hopeless or time.monotonic() > deadline:
                said = "; ".join(f"{lead.address}: {why}" for lead, why in failures.items())
                raise ConnectionError(f"Failed to connect to an active head of obsray ({said}).")
            if len(failures) == len(self._leads):
                time.sleep(_BETWEEN_HEADS)

    def _is_active(self, place: locating.Place) -> bool:
        with contextlib.suppress(RequestRefused, *_UNANSWERED):
            self._send(place, "GET", "/healthz/active", None, None, _PROMPT / 2)
            return True
        return False

    def _send(
        self, place: locating.Place, method: str, path: str, body: bytes | BinaryIO | None, key: str | None,
        timeout: float,
    ) -> bytes:  # fmt: skip
        request = urllib.request.Request(place.url + path, body, method=method)
        for name, value in self._headers(place).items():
            request.add_unredirected_header(name, value)
        if key is not None:
            request.add_header("Idempotency-Key", key)
        if isinstance(body, bytes):
            request.add_header("Content-Type", "application/json")
        elif body is not None:
            request.add_header("Content-Type", "application/octet-stream")
            request.add_header("Content-Length", str(body.seek(0, os.SEEK_END)))
            body.seek(0)
        try:
            with self._opener(place.url).open(request, timeout=timeout) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            with error:
                text = error.read(4000).decode(errors="replace").strip()
            if error.code == 401:
                text = f"{place.url} refused the token. Set OBSRAY_TOKEN to the cluster's."
            raise RequestRefused(error.code, text) from None

    def _headers(self, place: locating.Place) -> dict[str, str]:
        headers = dict(self._given)
        if place.login:
            basic = base64.b64encode(urllib.parse.unquote_to_bytes(place.login)).decode()
            headers.setdefault("Authorization", f"Basic {basic}")
        if place.token:
            # A proxy in front of the cluster may need the usual header for itself.
            name = "X-Ray-Authorization" if "Authorization" in headers else "Authorization"
            headers.setdefault(name, f"Bearer {place.token.strip()}")
        for name, value in headers.items():
            if not value.isprintable():  # http.client's own error would show the value.
                raise ValueError(f"the header {name!r} has a line break or another control character in it")
        return headers


def _cause(error: Exception) -> object:
    return getattr(error, "reason", error)


def default_headers() -> dict[str, str]:
    try:
        return msgspec.json.decode(os.environ.get("RAY_JOB_HEADERS") or "{}", type=dict[str, str])
    except msgspec.DecodeError as error:
        raise ValueError(
            f'RAY_JOB_HEADERS must be a JSON object of strings, such as {{"Name": "value"}}: {error}'
        ) from None

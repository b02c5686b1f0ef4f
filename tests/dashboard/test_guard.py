import time

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from obsray.dashboard import tickets
from obsray.dashboard.guard import Guard

BEARER = {"Authorization": "Bearer secret"}


def visitor():
    """Calls the guard in this process; no socket is opened."""
    guard = Guard(PlainTextResponse("inside"), "secret", ["head.internal"])
    return TestClient(guard, base_url="http://localhost:8265")


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/", {}, 401),
        ("/static/style.css", {}, 401),
        ("/?token=", {}, 401),
        ("/?token=s\N{LATIN SMALL LETTER E WITH ACUTE}cret", {}, 401),
        ("/", {"Authorization": "Bearer secre"}, 401),
        ("/", {"Authorization": "Basic secret"}, 401),
        ("/?token=secret", {}, 200),
        ("/", BEARER, 200),
        ("/", {"X-Ray-Authorization": "bearer secret"}, 200),
        ("/ingest/anything", {}, 401),
        ("/", {**BEARER, "Host": "elsewhere.example:8265"}, 421),
        ("/", {**BEARER, "Host": "localhost.elsewhere.example"}, 421),
        ("/", {**BEARER, "Host": "elsewhere.example@localhost"}, 421),
        ("/", {**BEARER, "Host": "[broken"}, 421),
        ("/", {**BEARER, "Host": "HEAD.internal:9"}, 200),
        ("/", {**BEARER, "Host": "[::1]:8265"}, 200),
        ("/", {**BEARER, "Origin": "http://localhost:8265"}, 200),
        ("/", {**BEARER, "Origin": "http://localhost:9999"}, 403),
        ("/", {**BEARER, "Origin": "null"}, 403),
    ],
)
def test_who_is_let_in(path, headers, status):
    response = visitor().get(path, headers=headers)
    assert response.status_code == status
    assert ("inside" in response.text) == (status == 200)


def test_the_link_leaves_a_cookie_that_only_reads_and_is_not_the_token():
    browser = visitor()
    cookie = browser.get("/?token=secret").headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert "secret" not in cookie
    assert browser.get("/tasks").status_code == 200
    assert browser.post("/api/jobs/").status_code == 401
    assert (
        visitor()
        .get("/", headers={"Authorization": f"Bearer {next(iter(browser.cookies.values()))}"})
        .status_code
        == 401
    )


def test_a_websocket_needs_the_token_too():
    with pytest.raises(WebSocketDisconnect), visitor().websocket_connect("ws://localhost:8265/api/tail"):
        pass


def test_more_host_names_can_be_allowed(monkeypatch):
    monkeypatch.setenv("OBSRAY_DASHBOARD_HOSTS", "one.example, Two.example")
    assert visitor().get("/", headers={**BEARER, "Host": "two.example"}).status_code == 200


def test_a_ticket_only_reads_and_expires():
    def status(ticket, method="GET"):
        return visitor().request(method, "/", params={"token": ticket}).status_code

    ticket = tickets.issue("secret", time.time())
    assert (status(ticket), status(ticket, "POST")) == (200, 401)
    assert status(tickets.issue("secret", time.time() - tickets.LIFETIME_SECONDS - 1)) == 401
    assert status(tickets.issue("another", time.time())) == status(f"9{ticket}") == 401

"""The head's dashboard, in Chromium."""

import threading
from urllib.parse import urlsplit

import httpx
import pytest

import obsray
from tests.support.programs import require_module, require_program, run_cli

require_module("playwright")
from playwright.sync_api import expect, sync_playwright  # noqa: E402

PATIENCE_MS = 90_000
HOSTILE = "<img src=x onerror=alert(1)>'\"</td><script>alert(2)</script>"


@pytest.fixture(scope="module")
def link(runtime):
    def fail(text):
        print(text)
        raise ValueError(text)

    quick = obsray.remote(lambda: threading.Event().wait(0.01)).options(name="score")
    obsray.get([quick.remote() for _ in range(70)])
    failed = obsray.remote(fail).options(name=HOSTILE).remote(HOSTILE)
    obsray.wait([obsray.remote(lambda _: 1).options(name="report").remote(failed)])
    return run_cli("dashboard").stdout.strip()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=require_program("chromium"))
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser, link):
    """Fails the test if a script ran that should not have, or anything was asked of another server."""
    site = f"http://{urlsplit(link).netloc}"
    context = browser.new_context(base_url=site, viewport={"width": 1280, "height": 800})
    context.set_default_timeout(PATIENCE_MS)
    expect.set_options(PATIENCE_MS)
    opened, faults = context.new_page(), []
    opened.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    opened.on("pageerror", faults.append)
    opened.on("console", lambda message: message.type == "error" and faults.append(message.text))
    opened.on("request", lambda request: request.url.startswith(site) or faults.append(request.url))
    opened.goto(link)
    yield opened
    context.close()
    assert faults == []


def test_only_health_and_metrics_are_open(link):
    site, token = link.split("/?token=")
    with httpx.Client(base_url=site, trust_env=False, timeout=60) as client:
        paths = ["/healthz", "/metrics", "/", "/tasks", "/static/page.js", "/api/jobs/", "/nowhere"]
        assert [client.get(path).status_code for path in paths] == [200, 200, 401, 401, 401, 401, 401]
        client.headers["Authorization"] = f"Bearer {token}"
        assert client.get("/tasks").status_code == 200
        assert client.get("/tasks", headers={"Host": "elsewhere.example"}).status_code == 421
        assert client.get("/tasks", headers={"Origin": "http://elsewhere.example"}).status_code == 403


def test_from_what_needs_attention_to_the_root_cause_and_its_output(page):
    assert "token" not in page.url
    expect(page.locator(".chart .plot")).to_have_count(3)
    page.get_by_role("link", name="task report failed").click()
    expect(page.locator(".chain li").last).to_contain_text(f"raised ValueError: {HOSTILE}")
    page.locator(".chain .tags a").click()
    expect(page.locator("h1")).to_have_text(f"task {HOSTILE}")
    expect(page.locator("td.line")).to_have_text(HOSTILE)
    assert page.locator("main img, main script").count() == 0


def test_filters_and_pages_are_in_the_address(page):
    page.get_by_role("link", name="Tasks", exact=True).click()
    page.get_by_placeholder("label", exact=True).fill("score")
    page.keyboard.press("Enter")
    expect(page.locator("main footer")).to_contain_text("1 to 50 of 70")
    page.get_by_role("link", name="Older").click()
    expect(page.locator("main footer")).to_contain_text("51 to 70 of 70")
    page.goto(page.url)
    expect(page.locator("tbody tr")).to_have_count(20)


def test_events_arrive_without_a_reload_and_the_search_box_explains(page):
    page.goto("/events")
    page.evaluate("window.sameDocument = true")
    obsray.events.emit("model.promoted", version=7)
    expect(page.locator("tbody")).to_contain_text("user.model.promoted")
    assert page.evaluate("window.sameDocument")
    page.get_by_placeholder("Why?").fill("score")
    page.keyboard.press("Enter")
    expect(page.locator(".why")).to_contain_text("the median of 70 with its label")


def test_the_timeline_zooms_and_leads_to_a_task(page):
    page.goto("/timeline")
    page.locator("#pulse").click()
    expect(page.locator(".gantt rect")).to_have_count(71)
    box = page.locator(".gantt .axis").bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 3, box["y"] + 5)
    page.mouse.up()
    page.wait_for_url("**/timeline?from=*")
    page.locator("#pulse").click()
    assert 0 < page.locator(".gantt rect").count() < 71
    page.locator(".gantt rect").first.click(force=True)
    expect(page.locator("h1")).to_have_text("task score")


CONTRAST = """() => {
  const paint = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const light = (colour) => {
    paint.fillStyle = colour;
    paint.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...paint.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
  };
  const ratios = [...document.querySelectorAll("body :is(a, p, td, th, h1, h2, span)")].map(
    (element) => light(getComputedStyle(element).color) / light(behind(element)));
  return [light(behind(document.body)), Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)))];
}"""


def test_both_themes_are_readable_and_a_phone_needs_no_sideways_scrolling(page):
    page.emulate_media(color_scheme="dark")
    background, least = page.evaluate(CONTRAST)
    assert (background < 0.2, least >= 4.5) == (True, True)
    page.get_by_label("Light or dark").click()
    page.goto("/tasks")
    background, least = page.evaluate(CONTRAST)
    assert (background > 0.8, least >= 4.5) == (True, True)
    page.set_viewport_size({"width": 390, "height": 800})
    for path in ("/", "/tasks"):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

"""The head's dashboard in Chromium, on one job with retries, kills and a drain. The tests follow that job in order."""

import csv
import http.client
import http.server
import json
import logging
import os
import re
import signal
import threading
import time
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest

import obsray
from obsray.base import layout
from obsray.cluster_utils import Cluster
from obsray.explain import wording
from obsray.history.readers.history import History
from tests.aggregator.histories import Paper
from tests.dashboard.rendering import area, plots, rows
from tests.support.programs import require_module, require_program, run_cli
from tests.support.waiting import wait_until

require_module("playwright")
from playwright.sync_api import expect, sync_playwright  # noqa: E402

PATIENCE_MS = 90_000
HOSTILE = "=<img src=x onerror=alert(1)>'\"</td><script>alert(2)</script>"
BEGAN = "list_filter(transitions, lambda step: step.state = 'RUNNING')[1].time"


class Job:
    """What the tests know of the cluster."""

    def __init__(self, gates):
        self.gates, self.cluster = gates, Cluster()
        self.cluster.add_node(num_cpus=2)
        self.spot = self.cluster.add_node(num_cpus=0, resources={"spot": 2})
        self.doomed = self.cluster.add_node(num_cpus=0, resources={"doomed": 1})
        self.cluster.connect()
        self.folder = layout.clusters()[-1]
        self.id = obsray.get_runtime_context().get_job_id()

    def sql(self, statement):
        return History.open(self.folder).sql(statement).to_pylist()

    def run(self):
        def score():
            until = time.thread_time() + 0.004
            while time.thread_time() < until:
                pass

        def crash_once(mark):
            if not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)

        def fail(text):
            print(text)
            try:
                {}["price"]
            except KeyError:
                logging.getLogger("shop").exception("a row is odd")
            raise ValueError(text)

        def hold(gate):
            gate.with_suffix(".began").touch()
            while not gate.exists():
                time.sleep(0.05)

        quick = obsray.remote(score).options(name="score")
        obsray.get([quick.remote() for _ in range(70)])
        obsray.get(obsray.remote(crash_once).options(name="crash_once").remote(self.gates / "crashed"))
        failed = obsray.remote(fail).options(name=HOSTILE).remote(HOSTILE)
        obsray.wait([obsray.remote(lambda _: 1).options(name="report").remote(failed)])
        on_spot = obsray.remote(hold).options(num_cpus=0, resources={"spot": 1}, max_retries=0)
        self.held = {
            name: on_spot.options(name=name).remote(self.gates / name) for name in ("leaves", "stays")
        }
        preempted = on_spot.options(name="preempted", resources={"doomed": 1}).remote(
            self.gates / "preempted"
        )
        self.stored = obsray.put(bytes(1 << 20))
        wait_until(lambda: len(list(self.gates.glob("*.began"))) == 3, 90, "the tasks to run")
        run_cli("drain", self.doomed.node_id, "--deadline", "0s")
        obsray.wait([preempted])


@pytest.fixture(scope="module")
def job(module_home, tmp_path_factory):
    ended = Paper(module_home)
    ended.task("of_the_other_cluster")
    ended.shut_down()
    made = Job(tmp_path_factory.mktemp("gates"))
    try:
        made.other = ended.id
        made.run()
        made.link = run_cli("dashboard").stdout.strip()
        made.site = made.link.partition("/?")[0]
        yield made
    finally:
        made.cluster.shutdown()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=require_program("chromium"))
        yield chromium
        chromium.close()


@pytest.fixture(scope="module")
def tab(browser, job):
    opened = browser.new_page(base_url=job.site, viewport={"width": 1280, "height": 800})
    opened.set_default_timeout(PATIENCE_MS)
    expect.set_options(PATIENCE_MS)
    opened.faults = faults = []
    opened.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    opened.on("pageerror", faults.append)
    opened.on("console", lambda message: message.type == "error" and faults.append(message.text))
    opened.on(
        "request", lambda request: urlsplit(request.url).hostname == "127.0.0.1" or faults.append(request.url)
    )
    opened.goto(job.link)
    return opened


@pytest.fixture
def page(tab):
    """Fails the test if a script failed or ran that should not have, or anything was asked of another machine."""
    yield tab
    faults, tab.faults[:] = list(tab.faults), []
    assert faults == []


def fetch(page, path):
    return page.request.get(path).text()


def test_from_what_needs_attention_two_clicks_reach_the_exception_and_its_output(page):
    assert "token" not in page.url
    expect(page.locator(".chart canvas").first).to_be_visible()
    page.get_by_role("link", name="task report failed").click()
    expect(page.locator(".chain li").last).to_contain_text(f"raised ValueError: {HOSTILE}")
    page.locator(".chain .tags a").click()
    expect(page.locator("h1")).to_have_text(f"task {HOSTILE}")
    expect(page.locator(".output", has_text="onerror")).to_have_text(HOSTILE)
    expect(page.locator("td.line pre")).to_contain_text("KeyError: 'price'")
    assert page.locator("main img, main script").count() == 0


def test_only_health_and_metrics_are_open_and_another_cluster_can_only_be_read(job):
    with httpx.Client(base_url=job.site, trust_env=False, timeout=60) as client:
        other = f"/cluster/{job.other}"
        paths = [
            "/healthz",
            "/metrics",
            "/",
            "/pulse",
            "/sql.csv",
            "/static/page.js",
            "/api/jobs/",
            f"{other}/",
        ]
        assert [client.get(path).status_code for path in paths] == [200, 200, *[401] * 6]
        client.headers["Authorization"] = f"Bearer {job.folder.token()}"
        assert client.get("/tasks", headers={"Host": "elsewhere.example"}).status_code == 421
        assert client.get("/tasks", headers={"Origin": "http://elsewhere.example"}).status_code == 403
        paths = [f"{other}/tasks", f"{other}/api/jobs/", "/cluster/.private/", "/cluster/%2E%2E/tasks"]
        assert [client.get(path).status_code for path in paths] == [200, 404, 404, 404]
        assert client.post(f"{other}/api/jobs/").status_code == 405


def test_a_draining_node_follows_the_work_that_is_still_there(page, job):
    run_cli("drain", job.spot.node_id, "--deadline", "10m")
    page.goto("/nodes?state=DRAINING")
    still_there = page.locator("td.message .label")
    expect(still_there).to_contain_text(["leaves"])
    (job.gates / "leaves").touch()
    obsray.get(job.held["leaves"])
    running = job.sql(f"select label from tasks where state = 'RUNNING' and node_id = '{job.spot.node_id}'")
    assert running == [{"label": "stays"}]
    expect(still_there).to_have_text(["stays"])
    (job.gates / "stays").touch()
    obsray.get(job.held["stays"])
    (doomed,) = rows(fetch(page, "/nodes?reason=PREEMPTED"))
    assert "Stopped: preempted" in doomed["Drain"]


def test_tasks_progress_charts_and_timeline_agree_with_sql(page, job):
    for name, held in job.held.items():
        (job.gates / name).touch()
        obsray.get(held)
    attempts = job.sql(
        f"select entity_id, attempt, label, state, reason, epoch({BEGAN} - started) as waited, "
        f"coalesce(run_seconds, epoch(ended - {BEGAN})) as ran from tasks"
    )
    assert {"WORKER_DIED", "PREEMPTED", "EXCEPTION"} <= {each["reason"] for each in attempts}
    listed = [row for number in (1, 2) for row in rows(fetch(page, f"/tasks?page={number}"))]
    assert sorted((row["Task"], row["Attempt"], row["State"]) for row in listed) == sorted(
        (f"{each['label']} {each['entity_id'][:8]}", str(each["attempt"] + 1), each["state"])
        for each in attempts
    )
    ran = [each for each in attempts if each["ran"] is not None]
    longest = max(ran, key=lambda each: each["ran"])
    assert rows(fetch(page, "/tasks?sort=-Ran"))[0]["Task"].endswith(longest["entity_id"][:8])

    bars = plots(fetch(page, "/timeline"))[None]["bars"]
    assert sorted((bar[7], bar[5]) for bar in bars) == sorted(
        (each["entity_id"], wording.paragraph(each["state"], each["reason"])) for each in ran
    )
    seconds = sum(each["ran"] for each in ran)
    assert sum(end - start for _, start, end, *_ in bars) == pytest.approx(seconds, rel=0.02)
    for path in ("/", f"/job/{job.id}"):
        html = fetch(page, path)
        running = plots(html)["Tasks running"]["lines"][0]
        assert area(running) == pytest.approx(seconds, rel=0.02)
        progress = {row["Label"]: row for row in rows(html, "Progress by label")}
        assert [progress[label]["Finished"] for label in ("score", "crash_once", "preempted")] == [
            "70 of 70",
            "1 of 1",
            "0 of 1",
        ]
        assert (progress["crash_once"]["Retried"], progress["preempted"]["Failed"]) == ("1", "1")
        (score,) = job.sql(
            "select avg(run_seconds) as ran, sum(cpu_seconds) as cpu from tasks where label = 'score'"
        )
        shown = (progress["score"]["Mean run"], progress["score"]["CPU"])
        assert shown == (wording.duration(score["ran"] * 1e9), wording.duration(score["cpu"] * 1e9))
    for entity, table in (("Node", "nodes"), ("Job", "jobs"), ("Worker", "workers")):
        known = {each["entity_id"][:8] for each in job.sql(f"select entity_id from {table}")}
        assert {row[entity][-8:] for row in rows(fetch(page, f"/{table}"))} == known
    assert len(rows(fetch(page, "/logs"))) == job.sql("select count(*) as lines from logs")[0]["lines"]
    (site,) = rows(fetch(page, "/usage"), "Stored objects by call site")
    assert ("test_browser.py:" in site["Call site"], site["Size"]) == (True, "1.0 MiB")


def test_search_sort_and_paging_are_in_the_address_and_work_by_keyboard(page):
    page.goto("/tasks")
    page.get_by_label("Search all rows").fill("SCORE")
    page.keyboard.press("Enter")
    expect(page.locator("main footer")).to_contain_text("1 to 50 of 70")
    page.get_by_role("link", name="Ran", exact=True).press("Enter")
    expect(page.locator("th[aria-sort=descending] a")).to_be_focused()
    page.get_by_role("link", name="Next").press("Enter")
    expect(page.locator("main footer")).to_contain_text("51 to 70 of 70")
    assert urlsplit(page.url).query == "q=SCORE&sort=-Ran&page=2"
    page.go_back()
    expect(page.locator("main footer")).to_contain_text("1 to 50 of 70")
    page.locator("main").press("/")
    page.keyboard.type("score\n")
    expect(page.locator(".why")).to_contain_text("median of 70")


def test_events_arrive_without_a_reload(page):
    page.goto("/events")
    page.evaluate("window.sameDocument = true")
    obsray.events.emit("model.promoted", version=7)
    expect(page.locator("tbody")).to_contain_text("user.model.promoted")
    assert page.evaluate("window.sameDocument")


def test_the_timeline_zooms_and_leads_to_a_task_and_its_flame_graph(page):
    def shown():
        return json.loads(page.locator("[data-plot]").get_attribute("data-plot"))

    def span():
        query = parse_qs(urlsplit(page.evaluate("location.href")).query)
        return int(query["to"][0]) - int(query["from"][0])

    page.goto("/timeline?label=score")
    page.locator("#pulse").click()
    expect(page.locator("#pulse")).to_have_text("paused")
    box = page.locator(".u-over").bounding_box()

    def drag():
        page.mouse.move(box["x"] + 1, box["y"] + 5)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] * 0.9, box["y"] + 5, steps=3)
        page.mouse.up()

    whole = shown()["range"][1]
    drag()
    wait_until(lambda: shown()["range"][1] < whole, 90, "the zoom")
    assert 0 < len(shown()["bars"]) <= 70
    dragged, drawn = span(), shown()["range"][1]
    page.locator(".gantt").press("w")
    wait_until(lambda: span() < dragged, 90, "the zoom by key")
    # The middle may hold no task, and then has no plot.
    wait_until(lambda: all(plot["range"][1] < drawn for plot in plots(page.content()).values()), 90)
    expect(page.locator(".timeline [data-plot], .timeline .empty")).to_be_visible()

    page.goto("/timeline?label=score&from=1000000&to=2000000")
    page.locator("#pulse").click()
    expect(page.locator(".timeline .empty")).to_be_visible()
    page.keyboard.press("s")
    wait_until(lambda: span() > 1000000, 90, "the way out of an empty stretch")
    page.get_by_role("link", name="Show all").click()
    wait_until(lambda: len(shown()["bars"]) == 70, 90, "all of it")
    track, start, end, *_, task = max(shown()["bars"], key=lambda bar: bar[2] - bar[1])
    page.mouse.click(
        box["x"] + box["width"] * (start + end) / 2 / shown()["range"][1], box["y"] + track * 22 + 11
    )
    page.wait_for_url(f"**/task/{task}")

    page.goto("/profile?of=score")
    frames = page.locator(".flame .frame")
    frames.filter(has_text="test_browser.py").first.click()
    assert "test_browser.py" in urlsplit(page.url).fragment
    page.reload()
    expect(page.locator(".flame .fade").first).to_be_attached()
    assert page.request.get("/profile.pprof?of=score").body().startswith(b"\x1f\x8b")


def test_sql_answers_and_its_csv_keeps_text_as_text(page):
    page.goto("/sql")
    page.locator("textarea").fill("select label, -1 as figure from tasks where reason = 'EXCEPTION'")
    page.keyboard.press("Control+Enter")
    expect(page.locator("tbody td")).to_have_text([HOSTILE, "-1"])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    with open(download.value.path(), newline="") as file:
        assert list(csv.reader(file)) == [["label", "figure"], [f"'{HOSTILE}", "-1"]]


@pytest.mark.parametrize("strips", [True, False])
def test_it_works_under_a_proxys_sub_path_and_switches_clusters(page, job, strips):
    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/tools/obsray/"):
                return self.send_error(404)
            head = http.client.HTTPConnection(urlsplit(job.site).netloc)
            path = self.path.removeprefix("/tools/obsray") if strips else self.path
            named = {} if strips else {"X-Forwarded-Prefix": "/tools/obsray"}
            head.request("GET", path, headers={**self.headers, **named})
            with head.getresponse() as answer:
                self.send_response_only(answer.status)
                for name, value in answer.getheaders():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(answer.read())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,)).start()
        try:
            top = f"http://127.0.0.1:{proxy.server_port}/tools/obsray"
            page.goto(f"{top}/clusters")
            page.get_by_role("link", name=job.other).click()
            expect(page.locator("#pulse")).to_have_text("ended")
            expect(page.locator(".chart canvas").first).to_be_visible()
            page.get_by_placeholder("Why?").fill("of_the_other_cluster")
            page.keyboard.press("Enter")
            expect(page.locator("h1")).to_have_text("task of_the_other_cluster")
            assert page.url.startswith(f"{top}/cluster/{job.other}/task/")
            page.goto("about:blank")
        finally:
            proxy.shutdown()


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


def test_both_themes_are_readable_and_a_phone_needs_no_sideways_scrolling(page, job):
    page.emulate_media(color_scheme="dark")
    page.goto("/")
    background, least = page.evaluate(CONTRAST)
    assert (background < 0.2, least >= 4.5) == (True, True)
    page.get_by_label("Light or dark").click()
    page.set_viewport_size({"width": 390, "height": 800})
    for path in (f"/job/{job.id}", "/timeline", "/logs?q=odd", "/tasks"):
        page.goto(path)
        background, least = page.evaluate(CONTRAST)
        assert (background > 0.8, least >= 4.5) == (True, True)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_it_stops_saying_live_when_the_cluster_has_gone_even_while_the_reader_types(tab, job):
    tab.goto("/tasks")
    expect(tab.locator("#pulse")).to_have_text("live")
    tab.get_by_label("Search all rows").fill("half a wo")
    job.cluster.shutdown()
    expect(tab.locator("#pulse")).to_have_text(re.compile("offline|ended"))
    expect(tab.get_by_label("Search all rows")).to_have_value("half a wo")

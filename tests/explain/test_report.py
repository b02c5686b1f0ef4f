"""`obsray report`, and what it hides."""

import re

import pytest

from obsray.base import layout
from obsray.explain import incident_report
from obsray.telemetry import secrets
from tests.explain.story import Story
from tests.support.programs import run_cli, run_script

PROGRAM = """
    import os, time, obsray
    obsray.init(num_cpus=1, runtime_env={"env_vars": {"REGION": "from-the-runtime-env"}})
    os.environ["LATE"] = "set-after-the-start"

    def normalise():
        began = time.process_time()
        while time.process_time() - began < 0.3:
            pass

    @obsray.remote
    def load(token, late):
        normalise()
        print("loading </pre><script>alert(1)</script>", token, late, dict(os.environ))
        raise ValueError(f"cannot reach {os.environ['DB']} in {os.environ['REGION']}")

    obsray.get(load.remote(obsray.events.open_history().folder.token(), os.environ["LATE"]))
"""


def test_one_file_has_the_whole_story_and_no_value_of_the_environment(tmp_path):
    given = {
        "DB": "postgres://app:s3cr3tpw@db.internal/x",
        "KEY": "first-line-of-a-key\nsecond-line-of-a-key",
    }
    run_script(PROGRAM, tmp_path, env=given, check=False)
    token = layout.clusters()[-1].token()
    for subject in ([], ["load"]):
        run_cli("report", *subject, "-o", tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text()
        for wanted in (
            "ValueError: cannot reach *** in ***",
            "Traceback",
            'class="FAILED"',
            ">normalise</td>",  # The summary above the table may name only the driver's waiting.
            "data-flame=",
        ):
            assert wanted in page
        assert "loading &lt;/pre&gt;&lt;script&gt;" in page and "<script>alert" not in page
        assert re.findall(f"s3cr3tpw|line-of-a-key|from-the-runtime|set-after|{token}", page) == []
        assert re.findall(r"""(?:src|href)=["'](?!#|data:)""", page) == [] and "default-src 'none'" in page


def test_a_finding_is_in_the_report_and_a_missing_token_is_admitted():
    story = Story()
    cache = story.actor("<Cache>")
    culprit = {"entity": "actor", "entity_id": cache, "label": "<Cache>"}
    details = {
        "key": "k",
        "advice": "Bound it.",
        "culprit": culprit,
        "affected": [],
        "number": 1,
        "evidence": {},
    }
    about = {"label": "<Cache>", "reason": "MEMORY_GROWTH", "message": "<Cache> grows."}
    story.add("finding.opened", "f1" * 8, attributes={**details, "since": story.now}, **about)
    for subject in (None, "<Cache>", "f1" * 8):
        page, (warning,) = incident_report.page(subject, story.evidence(), None)
        assert "&lt;Cache&gt; grows." in page and "Bound it." in page and "<Cache>" not in page
        assert "token was not at hand" in warning and "token was not at hand" in page


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x=abc-value-1,abc-value-1.", "x=***,***."),
        ("abc-value-1-and-more", "***"),
        ("wrong password p@ss for app", "wrong password *** for app"),
        (repr("two\nlines"), "'***'"),
        ("it was cut at abc-val…", "it was cut at ***…"),
        ("/home/me/etl.py is true", "/home/me/etl.py is true"),
        ("{'API_KEY': 'never-seen'} Bearer abcdef", "{'API_KEY': '***'} Bearer ***"),
    ],
)
def test_values_are_recognised_by_their_fingerprints(text, expected):
    environment = {
        "A": "abc-value-1",
        "B": "value-1-and-more",
        "C": "two\nlines",
        "HOME": "/home/me",
        "ON": "true",
    }
    recorded = secrets.fingerprints({**environment, "DB": "pg://app:p%40ss@host"}, "the-cluster-token")
    assert secrets.Secrets("the-cluster-token", {}, recorded).hide(text) == expected
    assert recorded.isdisjoint(secrets.fingerprints(environment, "another-token"))

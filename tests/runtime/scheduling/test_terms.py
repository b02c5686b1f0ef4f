import getpass
import json

import pytest

import obsray
from obsray.job_config import JobConfig
from obsray.runtime.scheduling import terms
from obsray.wire.messages.base import Terms


def test_the_user_is_the_setting_and_else_the_login_name(monkeypatch):
    monkeypatch.delenv("OBSRAY_USER", raising=False)
    assert terms.own_user() == getpass.getuser()
    monkeypatch.setenv("OBSRAY_USER", "ada")
    assert terms.own_user() == "ada"
    monkeypatch.setenv("OBSRAY_USER", "a\x1b[2J")
    with pytest.raises(ValueError, match="OBSRAY_USER"):
        terms.own_user()


def test_a_submitted_priority_overrides_the_scripts_and_the_lower_limit_holds():
    submitted = {"user": "bo", "priority": 0, "max_resources": {"CPU": 2, "GPU": 0}, "account": "s"}
    assert terms.of_driver(5, {"CPU": 1, "GPU": 3, "disk": 1}, submitted) == Terms(
        "bo", 0, {"CPU": 10_000, "GPU": 0, "disk": 10_000}, "s"
    )
    assert terms.of_driver(5, None, {"user": "bo", "priority": None}).priority == 5


@pytest.mark.parametrize(
    "given",
    [
        *({"priority": each} for each in ("1", 1.5, True, None, 1 << 70)),
        *({"max_resources": {"CPU": each}} for each in (-1, "2", float("nan"), float("inf"), None)),
        *(
            {"max_resources": each}
            for each in (4, {"cpu": 1}, {"num_gpus": 1}, {"object_store_memory": 1}, {1: 1})
        ),
    ],
    ids=str,
)
def test_bad_terms_are_refused_by_name_before_anything_starts(given):
    with pytest.raises((TypeError, ValueError), match=next(iter(given))):
        obsray.init(job_config=JobConfig(**given))
    assert not obsray.is_initialized()


def test_the_terms_are_in_the_jobs_event_and_in_sql(monkeypatch):
    monkeypatch.setenv("OBSRAY_USER", "ada")
    with obsray.init(num_cpus=1, job_config=JobConfig(priority=3, max_resources={"CPU": 1, "GPU": 0})):
        [event] = obsray.events.query(name="job.running")
        [row] = obsray.events.sql("select user, priority, max_resources from jobs").to_pylist()
    asked = {"user": "ada", "priority": 3, "max_resources": {"CPU": 1, "GPU": 0}}
    assert asked.items() <= event.attributes.items()
    assert {**row, "max_resources": json.loads(row["max_resources"])} == asked

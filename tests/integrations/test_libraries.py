"""Each library's job gives the answer that it gives on Ray, and its tasks can be told apart in the history."""

import json
import sys

import pytest

from benchmarks import libraries
from tests.support.programs import cli_json

LABELS = {
    "prefect": {"square", "total"},
    "flaml": {"distance.step"},
    "modin": {"_deploy_ray_func"},
    "daft": {"PhysicalScan"},
    "hamilton": {"weekly_spend", "cost_of_signup"},
    "joblib": {"_fit_and_score"},
    "dask": {"add", "sum-aggregate"},
    "multiprocessing": {"is_prime", "divmod"},
}


@pytest.mark.timeout(450)
@pytest.mark.parametrize("library", LABELS)
def test_a_job(library, home):
    found = libraries.run_job(library, sys.executable, "obsray", OBSRAY_HOME=str(home))
    assert found["answer"] == json.loads(libraries.ANSWERS.read_text())[library]
    labels = {
        row["label"] for row in cli_json("sql", "select distinct label from tasks where state = 'FINISHED'")
    }
    assert all(any(part in label for label in labels) for part in LABELS[library]), labels


def test_every_library_has_a_job():
    assert set(LABELS) == set(libraries.LIBRARIES)

"""These tests run in an environment of their own: see `make test-integrations`."""

import importlib.util
import os

import pytest

from benchmarks.libraries import NO_REPORTING

os.environ.update(NO_REPORTING)


@pytest.fixture(scope="session", autouse=True)
def _ray_is_not_installed():
    assert importlib.util.find_spec("ray") is None

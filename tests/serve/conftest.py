import httpx
import pytest

from obsray import serve
from tests.support.programs import require_module


@pytest.fixture(scope="module")
def http_options():
    return {}


@pytest.fixture(scope="module")
def url(runtime, http_options):
    """Serve, on a free port of the module's cluster."""
    require_module("fastapi")
    serve.start(http_options={"port": 0, **http_options})
    yield next(iter(serve.proxy_urls().values()))
    serve.shutdown()


@pytest.fixture(scope="module")
def client(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as made:
        yield made


@pytest.fixture
def clean(url):
    """Deletes the applications that the test deployed."""
    before = set(serve.status().applications)
    yield
    names = set(serve.status().applications) - before
    for blocking in (False, True):
        for name in names:
            serve.delete(name, _blocking=blocking)

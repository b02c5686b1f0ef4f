"""Every test has an `OBSRAY_HOME` of its own or its module's, and must leave nothing running."""

import contextlib
import os
import signal
import sys
import uuid

import psutil
import pytest
from hypothesis import HealthCheck, settings

from tests.support import leaks
from tests.support.programs import ROOT
from tests.support.waiting import wait_until

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

LONG = {
    "clusters/test_sharing.py", "simulation/test_sharing.py",
    "aggregator/export/test_under_load.py", "api/tensors/test_failures.py", "autoscaler/test_kubernetes.py",
    "autoscaler/test_ssh.py", "bridge/test_run.py", "chaos/test_chaos.py", "clusters/test_separate_hosts.py",
    "data/test_clusters.py", "data/test_faults.py", "data/test_s3.py", "explain/findings/test_drills.py",
    "data/test_killed_table_writes.py",
    "explain/findings/test_scripts.py", "project/test_every_part.py", "rllib/test_cluster.py",
    "telemetry/test_sessions.py", "train/test_drain.py", "train/test_on_s3.py", "train/test_torch.py",
    "aggregator/export/test_end_to_end.py", "docs/test_examples.py", "explain/profiles/test_known_answers.py",
    "project/test_package.py", "runtime/environments/test_installers.py", "runtime/scheduling/test_cost_of_waiting.py",
    "runtime/remote/test_core_api.py", "runtime/remote/test_libraries.py",
    "stack/test_dashboards.py", "tune/test_searchers.py", "clusters/test_heads.py", "clusters/test_archive.py",
    "autoscaler/test_kubernetes_heads.py", "chaos/test_heads.py", "clusters/test_services_across_heads.py",
}  # fmt: skip
"""The files that `make test` leaves to `make test-long`."""


def pytest_collection_modifyitems(items):
    paths = {ROOT / "tests" / name for name in LONG}
    for item in items:
        if item.path in paths:
            item.add_marker("long")


@contextlib.contextmanager
def _isolated(home):
    mark = uuid.uuid4().hex
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OBSRAY_HOME", str(home))
        patch.setenv(leaks.MARK, mark)
        yield home
        if "obsray.runtime.session.session" in sys.modules:
            sys.modules["obsray"].shutdown()
        try:
            wait_until(lambda: not leaks.marked_processes(mark), 30, "leaked processes to end")
        except AssertionError:
            left = leaks.marked_processes(mark)
            names = []
            for process in left:
                with contextlib.suppress(psutil.Error):
                    names.append(process.cmdline())
                    process.kill()
            pytest.fail(f"leaked processes: {names}")
    wait_until(lambda: not leaks.runtime_threads(), 10, f"threads to end: {leaks.runtime_threads()}")
    assert leaks.shared_memory_files() == []
    assert leaks.internal_errors(home) == []


@pytest.fixture(scope="session", autouse=True)
def _clean_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("OBSRAY_", "OTEL_")) and not name.startswith("OBSRAY_TEST_"):
                patch.delenv(name)
        # A shell's background job ignores SIGINT, and so would every program that a test interrupts.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        yield


@pytest.fixture(scope="module", autouse=True)
def module_home(tmp_path_factory):
    """The home of a cluster that a module-wide fixture starts."""
    with _isolated(tmp_path_factory.mktemp("home")) as folder:
        yield folder


@pytest.fixture(autouse=True)
def home(module_home, tmp_path_factory):
    """The module's home while a cluster runs from it or has left history there; otherwise a fresh one."""
    if any(module_home.iterdir()):
        yield module_home
    else:
        with _isolated(tmp_path_factory.mktemp("home")) as folder:
            yield folder


@pytest.fixture(scope="module")
def runtime(module_home):
    """One local cluster for a whole module. Tests that call `init` themselves belong in another."""
    import obsray

    context = obsray.init(num_cpus=4)
    yield context
    obsray.shutdown()


@pytest.fixture
def cluster(home):
    """A `Cluster` with no node yet."""
    from obsray.cluster_utils import Cluster

    made = Cluster()
    yield made
    made.shutdown()

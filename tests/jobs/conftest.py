import pytest

from obsray.job_submission import JobSubmissionClient
from obsray.runtime.node import launch


@pytest.fixture(scope="module")
def head(module_home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OBSRAY_JOB_STOP_GRACE", "1s")
        patch.setenv("OBSRAY_RUNTIME_ENV_PACKAGE_LIMIT", "1MiB")
        node = launch.start_node(launch.NodeOptions(num_cpus=2, dashboard_port=0, detached=True))
    yield node
    launch.stop_node(node)


@pytest.fixture
def client(head):
    return JobSubmissionClient()

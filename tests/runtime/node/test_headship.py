import signal
from types import SimpleNamespace

import pytest

from obsray.base import procfs
from obsray.base.layout import HeadInfo
from obsray.runtime.node import headship
from obsray.runtime.node.options import NodeOptions


@pytest.mark.parametrize(
    ("number", "sender", "first_process", "parent", "ends"),
    [
        (signal.SIGTERM, 1, "systemd", None, "head"),
        (signal.SIGTERM, 1, "systemd", 500, "head"),
        (signal.SIGTERM, 500, "systemd", 500, "cluster"),
        (signal.SIGTERM, 1, "obsray", 1, "cluster"),
        (signal.SIGINT, 1, "systemd", None, "cluster"),
    ],
)
def test_a_reboot_leaves_the_cluster_to_be_resumed(monkeypatch, number, sender, first_process, parent, ends):
    monkeypatch.setattr(procfs, "name_of", lambda pid: first_process)
    head = HeadInfo("cluster", "node", "", "", resumable=True)
    plan = SimpleNamespace(head=head, active=None, options=NodeOptions(parent_pid=parent))
    assert headship.what_ends(plan, SimpleNamespace(si_signo=number, si_pid=sender)) == ends

"""A node outlives a lack of descriptors, and peers that make no sense."""

import resource

import msgspec
import pytest

import obsray
from obsray import exceptions
from obsray.cluster_utils import Cluster
from obsray.wire.gcs_client import GcsClient, GcsRefused
from obsray.wire.messages import cluster as news, control
from obsray.wire.messages.base import Demand, Failure, JobConfig
from tests.support.clusters import on
from tests.support.runtime import events
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def shared(module_home):
    made = Cluster(initialize_head=True, connect=True)
    yield made
    made.shutdown()


@pytest.fixture
def gcs(shared):
    with GcsClient(shared.address, shared.head_node.folder.token(), 60) as client:
        yield client


@obsray.remote(num_cpus=0)
class Small:
    def ping(self):
        return 1


def test_daemons_raise_their_soft_limit_and_work_past_the_hard_one_fails_with_the_cause(shared):
    before = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, 200), hard))
    try:
        node = shared.add_node()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    for role in ("supervisor", "raylet", "fork-server", "relay"):
        assert resource.prlimit(node.pid_of(role), resource.RLIMIT_NOFILE) == (hard, hard)

    resource.prlimit(node.pid_of("raylet"), resource.RLIMIT_NOFILE, (64, 64))
    actors, alive = [Small.options(scheduling_strategy=on(node)).remote() for _ in range(25)], []
    for actor in actors:
        ping = actor.ping.remote()
        assert obsray.wait([ping], timeout=60)[0]
        try:
            alive += [actor] * obsray.get(ping)
        except exceptions.RayActorError:
            with pytest.raises(exceptions.RayActorError, match="hard limit of 64 descriptors"):
                obsray.get(ping)
    assert 0 < len(alive) < len(actors)
    for actor in alive:
        obsray.kill(actor)
    wait_until(lambda: len(events("worker.dead")) == len(alive))
    assert obsray.get(Small.options(scheduling_strategy=on(node)).remote().ping.remote()) == 1
    shared.remove_node(node)


def spec(name, owner="driver@node@host:1", **fields):
    return control.ActorSpec(name, "A", JobConfig("job", "", ""), owner, Demand({}), detached=True, **fields)


def test_senseless_requests_are_refused_and_end_no_daemon(shared, gcs):
    for request in (
        control.CreateGroup(control.GroupSpec("a" * 32, "job", [{}])),
        control.CreateGroup(control.GroupSpec("b" * 32, "job", [{"CPU": 1}] * 2, selectors=[{}])),
        control.RegisterActor(spec("c" * 32, owner="nobody")),
        control.DrainNode(shared.head_node.node_id, deadline_seconds=float("nan")),
    ):
        with pytest.raises(GcsRefused):
            gcs.call(request)
    job_id = obsray.get_runtime_context().get_job_id()
    with pytest.raises(GcsRefused):
        gcs.call(news.ToDriver(job_id, msgspec.Raw(msgspec.msgpack.encode(["no such message"]))))
    assert obsray.get(Small.remote().ping.remote()) == 1
    assert not events("node.daemon_restarted")


def test_kept_arguments_go_with_the_last_actor_that_needs_them(gcs):
    def kept():
        return gcs.call(control.KvKeys(control.ARGUMENTS_NAMESPACE), control.Keys).keys

    put = control.KvPut(control.ARGUMENTS_NAMESPACE, b"object/0", b"bytes")
    for name in "de":
        gcs.call(control.RegisterActor(spec(name * 32, kept_arguments=["object"])))
    gcs.call(put, control.Flag)
    for name, left in (("d", [put.key]), ("e", [])):
        gcs.call(control.KillActor(name * 32, Failure("KILLED", "")), control.ActorStatus)
        assert kept() == left
    with pytest.raises(GcsRefused, match="no living actor"):
        gcs.call(put, control.Flag)

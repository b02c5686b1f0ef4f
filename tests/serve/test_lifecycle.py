import asyncio
import os
import resource
import signal
from pathlib import Path

import psutil
import pytest

import obsray
from obsray import serve
from obsray.base import layout
from obsray.serve.exceptions import DeploymentUnavailableError
from tests.serve.helpers import Load, dashboard, deployment_status, light, opened, wait_for_replicas
from tests.support.leaks import is_gone
from tests.support.programs import run_cli
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("clean")


def versioned(version, **options):
    class Model:
        def __init__(self):
            if version == "broken":
                raise OSError("no weights at /models/7")
            self.suffix = ""

        def reconfigure(self, config):
            self.suffix = config["suffix"]

        async def __call__(self, request):
            await asyncio.sleep(0.02)
            return f"{version}{self.suffix} {os.getpid()}"

    return light(Model, version=version, **options).bind()


def versions(answers):
    return {answer.split()[0] for answer in answers}


def pids(answers):
    return {int(answer.split()[1]) for answer in answers}


def actor_pid(label):
    return [e for e in obsray.events.query(name="actor.alive") if e.label.startswith(label)][-1].attributes[
        "pid"
    ]


def test_no_request_fails_through_an_update_a_reconfigure_and_a_scale_down(url):
    handle = serve.run(versioned("one", num_replicas=3))
    with Load(url, handle) as load:
        old = load.more()
        serve.run(versioned("two", num_replicas=3))
        new = load.more(100)
        assert (versions(old), versions(new), len(pids(new))) == ({"one"}, {"two"}, 3)
        serve.run(versioned("two", num_replicas=1, user_config={"suffix": "!"}))
        last = load.more()
        assert versions(last) == {"two!"} and len(pids(last)) == 1 and pids(last) < pids(new)
    wait_until(lambda: all(map(is_gone, pids(old) | pids(new) - pids(last))))


def test_a_broken_version_leaves_the_old_one_serving_and_says_why(url):
    handle = serve.run(versioned("one"), name="sturdy")
    with Load(url, handle) as load:
        with pytest.raises(RuntimeError, match="no weights at /models/7"):
            serve.run(versioned("broken"), name="sturdy")
        assert serve.status().applications["sturdy"].status == "DEPLOY_FAILED"
        why = obsray.why("sturdy")
        assert [link.entity for link in why.chain] == ["application", "deployment", "replica"]
        assert "no weights" in why.chain[2].summary and "previous one serves on" in why.chain[1].summary
        with pytest.raises(RuntimeError, match="reconfigure raised KeyError"):
            serve.run(versioned("one", user_config={"wrong": 1}), name="sturdy")
        load.more()
    # The replica whose reconfigure raised was replaced.
    assert versions(load.answers) == {"one"} and len(pids(load.answers)) == 2


def test_a_deployment_that_never_came_up_fails_its_requests(client):
    with pytest.raises(RuntimeError, match="no weights"):
        serve.run(versioned("broken", max_constructor_retry_count=1))
    assert client.get("/").status_code == 503
    with pytest.raises(DeploymentUnavailableError, match="no weights"):
        serve.get_app_handle("default").remote(None).result()


def test_no_request_fails_while_the_controller_is_killed_even_in_an_update(url, tmp_path):
    @light(name="Model", num_replicas=2)
    class Slow:
        async def __init__(self):
            await opened(tmp_path / "go")

        async def __call__(self, request):
            await asyncio.sleep(0.02)
            return f"two {os.getpid()}"

    def kill_controller():
        pid = actor_pid("SERVE_CONTROLLER_ACTOR")
        os.kill(pid, signal.SIGKILL)
        assert list(serve.proxy_urls().values()) == [url]  # Among the first calls that the next one gets.
        wait_until(lambda: actor_pid("SERVE_CONTROLLER_ACTOR") != pid)

    handle = serve.run(versioned("one", num_replicas=2))
    with Load(url, handle) as load:
        before = pids(load.more(60))
        kill_controller()
        wait_for_replicas("default", "Model", 2)
        assert pids(load.more(60)) == before
        serve._run(Slow.bind(), _blocking=False)
        kill_controller()
        (tmp_path / "go").touch()
        wait_for_replicas("default", "Model", 2)
        assert versions(load.more()) == {"two"}
    wait_until(lambda: all(map(is_gone, before)))
    assert list(serve.proxy_urls().values()) == [url]


def test_a_controller_that_restarts_while_nothing_can_be_stored_waits_for_room(module_home):
    handle = serve.run(versioned("one"))
    before = handle.remote(None).result()
    (node,) = module_home.glob(".private/*/nodes/*/node.json")
    processes = layout.read_json(node, layout.NodeInfo).processes
    (gcs,) = [psutil.Process(each.pid) for each in processes if each.role == "gcs"]
    limits = gcs.rlimit(resource.RLIMIT_FSIZE)
    gcs.rlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        os.kill(actor_pid("SERVE_CONTROLLER_ACTOR"), signal.SIGKILL)
        wait_until(lambda: "cannot store its state, and will try again" in run_cli("logs").stdout)
        assert handle.remote(None).result() == before
    finally:
        gcs.rlimit(resource.RLIMIT_FSIZE, limits)
    assert serve.run(versioned("two")).remote(None).result().startswith("two")


def test_a_dead_replica_and_a_sick_one_are_replaced(tmp_path):
    @light(health_check_period_s=0.05)
    class Frail:
        def check_health(self):
            if (tmp_path / str(os.getpid())).exists():
                raise ConnectionError("the database is gone")

        def __call__(self):
            return os.getpid()

        def __del__(self):
            (tmp_path / f"closed-{os.getpid()}").touch()

    def failures():
        return [
            e
            for e in obsray.events.query(name="replica.stopping", severity="error")
            if e.label.startswith("Frail")
        ]

    handle = serve.run(Frail.bind())
    first = handle.remote().result()
    os.kill(first, signal.SIGKILL)
    (death,) = wait_until(failures)
    second = handle.remote().result()
    (tmp_path / str(second)).touch()
    wait_until(lambda: handle.remote().result() not in (first, second))
    wait_for_replicas("default", "Frail", 1)
    assert "SIGKILL" in str(obsray.why(death.entity_id))
    assert failures()[1].reason == "HEALTH_CHECK_FAILED" and "the database is gone" in failures()[1].message
    assert (tmp_path / f"closed-{second}").exists()


def test_a_dead_proxy_comes_back_on_its_port(client, url):
    serve.run(versioned("one"))
    pid = actor_pid("SERVE_PROXY_ACTOR")
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: actor_pid("SERVE_PROXY_ACTOR") != pid and list(serve.proxy_urls().values()) == [url])
    assert client.get("/").text.startswith("one")


def test_load_scales_from_zero_and_back_and_why_gives_the_figures(tmp_path):
    config = {
        "min_replicas": 0, "max_replicas": 5, "target_ongoing_requests": 2, "metrics_interval_s": 0.1,
        "look_back_period_s": 0.5, "upscale_delay_s": 0, "downscale_delay_s": 0.3,
    }  # fmt: skip

    @light(autoscaling_config=config, max_ongoing_requests=2)
    async def elastic():
        await opened(tmp_path / "go")
        return os.getpid()

    handle = serve.run(elastic.bind())
    assert deployment_status("default", "elastic").replica_states == {}
    responses = [handle.remote() for _ in range(6)]
    wait_for_replicas("default", "elastic", 3)
    why = obsray.why("elastic")
    assert (
        why.reason == "AUTOSCALED" and "to 3" in why.summary and "at a target of 2 a replica" in why.summary
    )
    (tmp_path / "go").touch()
    assert len({response.result() for response in responses}) > 1
    wait_for_replicas("default", "elastic", 0)
    assert handle.remote().result()


def test_a_custom_policy_scales_by_what_replicas_record():
    def by_backlog(ctx):
        return max(ctx.aggregated_metrics.get("backlog", {}).values(), default=1), {}

    config = {
        "max_replicas": 4,
        "metrics_interval_s": 0.1,
        "upscale_delay_s": 0,
        "policy": {"policy_function": by_backlog},
    }

    @light(autoscaling_config=config)
    class Consumer:
        def record_autoscaling_stats(self):
            return {"backlog": 2}

    serve.run(Consumer.bind())
    wait_for_replicas("default", "Consumer", 2)


def scale(count, app="outside", deployment="Model", **options):
    options = options or {"json": {"target_num_replicas": count}}
    return dashboard("POST", f"/api/v1/applications/{app}/deployments/{deployment}/scale", **options)


def test_an_external_scaler_really_scales_to_and_from_zero():
    handle = serve.run(versioned("one"), name="outside", external_scaler_enabled=True)
    assert scale(3).status_code == 200
    wait_for_replicas("outside", "Model", 3)
    serving = pids(response.result() for response in [handle.remote(None) for _ in range(60)])
    assert len(serving) == 3
    assert scale(0).status_code == 200
    wait_until(lambda: all(map(is_gone, serving)))
    waiting = handle.remote(None)
    assert scale(1).status_code == 200
    assert waiting.result().startswith("one")
    assert (
        "An external scaler asked for 1"
        in obsray.why(f"{list(obsray.events.query(name='deployment.scaled'))[-1].entity_id}").summary
    )
    status = dashboard("GET", "/api/serve/applications/").json()
    assert status["applications"]["outside"]["deployments"]["Model"]["target_num_replicas"] == 1


def test_the_scale_route_refuses_bad_requests_and_deleted_applications(tmp_path):
    @light(name="Model")
    async def lingering():
        (tmp_path / "began").touch()
        await opened(tmp_path / "go")
        return "finished"

    handle = serve.run(lingering.bind(), name="outside", external_scaler_enabled=True)
    serve.run(versioned("one", num_replicas=0), name="closed", route_prefix=None)
    assert [scale(count).status_code for count in (-1, "2", 1.5, None, 10**9)] == [400] * 5
    assert scale(0, content=b"{").status_code == 400
    assert scale(0, json={"target_num_replicas": 2}, headers={}).status_code == 401
    assert [scale(1, "nothing").status_code, scale(1, deployment="Nobody").status_code] == [404, 404]
    refused = scale(1, "closed")
    assert refused.status_code == 412 and "external_scaler_enabled" in refused.json()["error"]
    response = handle.remote()
    wait_until((tmp_path / "began").exists)
    serve.delete("outside", _blocking=False)
    assert scale(2).status_code == 412
    (tmp_path / "go").touch()
    assert response.result() == "finished"
    serve.delete("outside")
    assert scale(2).status_code == 404


def test_why_follows_a_replica_that_is_not_up_to_the_missing_resource():
    serve._run(versioned("one", ray_actor_options={"num_gpus": 1}), name="hungry", _blocking=False)
    wait_until(lambda: obsray.why("hungry").chain[-1].reason == "INFEASIBLE")
    why = obsray.why("hungry")
    assert [link.entity for link in why.chain] == ["application", "deployment", "replica", "actor"]
    assert "GPU" in why.chain[-1].summary


def test_replicas_get_their_resources_environment_and_placement_group_and_give_them_back():
    @light(
        ray_actor_options={"num_cpus": 1, "runtime_env": {"env_vars": {"FLAVOUR": "mint"}}},
        placement_group_bundles=[{"CPU": 1}, {"CPU": 2}],
    )
    def grouped():
        return os.environ["FLAVOUR"], obsray.util.get_current_placement_group().bundle_specs

    assert serve.run(grouped.bind()).remote().result() == ("mint", [{"CPU": 1}, {"CPU": 2}])
    wait_until(lambda: obsray.available_resources().get("CPU") == 1)
    serve.delete("default")
    wait_until(lambda: obsray.available_resources().get("CPU") == 4)


def test_a_request_that_outlasts_the_graceful_timeout_is_cut_and_that_is_recorded(tmp_path):
    @light(graceful_shutdown_timeout_s=0.2)
    async def stubborn():
        Path(tmp_path / "began").touch()
        await asyncio.Event().wait()

    response = serve.run(stubborn.bind()).remote()
    wait_until((tmp_path / "began").exists)
    serve.delete("default")
    with pytest.raises(obsray.exceptions.RayActorError):
        response.result()
    assert "still busy" in list(obsray.events.query(name="replica.stopped"))[-1].message

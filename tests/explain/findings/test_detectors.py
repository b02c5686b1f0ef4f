"""Each detector on made-up windows: the trouble that it is for, and what only looks like it."""

import random

import pytest

from obsray.explain.findings.detectors.memory_growth import LEAST_GROWTH, steady_rate
from obsray.telemetry.records import Frame
from tests.explain.findings.scene import CALLER, FETCH, GET, IMPORT, MIB, Scene
from tests.explain.story import DRIVER, JOB, NODE

OTHER_NODE = "40de000000000002"


@pytest.fixture
def scene():
    return Scene()


def rate_of(level, seconds, span):
    return steady_rate([(at * 10**9, level(at)) for at in range(seconds)], span, LEAST_GROWTH[span])


@pytest.mark.parametrize("span", [20, 60])
def test_a_leak_is_measured_through_noise_and_steps_and_nothing_else_is_one(span):
    for seed in range(100):
        rng = random.Random(seed)
        rate, step, start, took = (
            rng.uniform(4, 200) * MIB,
            rng.randint(1, 4),
            rng.randint(0, 70),
            rng.randint(1, 10),
        )
        noise = [rng.uniform(0, rate / 2) for _ in range(90)]
        shapes = {
            "load": lambda at: 300 * MIB * min(max(at - start, 0) / took, 1),  # noqa: B023
            "sawtooth": lambda at: rate * (at % (took + 1)),  # noqa: B023
            "stopped": lambda at: rate * min(at, 89 - span // 5 - 1),  # noqa: B023
            "noise": noise.__getitem__,
        }
        assert [name for name, shape in shapes.items() if rate_of(shape, 90, span)] == [], seed
        leak = rate_of(lambda at: rate * (at // step * step) + noise[at], 90, span)  # noqa: B023
        assert leak == pytest.approx(rate, rel=0.3), seed


def test_equal_leaks_are_one_finding_with_the_time_left(scene):
    actors = [scene.actor("Cache") for _ in range(3)]
    for number, actor in enumerate(actors, 1):
        scene.process("Cache", actor=actor, memory_bytes=lambda at, number=number: number * 10 * MIB * at)
    scene.node_gauge("obsray_node_memory_bytes", 8000 * MIB, state="limit")
    scene.node_gauge("obsray_node_memory_bytes", 2000 * MIB, state="used")
    finding = scene.only("MEMORY_GROWTH")
    assert (finding.entity_id, finding.number, finding.severity) == (actors[-1], 3, "error")
    assert "30 MiB a second" in finding.summary and "runs out in 100 s" in finding.summary
    assert set(actors[:2]) < set(finding.affected)


def test_a_slow_leak_and_one_in_child_processes_are_found(scene):
    scene.process("Slow", 400, actor=scene.actor("Slow"), memory_bytes=lambda at: at * MIB // 3)
    scene.process("Pool", actor=scene.actor("Pool"), child_memory_bytes=lambda at: at * 9 * MIB)
    assert {finding.label for finding in scene.findings()} == {"Slow", "Pool"}


def test_a_constructor_and_an_import_may_take_memory(scene):
    scene.process("Model", actor=scene.actor("Model", alive=False), memory_bytes=lambda at: at * 20 * MIB)
    task = scene.run("first")
    scene.process("first", task=task, cpu_seconds=0.5, memory_bytes=lambda at: at * 20 * MIB)
    scene.sample(task, (CALLER, FETCH, IMPORT), cpu=1, waiting=0)
    assert scene.findings() == []


@pytest.mark.parametrize(
    ("used", "site", "words"),
    [
        (lambda at: 950 * MIB, "etl.py:7", "is nearly full"),
        (lambda at: 10 * MIB * at, "etl.py:7", "will be full in 70 s"),
        (lambda at: 500 * MIB * (at > 15), "etl.py:7", None),
        (lambda at: 950 * MIB, "obsray/data/task.py:7", None),
    ],
)
def test_held_objects(scene, used, site, words):
    scene.add("job.running", JOB, label="etl.py", worker_id=DRIVER)
    for _ in range(9):
        scene.add(
            "object.created",
            scene.new_id(),
            attributes={"size": 100 * MIB, "owner": DRIVER, "call_site": site},
        )
    scene.wait(30)
    scene.node_gauge("obsray_object_store_bytes", 1000 * MIB, state="capacity")
    scene.node_gauge("obsray_object_store_bytes", used, state="used")
    summaries = [finding.summary for finding in scene.findings()]
    assert [words in text and "etl.py:7 made 9 objects" in text for text in summaries] == [True] * bool(words)


JOIN = Frame("join", "threading.py", 1, 1, "python")


@pytest.mark.parametrize(
    ("stack", "stuck", "columns", "is_stalled"),
    [
        ((CALLER, FETCH), True, {}, True),
        ((CALLER, FETCH, JOIN), True, {}, True),
        ((CALLER, FETCH), False, {}, False),
        ((CALLER, FETCH, GET), True, {}, False),
        ((CALLER, FETCH), True, {"children": 1, "cpu_seconds": 0.8}, False),
        ((CALLER, FETCH), True, {"gpu_utilization": 0.9}, False),
    ],
)
def test_a_wait_is_a_stall_only_if_nothing_moves(scene, stack, stuck, columns, is_stalled):
    task = scene.run("fetch")
    scene.wait(30)
    scene.process("fetch", task=task, **columns)
    scene.sample(task, stack, stuck=stuck)
    assert ["stuck in `fetch` (etl.py:41)" in each.summary for each in scene.findings()] == [
        True
    ] * is_stalled
    assert ("may be intended" in scene.remarks()) == (not stuck or "gpu_utilization" in columns)


POOL = Frame("result", "concurrent/futures/_base.py", 1, 1, "python")
SELECT = Frame("select", "selectors.py", 1, 1, "python")
DOWNLOAD = Frame("download", "/app/etl.py", 9, 8, "user")


@pytest.mark.parametrize(
    ("stack", "words"),
    [
        ((FETCH,), "is stuck in `fetch` (etl.py:41)"),
        ((FETCH, POOL, JOIN), "Its thread pool-0 is stuck in `download` (etl.py:9)"),
        ((FETCH, JOIN), None),
        ((FETCH, SELECT), None),
        ((FETCH, GET), None),
    ],
)
def test_a_driver_that_hangs_is_stalled_even_with_no_task(scene, stack, words):
    scene.add("job.running", JOB, label="etl.py", worker_id=DRIVER)
    scene.wait(30)
    worker = scene.process(None, role="driver")
    scene.sample(None, stack, stuck=True, worker_id=worker)
    scene.sample(None, (DOWNLOAD,), stuck=True, worker_id=worker, thread="pool-0")
    found = [(each.reason, each.entity_id, words in each.summary) for each in scene.findings()]
    assert found == [("STALLED", JOB, True)] * bool(words)


def test_a_short_stall_gets_a_remark(scene):
    task = scene.run("fetch")
    scene.wait(10)
    scene.process("fetch", 10, task=task)
    scene.sample(task, seconds=10, stuck=True)
    assert scene.findings() == [] and "has waited 10 s in `fetch`" in scene.remarks()


def test_a_users_own_thread_may_wait_for_ever_but_not_one_that_serves_a_request(scene):
    scene.peer("Replica.__init__", 1)
    for label, stack in (("Listener", (FETCH,)), ("Replica", (CALLER, FETCH))):
        actor = scene.actor(label)
        worker = scene.process(label, actor=actor)
        scene.sample(None, stack, stuck=True, actor_id=actor, worker_id=worker, thread="Thread-1")
    assert scene.only("STALLED").label == "Replica"


def test_a_paused_process_is_stalled_where_it_was_last_seen(scene):
    task = scene.run("fetch")
    scene.sample(task, cpu=1.0, waiting=0.0)
    scene.wait(30)
    scene.process("fetch", task=task)
    assert "`fetch` (etl.py:41)" in scene.only("STALLED").summary


def busy(scene, label, threads=1, got=1.0, reserved=1, **columns):
    figures = {"cpu_seconds": got, "runnable_seconds": threads - got, "cpus_reserved": reserved, **columns}
    scene.process(label, actor=scene.actor(label), running=1, **figures)


@pytest.mark.parametrize("got", [0.02, 0.3, 0.9])
def test_the_lack_of_cpu_is_judged_alike_however_busy_the_machine_is(scene, got):
    scene.node_gauge("obsray_node_cpus", 2)
    scene.node_gauge("obsray_resources", 4, resource="CPU", state="total")
    for _ in range(4):
        busy(scene, "Honest", threads=1.3, got=got / 2)
    assert scene.findings() == []
    assert "busy with other programs" in scene.remarks()
    busy(scene, "Greedy", threads=8, got=got)
    finding = scene.only("CPU_STARVED")
    assert finding.label == "Greedy" and "8 threads" in finding.summary and "from Honest" in finding.summary


@pytest.mark.parametrize(
    ("number", "reserved", "offered", "columns", "words"),
    [
        (8, 0, 2, {}, "reserved only 0"),
        (8, 1, 8, {}, "offers 8 CPUs, but its machine has 2"),
        (4, 1, 4, {"throttled_seconds": 0.5}, "cgroup's CPU limit for 50%"),
    ],
)
def test_too_many_busy_processes(scene, number, reserved, offered, columns, words):
    scene.node_gauge("obsray_node_cpus", 2)
    scene.node_gauge("obsray_resources", offered, resource="CPU", state="total")
    for _ in range(number):
        busy(scene, "Cruncher", got=2 / number, reserved=reserved, **columns)
    assert words in scene.only("CPU_STARVED").summary


def straggle(scene, peers, node_id=NODE, **sample):
    for seconds in peers:
        scene.peer("shard", seconds, cpu=0.5)
    task = scene.run("shard", node_id)
    scene.wait(30)
    scene.process("shard", task=task)
    scene.sample(task, **sample)


@pytest.mark.parametrize(
    ("how", "blame"),
    [
        ({"cpu": 1, "waiting": 0}, "input"),
        ({"cpu": 0.01, "waiting": 0}, "node"),
        ({"node_id": OTHER_NODE}, "node"),
    ],
)
def test_a_straggler_and_who_is_to_blame(scene, how, blame):
    straggle(scene, [1, 1.2, 0.9, 1.1], **how)
    assert scene.only("STRAGGLER").evidence["blame"] == blame


@pytest.mark.parametrize(
    ("peers", "stack"),
    [([1, 1], (CALLER, FETCH)), ([1, 2, 4, 8, 16], (CALLER, FETCH)), ([1] * 9, (CALLER, FETCH, GET))],
)
def test_few_peers_uneven_peers_and_a_wait_for_others_make_no_straggler(scene, peers, stack):
    straggle(scene, peers, stack=stack)
    assert scene.findings() == []


def test_a_stalled_task_is_not_also_a_straggler(scene):
    straggle(scene, [1] * 9, stuck=True)
    scene.only("STALLED")


def test_a_node_on_which_every_task_is_slow(scene):
    for _ in range(4):
        scene.peer("shard", 5, OTHER_NODE)
    straggle(scene, [1] * 9, OTHER_NODE)
    finding = scene.only("STRAGGLER")
    assert (finding.entity, finding.entity_id) == ("node", OTHER_NODE)


@pytest.mark.parametrize("came_later", [True, False])
def test_work_is_starved_only_by_what_came_later(scene, came_later):
    def submit():
        return [scene.submit("small", resources={"CPU": 1}) for _ in range(5)]

    earlier = submit()
    scene.queued("big", "RESOURCES_BUSY", {"CPU": 2})
    scene.wait(25)
    for task in submit() if came_later else earlier:
        scene.add("task.running", task, label="small", attempt=0, worker_id=task[:16])
    assert ["passed over by tasks of small" in each.summary for each in scene.findings()] == [
        True
    ] * came_later


def test_work_that_no_node_could_run_is_found_after_a_minute_and_told_once(scene):
    task = scene.queued("train", "INFEASIBLE", {"GPU": 1}, ruled_out={"no GPU": 1}, nodes={NODE: "no GPU"})
    scene.wait(50)
    assert scene.findings() == []
    scene.wait(20)
    finding = scene.only("INFEASIBLE")
    assert "Task train" in finding.summary and "GPU" in finding.summary and "Add a node" in finding.advice
    assert [(each.reason, each.finding) for each in scene.why().problems] == [("INFEASIBLE", None)]
    assert (scene.why(task).reason, scene.why(task).findings) == ("INFEASIBLE", [])
    scene.add("queue.cleared", finding.entity_id, attributes={"version": 2})
    assert scene.findings() == []


def test_an_autoscaler_gets_longer_to_add_a_node_that_fits(scene):
    scene.add("autoscaler.scaled_up", scene.new_id()[:16], attributes={"machines": [], "demand": []})
    scene.queued("train", "INFEASIBLE", {"GPU": 1})
    scene.wait(200)
    assert scene.findings() == []
    scene.wait(200)
    scene.only("INFEASIBLE")


def test_idle_cpus_count_only_while_work_waits_for_them(scene):
    actor = scene.actor("Cache", {"CPU": 2})
    scene.wait(30)
    scene.process("Cache", actor=actor, cpus_reserved=2)
    assert scene.findings() == []
    scene.queued("load", "RESOURCES_BUSY", {"CPU": 1}, ruled_out={"CPU busy": 1}, nodes={NODE: "CPU busy"})
    scene.wait(30)
    scene.process("Cache", actor=actor, cpus_reserved=2)
    assert "Task load" in scene.only("IDLE_RESERVATION").summary


@pytest.mark.parametrize(("stack", "is_found"), [((CALLER, FETCH), True), ((CALLER, FETCH, GET), False)])
def test_a_task_that_sleeps_on_the_cpus_that_others_need(scene, stack, is_found):
    task = scene.run("hog")
    scene.queued("load", "RESOURCES_BUSY", {"CPU": 1})
    scene.wait(30)
    scene.process("hog", task=task, cpus_reserved=2)
    scene.sample(task, stack)
    assert [(each.reason, each.label) for each in scene.findings()] == [
        ("IDLE_RESERVATION", "hog")
    ] * is_found


def test_a_placement_group_with_nothing_in_it(scene):
    group, bundles = scene.new_id(), {"version": 1, "bundles": [{"CPU": 2}], "bundle_nodes": [NODE]}
    scene.add("placement_group.created", group, label="gang", attributes=bundles)
    scene.queued("load", "RESOURCES_BUSY", {"CPU": 1})
    scene.wait(30)
    assert scene.only("IDLE_RESERVATION").entity_id == group
    scene.submit("inside", placement_group=group)
    assert scene.findings() == []


@pytest.mark.parametrize(("use", "reasons"), [(0.0, ["IDLE_RESERVATION"]), (0.6, [])])
def test_a_gpu_is_judged_by_its_own_use(scene, use, reasons):
    actor = scene.actor("Trainer", {"GPU": 1})
    scene.wait(30)
    scene.process("Trainer", actor=actor, running=1, cpu_seconds=0.8, gpus_reserved=1, gpu_utilization=use)
    assert [finding.reason for finding in scene.findings()] == reasons


def crash(scene, actor, name="actor.restarting", reason="WORKER_DIED"):
    scene.add("worker.dead", scene.new_id())
    scene.add(name, actor, label="Feed", reason=reason, message="worker 7 was killed by SIGSEGV")


def test_a_crash_loop_opens_at_the_third_crash_and_ends_when_the_next_is_overdue(scene):
    actor = scene.actor("Feed")
    for _ in range(3):
        assert scene.findings() == []
        scene.wait(20)
        crash(scene, actor)
    scene.wait(30)
    assert "SIGSEGV" in scene.only("CRASH_LOOP").summary
    scene.wait(30)
    assert scene.findings() == []


def test_actors_that_die_together_are_no_loop_but_those_that_replace_each_other_are(scene):
    for actor in [scene.actor("Feed") for _ in range(5)]:
        crash(scene, actor, "actor.dead")
    assert scene.findings() == []
    for _ in range(2):
        crash(scene, scene.actor("Feed"), "actor.dead")
    scene.only("CRASH_LOOP")


@pytest.mark.parametrize(("pause", "successes", "is_found"), [(1, 1, True), (0, 1, False), (1, 20, False)])
def test_tasks_that_keep_failing(scene, pause, successes, is_found):
    for _ in range(15):
        scene.wait(pause)
        failure = {"reason": "EXCEPTION", "message": "no such row", "attributes": {"error_type": "KeyError"}}
        scene.add("task.failed", scene.new_id(), label="find", attempt=0, **failure)
        for _ in range(successes):
            scene.peer("find", 0.1)
    assert ["KeyError: no such row" in each.summary for each in scene.findings()] == [True] * is_found


@pytest.mark.parametrize(("own", "is_found"), [([1, 1, 4], True), ([1, 1, 1.6], False)])
def test_a_slow_rank(scene, own, is_found):
    run = scene.new_id()
    scene.add(
        "train_run.running", run, label="fit", attributes={"actors": ["a", "b", "c"], "nodes": [NODE] * 3}
    )
    for _ in range(5):
        scene.wait(4)
        scene.add("train_run.reported", run, attributes={"own_seconds": own, "straggler": 2})
    assert [each.summary[:13] for each in scene.findings()] == ["Rank 2 of fit"] * is_found


@pytest.mark.parametrize(
    ("share", "next_share", "rows", "is_found"),
    [(0.8, 0.01, 10**6, True), (0.5, 0.49, 10**6, False), (0.8, 0.01, 100, False)],
)
def test_a_heavy_key(scene, share, next_share, rows, is_found):
    dataset = scene.new_id()
    scene.add("dataset.running", dataset)
    figures = {"share": share, "next_share": next_share, "rows": rows, "partitions": 4, "columns": ["user"]}
    scene.add(
        "operator.skewed",
        scene.new_id(),
        label="Sort",
        attributes={"dataset": dataset, "key": "'guest'", **figures},
    )
    assert ["the key 'guest' of user has 80%" in each.summary for each in scene.findings()] == [
        True
    ] * is_found


class Shop(Scene):
    """An application whose deployment Front calls Back."""

    def __init__(self):
        super().__init__()
        for name in ("Front", "Back"):
            owner = {"application": "a" * 16, "application_name": "shop", "version": 1}
            self.add("deployment.healthy", self.new_id(), label=name, attributes=owner)

    def serve(self, back, seconds=15, count=10, **labels):
        self.wait(seconds)
        for name, own, whole in (("Front", 0.001, back + 0.001), ("Back", back, back)):
            who = {"application": "shop", "deployment": name, "seconds": seconds}
            self.histogram("obsray_serve_own_duration_seconds", count, own, **who)
            self.histogram(
                "obsray_serve_request_duration_seconds", count, whole, **who, **{"outcome": "ok", **labels}
            )


def test_the_slow_deployment_is_the_one_downstream_and_stays_so():
    shop = Shop()
    shop.serve(0.01, 60, count=100)
    shop.serve(0.08)
    assert shop.findings() == []
    for seconds in (15, 900):
        shop.serve(1.0, seconds)
        finding = shop.only("LATENCY")
        assert finding.label == "Back" and "Requests to Front spend that time" in finding.summary
    shop.serve(0.01)
    assert shop.findings() == []


def test_a_deployment_that_was_always_slow_gets_a_remark_until_its_queue_is_long():
    shop = Shop()
    shop.serve(1.0, 60)
    assert shop.findings() == [] and "Deployment Back" in shop.remarks()
    shop.gauge("obsray_serve_queued_requests", 40, application="shop", deployment="Back")
    assert "cannot keep up" in shop.only("LATENCY").summary


def test_an_error_is_blamed_on_the_deployment_that_raised_it():
    shop = Shop()
    shop.serve(0.01, count=1000)
    shop.serve(0.01, 5, count=4, outcome="error", error_type="KeyError")
    assert shop.findings() == []
    shop.serve(0.01, outcome="error", error_type="KeyError")
    finding = shop.only("ERROR_RATE")
    assert finding.label == "Back" and "KeyError" in finding.summary
    shop.serve(0.01)
    assert shop.findings() == []

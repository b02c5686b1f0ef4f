"""Several users' drivers on one real cluster, of two nodes with two CPUs each."""

import asyncio
import collections
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time

import cloudpickle
import pytest

import obsray
from obsray import exceptions, tune
from obsray.cluster_utils import Cluster
from obsray.job_config import JobConfig
from obsray.job_submission import JobSubmissionClient
from obsray.util import state
from obsray.util.placement_group import placement_group
from tests.support.programs import cli_json, run_cli, start_script
from tests.support.waiting import wait_until

cloudpickle.register_pickle_by_value(sys.modules[__name__])

FLOOD = """
    import os, sys, time, obsray
    from obsray.job_config import JobConfig
    address, folder, priority, count, seconds, name = sys.argv[1:]
    obsray.init(address, job_config=JobConfig(priority=int(priority)))

    @obsray.remote
    def work(number):
        with open(f"{folder}/starts", "a") as starts:
            starts.write(f"{name} {number}\\n")
        time.sleep(float(seconds))
        while not float(seconds) and not os.path.exists(f"{folder}/{name} {number}"):
            time.sleep(0.01)

    refs = [work.remote(number) for number in range(int(count))]
    print(refs[-1].task_id().hex())
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def shared(module_home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OBSRAY_JOB_START_TIMEOUT", "5s")
        cluster = Cluster(True, False, {"num_cpus": 2, "resources": {"licence": 2}})
        cluster.add_node(num_cpus=2)
    yield cluster
    cluster.shutdown()


class Users(contextlib.ExitStack):
    def __init__(self, cluster, folder):
        super().__init__()
        self._address, self._folder = cluster.address, folder
        (folder / "starts").touch()

    def flood(self, user, count, seconds=0, priority=0, name=None):
        """With no `seconds`, each task runs until it is ended. Returns the last task's id."""
        arguments = (self._address, self._folder, priority, count, seconds, name or user)
        driver = start_script(FLOOD, self._folder, *arguments, env={"OBSRAY_USER": user}, stdin=-1)
        return self.enter_context(driver).stdout.readline().strip()

    def starts(self, at_least=0):
        def read():
            return (self._folder / "starts").read_text().splitlines()

        wait_until(lambda: len(read()) >= at_least, 120)
        return read()

    def end(self, start):
        (self._folder / start).touch()


@pytest.fixture
def users(shared, tmp_path):
    with Users(shared, tmp_path) as users:
        yield users
    obsray.shutdown()


def until_why_says(subject, *words):
    def says():
        with contextlib.suppress(obsray.events.HistoryError):
            return all(word in " ".join(str(obsray.why(subject)).split()) for word in words)

    try:
        wait_until(says, 40)
    except AssertionError:
        pytest.fail(str(obsray.why(subject)))


def test_three_users_get_equal_shares_of_four_cpus_though_one_runs_two_jobs(users):
    for user in ("ada", "ada", "bo", "cy"):
        users.flood(user, 1000, 0.25)
    wait_until(lambda: sum(start.startswith("cy") for start in users.starts()) >= 12, 120)
    first = len(users.starts())
    counts = collections.Counter(start.split()[0] for start in users.starts(first + 180)[first : first + 180])
    assert all(54 <= counts[user] <= 66 for user in ("ada", "bo", "cy")), counts


@pytest.mark.parametrize(("user", "priority", "count"), [("bo", 0, 1), ("ada", 0, 1), ("bo", 3, 4)])
def test_a_late_job_gets_each_cpu_as_the_task_on_it_ends(users, user, priority, count):
    flooded = users.flood("ada", 100)
    running = users.starts(4)
    late = users.flood(user, count, priority=priority, name="late")
    until_why_says(late, "RESOURCES_BUSY", "of user ada holds CPU: 4")
    until_why_says(flooded, f"of user {user} waits too", "has priority 3" if priority else "smaller share")
    job = state.get_task(late).job_id
    until_why_says(job, "waits because of another job", "of user ada holds CPU: 4")
    for number, start in enumerate(running[::-1][:count], 1):
        users.end(start)
        assert users.starts(4 + number)[3 + number] == f"late {number - 1}"


def limited(cluster, **most):
    obsray.init(cluster.address, job_config=JobConfig(max_resources=most))


def busy(seconds=0.05):
    began = time.monotonic()
    time.sleep(seconds)
    return [(began, time.monotonic())]


@obsray.remote
def tree(depth):
    spans = busy()
    if depth:
        children = [tree.options(scheduling_strategy="SPREAD").remote(depth - 1) for _ in range(3)]
        while children:
            done, children = obsray.wait(children)
            spans += obsray.get(done[0]) + busy()
    return spans


@obsray.remote(num_cpus=1)
class Holder:
    def get(self, task):
        return obsray.get(task.remote(0))


def most_at_once(spans):
    steps = sorted([(began, 1) for began, _ in spans] + [(ended, -1) for _, ended in spans])
    return max(itertools.accumulate(step for _, step in steps))


def test_nested_tasks_and_their_parents_never_run_beyond_the_limit(shared, users):
    limited(shared, CPU=3)
    holder = Holder.remote()
    obsray.get(holder.__ray_ready__.remote())
    assert obsray.cluster_resources()["CPU"] == 3
    wait_until(lambda: obsray.available_resources()["CPU"] == 2)
    spans = list(itertools.chain(*obsray.get([tree.remote(2) for _ in range(2)])))
    assert (len(spans), most_at_once(spans)) == (50, 2)


@pytest.mark.parametrize("most", [{"CPU": 2}, {}], ids=str)
def test_tasks_that_await_their_children_give_their_cpus_back(shared, users, most):
    async def in_turn():
        return [*await tree.remote(0), *busy(), *await tree.remote(0), *busy()]

    limited(shared, **most)
    parent = obsray.remote(lambda: asyncio.run(in_turn()))
    spans = list(itertools.chain(*obsray.get([parent.remote() for _ in range(4)], timeout=120)))
    assert len(spans) == 16
    assert not most or most_at_once(spans) == 2


def test_the_limit_of_a_remote_driver_holds_while_the_gcs_is_killed(shared, users):
    obsray.init(f"ray://{shared.address}", job_config=JobConfig(max_resources={"CPU": 2}))
    refs = [tree.options(scheduling_strategy="SPREAD").remote(0) for _ in range(60)]
    obsray.wait(refs, num_returns=6)
    os.kill(shared.head_node.pid_of("gcs"), signal.SIGKILL)
    assert most_at_once(list(itertools.chain(*obsray.get(refs)))) == 2


def test_a_driver_that_a_task_starts_shares_the_tasks_limit(shared, users):
    program = f"""if True:
        import obsray
        obsray.init({shared.address!r})
        print(obsray.cluster_resources()["CPU"], obsray.available_resources().get("CPU", 0))
    """
    limited(shared, CPU=3)
    start = obsray.remote(num_cpus=2)(
        lambda: subprocess.check_output([sys.executable, "-c", program], text=True)
    )
    assert [float(word) for word in obsray.get(start.remote()).split()] == [3, 1]


def test_work_that_the_limit_rules_out_is_an_error(shared, users):
    limited(shared, CPU=1, GPU=0)
    with pytest.raises(exceptions.TaskUnschedulableError, match="max_resources allows GPU: 0"):
        obsray.get(tree.options(num_gpus=1).remote(0))
    until_why_says(tree.options(num_cpus=2).remote(0), "Advice Ask for less, or start the job with a higher")
    with pytest.raises(exceptions.ActorUnschedulableError, match="max_resources allows CPU: 1"):
        obsray.get(Holder.options(num_cpus=2).remote().__ray_ready__.remote())
    with pytest.raises(ValueError, match="needs CPU: 2, and its job's max_resources allows CPU: 1"):
        placement_group([{"CPU": 1}] * 2)


def test_work_that_the_limit_holds_up_for_good_is_explained(shared, users):
    limited(shared, CPU=1)
    holder = Holder.remote()
    obsray.get(holder.__ray_ready__.remote())
    stuck, group = holder.get.remote(tree), placement_group([{"CPU": 1}])
    until_why_says(stuck, "deadlock", "max_resources allows CPU: 1", "higher max_resources")
    obsray.kill(holder)
    assert group.wait(60)
    until_why_says(Holder.remote(), "JOB_LIMIT", "held by placement group")


def test_a_parent_whose_actor_took_its_cpu_is_explained_and_a_timeout_still_holds(shared, users):
    @obsray.remote
    def parent(timeout):
        holder = Holder.remote()
        return obsray.wait(
            [holder.get.remote(tree) if timeout else holder.__ray_ready__.remote()], timeout=timeout
        )[0]

    limited(shared, CPU=1)
    stuck = parent.remote(None)
    until_why_says(stuck, "JOB_LIMIT", "the CPU that it gave up", "actor Holder (CPU: 1)")
    for subject in (None, obsray.get_runtime_context().get_job_id()):
        until_why_says(subject, "JOB_LIMIT", "the CPU that it gave up")
    obsray.cancel(stuck)
    with pytest.raises(exceptions.TaskCancelledError):
        obsray.get(stuck)
    assert obsray.get(parent.remote(1)) == []


def test_a_job_whose_command_holds_its_whole_limit_is_warned_and_explained(shared, users):
    client = JobSubmissionClient(shared.address)
    command = "python -c 'import obsray; obsray.get(obsray.remote(lambda: 1).remote())'"
    client.submit_job(
        entrypoint=command, submission_id="full", entrypoint_num_cpus=1, max_resources={"CPU": 1}
    )
    users.callback(wait_until, lambda: client.get_job_status("full").is_terminal(), 60)
    users.callback(client.stop_job, "full")
    wait_until(lambda: "needs CPU: 1 to start, but its job's" in client.get_job_logs("full"), 90)
    until_why_says("full", "waits because of its max_resources", "for the command of job full (CPU: 1)")


def test_data_and_tune_fit_themselves_to_the_limit(shared, users, tmp_path):
    class Double:
        def __call__(self, batch):
            return {"id": batch["id"] * 2}

    limited(shared, CPU=1)
    assert obsray.data.range(100).map_batches(Double, concurrency=(1, 4)).sum("id") == 9900

    def search(cpus):
        trainable = tune.with_resources(lambda config: {"score": 1}, {"cpu": cpus})
        options = tune.RunConfig(storage_path=str(tmp_path / str(cpus)), verbose=0)
        return tune.Tuner(trainable, tune_config=tune.TuneConfig(num_samples=2), run_config=options).fit()

    assert search(1).num_terminated == 2
    with pytest.raises(ValueError, match="max_resources allows CPU: 1"):
        search(2)


def test_submitted_jobs_queue_by_priority_and_carry_their_terms(shared, users, tmp_path):
    client, order = JobSubmissionClient(shared.address), tmp_path / "order"
    script = (
        f"import obsray; obsray.init(); print(obsray.cluster_resources()['CPU'], file=open('{order}', 'a'))"
    )

    def submit(name, command, *options):
        common = ("--no-wait", "--submission-id", name, "--entrypoint-resources", '{"licence": 2}')
        run_cli("job", "submit", *common, *options, "--", *command, env={"OBSRAY_USER": name})

    submit("first", ["sleep", "600"])
    wait_until(lambda: client.get_job_status("first") == "RUNNING", 60)
    submit("usual", [f"echo usual >> {order}"])
    submit("urgent", ["python", "-c", script], "--priority", 5, "--max-resources", '{"CPU": 3}')
    for name in ("usual", "urgent"):
        wait_until(lambda name=name: "queued" in client.get_job_info(name).message, 60)
    until_why_says("usual", "of user first holds licence: 2", "of user urgent waits too")
    nowhere = client.submit_job(entrypoint="true", entrypoint_num_gpus=1)
    wait_until(lambda: client.get_job_status(nowhere) == "FAILED", 60)
    client.stop_job("first")
    wait_until(lambda: client.get_job_status("usual").is_terminal(), 60)
    details = client.get_job_info("urgent")
    assert (details.user, details.priority, details.max_resources) == ("urgent", 5, {"CPU": 3})
    assert order.read_text().split() == ["3.0", "usual"]
    query = "select distinct user, priority from jobs where (attributes ->> 'submission_id') = 'urgent'"
    assert cli_json("sql", query) == [{"user": "urgent", "priority": 5}]
    with pytest.raises(RuntimeError, match="could never start"):
        client.submit_job(entrypoint="true", entrypoint_num_cpus=2, max_resources={"CPU": 1})

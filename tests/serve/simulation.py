"""Deploys of a three-stage application under simulated traffic: python -m tests.serve.simulation [SEEDS]

The controller's decisions, its store, its routing tables and the callers' choice of version are the real ones.
Tables reach callers late, replicas are killed, and the controller dies between any two writes.
"""

import collections
import dataclasses
import random
import sys

from obsray import serve
from obsray.serve.canary import Tally, bucket
from obsray.serve.control.tables import tables_of
from obsray.serve.exceptions import DeploymentUnavailableError, RayServeException
from obsray.serve.routing.balancer import Ticket
from obsray.serve.routing.versions import VersionChooser
from obsray.serve.versioning import Bond, Origin
from obsray.serve.wire import INGRESS, Table, digest_of
from tests.serve.world import World, model

TICK_S = 0.5
PATIENCE_S = 20


@dataclasses.dataclass(eq=False)
class Request:
    tag: str = ""
    stages: list = dataclasses.field(default_factory=list)
    """The replica that runs each stage so far, and the variant that it had then."""


class Traffic(World):
    def __init__(self, randomness, cpus):
        self.random = randomness
        self.requests = []
        self.outcomes = collections.Counter()
        self.published, self.callers = {}, {}
        self.closed = {}
        """The epoch and time at which replicas were told to close each digest."""
        self.deployed = {}
        """The variants of each version, in the order in which a request passes them."""
        super().__init__(cpus)

    def act(self, app):
        self.published = tables_of(app, lambda replica_id: replica_id)
        for version in app.active:
            self.deployed[version.tag] = [spec.variant for spec in reversed(version.spec.deployments)]
            if version.closed_at is not None and self.closed.get(version.digest, (0,))[0] < version.closed_at:
                self.closed[version.digest] = version.closed_at, self.now

    def has_requests(self, version):
        epoch, since = self.closed.get(version.digest, (0, 0))
        running = [r for r in self.requests if digest_of(r.tag) == version.digest]
        if running and epoch == version.closed_at and self.now > since + PATIENCE_S:
            self.app.drained(version.number, epoch, {stage[0] for r in running for stage in r.stages})
            self.reconciler.dirty.add("app")
            for request in running:
                self.end(request, "cut short")
        return bool(running) or epoch != version.closed_at

    def end(self, request, outcome):
        self.requests.remove(request)
        self.outcomes[outcome] += 1

    def on(self, replica):
        return [r for r in self.requests if any(stage[0] == replica.id for stage in r.stages)]

    def kill(self, state, replica):
        for request in self.on(replica):
            self.end(request, "killed")
        super().kill(state, replica)

    def advance(self, state, replica):
        waits = replica.state == "STOPPING" or (replica.state == "UPDATING" and not replica.ready_as)
        if not (waits and self.on(replica)) and self.random.random() < 0.7:
            super().advance(state, replica)

    def caller(self, name):
        table, chooser = self.callers.get(name) or (Table(), VersionChooser(self.random))
        if name not in self.callers or self.random.random() < 0.2:
            table = self.published.get(name, Table())
            chooser.update(table)
        self.callers[name] = table, chooser
        return table, chooser

    def move(self, request):
        path = self.deployed.get(request.tag, ())
        if path and len(request.stages) == len(path):
            assert [variant for _, variant in request.stages] == path, "an answer mixes versions"
            return self.end(request, "answered")
        table, chooser = self.caller(path[len(request.stages)].partition("/")[0] if path else INGRESS)
        ticket = Ticket("", Origin(request.tag, Bond.REQUEST))
        try:
            chooser.choose(ticket)
        except DeploymentUnavailableError:
            return self.end(request, "unavailable")
        if (route := ticket.route) is None:
            ended = request.tag and all(v.digest != digest_of(request.tag) for v in self.app.active)
            assert not ended, "a version ended under a request"
            return
        endpoints = [endpoint.id for endpoint in table.endpoints if endpoint.variant == route.variant]
        chosen = self.random.choice(endpoints or [None])
        replica = next((r for _, r in self.replicas() if r.id == chosen and r.state != "STOPPING"), None)
        stale = 0 < ticket.epoch < self.closed.get(digest_of(route.tag), (0,))[0]
        if replica is not None and replica.ready_as == route.variant and not stale:
            request.tag = request.tag or route.tag
            request.stages.append((replica.id, replica.ready_as))

    def tick(self, arrivals=1):
        self.requests += [Request() for _ in range(arrivals) if len(self.requests) < 6]
        for request in list(self.requests):
            self.move(request)
        self.run(TICK_S)

    def report_on_canary(self, bad):
        if trial := self.app.stored.trial:
            tallies = {version.tag: Tally(answered={bucket(0.01): 50}) for version in self.app.active}
            tallies[self.app.candidate.tag].errors = 50 * bad
            self.app.count(trial.id, "Front", "caller", tallies)


def application(stages):
    app = None
    for options in reversed(stages):
        app = model(*filter(None, [app]), **options)
    return app


def change(stages, randomness, number, bad):
    stages = [dict(stage) for stage in stages]
    for stage in randomness.sample(stages, randomness.randint(1, 3)):
        match randomness.choice(["version", "version", "user_config", "user_config", "num_replicas", "name"]):
            case "num_replicas":
                stage["num_replicas"] = randomness.randint(1, 3)
            case "name":
                stage["name"] = f"{stage['name'].rstrip('0123456789')}{number}"
            case option:
                stage[option] = str(number)
    if bad:
        randomness.choice(stages)[randomness.choice(["version", "user_config"])] = "broken"
    return stages


def check_events(events):
    ids = collections.Counter(event.fields["attributes"]["change"] for event in events)
    assert max(ids.values()) == 1, "an event was written twice"
    lives = collections.defaultdict(list)
    for event in events:
        lives[event.entity_id].append(event)
    for life in lives.values():
        assert sum(event.name.endswith(".stopped") for event in life) == 1, [event.name for event in life]
        numbers = [n for event in life if (n := event.fields["attributes"].get("version")) is not None]
        assert numbers == list(range(1, len(numbers) + 1)), "an event was lost"


def simulate(seed):
    """Returns what became of the requests."""
    randomness = random.Random(seed)
    good = [
        {"name": name, "version": "0", "user_config": "0", "num_replicas": randomness.randint(1, 3)}
        for name in ("Front", "Middle", "Back")
    ]
    need = sum(stage["num_replicas"] for stage in good)
    cpus = randomness.choice([(need,), (need - 1, 2), (9,), (5, 5), (30,)])
    world, violent, interrupts = Traffic(randomness, cpus), seed % 2, seed % 3 == 0
    world.deploy(application(good))
    world.run(15)
    for number in range(1, 5):
        bad, canary = randomness.random() < 0.35, randomness.random() < 0.25
        bad_canary = canary and randomness.random() < 0.5
        stages, before = change(good, randomness, number, bad), world.app.current
        counts = [stage["num_replicas"] for stage in good]
        replicas = {r.id: r.spec.variant for _, r in world.replicas()}
        made = world.deploy(application(stages), canary=serve.Canary(0.2, 5) if canary else None)
        killed, stop_at = False, randomness.randrange(20) if interrupts and number % 2 else None
        for tick in range(600):
            world.report_on_canary(bad_canary)
            world.tick()
            if randomness.random() < 0.1:
                world.writes_until_killed = randomness.randrange(12)
            if violent and randomness.random() < 0.03 and world.replicas():
                world.kill(*randomness.choice(world.replicas()))
                killed = True
            waits = "no room" in world.app.stored.message
            if tick == stop_at or waits or world.app.stored.status in ("RUNNING", "DEPLOY_FAILED"):
                break
        else:
            raise AssertionError(f"the deploy is stuck: {world.app.stored.message}")
        version = world.app.version(made)
        if version.state == "CURRENT":
            assert not bad and (
                not bad_canary or version.message.startswith("It has no canary") or made == before.number
            )
            good = stages
        elif version.state == "FAILED":
            assert bad or bad_canary or killed, version.message
        elif waits:
            assert canary or sum(stage["num_replicas"] for stage in stages) > sum(cpus)
        if version.state in ("CURRENT", "FAILED") and not (violent or interrupts):
            old = {spec.variant: spec.options for spec in before.spec.deployments}
            same = {
                spec.variant for spec in version.spec.deployments if old.get(spec.variant) == spec.options
            }
            kept = {r.id for _, r in world.replicas()}
            assert {key for key, variant in replicas.items() if variant in same} <= kept, "replicas were lost"
            codes = {variant.rpartition("/")[0] for variant in replicas.values()}
            in_place = all(spec.variant.rpartition("/")[0] in codes for spec in version.spec.deployments)
            if (
                in_place
                and version.state == "CURRENT"
                and not canary
                and [s["num_replicas"] for s in stages] == counts
            ):
                assert kept == set(replicas), "a change of user_config replaced replicas"
        if waits or (tick == stop_at and randomness.random() < 0.5 and world.app.candidate):
            world.roll_back()
            while not violent and not interrupts and world.app.stored.status != "RUNNING":
                world.tick()
    settle(world, clean=not violent)
    return world.outcomes


def settle(world, clean):
    if world.app.candidate:
        world.roll_back()
    for _ in range(300):
        world.tick(arrivals=0)
        running = all(replica.state == "RUNNING" for _, replica in world.replicas())
        if running and not world.requests and world.reconciler.next_due() is None:
            break
    else:
        raise AssertionError(f"it does not come to rest: {world.app.stored.message}")
    wanted = {spec.variant: spec.options.num_replicas for spec in world.app.current.spec.deployments}
    assert collections.Counter(replica.ready_as for _, replica in world.replicas()) == wanted
    assert not clean or set(world.outcomes) <= {"answered"}, world.outcomes
    world.ask(lambda: world.reconciler.delete("app"))
    while world.reconciler.applications:
        world.run(1)
    check_events(world.events)


if __name__ == "__main__":
    totals = collections.Counter()
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 1000):
        try:
            totals += simulate(seed)
        except (AssertionError, RayServeException) as error:
            totals["FAILED SEEDS"] += 1
            print(f"seed {seed}: {error!r}")
    print(dict(totals))
    sys.exit(bool(totals["FAILED SEEDS"]))

"""The wait graph, against a simulation that simply lets everything run."""

from types import SimpleNamespace

from hypothesis import given, settings, strategies as st

from obsray.explain.deadlock import Deadlocks
from tests.explain.story import NODE, Story


class World:
    """Tasks that hold or want a GPU, call actors, and wait for one another."""

    def __init__(self, draw):
        names = [f"t{index}" for index in range(draw(st.integers(1, 7)))]
        self.gpus = draw(st.integers(1, 2))
        self.slots = {"a": draw(st.integers(1, 2)), "b": 1}
        self.tasks, self.gets = {}, {}
        for name in names:
            place = draw(st.sampled_from(["plain", "gpu", "a", "b"]))
            others = draw(st.lists(st.sampled_from(names), max_size=3, unique=True))
            state = "RUNNING" if self._has_room(place, self.tasks) and draw(st.integers(0, 4)) else "PENDING"
            arguments = [other for other in others if other < name] if state == "PENDING" else []
            self.tasks[name] = SimpleNamespace(place=place, state=state, arguments=arguments)
            if state == "RUNNING" and others:
                needed = draw(st.integers(1, len(others)))
                timeout = draw(st.sampled_from([None, None, None, 5.0]))
                self.gets[name] = {
                    "targets": others,
                    "needed": needed,
                    "total": len(others),
                    "timeout": timeout,
                }

    def _has_room(self, place, tasks):
        taken = sum(task.place == place and task.state == "RUNNING" for task in tasks.values())
        return place == "plain" or taken < (self.gpus if place == "gpu" else self.slots[place])

    def never_finishing(self):
        left = dict(self.tasks)

        def can_finish(name, task):
            if task.state == "PENDING":
                return not left.keys() & set(task.arguments) and self._has_room(task.place, left)
            get = self.gets.get(name)
            return not get or get["timeout"] or len(set(get["targets"]) - left.keys()) >= get["needed"]

        while finishing := [name for name, task in left.items() if can_finish(name, task)]:
            del left[finishing[0]]
        return set(left)

    def _record(self, name):
        if name in self.slots:
            attributes = {"max_concurrency": self.slots[name]}
            return SimpleNamespace(entity="actor", entity_id=name, state="ALIVE", attributes=attributes)
        task = self.tasks[name]
        attributes = {"arguments": task.arguments, "queue": task.place}
        attributes |= {"plain": {}, "gpu": {"resources": {"GPU": 1}}}.get(task.place, {"actor": task.place})
        return SimpleNamespace(
            entity="task", entity_id=name, state=task.state, node_id="n", attributes=attributes
        )

    def blocked(self):
        return {name: SimpleNamespace(attributes=get) for name, get in self.gets.items()}

    def running(self):
        return [self._record(name) for name, task in self.tasks.items() if task.state == "RUNNING"]

    def living_nodes(self):
        return [SimpleNamespace(entity_id="n", attributes={"resources": {"GPU": self.gpus}})]

    def several(self, names):
        return {name: self._record(name) for name in names}

    def wait_of(self, queue):
        busy = SimpleNamespace(reason="RESOURCES_BUSY", attributes={"resources": {"GPU": 1}})
        return busy if queue == "gpu" else None

    def may_grow(self):
        return False


@settings(max_examples=300)
@given(st.data())
def test_nothing_is_called_stuck_that_could_finish(data):
    world = World(data.draw)
    found, truth = Deadlocks(world), world.never_finishing()
    assert found.stuck <= truth
    if not any(task.arguments for task in world.tasks.values()):
        assert found.stuck & world.gets.keys() == truth & world.gets.keys()
    assert bool(found.cycles()) == bool(found.stuck)
    for cycle in found.cycles():
        waiters = [step.wait.record.entity_id for step in cycle]
        assert [step.blocker.entity_id for step in cycle] == [*waiters[1:], waiters[0]]


def stuck(story):
    return Deadlocks(story.evidence()).stuck


def holder_and_child(story, held, asked, **wait):
    parent = story.run("parent", resources=held)
    child = story.queued("child", "RESOURCES_BUSY", asked, **wait)
    story.block(parent, child)
    return parent, child


def test_a_blocked_task_keeps_its_gpu_but_not_its_cpu():
    story = Story()
    story.node(CPU=1, GPU=1)
    holder_and_child(story, {"CPU": 1}, {"CPU": 1})
    assert not stuck(story)
    parent, child = holder_and_child(story, {"GPU": 1}, {"GPU": 1})
    assert stuck(story) == {parent, child}
    answer = story.why(child)
    assert [(link.entity_id, link.reason) for link in answer.chain] == [
        (child, "DEADLOCK"),
        (parent, "DEADLOCK"),
    ]
    assert "needs GPU: 1, which parent" in answer.summary


def test_another_node_that_could_take_the_work_is_no_deadlock_unless_it_is_ruled_out():
    for objection, expected in (("GPU busy", 0), ("label zone", 2)):
        story = Story()
        story.node(GPU=1)
        other = story.node("07" * 8, GPU=1)
        holder_and_child(story, {"GPU": 1}, {"GPU": 1}, nodes={NODE: "GPU busy", other: objection})
        assert len(stuck(story)) == expected


def test_an_autoscaler_may_end_a_wait_for_resources_until_it_says_that_it_cannot():
    story = Story()
    story.node(GPU=1)
    holder_and_child(story, {"GPU": 1}, {"GPU": 1})
    story.add("autoscaler.scaled_up", None)
    assert not stuck(story)
    story.add("autoscaler.blocked", None)
    assert len(stuck(story)) == 2


def test_an_idle_actor_that_holds_the_resources_is_not_a_waiter():
    story = Story()
    story.node(CPU=2)
    story.actor("Idle", {"CPU": 1})
    call = story.run("Busy.call", actor=story.actor("Busy", {"CPU": 1}))
    story.block(call, story.queued("child", "RESOURCES_BUSY", {"CPU": 1}))
    assert not stuck(story)
    story.block(call, story.queued("wide_child", "RESOURCES_BUSY", {"CPU": 2}))
    assert call in stuck(story)


def test_a_constructor_that_waits_for_an_actor_that_it_leaves_no_room_for():
    story = Story()
    story.node(CPU=1)
    outer, inner = (
        story.actor("Outer", {"CPU": 1}, alive=False),
        story.actor("Inner", {"CPU": 1}, alive=False),
    )
    story.add(
        "actor.waiting", inner, reason="RESOURCES_BUSY", attributes={"version": 2, "resources": {"CPU": 1}}
    )
    story.block(story.run("Outer.__init__", actor=outer), story.submit("Inner.ping", actor=inner))
    answer = story.why(outer)
    assert [link.label for link in answer.chain] == ["Outer", "Outer.__init__", "Inner.ping", "Inner"]
    assert answer.root.reason == "DEADLOCK"


def test_work_in_a_group_whose_bundles_its_waiter_holds():
    story = Story()
    story.node(GPU=4)
    parent = story.run("parent", resources={"GPU": 1})
    holders = [{"entity": "worker", "entity_id": parent[:16], "resources": {"GPU": 1}}]
    child = story.queued("child", "RESOURCES_BUSY", {"GPU": 1}, placement_group="9" * 32, holders=holders)
    story.block(parent, child)
    assert stuck(story) == {parent, child}


def test_what_waits_behind_a_cycle_leads_to_it_and_is_reported_with_it():
    story = Story()
    actor = story.actor("Loop")
    call = story.run("Loop.outer", actor=actor)
    story.block(call, story.submit("Loop.inner", actor=actor))
    victim = story.run("victim")
    story.block(victim, call)
    answer = story.why(victim)
    assert [link.reason for link in answer.chain] == ["DEPENDENCY", "DEADLOCK", "DEADLOCK"]
    assert [problem.reason for problem in story.why().problems] == ["DEADLOCK"]
    story.add("task.unblocked", call, attempt=0, worker_id=call[:16])
    assert not stuck(story)


def test_a_placement_group_holds_all_its_bundles_while_a_task_in_it_is_stuck():
    for cpus, expected in ((2, "DEADLOCK"), (3, "RESOURCES_BUSY")):
        story = Story()
        story.node(CPU=cpus)
        group, bundles = story.new_id(), {"bundles": [{"CPU": 1}] * 2, "bundle_nodes": [NODE] * 2}
        story.add("placement_group.created", group, attributes={"version": 1, **bundles})
        parent = story.run("parent", resources={"CPU": 1}, placement_group=group)
        story.block(parent, story.queued("child", "RESOURCES_BUSY", {"CPU": 1}))
        answer = story.why("child")
        assert answer.reason == expected
        assert ("which the placement group of parent" in answer.summary) == (expected == "DEADLOCK")

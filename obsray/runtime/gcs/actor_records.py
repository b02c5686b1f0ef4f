"""What the GCS keeps about actors, and the only way that one's state changes."""

from typing import Any, Literal

from msgspec.structs import replace

from obsray.base.tables import Index
from obsray.runtime.gcs.effects import Effects
from obsray.runtime.gcs.watches import Watches
from obsray.telemetry.recorder import event
from obsray.wire.endpoint import name_of
from obsray.wire.messages.base import Failure, Part, Wait
from obsray.wire.messages.control import ActorSpec, ActorStatus
from obsray.wire.requests import Respond

State = Literal["PENDING", "ALIVE", "RESTARTING", "DEAD"]

_NEXT: dict[State, tuple[State, ...]] = {
    "PENDING": ("PENDING", "ALIVE", "RESTARTING", "DEAD"),
    "ALIVE": ("RESTARTING", "DEAD"),
    "RESTARTING": ("ALIVE", "RESTARTING", "DEAD"),
    "DEAD": (),
}
_DEAD_KEPT = 10_000
_WATCH_SECONDS = 60.0
_UNKNOWN = Failure(
    "ACTOR_DIED", "this cluster has no record of it: it is of another cluster, or died long ago"
)


class Life(Part):
    """The part of an actor's record that changes."""

    actor_id: str
    state: State = "PENDING"
    version: int = 0
    incarnation: int = 0
    restarts_spent: int = 0
    placement: int = 0
    node_id: str | None = None
    """Where it runs or is being started."""
    address: str | None = None
    failure: Failure | None = None
    wait: Wait | None = None
    init_error: bytes | None = None
    since: int = 0
    last_kill: str = ""
    lost_starts: int = 0
    """Nodes that died while starting it. They spend no restart, though the constructor may have run."""


class Actor:
    """A living actor: what was asked for, and how it is doing."""

    def __init__(self, spec: ActorSpec, life: Life) -> None:
        self.spec = spec
        self.life = life

    @property
    def label(self) -> str:
        return self.spec.name or self.spec.class_name


class ActorRecords:
    """Living and recently dead actors, indexed by name, owner, job and placement group.

    Only the GCS's loop touches it.
    """

    def __init__(self, effects: Effects) -> None:
        self.living: dict[str, Actor] = {}
        self.named: dict[tuple[str, str], Actor] = {}
        self.owned: Index[str, Actor] = Index()
        self.in_group: Index[str, Actor] = Index()
        self.of_job: Index[str, Actor] = Index()
        self.kept_arguments: Index[str, Actor] = Index()
        """For each object that is kept in the key-value store, the living actors that need it."""
        self.unneeded_arguments: list[str] = []
        """For the server to delete."""
        self.watches = Watches(effects, _WATCH_SECONDS)
        self._effects = effects
        self._dead: dict[str, Life] = {}
        specs = {spec.actor_id: spec for spec in effects.load("actor_specs", ActorSpec)}
        for life in effects.load("actors", Life):
            if life.state == "DEAD":
                self._dead[life.actor_id] = life
            else:
                self._index(Actor(specs[life.actor_id], life))

    def knows(self, actor_id: str) -> bool:
        return actor_id in self.living or actor_id in self._dead

    def add(self, spec: ActorSpec) -> Actor:
        actor = Actor(spec, Life(spec.actor_id, since=self._effects.wall_ns()))
        self._index(actor)
        self.save_spec(actor)
        return actor

    def save_spec(self, actor: Actor) -> None:
        self._effects.save("actor_specs", actor.spec.actor_id, actor.spec)

    def save(self, actor: Actor) -> None:
        self._effects.save("actors", actor.spec.actor_id, actor.life)

    def move(self, actor: Actor, state: State, attributes: dict[str, Any], **fields: Any) -> None:
        if state not in _NEXT[actor.life.state]:
            raise AssertionError(f"actor {actor.spec.actor_id} cannot go from {actor.life.state} to {state}")
        actor.life.state, actor.life.wait = state, None
        if state == "DEAD":
            self._remove_dead(actor)
        self.announce(actor, f"actor.{state.lower()}", attributes, **fields)

    def announce(self, actor: Actor, name: str, attributes: dict[str, Any], **fields: Any) -> None:
        life, spec = actor.life, actor.spec
        life.version += 1
        self.save(actor)
        made = event(
            name,
            spec.actor_id,
            label=actor.label,
            job_id=spec.job.job_id,
            node_id=life.node_id,
            worker_id=life.address and name_of(life.address),
            attributes={**attributes, "version": life.version},
            **fields,
        )
        event_id = self._effects.record(made)
        if life.state in ("RESTARTING", "DEAD") and life.failure is not None and name != "actor.waiting":
            # Calls that fail from here on were failed by this event.
            life.failure = replace(life.failure, caused_by=event_id)
            self.save(actor)
        self.watches.fire(spec.actor_id)

    def watch(self, actor_id: str, after: int, reply: Respond) -> None:
        """An unknown actor is waited for: its handle may have outrun its registration."""
        status = self.status(actor_id)
        if self.knows(actor_id) and (status.version > after or status.state == "DEAD"):
            reply(status)
        else:
            self.watches.add(actor_id, lambda: reply(self.status(actor_id)))

    def status(self, actor_id: str) -> ActorStatus:
        actor = self.living.get(actor_id)
        life = actor.life if actor else self._dead.get(actor_id) or Life(actor_id, "DEAD", failure=_UNKNOWN)
        address = life.address if life.state == "ALIVE" else None
        return ActorStatus(
            life.version, life.state, life.incarnation, address, life.failure, life.wait, life.init_error
        )

    def _index(self, actor: Actor) -> None:
        spec = actor.spec
        self.living[spec.actor_id] = actor
        if spec.name is not None:
            self.named[spec.namespace, spec.name] = actor
        for index, key in self._keys(spec):
            index.add(key, actor)

    def _keys(self, spec: ActorSpec) -> list[tuple[Index[str, Actor], str]]:
        keys = [(self.of_job, spec.job.job_id), (self.owned, name_of(spec.owner))]
        if spec.demand.group is not None:
            keys.append((self.in_group, spec.demand.group))
        return keys + [(self.kept_arguments, object_id) for object_id in spec.kept_arguments]

    def _remove_dead(self, actor: Actor) -> None:
        spec = actor.spec
        del self.living[spec.actor_id]
        if spec.name is not None:
            del self.named[spec.namespace, spec.name]
        for index, key in self._keys(spec):
            index.discard(key, actor)
        self.unneeded_arguments += [each for each in spec.kept_arguments if each not in self.kept_arguments]
        self._effects.forget("actor_specs", spec.actor_id)
        self._dead[spec.actor_id] = actor.life
        if len(self._dead) > _DEAD_KEPT:
            self._effects.forget("actors", self._dead.pop(next(iter(self._dead))).actor_id)

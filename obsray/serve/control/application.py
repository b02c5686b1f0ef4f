"""One application's versions: deploying one, judging it, and keeping it or going back. No I/O and no clock."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec

from obsray.serve import canary, schema
from obsray.serve.control import changes, status
from obsray.serve.control.deployment import STOPPING, Aim, DeploymentState
from obsray.serve.control.records import Application, Deployment, Failure, Trial, Version, recorder
from obsray.serve.control.rollout import Rollout, close
from obsray.serve.control.scaler import Scaler
from obsray.serve.control.scheduling import Node
from obsray.serve.exceptions import RayServeException
from obsray.serve.schema import ApplicationStatus, VersionState
from obsray.serve.spec import ApplicationSpec, DeploymentSpec

KEPT_VERSIONS = 10
"""This many recent versions are listed, and this many of those that were once current can be restored."""
LOOK_S = 0.5
"""How often a deploy is looked at if nothing happens. A canary's figures are judged twice as often."""
NO_ROOM_S = 10.0
"""How long a deploy that does not fit may keep the current version from serving."""
UNDO_WAIT_S = 30.0
"""A failed deploy is reported once it has been undone, or after this long."""
REPORTS_WAIT_S = 2.0
"""How long a new controller waits for callers' figures before it judges a canary."""

RESTORABLE = (VersionState.CURRENT, VersionState.REPLACED)


class ApplicationState:
    """Decides which version an application aims for, and holds its deployments."""

    def __init__(self, stored: Application, new_id: Callable[[], str], scaler: Scaler) -> None:
        self.stored = stored
        self._new_id = new_id
        self._scaler = scaler
        self._record = recorder(stored.unwritten, new_id)
        self.deployments = {
            name: DeploymentState(each, self._record, new_id) for name, each in stored.deployments.items()
        }
        self.rollout: Rollout | None = None
        self._judge_from = 0.0

    def version(self, number: int | None) -> Version | None:
        return next((version for version in self.stored.versions if version.number == number), None)

    @property
    def current(self) -> Version | None:
        return self.version(self.stored.current)

    @property
    def candidate(self) -> Version | None:
        return self.version(self.stored.candidate)

    @property
    def goal(self) -> Version | None:
        return self.candidate or self.current

    @property
    def active(self) -> list[Version]:
        return [version for version in self.stored.versions if version.active]

    @property
    def spec(self) -> ApplicationSpec:
        """The one in force. A new version's route prefix takes effect once it is current."""
        return (self.current or self.stored.versions[-1]).spec

    @property
    def deleting(self) -> bool:
        return self.stored.status is ApplicationStatus.DELETING

    def recover(self, now: float) -> None:
        """After a controller's death."""
        self._judge_from = now + REPORTS_WAIT_S
        for state in self.deployments.values():
            state.recover()
        if self.deleting:
            return
        for version in self.active:
            if version is not self.goal:
                self._scaler.configure(version.spec, self.deployments)
        if self.goal is not None:
            self._aim_at(self.goal)

    def made_by(self, request_id: str) -> int | None:
        return next((v.number for v in self.stored.versions if v.spec.id == request_id), None)

    def deploy(self, spec: ApplicationSpec, now: float) -> int:
        """Returns the number of the version to wait for."""
        stored = self.stored
        if (sent_before := self.made_by(spec.id)) is not None:
            return sent_before
        if self.deleting:
            for version in self.active:
                self._retire(version, VersionState.ABANDONED, "Its application was deleted.")
                version.active, version.share = False, 0.0
            stored.current = stored.candidate = None
        goal = self.goal
        kept = changes.keep_unchanged(spec, [v.spec for v in (self.current, self.candidate) if v])
        if goal is not None and stored.failure is None and not changes.describe(goal.spec, kept):
            if spec.restart_if_unchanged and changes.describe(goal.spec, spec):
                kept = spec
            elif stored.candidate is None or goal.spec.canary == spec.canary:
                goal.spec = kept
                self._aim_at(goal)
                return goal.number
        return self._begin(kept, now, stored.current, "")

    def to_restore(self, number: int | None) -> Version:
        """By default the version before the current one, or the current one while a deploy is under way."""
        stored, current = self.stored, self.current
        if number is None and current is not None:
            stays = stored.candidate or (stored.failure and current.previous is None)
            number = current.number if stays else current.previous
        known = [version for version in stored.versions if version.state in RESTORABLE]
        if self.deleting or (target := next((v for v in known if v.number == number), None)) is None:
            which = "an earlier version" if number is None else f"version {number}"
            listed = ", ".join(str(version.number) for version in known if not self.deleting) or "none"
            raise RayServeException(
                f"Application {stored.name!r} cannot go back to {which}. Versions that can be restored: {listed}."
            )
        return target

    def restore(self, target: Version, now: float, request_id: str) -> int:
        spec = msgspec.structs.replace(target.spec, id=request_id, canary=None)
        return self._begin(spec, now, target.previous, f"It restores version {target.number}.")

    def _begin(self, spec: ApplicationSpec, now: float, previous: int | None, note: str) -> int:
        stored, current = self.stored, self.current
        number = stored.versions[-1].number + 1 if stored.versions else 1
        if (leaving := self.goal) is not None:
            leaving.counts = {
                d.name: self.deployments[d.name].stored.wanted for d in leaving.spec.deployments
            }
        found = changes.describe(current.spec if current else None, spec)
        version = Version(
            number=number, spec=spec, deployed=now, changes=found, previous=previous, message=note
        )
        stored.versions.append(version)
        if (abandoned := self.candidate) is not None:
            self._retire(
                abandoned, VersionState.ABANDONED, f"Version {number} was deployed before it was up."
            )
            self._note("application.version_abandoned", abandoned, message=abandoned.message)
            if stored.trial or not abandoned.share:
                close(stored, abandoned)
        stored.candidate, stored.failure, stored.trial = number, None, None
        if spec.canary is not None:
            if current and any(other.share and other.digest != version.digest for other in self.active):
                stored.trial = Trial(id=self._new_id())
            else:
                version.message = (
                    "It has no canary, since no other code or user_config serves to compare it with."
                )
        before = {name: state.stored.wanted for name, state in self.deployments.items()}
        for state in self.deployments.values():
            state.begin_again()
        self._set_status(ApplicationStatus.DEPLOYING, "", None)
        summary = f"Version {number}: {'; '.join(found) or 'no change'}. {version.message}".strip()
        self._note("application.version_created", version, message=summary, attributes={"changes": found})
        self._aim_at(version)
        for each in spec.deployments if current is not None else ():
            # Replicas that the old version could not place, or that load adds meanwhile, do not hold it up.
            record = stored.deployments[each.name]
            placed = sum(r.node_id is not None and r.state is not STOPPING for r in record.replicas.values())
            record.enough = max(1, placed if record.wanted <= before.get(each.name, 0) else record.wanted)
        self._forget_old_versions()
        return number

    def _retire(self, version: Version, state: VersionState, message: str) -> None:
        if version.state is VersionState.CURRENT:
            version.state = VersionState.REPLACED
        elif version.number == self.stored.candidate:
            version.state, version.message = state, message

    def _forget_old_versions(self) -> None:
        versions = self.stored.versions
        restorable = [version for version in versions if version.state in RESTORABLE]
        kept = {v.number for v in (*versions[-KEPT_VERSIONS:], *restorable[-KEPT_VERSIONS:], *self.active)}
        versions[:] = [version for version in versions if version.number in kept]

    def _aim_at(self, version: Version) -> None:
        stored = self.stored
        for spec in version.spec.deployments:
            if (state := self.deployments.get(spec.name)) is None:
                record = Deployment(id=self._new_id(), app=stored.name, app_id=stored.id, spec=spec)
                stored.deployments[spec.name] = record
                state = self.deployments[spec.name] = DeploymentState(record, self._record, self._new_id)
            before = state.stored.spec if state.stored.changes and not state.stored.deleting else None
            state.deploy(spec)
            _set_count(state, before, version.spec.external_scaler_enabled)
        self._scaler.configure(version.spec, self.deployments)
        if self.rollout is None or self.rollout.goal is not version:
            self.rollout = Rollout(stored, version, self.deployments)

    def delete(self) -> None:
        if not self.deleting:
            self.stored.trial = None
            self._set_status(ApplicationStatus.DELETING, "", None)

    def drained(self, number: int, epoch: int, busy: Collection[str]) -> None:
        """A closed version has finished its requests, except on the replicas in `busy`, whose time is up."""
        version, stored = self.version(number), self.stored
        if version is None or not version.active or version.closed_at != epoch:
            return
        version.active = version.opened = False
        stored.cut_short = [digest for digest in stored.cut_short[-20:] if digest != version.digest]
        if busy:
            stored.cut_short.append(version.digest)
            message = (
                f"Version {number} was ended with requests still running, after graceful_shutdown_timeout_s."
            )
            self._note("application.version_cut_short", version, message=message)
        for replica in (r for state in self.deployments.values() for r in state.stored.replicas.values()):
            replica.stuck = replica.id in busy

    def waited_for(self, name: str, askers: Collection[str]) -> None:
        """Calls wait for a deployment. `askers` has the tags of their versions, or their callers' variants."""
        if (rollout := self.rollout) is not None:
            shared = {spec.variant for version in rollout.others for spec in version.spec.deployments}
            own = {rollout.goal.tag, *(spec.variant for spec in rollout.goal.spec.deployments)} - shared
            if own.intersection(askers):
                rollout.awaited.add(name)

    def count(self, trial_id: str, name: str, caller: str, tallies: dict[str, canary.Tally]) -> None:
        """A caller's figures for the whole trial so far. `name` is the deployment that it calls."""
        if (trial := self.stored.trial) is not None and trial.id == trial_id:
            trial.tallies.setdefault(name, {})[caller] = tallies

    def step(
        self, now: float, nodes: Mapping[str, Node], per_node: Mapping[str, int]
    ) -> list[DeploymentState]:
        """Returns the deployments that it had, with those that have now gone."""
        touched = list(self.deployments.values())
        if self.deleting:
            self._step_deleting(now, nodes, per_node)
        else:
            while self._step_toward_goal(now, nodes, per_node):
                pass
        for state in touched:
            state.settle(now, nodes)
            if state.gone:
                del self.deployments[state.key.name], self.stored.deployments[state.key.name]
                state.note(
                    "deployment.stopped", reason="DELETED", attributes={"version": state.stored.changes + 1}
                )
        if not self.deleting:
            self._settle(now)
        elif not self.deployments:
            self.stored.gone = True
            attributes = {"version": self.stored.changes + 1}
            self._record(
                "application.stopped",
                self.stored.id,
                label=self.stored.name,
                reason="DELETED",
                attributes=attributes,
            )
        return touched

    def _step_deleting(self, now: float, nodes: Mapping[str, Node], per_node: Mapping[str, int]) -> None:
        # The ingress goes first: its last requests may still call the others.
        names = {version.spec.ingress for version in self.active}
        for group in (
            [s for name, s in self.deployments.items() if name in names],
            self.deployments.values(),
        ):
            for state in group:
                self._delete(state)
                state.reconcile(now, nodes, per_node)
            if any(state.stored.replicas for state in group):
                return

    def _delete(self, state: DeploymentState) -> None:
        state.delete()
        self._scaler.forget(state.key)

    def _step_toward_goal(self, now: float, nodes: Mapping[str, Node], per_node: Mapping[str, int]) -> bool:
        """Returns whether it has changed something that calls for another step."""
        if self._judge(now):
            return True
        rollout = self.rollout
        if rollout is not None:
            rollout.advance(now, nodes, per_node)
        used = {spec.name for v in (*self.active, self.current) if v for spec in v.spec.deployments}
        for name, state in self.deployments.items():
            if name not in used:
                state.aim = Aim()
                self._scaler.forget(state.key)
                if not state.stored.rejected:
                    state.delete()
            state.reconcile(now, nodes, per_node)
        if rollout is None:
            return False
        if self.stored.candidate and not self.stored.trial and rollout.goal.share == 1 and rollout.is_up():
            self._promote(rollout.goal)
            return True
        return rollout.make_room(now, nodes)

    def _judge(self, now: float) -> bool:
        """Fail the candidate, or end its trial, if there is cause. Returns whether it did."""
        version, rollout, trial = self.candidate, self.rollout, self.stored.trial
        if version is None or rollout is None:
            return False
        for spec in version.spec.deployments:
            record = self.stored.deployments[spec.name]
            if record.config_refused or status.out_of_tries(record):
                self._fail(version, "REPLICA_STARTUP_FAILED", record.fault, now, culprit=record)
                return True
        since = rollout.lacking_since
        if self.current and since is not None and now >= since + NO_ROOM_S and rollout.starves_the_current():
            self._fail(version, "NO_ROOM", rollout.lacking, now)
            return True
        if trial is None or trial.began is None or version.spec.canary is None:
            return False
        if version.state is not VersionState.CANARY:
            version.state, limits = VersionState.CANARY, version.spec.canary
            message = f"Version {version.number} gets {100 * limits.share:g}% of the requests for {limits.seconds:g} s."
            attributes = msgspec.structs.asdict(limits)
            self._note("application.canary_started", version, message=message, attributes=attributes)
        if now < self._judge_from or (verdict := self._verdict(version, trial, now - trial.began)) is None:
            return False
        if verdict.reason is not None:
            self._fail(version, verdict.reason, verdict.message, now, figures=verdict.figures)
        else:
            self.stored.trial, version.state, version.message = None, VersionState.DEPLOYING, verdict.message
            self._note(
                "application.canary_passed", version, message=verdict.message, attributes=verdict.figures
            )
        return True

    def _verdict(self, version: Version, trial: Trial, elapsed: float) -> canary.Verdict | None:
        """Each deployment that is called from outside is judged apart, since their latencies differ."""
        assert version.spec.canary is not None
        verdicts = []
        for callers in list(trial.tallies.values()) or [{}]:
            tallies = [pair for each in callers.values() for pair in each.items()]
            new = canary.total(tally for tag, tally in tallies if tag == version.tag)
            old = canary.total(tally for tag, tally in tallies if tag != version.tag)
            if verdict := canary.judge(version.spec.canary, new, old, elapsed):
                verdicts.append(verdict)
        order = ["CANARY_ERRORS", "CANARY_LATENCY", None, "TOO_FEW_REQUESTS"]
        return min(verdicts, key=lambda v: (order.index(v.reason), -v.figures["requests"]), default=None)

    def _promote(self, version: Version) -> None:
        if (current := self.current) is not None:
            current.state = VersionState.REPLACED
        self.stored.current, self.stored.candidate = version.number, None
        version.state = VersionState.CURRENT
        self._note(
            "application.promoted", version, message=f"Version {version.number} gets all the requests."
        )

    def _fail(
        self,
        version: Version,
        reason: str,
        cause: str,
        now: float,
        culprit: Deployment | None = None,
        figures: Mapping[str, Any] | None = None,
    ) -> None:
        stored, current, rollout = self.stored, self.current, self.rollout
        assert rollout is not None
        if current is None:
            outcome = f"Version {version.number} was given up, and none serves."
        else:
            outcome = f"Version {version.number} was rolled back, and the previous one serves on."
        message = f"{outcome} {culprit.spec.name + ': ' if culprit else ''}{cause}"
        version.state, version.message = VersionState.FAILED, message
        version.counts = {d.name: stored.deployments[d.name].wanted for d in version.spec.deployments}
        event = self._note(
            "application.rolled_back", version, reason=reason, message=message,
            caused_by=culprit and culprit.fault_event,
            attributes={"restored": stored.current, "deployment": culprit and culprit.id, **(figures or {})},
        )  # fmt: skip
        stored.failure = Failure(
            version=version.number, reason=reason, message=message, time=now, event=event,
            deployment=culprit.id if culprit else None,
        )  # fmt: skip
        # A version that works keeps its share until the old one has the replicas to take it back.
        unfit = stored.trial or not version.share or not rollout.can_serve(version)
        stored.candidate, stored.trial, self.rollout = None, None, None
        for state in self.deployments.values():
            state.begin_again(f"{outcome} {cause}" if state.stored is culprit else "")
        if current is not None:
            current.active, current.closed_at = True, None
            self._aim_at(current)
        for other in self.active:
            if current is None:
                other.active, other.share = False, 0.0
            elif other is version and unfit:
                close(stored, other)

    def _settle(self, now: float) -> None:
        stored, rollout, failure = self.stored, self.rollout, self.stored.failure
        members = [stored.deployments[spec.name] for spec in self.goal.spec.deployments] if self.goal else []
        leftovers = len(rollout.others if rollout else ()) + sum(
            d.deleting for d in stored.deployments.values()
        )
        state, message, cause = status.of_application(stored, members, leftovers)
        if failure is not None:
            undone = not leftovers and all(map(status.at_target, members))
            reported = stored.status is ApplicationStatus.DEPLOY_FAILED
            if undone or reported or now >= failure.time + UNDO_WAIT_S:
                state, message = ApplicationStatus.DEPLOY_FAILED, failure.message
                cause = next((d for d in stored.deployments.values() if d.id == failure.deployment), None)
            else:
                state, message = ApplicationStatus.DEPLOYING, f"Going back. {failure.message}"
        elif rollout is not None and stored.candidate:
            state = ApplicationStatus.DEPLOYING
            if rollout.goal.state is VersionState.CANARY:
                message = (
                    f"Version {stored.candidate} is a canary, with {rollout.goal.share:.0%} of the requests."
                )
            elif rollout.is_lacking(now):
                message = f"Version {stored.candidate} waits. {rollout.lacking} {message}"
        if (state, message) != (stored.status, stored.message):
            self._set_status(state, message, cause)

    def next_look(self, now: float) -> float | None:
        undoing = self.stored.failure is not None and self.stored.status is ApplicationStatus.DEPLOYING
        if not self.deleting and (undoing or (self.rollout is not None and self.rollout.under_way)):
            return now + (LOOK_S / 2 if self.stored.trial else LOOK_S)
        return min(filter(None, (state.next_look(now) for state in self.deployments.values())), default=None)

    def _set_status(self, state: ApplicationStatus, message: str, cause: Deployment | None) -> None:
        stored = self.stored
        # The deployments' own events tell each step of a rollout.
        is_step = cause is not None and message.startswith(f"{cause.spec.name}: ")
        quiet = state is stored.status is ApplicationStatus.DEPLOYING and is_step
        stored.status, stored.message = state, message
        if quiet:
            return
        stored.changes += 1
        failure = stored.failure if state is ApplicationStatus.DEPLOY_FAILED else None
        attributes = {
            "version": stored.changes, "route_prefix": self.spec.route_prefix, "ingress": self.spec.ingress,
            "deployment": cause and cause.id, "current_version": stored.current,
        }  # fmt: skip
        self._record(
            f"application.{state.lower()}", stored.id, label=stored.name, message=message or None,
            reason=failure.reason if failure else None, attributes=attributes,
            caused_by=failure.event if failure else cause.fault_event if cause else None,
        )  # fmt: skip

    def _note(self, name: str, version: Version, **fields: Any) -> str | None:
        attributes = {"application_version": version.number, **fields.pop("attributes", {})}
        return self._record(name, self.stored.id, label=self.stored.name, attributes=attributes, **fields)

    def outcome(self, number: int | None) -> tuple[ApplicationStatus, str]:
        """The status as it is for whoever deployed that version, after which others may have been deployed."""
        stored, version = self.stored, self.version(number)
        if version is None or version is stored.versions[-1] or self.deleting:
            return stored.status, stored.message
        if version.state in RESTORABLE:
            return ApplicationStatus.RUNNING, ""
        return ApplicationStatus.DEPLOY_FAILED, version.message

    def overview(self) -> schema.ApplicationStatusOverview:
        stored = self.stored
        deployments = {name: status.overview(record) for name, record in stored.deployments.items()}
        deployed = stored.versions[-1].deployed
        return schema.ApplicationStatusOverview(
            stored.status, stored.message, deployed, deployments, self.spec.route_prefix, stored.current
        )


def _set_count(state: DeploymentState, before: DeploymentSpec | None, external: bool) -> None:
    options = state.stored.spec.options
    if (scaling := options.autoscaling_config) is None:
        if not (external and before and before.options.num_replicas == options.num_replicas):
            state.scale(options.num_replicas, "CONFIGURED", f"num_replicas is {options.num_replicas}.")
    elif before is None:
        name = "min_replicas" if scaling.initial_replicas is None else "initial_replicas"
        state.scale(getattr(scaling, name), "CONFIGURED", f"It starts at {name}.")
    else:
        bounds = f"The bounds are now {scaling.min_replicas} to {scaling.max_replicas}."
        state.scale(scaling.clamp(state.stored.wanted), "CONFIGURED", bounds)

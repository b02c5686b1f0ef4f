"""Runs the autoscaling policies of all applications, each only while it can have something to say."""

import dataclasses
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from obsray.serve.autoscaling_policy import AutoscalingContext, replica_queue_length_autoscaling_policy
from obsray.serve.context import DeploymentID
from obsray.serve.control.autoscaling import Autoscaler, consult
from obsray.serve.control.deployment import DeploymentState
from obsray.serve.spec import ApplicationSpec, Policy
from obsray.serve.wire import Report

PERIOD_S = 0.25

LoadPolicy = Callable[[Policy], Callable[[Any], Any]]


@dataclasses.dataclass(eq=False)
class _Group:
    """The deployments that one policy decides for: one, or a whole application's."""

    policy: Policy | None
    whole_application: bool
    members: dict[DeploymentID, DeploymentState]
    function: Callable[[Any], Any] | None = None
    fault: str = ""


class Scaler:
    """Holds each autoscaled deployment's reports, and the time at which its policy runs next."""

    def __init__(self, load: LoadPolicy) -> None:
        self.due: dict[_Group, float] = {}
        self._load = load
        self._autoscalers: dict[DeploymentID, Autoscaler] = {}
        self._groups: dict[DeploymentID, _Group] = {}

    def configure(self, app: ApplicationSpec, members: Mapping[str, DeploymentState]) -> None:
        shared = _Group(app.policy, True, {}) if app.policy else None
        for spec in app.deployments:
            state, config = members[spec.name], spec.options.autoscaling_config
            autoscaler = self._autoscalers.get(state.key)
            self.forget(state.key)
            if config is not None:
                autoscaler = self._autoscalers[state.key] = autoscaler or Autoscaler(state.key, config)
                autoscaler.config = config
                group = self._groups[state.key] = shared or _Group(spec.policy, False, {})
                group.members[state.key] = state
                self.due[group] = 0.0

    def forget(self, key: DeploymentID) -> None:
        self._autoscalers.pop(key, None)
        if (group := self._groups.pop(key, None)) is not None:
            del group.members[key]
            if not group.members:
                self.due.pop(group, None)

    def report(self, key: DeploymentID, report: Report, now: float) -> bool:
        """Whether `run` is now due sooner than it was."""
        if (group := self._groups.get(key)) is None:
            return False
        self._autoscalers[key].add(report, now)
        if group in self.due and group.members[key].stored.wanted:
            return False
        self.due[group] = now
        return True

    def forget_sender(self, key: DeploymentID, sender: str) -> None:
        if key in self._autoscalers:
            self._autoscalers[key].forget(sender)

    def run(self, now: float) -> list[DeploymentID]:
        """The deployments whose target changed, or whose policy has newly failed."""
        scaled: list[DeploymentID] = []
        for group in [group for group, due in self.due.items() if due <= now]:
            contexts = {
                key: self._autoscalers[key].context(now, [r.id for r in state.serving()], state.stored.wanted)
                for key, state in group.members.items()
            }
            fault, answers = group.fault, self._ask(group, contexts)
            scaled += group.members if group.fault != fault else ()
            for key, (desired, policy_state) in answers.items():
                autoscaler = self._autoscalers[key]
                autoscaler.policy_state = policy_state
                if decision := autoscaler.decide(
                    contexts[key], desired, group.policy.name if group.policy else None
                ):
                    group.members[key].scale(
                        decision.replicas, "AUTOSCALED", decision.message, decision.figures
                    )
                    scaled.append(key)
            idle = (self._autoscalers[key].idle(state.stored.wanted) for key, state in group.members.items())
            if group.policy is None and all(idle):
                del self.due[group]
            else:
                self.due[group] = now + PERIOD_S
        return scaled

    def _ask(
        self, group: _Group, contexts: Mapping[DeploymentID, AutoscalingContext]
    ) -> dict[DeploymentID, tuple[float, dict[str, Any]]]:
        if group.policy is None:
            return {
                key: replica_queue_length_autoscaling_policy(context) for key, context in contexts.items()
            }
        try:
            group.function = group.function or self._load(group.policy)
            answers = consult(group.function, contexts, group.whole_application)
        except Exception as error:
            # Once for each kind of error: its text may differ on every call, four times a second.
            if group.fault != type(error).__name__:
                group.fault = type(error).__name__
                message = f"The policy {group.policy.name} failed with {group.fault}: {error}"
                attributes = {"traceback": traceback.format_exc()[-4000:]}
                for state in group.members.values():
                    state.note(
                        "deployment.policy_failed", reason="EXCEPTION", message=message, attributes=attributes
                    )
            return {}
        group.fault = ""
        return answers

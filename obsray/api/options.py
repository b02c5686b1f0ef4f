"""The options of `remote`, `.options` and `method`: checking them, and what they ask of a node."""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from obsray.api.scheduling_strategies import PlacementGroupSchedulingStrategy
from obsray.base import resources, signatures
from obsray.runtime.environments import spec
from obsray.runtime.scheduling import labels
from obsray.runtime.session import reloading, serialization
from obsray.runtime.session.session import Session
from obsray.telemetry import context
from obsray.wire.messages.base import Demand
from obsray.wire.messages.calls import DYNAMIC, STREAMING

Options = dict[str, Any]
Check = Callable[[str, Any], object]


def _kind(*kinds: type) -> Check:
    def check(name: str, value: Any) -> None:
        if not isinstance(value, kinds):
            raise TypeError(
                f"{name} must be {' or '.join(kind.__name__ for kind in kinds)}, not {type(value).__name__}"
            )

    return check


def _count(least: int) -> Check:
    def check(name: str, value: Any) -> None:
        _kind(int)(name, value)
        if value < least:
            raise ValueError(
                f"{name} must be at least {least}{' (which means no limit)' if least < 0 else ''}, not {value}"
            )

    return check


def check_amount(name: str, value: Any) -> None:
    _kind(int, float)(name, value)
    if value < 0 or not math.isfinite(value):
        raise ValueError(f"the amount of {name} cannot be negative or infinite, and is {value}")
    if 0 < value < 1 / resources.UNIT:
        raise ValueError(f"the amount of {name} cannot be finer than 0.0001, and is {value}")
    if name in ("num_gpus", "GPU") and value > 1 and value != int(value):
        raise ValueError(f"an amount of GPUs above 1 must be a whole number, not {value}")


def _resources(name: str, value: Any) -> None:
    _kind(dict)(name, value)
    for resource, amount in value.items():
        if resource in ("CPU", "GPU"):
            raise ValueError(f"give {resource} as num_{resource.lower()}s, not in resources")
        _kind(str)("a resource's name", resource)
        check_amount(resource, amount)


def _returns(name: str, value: Any) -> None:
    if value not in ("streaming", "dynamic"):
        _count(0)(name, value)


def _retry_exceptions(name: str, value: Any) -> None:
    listed = isinstance(value, list | tuple) and all(
        inspect.isclass(e) and issubclass(e, BaseException) for e in value
    )
    if not listed and not isinstance(value, bool):
        raise TypeError(f"{name} must be True, False or a list of exception classes, not {value!r}")


def _timeout(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, or None for no limit, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be above 0 and finite, or None for no limit, not {value!r}")


def _strategy(name: str, value: Any) -> None:
    if value not in ("DEFAULT", "SPREAD") and not hasattr(value, "constrain"):
        raise ValueError(
            f"{name} must be 'DEFAULT', 'SPREAD' or one of obsray.util.scheduling_strategies, not {value!r}"
        )


def _fallbacks(name: str, value: Any) -> None:
    _kind(list)(name, value)
    for each in value:
        if not isinstance(each, dict) or each.keys() != {"label_selector"}:
            raise ValueError(
                f"each entry of {name} must be a dict with the one key 'label_selector', not {each!r}"
            )
        labels.check(each["label_selector"], selector=True)


def _lifetime(name: str, value: Any) -> None:
    if value not in ("detached", "non_detached"):
        raise ValueError(f"{name} must be 'detached' or 'non_detached', not {value!r}")


def _unsupported(name: str, value: Any) -> None:
    if value not in (1, -1):
        raise ValueError(f"obsray does not support the option {name!r}")


def _anything(name: str, value: Any) -> None:
    pass


_COMMON: dict[str, Check] = {
    "name": _kind(str), "num_cpus": check_amount, "num_gpus": check_amount, "memory": check_amount,
    "object_store_memory": check_amount, "resources": _resources, "accelerator_type": _kind(str),
    "label_selector": lambda _, value: labels.check(value, selector=True), "fallback_strategy": _fallbacks,
    "scheduling_strategy": _strategy, "placement_group": _anything, "placement_group_bundle_index": _count(-1),
    "placement_group_capture_child_tasks": _kind(bool), "runtime_env": lambda _, value: spec.validate(value),
    "enable_task_events": _kind(bool), "_labels": _anything, "_metadata": _anything,
}  # fmt: skip
_OF_CALLS: dict[str, Check] = {
    "num_returns": _returns, "retry_exceptions": _retry_exceptions, "timeout_s": _timeout,
    "_generator_backpressure_num_objects": _count(-1), "_num_objects_per_yield": _unsupported,
}  # fmt: skip
TASK = {**_COMMON, **_OF_CALLS, "max_calls": _count(0), "max_retries": _count(-1)}
ACTOR = {
    **_COMMON, "concurrency_groups": _kind(dict), "lifetime": _lifetime, "max_concurrency": _count(1),
    "max_restarts": _count(-1), "max_task_retries": _count(-1), "max_pending_calls": _count(-1),
    "namespace": _kind(str), "get_if_exists": _kind(bool), "allow_out_of_order_execution": _kind(bool),
    "enable_tensor_transport": _kind(bool), "_actor_generator_backpressure_num_objects": _unsupported,
    "timeout_s": _timeout,
}  # fmt: skip
METHOD = {
    **_OF_CALLS, "name": _kind(str), "concurrency_group": _kind(str), "max_task_retries": _count(-1),
    "enable_task_events": _kind(bool), "tensor_transport": _kind(str), "_labels": _anything,
}  # fmt: skip


def checked(given: Mapping[str, Any], allowed: Mapping[str, Check], what: str) -> Options:
    """`None` stands for an option's default. As `timeout_s` it is kept, to lift the class's or method's limit."""
    for name, value in given.items():
        if name not in allowed:
            valid = ", ".join(sorted(each for each in allowed if not each.startswith("_")))
            raise ValueError(f"{name!r} is not an option of {what}. The options are: {valid}")
        if value is not None:
            allowed[name](name, value)
    return {name: value for name, value in given.items() if value is not None or name == "timeout_s"}


def updated(options: Options, given: Mapping[str, Any], allowed: Mapping[str, Check], what: str) -> Options:
    """`given` on top of `options`. A `None` in it brings back the default."""
    return {name: value for name, value in options.items() if name not in given} | checked(
        given, allowed, what
    )


def call_fields(options: Options, yields: bool) -> dict[str, Any]:
    """The fields of a `Callee` that tasks and methods set alike."""
    returns = options.get("num_returns", "streaming" if yields else 1)
    retry = options.get("retry_exceptions", False)
    return {
        "returns": {"streaming": STREAMING, "dynamic": DYNAMIC}.get(returns, returns),
        "timeout": float(options.get("timeout_s") or 0),
        "recorded": options.get("enable_task_events", True),
        "retry_exceptions": retry if isinstance(retry, bool) else serialization.dumps(tuple(retry)),
        "backpressure": max(0, options.get("_generator_backpressure_num_objects", 0))
        if returns == "streaming"
        else 0,
    }


def amounts_of(options: Options, default_cpus: float) -> dict[str, int]:
    amounts = {"CPU": options.get("num_cpus", default_cpus), "GPU": options.get("num_gpus", 0)}
    return resources.to_units({**amounts, "memory": options.get("memory", 0), **options.get("resources", {})})


def captured_group(session: Session) -> str | None:
    """The placement group that work submitted from here goes into, unless it says otherwise."""
    if session.executor is None:
        return None
    if session.executor.actor is not None:
        return session.executor.actor.spec.captured_group
    callee = getattr(context.current(), "callee", None)
    return callee.placement_group if callee is not None and callee.capture_children else None


def demand_of(
    options: Options, amounts: dict[str, int], label: str, captured: str | None
) -> tuple[Demand, bool]:
    """The demand, and whether its placement group is passed on to its children."""
    selectors = [options.get("label_selector", {})]
    selectors += [each["label_selector"] for each in options.get("fallback_strategy", ())]
    if accelerator := options.get("accelerator_type"):
        selectors = [{**selector, labels.ACCELERATOR_TYPE: accelerator} for selector in selectors]
    demand = Demand(amounts, selectors=selectors if any(selectors) else [])
    strategy, group = options.get("scheduling_strategy"), options.get("placement_group", "default")
    if strategy is None and group != "default":
        index = options.get("placement_group_bundle_index", -1)
        capture = options.get("placement_group_capture_child_tasks")
        strategy = PlacementGroupSchedulingStrategy(group, index, capture)
    if strategy is None and captured is not None:
        demand.strategy, demand.target = "GROUP", captured
    elif strategy == "SPREAD":
        demand.strategy = "SPREAD"
    elif strategy not in (None, "DEFAULT"):
        strategy.constrain(demand, label)
    capture = getattr(strategy, "placement_group_capture_child_tasks", None)
    return demand, demand.strategy == "GROUP" and (captured is not None if capture is None else capture)


def environment_of(session: Session, options: Options) -> dict[str, Any]:
    inherited = reloading.environment(session)
    if "runtime_env" not in options:
        return inherited
    return spec.merge(inherited, session.upload(spec.validate(options["runtime_env"])))


class Signature:
    """Checks arguments at `.remote()`, where the mistake is, once for each shape of call."""

    def __init__(self, function: Callable[..., Any] | None, skip_first: bool = False) -> None:
        self.accepted: set[object] = set()
        self._parameters: list[tuple[str, Any, bool]] | None = None
        try:
            found = list(signatures.signature(function).parameters.values()) if function else None
        except (TypeError, ValueError):
            found = None
        if found is not None:
            if skip_first and found and found[0].kind is not inspect.Parameter.VAR_POSITIONAL:
                del found[0]
            self._parameters = [(each.name, int(each.kind), each.default is not each.empty) for each in found]

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        shape = (len(args), *kwargs) if kwargs else len(args)
        if shape not in self.accepted:
            if self._parameters is not None:
                empty = inspect.Parameter.empty
                rebuilt = [
                    inspect.Parameter(n, kind, default=None if has else empty)
                    for n, kind, has in self._parameters
                ]
                inspect.Signature(rebuilt).bind(*args, **kwargs)
            if len(self.accepted) < 1000:
                self.accepted.add(shape)

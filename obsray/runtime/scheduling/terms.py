"""Checks what a user gives as a job's user, priority and limits."""

import getpass
import os
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from obsray.base import resources, settings
from obsray.wire.messages.base import Terms

_LARGEST_PRIORITY = 1_000_000_000
_LARGEST_LIMIT = 1e14
_MOST_LIMITS = 100
_LONGEST_NAME = 200
_MEANT = {
    "cpu": "CPU",
    "cpus": "CPU",
    "num_cpus": "CPU",
    "gpu": "GPU",
    "gpus": "GPU",
    "num_gpus": "GPU",
    "memory": "memory",
}


def own_user() -> str:
    """`OBSRAY_USER`, else the login name, else the number of a user who has no name, as in many containers."""
    if settings.USER.is_set():
        return check_user(settings.USER.get(), settings.USER.variable)
    try:
        return getpass.getuser().encode(errors="replace").decode()
    except (KeyError, OSError):
        return str(os.getuid())


def check_user(user: str, name: str = "user") -> str:
    if not (user.strip() and user.isprintable() and len(user) <= _LONGEST_NAME):
        raise ValueError(f"{name} must be 1 to {_LONGEST_NAME} printable characters, not {user[:50]!r}")
    return user


def check_priority(priority: object) -> int:
    if isinstance(priority, bool) or not isinstance(priority, Integral):
        raise TypeError(f"priority must be a whole number, not {priority!r}")
    if abs(int(priority)) > _LARGEST_PRIORITY:
        raise ValueError(f"priority must be between -{_LARGEST_PRIORITY:,} and {_LARGEST_PRIORITY:,}")
    return int(priority)


def check_limits(max_resources: object) -> resources.Amounts:
    """A limit of 0 is kept: it forbids the resource."""
    if max_resources is None:
        return {}
    if not isinstance(max_resources, Mapping):
        raise TypeError(f"max_resources must be a dict such as {{'CPU': 4}}, not {max_resources!r}")
    if len(max_resources) > _MOST_LIMITS:
        raise ValueError(f"max_resources may name at most {_MOST_LIMITS} resources")
    limits = {}
    for name, amount in max_resources.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"the keys of max_resources must be names of resources, not {name!r}")
        if (meant := _MEANT.get(name.lower(), name)) != name:
            raise ValueError(f"max_resources has the key {name!r}. That resource is called {meant!r}")
        if name == "object_store_memory":
            raise ValueError("max_resources cannot limit object_store_memory, since no work reserves it")
        if isinstance(amount, bool) or not isinstance(amount, Real):
            raise TypeError(f"max_resources[{name!r}] must be a number, not {amount!r}")
        if not 0 <= float(amount) <= _LARGEST_LIMIT:
            raise ValueError(
                f"max_resources[{name!r}] must be between 0 and {_LARGEST_LIMIT:g}, not {amount!r}"
            )
        limits[name] = round(float(amount) * resources.UNIT)
    return limits


def of_driver(priority: object, max_resources: object, submitted: Mapping[str, Any]) -> Terms:
    """The priority that a job was submitted with overrides its script's. Of two limits, the lower holds."""
    own_priority, limits = check_priority(priority), check_limits(max_resources)
    for name, units in check_limits(submitted.get("max_resources")).items():
        limits[name] = min(units, limits.get(name, units))
    if submitted.get("priority") is not None:
        own_priority = check_priority(submitted["priority"])
    user = check_user(submitted["user"]) if submitted.get("user") else own_user()
    return Terms(user, own_priority, limits, submitted.get("account") or "")


def for_drivers(terms: Terms) -> dict[str, Any]:
    """What `of_driver` takes as `submitted`, to put another driver under the same limit."""
    return {**attributes(terms), "account": terms.account}


def attributes(terms: Terms) -> dict[str, Any]:
    """As in a job's events."""
    limits = {"max_resources": resources.to_floats(terms.limits)} if terms.limits else {}
    return {"user": terms.user, "priority": terms.priority, **limits}

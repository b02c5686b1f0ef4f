"""What counts against a job's `max_resources`, and how a limit is put into words."""

from collections.abc import Mapping
from typing import Any

from obsray.base import resources
from obsray.base.resources import Amounts
from obsray.runtime.scheduling.outcomes import describe_holder
from obsray.wire.messages.base import Demand, Terms, Wait
from obsray.wire.messages.control import GroupSpec
from obsray.wire.messages.sharing import LimitUse, Permit

SPARE_SECONDS = 1.0
"""How long a permit may be kept for work that then finds no room on a node."""


def limited(terms: Terms, amounts: Mapping[str, int]) -> Amounts:
    return {name: units for name, units in amounts.items() if name in terms.limits}


def counted(terms: Terms, demand: Demand) -> Amounts:
    """Work in a placement group counts for nothing: the group counts, whole."""
    return {} if demand.strategy == "GROUP" else limited(terms, demand.resources)


def of_group(spec: GroupSpec) -> Amounts:
    total: Amounts = {}
    for bundle in spec.bundles if spec.terms.limits else ():
        resources.add(total, limited(spec.terms, bundle))
    return total


def beyond(terms: Terms, amounts: Mapping[str, int]) -> str | None:
    """Why the limit could never allow so much."""
    if (name := resources.lacking(terms.limits, limited(terms, amounts))) is None:
        return None
    needs, allowed = (resources.describe({name: each[name]}) for each in (amounts, terms.limits))
    return f"it needs {needs}, and its job's max_resources allows {allowed}"


def shut_out(permit: Permit, kept: Amounts) -> str:
    """The warning for work that does not fit beside what its job's actors and placement groups keep."""
    kind = {"worker": "task", "actor": "actor"}.get(permit.holder.entity, "placement group")
    allowed, held = (
        resources.describe({name: each.get(name, 0) for name in permit.amounts})
        for each in (permit.terms.limits, kept)
    )
    return (
        f"{kind} {permit.holder.label or 'without a name'} needs {resources.describe(permit.amounts)} to "
        f"{'go on' if permit.resumes else 'start'}, but its job's max_resources allows {allowed}, and the job's "
        f"actors, placement groups or submitted command hold {held}. It waits until one of them ends."
    )


def explain(terms: Terms, amounts: Amounts, use: LimitUse | None, *, in_line: bool = False) -> Wait:
    """Work that is `in_line` is told only what stays true while the job's other work comes and goes."""
    limits = {name: terms.limits[name] for name in amounts}
    attributes: dict[str, Any] = {
        "resources": resources.to_floats(amounts),
        "max_resources": resources.to_floats(limits),
    }
    message = (
        f"needs {resources.describe(amounts)}, and its job's max_resources is {resources.describe(limits)}"
    )
    if in_line:
        return Wait("JOB_LIMIT", message, {**attributes, "in_line": True})
    if use is None:
        return Wait("JOB_LIMIT", f"{message}. The GCS has yet to say how much the job holds", attributes)
    held = {name: use.held.get(name, 0) for name in amounts}
    attributes["held"] = resources.to_floats(held)
    attributes["holders"] = [
        {**describe_holder(holder), "node_id": node_id or None}
        for node_id, holder in use.holders
        if not amounts.keys().isdisjoint(holder.resources)
    ]
    return Wait("JOB_LIMIT", f"{message}. The job holds {resources.describe(held)}", attributes)

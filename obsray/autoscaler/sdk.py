"""Asking the autoscaler for capacity before the work that needs it."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from obsray.runtime.scheduling import labels

__all__ = ["request_resources"]

NAMESPACE = "autoscaler"
KEY = b"requested_resources"


def request_resources(
    num_cpus: int | None = None,
    bundles: Sequence[Mapping[str, float]] | None = None,
    bundle_label_selectors: Sequence[Mapping[str, str]] | None = None,
) -> None:
    """Keep the cluster large enough for this, counting what it already has, busy or not.

    Each call replaces the last, from whichever job; one without arguments withdraws it.
    `max_workers` still holds.
    """
    from obsray.experimental import internal_kv

    if num_cpus is not None and (isinstance(num_cpus, bool) or not isinstance(num_cpus, int)):
        raise TypeError(f"num_cpus must be an int, not {type(num_cpus).__name__}")
    if (num_cpus or 0) < 0:
        raise ValueError(f"num_cpus must not be negative, but is {num_cpus}")
    if not isinstance(bundles, list | tuple | None):
        raise TypeError(f"bundles must be a list of dicts, not {type(bundles).__name__}")
    bundles = bundles or []
    selectors = [{}] * len(bundles) if bundle_label_selectors is None else bundle_label_selectors
    if len(selectors) != len(bundles):
        raise ValueError(f"there are {len(bundles)} bundles, but {len(selectors)} bundle_label_selectors")
    counts = Counter(_line(bundle, selector) for bundle, selector in zip(bundles, selectors, strict=True))
    counts[_line({"CPU": 1}, {})] += num_cpus or 0
    requests = [{**json.loads(line), "count": count} for line, count in counts.items() if count]
    internal_kv._internal_kv_put(KEY, json.dumps(requests).encode(), overwrite=True, namespace=NAMESPACE)


def _line(bundle: Mapping[str, float], selector: Mapping[str, str]) -> str:
    if not isinstance(bundle, Mapping):
        raise TypeError(f"each bundle must be a dict, not {type(bundle).__name__}")
    for name, amount in bundle.items():
        if not isinstance(name, str) or not isinstance(amount, int | float):
            raise TypeError(f"a bundle maps names to numbers, but has {name!r}: {amount!r}")
        if not 0 <= amount < math.inf:
            raise ValueError(f"a bundle's {name} must be 0 or more, not {amount}")
    labels.check(selector, selector=True)
    amounts = {name: float(amount) for name, amount in bundle.items()}
    return json.dumps({"resources": amounts, "selector": dict(selector)}, sort_keys=True)

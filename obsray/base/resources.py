"""Amounts of resources are integers, in ten-thousandths, so that sums and differences are exact."""

from collections.abc import Mapping

UNIT = 10_000
Amounts = dict[str, int]

HEAD_LABEL = "obsray.io/head"


def to_units(resources: Mapping[str, float]) -> Amounts:
    return {name: units for name, amount in resources.items() if (units := round(amount * UNIT))}


def to_floats(amounts: Mapping[str, int]) -> dict[str, float]:
    return {name: units / UNIT for name, units in amounts.items()}


def lacking(supply: Mapping[str, int], wanted: Mapping[str, int]) -> str | None:
    """The first resource of which `supply` has too little."""
    for name, units in wanted.items():
        if supply.get(name, 0) < units:
            return name
    return None


def less(supply: Mapping[str, int], taken: Mapping[str, int]) -> Mapping[str, int]:
    return add(dict(supply), taken, -1) if taken else supply


def add(into: Amounts, amounts: Mapping[str, int], times: int = 1) -> Amounts:
    for name, units in amounts.items():
        into[name] = into.get(name, 0) + units * times
    return into


def describe(amounts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}: {units / UNIT:.12g}" for name, units in amounts.items()) or "no resources"

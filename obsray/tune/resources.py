"""What a trial holds while it runs."""

from collections.abc import Mapping, Sequence
from typing import Any

_STANDARD = {"cpu": "CPU", "gpu": "GPU"}


class PlacementGroupFactory:
    """The trainable runs in the first bundle. The others are for the tasks and actors that it starts."""

    def __init__(self, bundles: Sequence[Mapping[str, float]], strategy: str = "PACK") -> None:
        if not bundles:
            raise ValueError("A PlacementGroupFactory needs at least one bundle")
        for name, amount in (pair for bundle in bundles for pair in bundle.items()):
            if not isinstance(amount, int | float) or not amount >= 0:
                raise ValueError(f"The amount of {name!r} must be a number, at least 0; got {amount!r}")
        self.bundles = [
            {name: float(amount) for name, amount in bundle.items() if amount} for bundle in bundles
        ]
        self.strategy = strategy

    @property
    def required_resources(self) -> dict[str, float]:
        total: dict[str, float] = {}
        for name, amount in (pair for bundle in self.bundles for pair in bundle.items()):
            total[name] = total.get(name, 0) + amount
        return total

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroupFactory) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"PlacementGroupFactory({self.bundles}, strategy={self.strategy!r})"


def as_request(resources: Any) -> PlacementGroupFactory:
    if isinstance(resources, PlacementGroupFactory):
        return resources
    if resources is not None and not isinstance(resources, Mapping):
        raise TypeError(f'Resources must be like {{"cpu": 2}}, or a PlacementGroupFactory; got {resources!r}')
    asked: dict[str, Any] = dict(resources or {"cpu": 1})
    asked |= asked.pop("custom_resources", {})
    return PlacementGroupFactory([{_STANDARD.get(name, name): amount for name, amount in asked.items()}])

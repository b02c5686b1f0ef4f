"""Values for the `scheduling_strategy` option, where Ray keeps them."""

from obsray.api.scheduling_strategies import *  # noqa: F403
from obsray.util.placement_group import PlacementGroup as PlacementGroup

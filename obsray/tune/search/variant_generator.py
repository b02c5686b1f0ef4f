"""The configurations of a space, for searchers that sample one themselves."""

import random
from collections.abc import Iterator
from typing import Any

from obsray.tune.search import space as spaces
from obsray.tune.search.sample import grid_search, seed_from

__all__ = ["generate_variants", "grid_search"]


def _drawn(space: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    return spaces.resolve(space, lambda _, domain: domain.draw(rng))


def generate_variants(
    unresolved_spec: dict[str, Any], constant_grid_search: bool = False, random_state: Any = None
) -> Iterator[tuple[dict[tuple[Any, ...], Any], dict[str, Any]]]:
    """For each cell of the grid: the values that were chosen, by their paths, and the whole configuration."""
    seed = seed_from(random_state)
    for cell in range(spaces.grid_size(unresolved_spec)):
        rng = random.Random(f"{seed}:{0 if constant_grid_search else cell}")
        config = _drawn(spaces.grid_cell(unresolved_spec, cell), rng)
        yield dict(spaces.chosen(unresolved_spec, config)), config

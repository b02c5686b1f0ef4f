"""Flat and nested configurations, and checks of a user's searcher arguments and trainables."""

import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import obsray
from obsray.tune.trainable import Trainable


def flatten_dict(
    dt: Mapping[Any, Any], delimiter: str = "/", prevent_delimiter: bool = False, flatten_list: bool = False
) -> dict[Any, Any]:
    """Nested keys become `a/b`. They come after the keys that were not nested, as searchers expect from Ray."""
    flat: dict[Any, Any] = {}
    inner: dict[Any, Any] = {}
    for key, value in dt.items():
        if prevent_delimiter and delimiter in str(key):
            raise ValueError(f"The key {key!r} has a {delimiter!r} in it, so it could not be nested again")
        if flatten_list and isinstance(value, list):
            value = dict(enumerate(value))
        if not isinstance(value, dict):
            flat[key] = value
            continue
        parts = flatten_dict(value, delimiter, prevent_delimiter, flatten_list)
        inner |= {f"{key}{delimiter}{name}": part for name, part in parts.items()}
    return flat | inner


def unflatten_dict(dt: Mapping[str, Any], delimiter: str = "/") -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in dt.items():
        *parents, last = key.split(delimiter)
        place = nested
        for parent in parents:
            if not isinstance(place := place.setdefault(parent, {}), dict):
                raise TypeError(f"{key!r} cannot be nested, because {parent!r} has a value of its own")
        place[last] = value
    return nested


def validate_warmstart(
    parameter_names: Sequence[str],
    points_to_evaluate: list[Any] | None,
    evaluated_rewards: list[float] | None,
    validate_point_name_lengths: bool = True,
) -> None:
    """Check the points that a searcher is to start from, and their scores."""
    for name, given in (("points_to_evaluate", points_to_evaluate), ("evaluated_rewards", evaluated_rewards)):
        if given and not isinstance(given, list):
            raise TypeError(f"`{name}` must be a list; got a {type(given).__name__}")
    for point in points_to_evaluate or ():
        if not isinstance(point, dict | list):
            raise TypeError(f"Each of `points_to_evaluate` must be a dict or a list; got {point!r}")
        if validate_point_name_lengths and len(point) != len(parameter_names):
            raise ValueError(f"The point {point!r} needs one value for each of {list(parameter_names)}")
    if points_to_evaluate and evaluated_rewards and len(points_to_evaluate) != len(evaluated_rewards):
        raise ValueError("`evaluated_rewards` needs one value for each of `points_to_evaluate`")


def validate_save_restore(
    trainable_cls: type[Trainable], config: dict[str, Any] | None = None, num_gpus: int = 0
) -> bool:
    """Train in one actor, save, and check that a second can go on from there. Raises what either raises."""
    kind: Any = obsray.remote(num_gpus=num_gpus)(trainable_cls)
    with tempfile.TemporaryDirectory(prefix="checkpoint_") as folder:
        first = kind.remote(config)
        reached = obsray.get(first.train.remote())["training_iteration"]
        saved = obsray.get(first.save.remote(folder))
        del first
        second = kind.remote(config)
        obsray.get(second.restore.remote(saved))
        if (after := obsray.get(second.train.remote())["training_iteration"]) != reached + 1:
            raise RuntimeError(f"It was saved at iteration {reached}, and its next step was number {after}")
    return True

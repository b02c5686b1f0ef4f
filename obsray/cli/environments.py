"""The options by which `job` and `serve` are given a runtime environment."""

import json
from pathlib import Path
from typing import Any

from obsray.cli.errors import Misuse
from obsray.runtime.environments import spec


def json_object(option: str, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError as error:
        raise Misuse(f"{option} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise Misuse(f'{option} must be a JSON object, such as \'{{"name": "value"}}\'.')
    return value


def runtime_env(file: Path | None, text: str | None, working_dir: str | None) -> dict[str, Any]:
    from obsray.base import yaml_files

    if file and text:
        raise Misuse("Give --runtime-env or --runtime-env-json, not both.")
    try:
        if file:
            env = yaml_files.read("--runtime-env", file, yaml_files.RUNTIME_ENV_TEXTS)
        else:
            env = json_object("--runtime-env-json", text)
        if working_dir and isinstance(env, dict | None):
            env = {**(env or {}), "working_dir": working_dir}
        return spec.validate(env)
    except (ValueError, TypeError) as error:
        raise Misuse(str(error)) from None

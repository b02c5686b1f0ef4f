"""A runtime environment as an object with methods."""

import json
from collections.abc import Mapping
from typing import Any

from obsray.runtime.environments import spec


class RuntimeEnvConfig(dict[str, Any]):
    """The `config` field. A `setup_timeout_seconds` of -1 means no limit."""

    def __init__(
        self,
        setup_timeout_seconds: int = spec.DEFAULT_TIMEOUT,
        eager_install: bool = True,
        log_files: list[str] | None = None,
    ) -> None:
        given = {"setup_timeout_seconds": setup_timeout_seconds, "eager_install": eager_install}
        super().__init__(spec.validate({"config": {**given, "log_files": log_files or []}})["config"])


class RuntimeEnv(dict[str, Any]):
    """A checked runtime environment. A plain dict is accepted wherever this is."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(spec.validate(fields))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "RuntimeEnv":
        return cls(**fields)

    @classmethod
    def deserialize(cls, text: str) -> "RuntimeEnv":
        return cls(**json.loads(text))

    def serialize(self) -> str:
        return json.dumps(self, sort_keys=True)

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def env_vars(self) -> dict[str, str]:
        return dict(self.get("env_vars", {}))

    def working_dir(self) -> str:
        return str(self.get("working_dir", ""))

    def py_modules(self) -> list[str]:
        return list(self.get("py_modules", ()))

    def pip_config(self) -> dict[str, Any]:
        return dict(self.get("pip", {}))

    def uv_config(self) -> dict[str, Any]:
        return dict(self.get("uv", {}))

    def has_working_dir(self) -> bool:
        return "working_dir" in self

    def has_pip(self) -> bool:
        return "pip" in self

    def has_uv(self) -> bool:
        return "uv" in self

    def has_conda(self) -> bool:
        return "conda" in self

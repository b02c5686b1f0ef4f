"""A job's settings as one object, for `init(job_config=...)`."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(kw_only=True)
class JobConfig:
    """A job's settings. An argument of `init` with the same meaning takes precedence."""

    runtime_env: Mapping[str, Any] | None = None
    metadata: dict[str, str] | None = None
    ray_namespace: str | None = None
    code_search_path: list[str] | None = None

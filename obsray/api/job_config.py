"""A job's settings as one object, for `init(job_config=...)`."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(kw_only=True)
class JobConfig:
    """A job's settings. An argument of `init` with the same meaning takes precedence.

    When work waits, free resources go to the job with the higher `priority`. `max_resources`, such as
    `{"CPU": 4}`, is the most that the job's tasks, actors and placement groups may hold together.
    """

    runtime_env: Mapping[str, Any] | None = None
    metadata: dict[str, str] | None = None
    ray_namespace: str | None = None
    code_search_path: list[str] | None = None
    priority: int = 0
    max_resources: Mapping[str, float] | None = None

"""What an environment is made from."""

from typing import Any


class EnvContext(dict[str, Any]):
    """The `env_config`, and which copy of the environment this is. The local runner has `worker_index` 0."""

    def __init__(
        self, env_config: dict[str, Any], worker_index: int = 0, vector_index: int = 0, num_workers: int = 0
    ) -> None:
        super().__init__(env_config)
        self.worker_index, self.vector_index, self.num_workers = worker_index, vector_index, num_workers

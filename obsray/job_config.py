"""A job's settings, where Ray keeps them."""

from obsray.api.job_config import JobConfig

__all__ = ["JobConfig"]

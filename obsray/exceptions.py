"""What obsray raises, where Ray keeps it."""

from obsray.base.exceptions import *  # noqa: F403

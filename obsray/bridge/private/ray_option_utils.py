"""Daft looks here to learn whether `label_selector` is an option."""

from obsray.api.options import ACTOR, TASK

task_options, actor_options = TASK, ACTOR

"""Makes lost blocks again, by running the tasks that made them, and those that made their inputs."""

from collections.abc import Callable, Iterable

from obsray.data.exceptions import ExecutionError
from obsray.data.execution.attempts import Task
from obsray.data.execution.launchers import Job
from obsray.data.execution.lineage import Block, Lineage
from obsray.data.execution.task_operator import TaskOperator

_MOST_REBUILDS = 20


class Rebuilder:
    """Sees to it that each task whose block is wanted runs again, once at a time."""

    def __init__(self, operator_for: Callable[[Job], TaskOperator]) -> None:
        self._operator_for = operator_for
        self._active: dict[Lineage, tuple[TaskOperator, Task]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._active)

    def want(self, blocks: Iterable[Block]) -> None:
        """Call at each step, with all the lost blocks that something waits for."""
        self._active = {
            lineage: (operator, task)
            for lineage, (operator, task) in self._active.items()
            if not task.done and not operator.ended
        }
        # All the way back before any task runs, so that a task which several need runs only once.
        wanted = list(blocks)
        while wanted:
            lineage = wanted.pop().lineage
            assert lineage is not None
            if lineage in self._active:
                continue
            lineage.fruitless_rebuilds += 1
            if lineage.fruitless_rebuilds > _MOST_REBUILDS:
                raise ExecutionError(
                    f"a block of {lineage.job.name} was made {_MOST_REBUILDS} times, and each time it was lost "
                    "before it could be read. See `obsray events --severity warning`."
                )
            operator = self._operator_for(lineage.job)
            task = operator.rebuild(lineage)
            self._active[lineage] = operator, task
            wanted += (block for block in task.inputs if block.lost)
